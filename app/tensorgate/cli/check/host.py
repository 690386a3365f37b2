"""The models under test, in a server that has no port."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from tensorgate.api.caller import Endpoint
from tensorgate.cli.check.blame import with_its_cause
from tensorgate.cli.check.loader import Loader
from tensorgate.cli.check.messages import Called, Step, Task
from tensorgate.cli.check.model_calls import WatchedCalls
from tensorgate.contract import Address, Description, Outcome, Request, Response, Tensors
from tensorgate.engine.engine import Engine
from tensorgate.engine.queue import Job
from tensorgate.engine.version import Version
from tensorgate.errors import DeadlineExceeded, Fault, Reason, Unavailable
from tensorgate.lifecycle.controller import Controller
from tensorgate.lifecycle.status import VersionStatus
from tensorgate.lifecycle.view import ModelView
from tensorgate.protocols.base import Decoded
from tensorgate.repository.catalog import ListedModel
from tensorgate.repository.wanted import Wanted
from tensorgate.server.server import Server
from tensorgate.util.text import quote

T = TypeVar("T")

_MOST_RESPONSES = 16
_A_DAY_S = 86_400
_CLOCK_ERROR_S = 0.01  # The event loop counts whole milliseconds, so its timers can be early.
_NO_MODEL = ""  # The caller's name in our own calls.


class Host:
    """Loads the models that a scan has found, and calls them. It is its controller's source."""

    def __init__(
        self, task: Task, found: dict[str, Wanted], announce: Callable[[Step | Called], None]
    ) -> None:
        self.settings = task.settings
        self.announce = announce
        self.is_unfit = False
        """Whether a model in this process has hung or lost the GPU, which could harm others."""

        self._found = found
        self._engine = engine = Engine(task.settings)
        self._server = Server(engine)
        self.loader = Loader(engine, task.fatal_loads, announce)
        self._controller = Controller(task.settings, self, self.loader)
        self._model_calls = WatchedCalls(
            self._server.api.nested_calls, engine, self.loader, announce
        )
        self._hung: set[Version] = set()

    def list_models(self, is_poll: bool) -> dict[str, ListedModel]:
        return {name: ListedModel(partial(self._found.__getitem__, name)) for name in self._found}

    def warnings(self) -> list[str]:
        return []

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        logging.getLogger("tensorgate").addFilter(self.loader.filter_log)
        async with self._server.run_under(self._controller):
            self._engine.nested_calls = self._model_calls
            try:
                yield
            finally:
                await self._controller.close()

    async def load_all(self) -> None:
        await self._controller.start()
        await self._controller.reconciler.close()  # Failed loads are not to be tried again.

    async def statuses(self, name: str) -> tuple[VersionStatus, ...]:
        reconciler = self._controller.reconciler
        reconciler.want(name, self._found[name])  # Another model may have unloaded it.
        await reconciler.settled(name)
        return self._view(name).statuses

    def serving(self, address: Address) -> Version | None:
        is_served = address.version in self._view(address.name).serving
        return self._engine.find(address) if is_served else None

    def is_default(self, version: Version) -> bool:
        """Whether every request that names no version goes to this one."""
        view = self._view(version.spec.name)
        return not view.traffic and version.spec.version == view.highest

    def has_hung(self, version: Version) -> bool:
        return version in self._hung

    def _view(self, name: str) -> ModelView:
        return self._engine.table.views.get(name, ModelView())

    async def send(
        self, version: Version, decode: Callable[[T, Description], Decoded[Any]], body: T
    ) -> Request:
        """Answer a body as a transport would, or raise. Returns the request that it holds."""
        address = address_of(version)
        decoded = decode(body, version.description)  # The model may write to the call's arrays.

        async def answer(deadline: float) -> None:
            api = self._server.api.inference
            with api.begin_local(Endpoint(decode), address.name, deadline) as call:
                call.accept(address, body)
                if not version.description.streams:
                    await call.result()
                    return
                with contextlib.closing(await call.open_stream()) as stream:
                    for _ in range(_MOST_RESPONSES):
                        if (outcome := await stream.get()) is None:
                            break
                        if isinstance(outcome, Fault):
                            raise outcome
                        decoded.reply(Response(outcome, address.name, version.spec.version))
                        call.deadline = monotonic() + version.timeout_s

        if isinstance(fault := await self._run(version, decoded.request, answer), Fault):
            raise fault
        return decoded.request

    async def call(self, version: Version, request: Request) -> Outcome:
        def answer(deadline: float) -> Awaitable[Tensors]:
            timed = replace(request, deadline=deadline)
            return self._server.api.nested_calls.infer(_NO_MODEL, address_of(version), timed)

        return await self._run(version, request, answer)

    async def call_together(self, version: Version, requests: list[Request]) -> list[Outcome]:
        """The queue holds these requests of one row until they fill a batch."""
        queue = version.queue
        usual = queue.max_rows, queue.delay_s
        queue.max_rows, queue.delay_s = len(requests), _A_DAY_S
        try:
            return await asyncio.gather(*(self.call(version, request) for request in requests))
        finally:
            queue.max_rows, queue.delay_s = usual

    async def call_instance(self, version: Version, instance: int, request: Request) -> Outcome:
        """This goes straight to the queue, as the API lets no caller choose an instance."""

        async def answer(deadline: float) -> Outcome:
            timed = replace(deepcopy(request), deadline=deadline)
            future = asyncio.get_running_loop().create_future()
            version.queue.put(job := Job(timed, future, deadline, monotonic(), instance=instance))
            try:
                outcome = await asyncio.wait_for(job.future, version.timeout_s)
            except TimeoutError:
                raise DeadlineExceeded from None
            if isinstance(outcome, dict):
                return outcome
            raise outcome or Unavailable("the model was unloaded")

        return await self._run(version, request, answer)

    async def _run(
        self, version: Version, request: Request, answer: Callable[[float], Awaitable[T]]
    ) -> T | Fault:
        """Run `answer` with a deadline. If it fails, add what we know of the cause."""
        self._model_calls.failures.clear()
        deadline = monotonic() + version.timeout_s
        try:
            return await answer(deadline)
        except Fault as error:
            fault = with_its_cause(error, self._model_calls.failures, request.inputs)
        has_hung = isinstance(fault, DeadlineExceeded) and monotonic() >= deadline - _CLOCK_ERROR_S
        if has_hung:
            self._hung.add(version)
            name = quote(version.spec.name)
            fault = DeadlineExceeded(f"model {name} did not answer within {version.timeout_s:g} s")
        if has_hung or fault.reason is Reason.DEVICE_LOST:
            self.is_unfit |= version.spec.config.execution != "process"
        return fault


def address_of(version: Version) -> Address:
    return Address(version.spec.name, version.spec.version)
