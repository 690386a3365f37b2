"""Background work for an event loop: tasks, and blocking calls on threads."""

import asyncio
import functools
import logging
import os
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

log = logging.getLogger("tensorgate")


class Tasks:
    """Background tasks that are kept alive, never fail unseen, and end with their owner."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, Any]) -> None:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finish)

    def _finish(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("a background task failed", exc_info=error)

    async def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)


T = TypeVar("T")


async def in_background(work: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but neither the loop's end nor the process's waits for it."""
    return await _run_with(_start_thread, work)


async def on_lasting_thread(work: Callable[[], T]) -> T:
    """For starting a child, which is killed when the thread that started it ends."""
    return await _run_with(_lasting_queue(os.getpid()).put, work)


async def _run_with(start: Callable[[Callable[[], None]], None], work: Callable[[], T]) -> T:
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    start(run)
    return await asyncio.wrap_future(outcome)


def _start_thread(run: Callable[[], None]) -> None:
    threading.Thread(target=run, name="tensorgate-background", daemon=True).start()


@functools.cache
def _lasting_queue(pid: int) -> queue.SimpleQueue[Callable[[], None]]:
    """One for each process, as a fork has none of its parent's threads."""
    waiting = queue.SimpleQueue[Callable[[], None]]()

    def run_all() -> None:
        while True:
            waiting.get()()

    _start_thread(run_all)
    return waiting
