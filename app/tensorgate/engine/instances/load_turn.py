"""Models in one process load one at a time.

Libraries such as transformers change global state while they load, and two loads at once give a
model that answers nonsense. One process may run several servers, each on its own event loop, so
the waiting line has a lock. A `LoadTurn` belongs to its server's loop, but any thread may end it.
"""

import asyncio
import contextlib
import logging
import threading
from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from functools import partial
from time import monotonic

log = logging.getLogger("tensorgate")

_CHECK_EVERY_S = 1.0
_GRACE_S = 1.0  # A load that has run out of time is normally ended by its own instance.
_LONGEST_TURN_S = 600.0  # Triton's command and `tensorgate.load` give a load a whole day.

_lock = threading.RLock()
_process_line: list["LoadTurn"] = []
_current: ContextVar["LoadTurn | None"] = ContextVar("current_load", default=None)


class LoadTurn:
    """One instance's right to load, and the time that it has left. Waiting uses up no time."""

    def __init__(self, timeout_s: float, is_exclusive: bool) -> None:
        """A load in a process of its own is not `is_exclusive`: it is only timed."""
        self.has_ended = False
        self._left_s = timeout_s
        self._held_since: float | None = None
        self._line = _process_line if is_exclusive else []
        self._inner_line: list[LoadTurn] = []
        self._waits = 0
        self._wakers: list[Callable[[], object]] = []
        # A model may call `tensorgate.load` as it loads. Those loads share its turn.
        if is_exclusive and (outer := _current.get()) and outer._held_since is not None:
            self._line = outer._inner_line

    @property
    def left_s(self) -> float:
        since = self._held_since
        return self._left_s if since is None else self._left_s - (monotonic() - since)

    def enter(self) -> None:
        """Call this on the thread or task that runs the load."""
        _current.set(self)

    async def take(self) -> None:
        """Wait for the loads ahead of this one, and start the clock."""
        woken = asyncio.Event()
        wake = partial(asyncio.get_running_loop().call_soon_threadsafe, woken.set)
        self._wakers.append(wake)
        try:
            while not self._try_to_take():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_CHECK_EVERY_S):
                        await woken.wait()
                woken.clear()
        except asyncio.CancelledError:
            self._leave()
            raise
        finally:
            self._wakers.remove(wake)

    def start_clock(self) -> None:
        self._held_since = self._held_since or monotonic()

    def end(self) -> None:
        self.has_ended = True
        self._leave()

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """While the load waits for the server, which may need another load to answer it."""
        if self.has_ended:
            yield
            return
        self._waits += 1
        self._leave()
        try:
            yield
        finally:
            self._waits -= 1
            await self.take()

    def _try_to_take(self) -> bool:
        with _lock:
            if self.has_ended or self._waits:
                return True
            if self not in self._line:
                self._line.append(self)
            first = self._line[0]
            if first is self:
                self.start_clock()
            elif first._is_hung():  # Its thread cannot be killed, so the others go on beside it.
                log.warning("a load has not ended, so other models now load beside it")
                first.end()
            return first is self

    def _is_hung(self) -> bool:
        held_s = monotonic() - self._held_since if self._held_since else 0
        return self.left_s < -_GRACE_S or held_s > _LONGEST_TURN_S

    def _leave(self) -> None:
        with _lock:
            self._left_s, self._held_since = self.left_s, None
            if self in self._line:
                self._line.remove(self)
            for turn in (self, *self._line[:1]):
                for wake in list(turn._wakers):
                    with contextlib.suppress(RuntimeError):  # Its loop has closed.
                        wake()


def loads_are_under_way() -> bool:
    return bool(_process_line)
