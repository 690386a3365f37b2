"""What runs in each Ray replica. Ray calls all of it on one event loop."""

import contextlib
import logging
from typing import Any, NoReturn

import ray
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from tensorgate.api.caller import REQUEST_ID_HEADER
from tensorgate.config.settings import Settings, read_settings
from tensorgate.contract import Description
from tensorgate.engine.engine import Engine, Totals
from tensorgate.engine.instances.services import ModelCalls
from tensorgate.errors import ConfigError, LoadFailure, Unsupported
from tensorgate.http.routes.openapi import AsgiResponse
from tensorgate.lifecycle.controller import Control
from tensorgate.lifecycle.view import ModelView
from tensorgate.repository.wanted import VersionSpec
from tensorgate.server.embedded import App
from tensorgate.server.server import Server
from tensorgate.telemetry import logs
from tensorgate.telemetry.metrics import MetricValues
from tensorgate.util.text import counted

log = logging.getLogger("tensorgate")


def check_no_shared_memory(settings: Settings) -> None:
    if settings.allow_shared_memory:
        raise ConfigError(
            "allow_shared_memory does not work under Ray, as a region would be registered in only "
            "one replica; use tensorgate serve"
        )


class Replica:
    """It runs the app's lifespan itself, as `serve.ingress` would hide why a start-up failed."""

    async def __init__(self, given: dict[str, Any]) -> None:  # type: ignore[misc]
        """Ray sends nothing until this returns, and shows what it raises in `serve status`."""
        self._running = contextlib.AsyncExitStack()
        settings = read_settings(**given)
        check_no_shared_memory(settings)
        if settings.threads is None:
            # The machine's count would have every replica on it compete for all of its CPUs.
            cpus = ray.get_runtime_context().get_assigned_resources().get("CPU", 0)
            settings = settings.model_copy(update={"threads": max(1, int(cpus))})
        logs.configure(settings.log_level, settings.log_format)
        log.info("this replica has %s", counted(settings.threads_per_worker, "native thread"))
        self._server = Server(_ReplicaEngine(settings))
        self._app = App(self._server)
        await self._running.enter_async_context(self._app.lifespan())

    async def __call__(self, request: Request) -> Response:
        return AsgiResponse(self._answer)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_without_id(message: Message) -> None:
            if message["type"] == "http.response.start":  # Ray's proxy adds the header again.
                message["headers"] = [x for x in message["headers"] if x[0] != REQUEST_ID_HEADER]
            await send(message)

        await self._app(scope, receive, send_without_id)

    async def check_health(self) -> None:
        """Async, so that a blocked event loop fails it too, by Ray's timeout."""
        if self._server.engine.is_stuck:
            raise RuntimeError(
                "a model's thread is stuck, or its GPU is lost; see the replica's log"
            )

    async def __del__(self) -> None:
        """Ray awaits this once the requests in flight have ended."""
        await self._running.aclose()


class _ReplicaEngine(Engine):
    """Refuses whatever would leave one replica in another state than the rest."""

    def open(self, control: Control, nested_calls: ModelCalls, totals: Totals | None) -> None:
        super().open(_WithoutLoadApi(control), nested_calls, totals)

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

    async def replace_config(self, text: str) -> None:
        _refuse()

    async def refresh(self, name: str) -> None:
        await self._control.refresh(name)

    async def loadable_models(self) -> list[str]:
        return []

    async def warnings(self) -> dict[str, list[str]]:
        return await self._control.warnings()

    async def demand(self, name: str) -> bool:
        return await self._control.demand(name)

    async def preview(self, name: str) -> ModelView:
        return await self._control.preview(name)

    async def controller_metrics(self) -> MetricValues:
        return await self._control.controller_metrics()


def _refuse() -> NoReturn:
    raise Unsupported(
        "loading and unloading on request are not supported under Ray Serve, as the request would "
        "reach only one replica; change the repository, or the application's load_model"
    )
