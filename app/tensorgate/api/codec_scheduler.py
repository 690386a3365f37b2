"""Decides where and when decoding and encoding run, so that probes and small requests get turns.

Large work goes to one thread, because parsing takes several times a body's size in memory. Other
work runs on the event loop, which is cheaper. Whenever that has used up its share of time, the rest
of it waits in line while the loop attends to its sockets.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import monotonic
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

SMALL_WORK = 4 << 10
"""Work on up to this many bytes never waits, and is not counted."""

LARGE_WORK = 4 << 20
"""Work on this many bytes or more goes to the thread."""

_SHARE_S = 0.25
_FREE_TURNS = 64  # Turns of the loop: enough to accept a few connections, and to answer them.


class CodecScheduler:
    """One worker's codec work. A `size` is that of a body, or about that of a reply."""

    def __init__(self) -> None:
        self._spent_s = 0.0
        self._line = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1, "codec")

    def may_run_now(self, size: int) -> bool:
        """If so, the caller runs the work itself and then calls `count`."""
        return size < LARGE_WORK and self._spent_s < _SHARE_S and not self._line.locked()

    def count(self, started_at: float) -> None:
        self._spent_s += monotonic() - started_at

    async def run(self, size: int, work: Callable[[*Ts], T], *arguments: *Ts) -> T:
        if size <= SMALL_WORK:
            return work(*arguments)
        if size >= LARGE_WORK:
            # The pool keeps cancelled work in its queue, and must not keep the body with it.
            jobs: list[Callable[[], T]] = [partial(work, *arguments)]
            try:
                return await asyncio.wrap_future(self._thread.submit(lambda: jobs.pop()()))
            finally:
                jobs.clear()
        async with self._line:
            if self._spent_s >= _SHARE_S:
                for _ in range(_FREE_TURNS):
                    await asyncio.sleep(0)
                self._spent_s = 0
            started_at = monotonic()
            try:
                return work(*arguments)
            finally:
                self.count(started_at)

    def close(self) -> None:
        """The event loop is about to end, and a lock belongs to the loop that first waits on it."""
        self._line = asyncio.Lock()
