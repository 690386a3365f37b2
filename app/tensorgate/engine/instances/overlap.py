"""Several calls under way in one async instance, for every kind of execution.

A `Dispatcher`, on the server's event loop, takes jobs while there is room and gives orders to start
and to cancel calls. `CallTasks`, on the model's event loop, follows them with a task for each call.
"""

import asyncio
import contextlib
import contextvars
import math
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any, TypeAlias

from tensorgate.contract import Outcome, Request
from tensorgate.engine.queue import Job, JobQueue
from tensorgate.errors import Fault, Unavailable
from tensorgate.runtimes.faults import as_call_fault
from tensorgate.runtimes.server_client import Order

Finish: TypeAlias = Callable[[list[Job], list[Outcome], float], None]
Run: TypeAlias = Callable[[Sequence[Request]], Coroutine[Any, Any, list[Outcome]]]

_CANCEL_ARRIVES_S = 1.0


@dataclass(slots=True)
class _Call:
    jobs: list[Job]
    started_at: float


class Dispatcher:
    """The server's side of an instance whose calls overlap. The server's event loop owns it."""

    def __init__(self, queue: JobQueue, index: int, limit: int, finish: Finish) -> None:
        self.has_drained = False
        self.cancelled_since: float | None = None
        """The oldest cancellation that the model has not obeyed yet. Any thread may read it.

        The API cancels every call that runs out of time, so only such a call can be stuck.
        """

        self._queue, self._index, self._limit, self._finish = queue, index, limit, finish
        self._calls: dict[int, _Call] = {}
        self._cancelled_at: dict[int, float] = {}
        self._to_cancel: deque[int] = deque()
        self._changed = asyncio.Event()

    async def next_order(self) -> Order | None:
        """None once the queue has closed and the last call has ended."""
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        taken: list[Job] | float | None = None
        try:
            while not self._to_cancel:
                has_room = len(self._calls) < self._limit
                taken = self._queue.take(self._wake, self._index) if has_room else math.inf
                if isinstance(taken, list):
                    return self._start(taken)
                if taken is None and not self._calls:
                    self.has_drained = True
                    return None
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(None if taken == math.inf else taken):
                        await self._changed.wait()
                self._changed.clear()
            return Order(self._to_cancel.popleft(), [])
        finally:
            if not isinstance(taken, list):
                self._queue.leave(self._wake)

    def _wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            if threading.get_ident() == self._thread:
                self._changed.set()
            else:
                self._loop.call_soon_threadsafe(self._changed.set)

    def _start(self, jobs: list[Job]) -> Order:
        call_id = jobs[0].request.call_id
        self._calls[call_id] = _Call(jobs, monotonic())
        for job in jobs:
            job.future.add_done_callback(partial(self._cancel_if_unwanted, call_id))
        return Order(call_id, [job.request for job in jobs])

    def _cancel_if_unwanted(self, call_id: int, _: object) -> None:
        """A batch goes on while any of its callers is waiting."""
        if (call := self._calls.get(call_id)) and all(job.future.done() for job in call.jobs):
            self.cancel(call_id)

    def cancel(self, call_id: int) -> bool:
        """True if the order is on its way, and False if the model should have had it by now."""
        if call_id in self._calls and call_id not in self._cancelled_at:
            self._cancelled_at[call_id] = monotonic()
            self.cancelled_since = min(self._cancelled_at.values())
            self._to_cancel.append(call_id)
            self._changed.set()
        return monotonic() < self._cancelled_at.get(call_id, -math.inf) + _CANCEL_ARRIVES_S

    def cancel_all(self) -> None:
        for call_id in self._calls:
            self.cancel(call_id)

    def end(self, call_id: int, outcomes: list[Outcome] | Fault) -> None:
        """A lone fault is for each of the call's jobs."""
        if len(self._calls) == self._limit or self._queue.closed:
            self._changed.set()
        call = self._calls.pop(call_id)
        if self._cancelled_at.pop(call_id, None):
            self.cancelled_since = min(self._cancelled_at.values(), default=None)
        if isinstance(outcomes, Fault):
            outcomes = [outcomes for _ in call.jobs]
        self._finish(call.jobs, outcomes, call.started_at)

    def end_all(self, fault: Fault) -> None:
        for call_id in list(self._calls):
            self.end(call_id, fault)


class CallTasks:
    """The model's side of an instance whose calls overlap. The model's event loop owns it."""

    def __init__(
        self,
        name: str,
        run: Run,
        loop: asyncio.AbstractEventLoop,
        context: contextvars.Context,
        end: Callable[[int, list[Outcome] | Fault], object],
    ) -> None:
        self._name, self._run, self._loop, self._context, self._end = name, run, loop, context, end
        self._tasks: dict[int, asyncio.Task[list[Outcome]]] = {}

    def follow(self, order: Order) -> None:
        if order.requests:
            task = self._loop.create_task(self._run(order.requests), context=self._context.copy())
            task.add_done_callback(partial(self._report, order.call_id))
            self._tasks[order.call_id] = task
        elif order.call_id in self._tasks:
            self._tasks[order.call_id].cancel()

    def _report(self, call_id: int, task: asyncio.Task[list[Outcome]]) -> None:
        del self._tasks[call_id]
        if task.cancelled():
            self._end(call_id, Unavailable("the call was cancelled while it ran"))
        elif error := task.exception():
            self._end(call_id, as_call_fault(error, self._name))
        else:
            self._end(call_id, task.result())
