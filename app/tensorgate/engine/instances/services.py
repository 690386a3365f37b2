"""Answers what one running copy of a model asks of the server, over its `ServerClient`.

The questions are answered on the event loop. The rest is for the instance's thread.
"""

import contextlib
import itertools
import logging
import math
import socket
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from functools import partial
from time import monotonic
from typing import Any, Protocol, TypeVar

from tensorgate.config.settings import Settings
from tensorgate.contract import Address, Description, Outcome, Request, Tensors
from tensorgate.engine.instances.load_turn import LoadTurn, loads_are_under_way
from tensorgate.engine.instances.overlap import Dispatcher
from tensorgate.engine.instances.readiness import Readiness
from tensorgate.engine.queue import Job
from tensorgate.engine.stream import Stream
from tensorgate.errors import DeadlineExceeded, Fault, InternalError, ModelFailure, Reason
from tensorgate.ipc.rpc import Methods, RpcConnection
from tensorgate.lifecycle.controller import Control
from tensorgate.repository.wanted import VersionSpec
from tensorgate.runtimes.server_client import Order, ServerClient, Services
from tensorgate.telemetry import metrics
from tensorgate.telemetry.logs import fields
from tensorgate.util.text import quote

T = TypeVar("T")

log = logging.getLogger("tensorgate")


class _Version(Protocol):
    """The version of the model that asks."""

    spec: VersionSpec
    description: Description
    streams: dict[int, Stream]
    timeout_s: float
    load_timeout_s: float
    is_started: bool

    def on_the_loop(self, work: Coroutine[Any, Any, T]) -> Future[T]: ...


class ModelCalls(Protocol):
    """A model's calls to others, which `api.nested_calls` runs. `caller` is that model's name."""

    async def infer(self, caller: str, address: Address, request: Request) -> Tensors: ...

    async def open_stream(
        self, caller: str, address: Address, request: Request, is_bounded: bool
    ) -> Stream: ...

    async def describe(self, caller: str, address: Address, deadline: float) -> Description: ...

    def waiting(
        self, caller: str, address: Address, deadline: float
    ) -> AbstractAsyncContextManager[object]: ...


class Host(Protocol):
    """The engine, as a version and its instances use it."""

    settings: Settings
    control: Control
    custom_metrics: metrics.MetricValues

    @property
    def nested_calls(self) -> ModelCalls: ...

    def is_model_ready(self, address: Address, /) -> bool: ...

    async def check_readiness(self, address: Address, /) -> None: ...

    def metrics_for(self, name: str, /) -> metrics.ModelMetrics: ...


class ModelServices(Services):
    """The server's side of `Services`, for one instance or for one of its child processes."""

    def __init__(self, version: _Version, engine: Host) -> None:
        shares_process = version.spec.config.execution != "process"
        self.load_turn = LoadTurn(version.load_timeout_s, is_exclusive=shares_process)
        self.readiness = Readiness()
        self.running: list[Job] = []
        self.dispatcher: Dispatcher | None = None
        """Takes the place of `running` where calls overlap."""

        self._version = version
        self._engine = engine
        self._name = version.spec.name
        self._handles = itertools.count(1)
        self._reading: dict[int, tuple[Stream, Address, float]] = {}
        self._resumed_at = 0.0
        self._pauses = self._waits = 0

    def begin(self, jobs: list[Job]) -> None:
        self.running = jobs
        for job in jobs:
            job.services = self

    def silent_since(self, started_at: float) -> float:
        """A call may last as long as it keeps responding, or waits for its reader or a callee."""
        return monotonic() if self._pauses else max(started_at, self._resumed_at)

    @contextlib.contextmanager
    def _pause_watchdog(self, deadline: float = math.inf) -> Iterator[None]:
        """Pause the stuck-call timer while the model waits on us. No effect after `deadline`."""
        is_in_time = monotonic() < deadline
        self._pauses += is_in_time
        try:
            yield
        finally:
            if is_in_time:
                self._resumed_at = monotonic()
                self._pauses -= 1

    @contextlib.contextmanager
    def _waiting_for_a_model(self) -> Iterator[None]:
        """That model may be held back by a stream that this one has left unread. Let it go on."""
        self._waits += 1
        for stream, *_ in self._reading.values():
            stream.wake()
        try:
            yield
        finally:
            self._waits -= 1

    def client(self, may_block: bool = True) -> ServerClient:
        """For a model in this process."""
        return ServerClient(self._submit, may_block)

    def _submit(self, method: str, arguments: tuple[object, ...]) -> Future[Any]:
        async def answer() -> object:
            try:
                return await getattr(self, method)(*arguments)
            except Fault:
                raise
            except Exception:  # The model sees what it would see from a process of its own.
                log.exception("could not answer model %r", self._name)
                raise InternalError from None

        return self._version.on_the_loop(answer())

    async def serve_child(self, connection: socket.socket) -> None:
        """For a model in a child process; returns when that has gone."""
        try:
            rpc = await RpcConnection.over(connection)
            await rpc.serve(Methods[Services](self))
        finally:
            self.readiness.close()
            for handle in list(self._reading):
                self._close_stream(handle)
            if self.dispatcher:
                self.dispatcher.end_all(self._crash())
            for stream in self._version.streams.values():
                # A running job's own outcome comes first; it may also go to another process.
                stream.job.future.add_done_callback(partial(self._end_if_orphaned, stream))

    def _end_if_orphaned(self, stream: Stream, _: object) -> None:
        if stream.job.services is self:
            stream.end(self._crash())

    def _crash(self) -> Fault:
        message = f"the process of model {quote(self._name)} ended"
        return ModelFailure(message, reason=Reason.CRASHED)

    def _deadline(self, deadline: float) -> float:
        """A stream's time starts afresh with each response, so its calls' time does too."""
        version = self._version
        if not self.load_turn.has_ended:
            return monotonic() + version.load_timeout_s
        if deadline == math.inf:  # No request is behind the call.
            return monotonic() + version.timeout_s
        if version.is_started and version.description.streams:
            return max(deadline, monotonic() + version.timeout_s)
        return deadline

    async def infer(self, address: Address, request: Request) -> Tensors:
        if self.load_turn.has_ended:
            return await self._infer(address, request)
        async with self.load_turn.paused():
            await self.describe(address)
            return await self._infer(address, request)

    async def _infer(self, address: Address, request: Request) -> Tensors:
        request.deadline = self._deadline(request.deadline)
        with self._pause_watchdog(request.deadline), self._waiting_for_a_model():
            try:
                return await self._engine.nested_calls.infer(self._name, address, request)
            except Fault as fault:
                raise _for_the_caller(fault) from None

    async def describe(self, address: Address) -> Description:
        async with self.load_turn.paused():
            while True:
                deadline = monotonic() + self._version.load_timeout_s
                try:
                    return await self._engine.nested_calls.describe(self._name, address, deadline)
                except DeadlineExceeded:
                    if not loads_are_under_way():  # Else it may only be waiting for its turn.
                        raise

    async def open_stream(self, address: Address, request: Request, is_bounded: bool) -> int:
        if not self.load_turn.has_ended:
            await self.describe(address)
        request.deadline = self._deadline(request.deadline)
        calls = self._engine.nested_calls
        with self._waiting_for_a_model():
            stream = await calls.open_stream(self._name, address, request, is_bounded)
        if not is_bounded:
            stream.bound_loosely(lambda: self._waits > 0, self._engine.settings.max_held_size)
        self._reading[handle := next(self._handles)] = stream, address, request.deadline
        return handle

    async def next_response(self, handle: int) -> Tensors | None:
        if handle not in self._reading:
            return None
        stream, address, deadline = self._reading[handle]
        deadline = self._deadline(deadline)
        waiting = self._engine.nested_calls.waiting(self._name, address, deadline)
        try:
            with self._pause_watchdog(deadline), self._waiting_for_a_model():
                async with self.load_turn.paused(), waiting:
                    outcome = await stream.get()
        except Fault:
            self._close_stream(handle)
            raise
        if isinstance(outcome, Fault):
            raise _for_the_caller(outcome)
        if outcome is None:
            self._close_stream(handle)
        return outcome

    async def close_stream(self, handle: int) -> None:
        self._close_stream(handle)

    def _close_stream(self, handle: int) -> None:
        if handle in self._reading:
            self._reading.pop(handle)[0].close()

    async def respond(self, call_id: int, outcomes: list[Outcome], is_last: bool) -> bool:
        if stream := self._version.streams.get(call_id):
            with self._pause_watchdog():
                if is_last:
                    stream.end(*outcomes)
                if is_last or await stream.put(outcomes):
                    return True
        # A generator that is told to stop and is also cancelled would lose its clean-up half way.
        return not call_id or bool(self.dispatcher and self.dispatcher.cancel(call_id))

    async def next_order(self) -> Order | None:
        assert self.dispatcher
        return await self.dispatcher.next_order()

    async def end_call(self, call_id: int, outcomes: list[Outcome] | Fault) -> None:
        assert self.dispatcher
        self.dispatcher.end(call_id, outcomes)

    async def is_cancelled(self, call_id: int) -> bool:
        if self._version.description.streams:
            return call_id not in self._version.streams
        return any(
            job.request.call_id == call_id and job.future.cancelled() for job in self.running
        )

    async def is_ready(self, address: Address) -> bool:
        async with self.load_turn.paused():  # A loading model may poll until another is ready.
            await self._engine.check_readiness(address)
            return self._engine.is_model_ready(address)

    async def report_readiness(self, is_ready: bool) -> None:
        self.readiness.report(is_ready)

    async def wait_for_probe(self) -> bool:
        return await self.readiness.wait_until_asked()

    async def load_model(self, name: str) -> None:
        if self._engine.settings.is_on_demand:  # Only a nested call may go past the limit.
            await self.describe(Address(self._another(name)))
            return
        async with self.load_turn.paused():
            await self._engine.control.load_model(self._another(name))

    async def unload_model(self, name: str, with_steps: bool) -> None:
        async with self.load_turn.paused():
            with self._waiting_for_a_model():
                await self._engine.control.unload_model(self._another(name), with_steps)

    def _another(self, name: str) -> str:
        if name == self._name:
            raise ModelFailure("a model that loads or unloads itself would wait for itself")
        return name

    async def log_warning(self, message: str) -> None:
        spec = self._version.spec
        log.warning("%s", message, extra=fields(model=spec.name, version=spec.version))

    async def measure(
        self, series: metrics.Series, labels: tuple[str, ...], change: metrics.Change, value: float
    ) -> None:
        metrics.record(self._engine.custom_metrics, series, labels, change, value)


def _for_the_caller(fault: Fault) -> Fault:
    """A copy. If the callee lost its device, the model that called it need not be replaced."""
    copy = fault.reworded(str(fault))
    if copy.reason is Reason.DEVICE_LOST:
        copy.reason = Reason.CRASHED
    return copy
