"""`execution = "inline"`: calls run on the event loop, for models that take microseconds.

Loading and unloading may be slow, so they go to a thread, unless the model is async: what it
makes in `load` then has to belong to the loop that runs `predict`.
"""

import asyncio
import contextlib
import contextvars
import math
from collections.abc import Callable, Coroutine
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from tensorgate.engine.instances.base import Instance
from tensorgate.engine.instances.overlap import CallTasks, Dispatcher
from tensorgate.engine.instances.runner import Driver, ModelRunner
from tensorgate.engine.queue import Job
from tensorgate.runtimes.faults import as_load_failure
from tensorgate.util.aio import in_background

T = TypeVar("T")

_LONGEST_TURN_S = 0.002


class InlineInstance(Instance):
    """An instance whose calls run on the server's event loop."""

    _is_async = False

    def _launch(self) -> None:
        self._task = asyncio.create_task(self._live())

    async def _live(self) -> None:
        owner, failure = self._owner, None
        server = self.services.client(may_block=False)
        self.services.load_turn.enter()
        try:
            model = await _on_a_thread(lambda: ModelRunner(self._setup, server))
            try:
                self._is_async = model.is_async
                self._started.set_result(await _run_slow_step(model, model.start()))
                dispatcher = self.services.dispatcher
                await (_run_overlapping(model, dispatcher) if dispatcher else self._serve(model))
            finally:
                await _run_slow_step(model, model.close())
        except Exception as error:
            failure = as_load_failure(error, owner.spec.location)
            await asyncio.sleep(0)  # The task holds the error, and so the model, until it yields.
        finally:
            self._end(failure)

    async def _serve(self, model: ModelRunner) -> None:
        woken = asyncio.Event()
        turn_began = monotonic()
        while (taken := self._owner.queue.take(woken.set, self._index)) is not None:
            if isinstance(taken, float):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(None if taken == math.inf else taken):
                        await woken.wait()
                woken.clear()
                turn_began = monotonic()
                continue
            self.busy_since = monotonic()
            await self._answer(model, taken)
            self.busy_since = None
            if monotonic() - turn_began > _LONGEST_TURN_S:  # Let replies and probes through.
                await asyncio.sleep(0)
                turn_began = monotonic()

    async def _answer(self, model: ModelRunner, jobs: list[Job]) -> None:
        started_at = monotonic()
        self.services.begin(jobs)
        outcomes = await model.run([job.request for job in jobs])
        self.services.running = []
        self._finish(jobs, outcomes, started_at)

    def abort(self) -> None:
        super().abort()
        if self._is_async and (self.busy_since is not None or not self._started.done()):
            self._task.cancel()


async def _run_overlapping(model: ModelRunner, dispatcher: Dispatcher) -> None:
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    tasks = CallTasks(model.name, model.run, loop, context, dispatcher.end)
    while order := await dispatcher.next_order():
        tasks.follow(order)
        del order  # Not to be held while the next one is awaited.


async def _run_slow_step(model: ModelRunner, work: Coroutine[Any, Any, T]) -> T:
    return await (work if model.is_async else _on_a_thread(lambda: Driver(model).run(work)))


async def _on_a_thread(work: Callable[[], T]) -> T:
    return await in_background(partial(contextvars.copy_context().run, work))
