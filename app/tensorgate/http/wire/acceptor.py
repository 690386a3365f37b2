"""Accepts connections, up to a limit and evenly over the workers. The event loop owns it.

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
import resource
import socket
from collections import deque
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Protocol

from tensorgate.http.wire.shared import SharedState
from tensorgate.telemetry.logs import RateLimiter, fields

log = logging.getLogger("tensorgate")

_TICK_S = 0.1
_FRESH_FOR_S = 0.25  # A worker that is stuck, draining or dead stops posting.
_GIVE_WAY_S = 0.005
_ACCEPTS_PER_TURN = 64
_IDLE_TICKS = 3  # Not seconds: while the loop is blocked, a request may be waiting unread.
_OPEN_FILES = 1 << 16  # Hard limits go up to a billion, and some programs loop over them all.


def connection_limit(max_connections: int | None) -> int:
    """Raise the limit on open files, and return how many of them may be connections."""
    files, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(_OPEN_FILES, 2 * (max_connections or 0))
    if files == resource.RLIM_INFINITY:
        files = wanted
    wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if wanted > files:
        with contextlib.suppress(OSError, ValueError):  # macOS has a lower limit of its own.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            files = wanted
    reserve = min(files // 2, max(128, files // 4))  # For loads, key files and child processes.
    allowed = files - reserve
    if max_connections and max_connections > allowed:
        log.warning(
            "max_connections is %d, but the limit of %d open files allows only %d; "
            "raise that limit (ulimit -n)",
            *(max_connections, files, allowed),
        )
    return min(max_connections or allowed, allowed)


class ConnectionCounts:
    """Shared memory with each worker's number of connections, and when it posted that."""

    def __init__(self, descriptor: int, workers: int, index: int) -> None:
        os.ftruncate(descriptor, 16 * workers)
        values = memoryview(mmap.mmap(descriptor, 16 * workers)).cast("d")
        os.close(descriptor)
        self._counts, self._times, self._index = values[:workers], values[workers:], index

    def post(self, count: int) -> None:
        self._counts[self._index], self._times[self._index] = count, monotonic()

    def fewer_than(self, count: int) -> list[float]:
        lately = monotonic() - _FRESH_FOR_S
        posts = zip(self._counts, self._times, strict=True)
        return [theirs for theirs, time in posts if time > lately and theirs < count]


class Accepted(Protocol):
    """What the acceptor uses of a connection."""

    async def run(self) -> None: ...

    def idle_since(self) -> float | None: ...

    def close(self) -> None: ...


class Acceptor:
    """Accepts from a worker's listeners, each with its own way to make a connection.

    At the limit, a caller waits in the listener's backlog while the connection that has been idle
    longest is closed. If none is idle, connections close after their next replies.
    """

    def __init__(
        self,
        listeners: Mapping[socket.socket, Callable[[socket.socket], Accepted]],
        limit: int,
        shared: SharedState,
        counts: ConnectionCounts | None,
    ) -> None:
        self.connections: set[Accepted] = set()
        self.tasks: set[asyncio.Task[None]] = set()
        self._listeners = listeners
        self._limit = limit
        self._shared = shared
        self._counts = counts
        self._loop = asyncio.get_running_loop()
        self._paused = set(listeners)
        self._ticks = deque([monotonic()], _IDLE_TICKS + 1)
        self._idle: list[Accepted] | None = None
        """The connections to close at the limit, longest idle last. Found once for each tick."""
        self._warnings = RateLimiter()
        self._awaited: list[float] = []
        """The lower counts of other workers. While these change, those workers are accepting."""
        self._awaited_since = 0.0
        for listener in listeners:
            listener.setblocking(False)
        self._tick()

    def close(self) -> None:
        self._next_tick.cancel()
        self._paused.clear()
        for listener in self._listeners:
            self._loop.remove_reader(listener.fileno())
            listener.close()
        self._counts = None

    def _tick(self) -> None:
        self._ticks.append(monotonic())
        self._idle = None
        self._resume()
        self._next_tick = self._loop.call_later(_TICK_S, self._tick)

    def _resume(self) -> None:
        if self._counts:
            self._counts.post(len(self.connections))
        self._shared.has_room = True
        while self._paused:
            listener = self._paused.pop()
            self._loop.add_reader(listener.fileno(), self._on_caller, listener)

    def _on_caller(self, listener: socket.socket) -> None:
        """The loop calls this at each of its turns until some worker has accepted."""
        for _ in range(max(1, min(_ACCEPTS_PER_TURN, self._limit - len(self.connections)))):
            if self._counts and self._gives_way(self._counts):
                os.sched_yield()
                return
            if len(self.connections) >= self._limit:
                reason = f"this worker has its limit of {self._limit} connections (max_connections)"
                self._make_room(listener, reason)
                return
            try:
                accepted, _ = listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:  # No descriptor is left, for example.
                self._make_room(listener, f"cannot accept a connection: {error}")
                return
            self._start(self._listeners[listener](accepted))

    def _gives_way(self, counts: ConnectionCounts) -> bool:
        if (others := counts.fewer_than(len(self.connections))) != self._awaited:
            self._awaited, self._awaited_since = others, monotonic()
        return bool(others) and monotonic() - self._awaited_since < _GIVE_WAY_S

    def _start(self, connection: Accepted) -> None:
        def on_end(task: asyncio.Task[None]) -> None:
            self.tasks.remove(task)
            self.connections.remove(connection)
            self._resume()
            if not task.cancelled() and (error := task.exception()):
                log.error("a connection failed", exc_info=error)
                connection.close()

        self.connections.add(connection)
        self.tasks.add(task := self._loop.create_task(connection.run()))
        task.add_done_callback(on_end)
        if self._counts:
            self._counts.post(len(self.connections))

    def _make_room(self, listener: socket.socket, reason: str) -> None:
        """Accepting resumes when a connection has ended, or at the next tick."""
        if (note := self._warnings.allow(reason)) is not None:
            message = "%s; new callers wait while idle connections are closed"
            log.warning(message, reason, extra=fields(**note))
        self._loop.remove_reader(listener.fileno())
        self._paused.add(listener)
        if self._idle is None:
            self._idle = sorted(self.connections, key=_idle_since, reverse=True)
        while self._idle:
            connection = self._idle.pop()
            if connection in self.connections and _idle_since(connection) < self._ticks[0]:
                connection.close()
                return
        self._shared.has_room = False


def _idle_since(connection: Accepted) -> float:
    return connection.idle_since() or math.inf
