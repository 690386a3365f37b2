"""Answers what one running copy of a model asks of the server, over its `ServerClient`.

The questions are answered on the event loop. The rest is for the instance's thread.
"""

import contextlib
import inspect
import itertools
import math
import socket
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, get_args

from tensorgate.contract import Address, Description, Outcome, Request, Tensors
from tensorgate.engine.queue import Job
from tensorgate.engine.stream import Stream
from tensorgate.errors import Fault, ModelFailure, Reason
from tensorgate.ipc.rpc import RpcConnection
from tensorgate.runtimes.server_client import Method, ServerClient
from tensorgate.telemetry import metrics
from tensorgate.util.text import quote

if TYPE_CHECKING:
    from tensorgate.engine.engine import Engine
    from tensorgate.engine.version import Version


class ModelServices:
    def __init__(self, version: "Version", engine: "Engine") -> None:
        self.running: list[Job] = []
        self._version = version
        self._engine = engine
        self._name = version.spec.name
        self._handles = itertools.count(1)
        self._reading: dict[int, tuple[Stream, Address, float]] = {}
        self._resumed_at = 0.0
        self._pauses = 0

    def begin(self, jobs: list[Job]) -> None:
        self.running = jobs
        for job in jobs:
            job.services = self

    def silent_since(self, started_at: float) -> float:
        """A call may last as long as it keeps responding, or waits for its reader or a callee."""
        return monotonic() if self._pauses else max(started_at, self._resumed_at)

    @contextlib.contextmanager
    def _pause_watchdog(self, deadline: float = math.inf) -> Iterator[None]:
        """Not past `deadline`, or a model that retries a call for ever would never be stopped."""
        is_in_time = monotonic() < deadline
        self._pauses += is_in_time
        try:
            yield
        finally:
            if is_in_time:
                self._resumed_at = monotonic()
                self._pauses -= 1

    def client(self, may_block: bool = True) -> ServerClient:
        """For a model in this process."""
        return ServerClient(self._submit, may_block)

    def _submit(self, method: Method, arguments: tuple[object, ...]) -> Future[Any]:
        async def answer() -> object:
            result = getattr(self, method)(*arguments)
            return await result if inspect.isawaitable(result) else result

        return self._version.on_the_loop(answer())

    async def serve_child(self, connection: socket.socket) -> None:
        """For a model in a child process; returns when that has gone."""
        try:
            rpc = await RpcConnection.over(connection)
            await rpc.serve({name: getattr(self, name) for name in get_args(Method)})
        finally:
            for handle in list(self._reading):
                self.close_stream(handle)
            for stream in self._version.streams.values():
                # A running job's own outcome comes first; it may also go to another process.
                stream.job.future.add_done_callback(partial(self._end_if_orphaned, stream))

    def _end_if_orphaned(self, stream: Stream, _: object) -> None:
        if stream.job.services is self:
            message = f"the process of model {quote(self._name)} ended"
            stream.end(ModelFailure(message, reason=Reason.CRASHED))

    def _deadline(self, deadline: float) -> float:
        """A stream's time starts afresh with each response, so its calls' time does too."""
        version = self._version
        if deadline == math.inf:  # No request is behind the call.
            return monotonic() + (
                version.timeout_s if version.is_started else version.load_timeout_s
            )
        if version.is_started and version.description.streams:
            return max(deadline, monotonic() + version.timeout_s)
        return deadline

    async def infer(self, address: Address, request: Request) -> Tensors:
        request.deadline = self._deadline(request.deadline)
        with self._pause_watchdog(request.deadline):
            return await self._engine.nested_calls.infer(self._name, address, request)

    async def describe(self, address: Address) -> Description:
        """Waits for a model that is loading."""
        deadline = monotonic() + self._version.load_timeout_s
        return await self._engine.nested_calls.describe(self._name, address, deadline)

    async def open_stream(
        self, address: Address, request: Request, is_bounded: bool = False
    ) -> int:
        """Unbounded unless asked, as a caller with two streams may read the second one first."""
        request.deadline = self._deadline(request.deadline)
        calls = self._engine.nested_calls
        stream = await calls.open_stream(self._name, address, request, is_bounded)
        self._reading[handle := next(self._handles)] = stream, address, request.deadline
        return handle

    async def next_response(self, handle: int) -> list[Outcome]:
        """One, or none after the last."""
        if handle not in self._reading:
            return []
        stream, address, deadline = self._reading[handle]
        deadline = self._deadline(deadline)
        try:
            with self._pause_watchdog(deadline):
                async with self._engine.nested_calls.waiting(self._name, address, deadline):
                    outcome = await stream.get()
        except Fault as fault:
            self.close_stream(handle)
            return [fault]
        if outcome is None:
            self.close_stream(handle)
            return []
        return [outcome]

    def close_stream(self, handle: int) -> None:
        if handle in self._reading:
            self._reading.pop(handle)[0].close()

    async def respond(self, call_id: int, outcomes: list[Outcome], is_last: bool) -> bool:
        """False once the caller has left. A warm-up has no caller, and never leaves."""
        stream = self._version.streams.get(call_id)
        if stream is None:
            return not call_id
        with self._pause_watchdog():
            if is_last:
                stream.end(*outcomes)
            return is_last or await stream.put(outcomes)

    def is_cancelled(self, call_id: int) -> bool:
        if self._version.description.streams:
            return call_id not in self._version.streams
        return any(
            job.request.call_id == call_id and job.future.cancelled() for job in self.running
        )

    def is_ready(self, address: Address) -> bool:
        return self._engine.is_model_ready(address)

    async def load_model(self, name: str) -> None:
        await self._engine.control.load_model(self._another(name))

    async def unload_model(self, name: str, with_steps: bool) -> None:
        await self._engine.control.unload_model(self._another(name), with_steps)

    def _another(self, name: str) -> str:
        if name == self._name:
            raise ModelFailure("a model that loads or unloads itself would wait for itself")
        return name

    def measure(
        self,
        name: str,
        kind: metrics.Kind,
        description: str,
        labels: dict[str, str],
        bounds: tuple[float, ...],
        change: metrics.Change,
        value: float,
    ) -> None:
        series = metrics.Series(name, kind, tuple(labels), description, bounds)
        metrics.record(self._engine.custom_metrics, series, tuple(labels.values()), change, value)
