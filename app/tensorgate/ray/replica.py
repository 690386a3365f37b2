"""What runs in each Ray replica. Ray calls all of it on one event loop."""

import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

import ray
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorgate.config.settings import read_settings
from tensorgate.contract import Description
from tensorgate.engine.engine import Engine
from tensorgate.errors import LoadFailure, Unsupported
from tensorgate.http.app import App
from tensorgate.http.request_id import HEADER as REQUEST_ID_HEADER
from tensorgate.lifecycle.controller import Control
from tensorgate.repository.scan import Repository
from tensorgate.repository.wanted import VersionSpec
from tensorgate.telemetry import logs
from tensorgate.telemetry.metrics import MetricValues
from tensorgate.util.text import counted

log = logging.getLogger("tensorgate")


class Replica:
    """It runs the app's lifespan itself, as `serve.ingress` would hide why a start-up failed."""

    async def __init__(self, given: dict[str, Any]) -> None:  # type: ignore[misc]
        """Ray sends nothing until this returns, and shows what it raises in `serve status`."""
        self._running = contextlib.AsyncExitStack()
        settings = read_settings(**given)
        if settings.threads is None:
            # The machine's count would have every replica on it compete for all of its CPUs.
            cpus = ray.get_runtime_context().get_assigned_resources().get("CPU", 0)
            settings = settings.model_copy(update={"threads": max(1, int(cpus))})
        logs.configure(settings.log_level, settings.log_format)
        log.info("this replica has %s", counted(settings.threads_per_worker, "native thread"))
        self._app = App(_ReplicaEngine(settings), Repository(settings))
        await self._running.enter_async_context(self._app.lifespan())

    async def __call__(self, request: Request) -> Response:
        return _HandOver(self._app)

    async def check_health(self) -> None:
        """Async, so that a blocked event loop fails it too, by Ray's timeout."""
        if self._app.engine.is_stuck:
            raise RuntimeError("a model's thread is stuck; the replica's log names the model")

    async def __del__(self) -> None:
        """Ray awaits this once the requests in flight have ended."""
        await self._running.aclose()


class _HandOver(Response):
    """Gives the whole exchange to the app, so that uploads and replies still stream."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_without_id(message: Message) -> None:
            if message["type"] == "http.response.start":  # Ray's proxy adds the header again.
                message["headers"] = [x for x in message["headers"] if x[0] != REQUEST_ID_HEADER]
            await send(message)

        await self._app(scope, receive, send_without_id)


class _ReplicaEngine(Engine):
    """Refuses whatever would leave one replica in another state than the rest."""

    def open(
        self, control: Control, totals: Callable[[], Awaitable[MetricValues]] | None = None
    ) -> None:
        super().open(_WithoutLoadApi(control), totals)

    async def load(self, load_id: int, spec: VersionSpec) -> Description:
        description = await super().load(load_id, spec)
        if description.sequences:
            raise LoadFailure(
                f"{spec.location}: sequence_batching is not supported under Ray Serve, as a "
                "sequence's requests may arrive at any replica; run it with tensorgate serve"
            )
        return description


class _WithoutLoadApi:
    def __init__(self, control: Control) -> None:
        self._control = control

    async def load_model(self, name: str) -> None:
        _refuse()

    async def unload_model(self, name: str, with_steps: bool) -> None:
        _refuse()

    async def refresh(self, name: str) -> None:
        await self._control.refresh(name)

    async def loadable_models(self) -> list[str]:
        return []


def _refuse() -> NoReturn:
    raise Unsupported(
        "loading and unloading on request are not supported under Ray Serve, as the request would "
        "reach only one replica; change the repository, or the application's load_model"
    )
