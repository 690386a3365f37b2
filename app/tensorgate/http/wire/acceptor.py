"""Spreads connections evenly over the workers.

Left to the kernel, the worker that wakes first takes a whole burst, and a client's pool then keeps
one worker busy for as long as it lives. So each worker posts its number of connections in memory
that all of them share, and leaves a new one, for a moment, to a worker that has fewer.
"""

import asyncio
import contextlib
import logging
import math
import mmap
import os
import socket
from collections.abc import Awaitable, Callable, Sized
from time import monotonic

from tensorgate.util.aio import Tasks

log = logging.getLogger("tensorgate")

_POST_EVERY_S = 0.1
_FRESH_FOR_S = 0.25  # A worker that is stuck, draining or dead stops posting.
_GIVE_WAY_S = 0.005
_WARN_EVERY_S = 60.0


class ConnectionCounts:
    """For each worker, its number of connections and when it said so."""

    def __init__(self, descriptor: int, workers: int, place: int) -> None:
        os.ftruncate(descriptor, 16 * workers)
        values = memoryview(mmap.mmap(descriptor, 16 * workers)).cast("d")
        os.close(descriptor)
        self._counts, self._times, self._place = values[:workers], values[workers:], place

    def post(self, count: int) -> None:
        self._counts[self._place], self._times[self._place] = count, monotonic()

    def fewer_than(self, count: int) -> list[float]:
        lately = monotonic() - _FRESH_FOR_S
        posts = zip(self._counts, self._times, strict=True)
        return [theirs for theirs, time in posts if time > lately and theirs < count]


class Acceptor:
    def __init__(
        self,
        listener: socket.socket,
        counts: ConnectionCounts,
        connections: Sized,
        adopt: Callable[[socket.socket], Awaitable[object]],
    ) -> None:
        self._listener = listener
        self._shared_counts = counts
        self._connections = connections
        self._adopt = adopt
        self._loop = asyncio.get_running_loop()
        self._tasks = Tasks()
        self._opening = 0
        self._warned_at = -math.inf
        self._awaited: list[float] = []
        """The lower counts of other workers. While these change, those workers are accepting."""
        self._awaited_since = 0.0
        listener.setblocking(False)
        self._tick()

    def close(self) -> None:
        self._next_tick.cancel()
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()

    def _tick(self) -> None:
        self._post()
        self._loop.add_reader(self._listener.fileno(), self._on_caller)
        self._next_tick = self._loop.call_later(_POST_EVERY_S, self._tick)

    def _post(self) -> int:
        self._shared_counts.post(count := len(self._connections) + self._opening)
        return count

    def _on_caller(self) -> None:
        """The loop calls this at each of its turns until some worker has accepted."""
        if self._gives_way():
            os.sched_yield()
            return
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:  # No descriptor is left, say. The next tick tries again.
            if monotonic() - self._warned_at > _WARN_EVERY_S:
                self._warned_at = monotonic()
                log.warning("cannot accept a connection: %s", error)
            self._loop.remove_reader(self._listener.fileno())
            return
        self._opening += 1
        self._post()
        self._tasks.start(self._open(connection))

    def _gives_way(self) -> bool:
        if (others := self._shared_counts.fewer_than(self._post())) != self._awaited:
            self._awaited, self._awaited_since = others, monotonic()
        return bool(others) and monotonic() - self._awaited_since < _GIVE_WAY_S

    async def _open(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):  # Such as a failed TLS handshake.
            await self._adopt(connection)
        self._opening -= 1
