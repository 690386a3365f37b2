"""Chooses the calls to keep, and writes their lines from a thread, so that none waits for a disk.

Each of a recorder's counts is changed by one side only: the event loop, or the thread.
"""

import logging
import random
import threading
import time
from abc import ABC, abstractmethod
from io import BytesIO
from queue import SimpleQueue
from typing import Any, TypeAlias

from tensorgate.api.capture.files import Destination
from tensorgate.telemetry.logs import RateLimiter, fields
from tensorgate.util.aio import in_background
from tensorgate.util.text import counted

log = logging.getLogger("tensorgate")

_MOST_WAITING_BYTES = 64 << 20
_SAMPLE_BYTES = 1024  # About what a sample takes beside its data.
_GATHER_S = 0.05
_LONGEST_FLUSH_S = 5.0
_WORK_S, _REST_S = 0.001, 0.0005


class Sample(ABC):
    """What is kept of one call, until it has become a line."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder
        self.size = _SAMPLE_BYTES
        self.is_whole = True

    def _grow(self, size: int) -> bool:
        """Whether it may keep this many more bytes. If not, it will get no line."""
        self.size += size
        self.is_whole = self.is_whole and self.size <= self._recorder.room
        return self.is_whole

    @abstractmethod
    def write_line(self, out: BytesIO) -> None:
        """Called on the recorder's thread."""


_Queue: TypeAlias = SimpleQueue[tuple[Sample, int] | None]
"""Each sample with the size that it was charged, and None for the end."""


class Recorder:
    """A queue of samples that is bounded in bytes, and the thread that writes them."""

    def __init__(self, destination: Destination, fraction: float) -> None:
        self._destination, self._fraction = destination, fraction
        self._random = random.Random()  # A model may seed the shared one.
        self._warnings = RateLimiter()
        self._queue: _Queue = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._saved = self._refused = self._bytes_in = 0  # The event loop's counts.
        self.written = self._failed = self._bytes_out = self._lines_size = 0  # The thread's.
        self._lines: list[bytes] = []

    def chooses(self) -> bool:
        """Whether the call that is beginning is to be kept."""
        return not self._destination.is_closed and self._random.random() < self._fraction

    @property
    def room(self) -> int:
        return _MOST_WAITING_BYTES - self._bytes_in + self._bytes_out

    @property
    def dropped(self) -> int:
        return self._refused + self._failed

    def save(self, sample: Sample) -> None:
        if not sample.is_whole or sample.size > self.room:
            self._refused += 1
            self._warn("a call is too large to keep, or the writing has fallen behind")
            return
        self._saved += 1
        self._bytes_in += (size := sample.size)
        self._queue.put((sample, size))
        if not self._thread:
            # A daemon, so that a disk that hangs cannot keep the process from ending.
            self._thread = threading.Thread(None, self._run, "recorder", [self._queue], daemon=True)
            self._thread.start()

    async def flush(self) -> None:
        """Give the lines so far a few seconds to be written. The next one starts a new thread."""
        if thread := self._thread:
            self._queue.put(None)
            self._queue, self._thread = SimpleQueue(), None
            await in_background(lambda: thread.join(_LONGEST_FLUSH_S))
        if left := self._saved - self.written - self._failed:
            log.warning(
                "%s did not reach %s in time", counted(left, "line"), self._destination.path
            )

    def _run(self, queue: _Queue) -> None:
        out = _PacedBuffer()
        while item := queue.get():
            self._add_line(*item, out)
            del item  # Or the sample would stay in memory until the next.
            if queue.empty():
                self._write_lines()
                time.sleep(_GATHER_S)  # The next lines then share their system calls.
        self._write_lines()

    def _add_line(self, sample: Sample, size: int, out: BytesIO) -> None:
        try:
            sample.write_line(out)
        except Exception as error:
            self._fail(1, str(error))
        else:
            if self._lines_size + out.tell() > self._destination.chunk_size:
                self._write_lines()
            self._lines.append(out.getvalue())
            self._lines_size += out.tell()
        out.truncate(out.seek(0))
        self._bytes_out += size

    def _write_lines(self) -> None:
        lines, self._lines, self._lines_size = self._lines, [], 0
        try:
            if lines:
                self._destination.append(b"".join(lines))
            self.written += len(lines)
        except OSError as error:
            self._fail(len(lines), error.strerror or str(error))

    def _fail(self, count: int, reason: str) -> None:
        self._failed += count
        self._warn(reason)

    def _warn(self, reason: str) -> None:
        if (note := self._warnings.allow()) is not None:
            path = self._destination.path
            log.warning("lines for %s are being dropped: %s", path, reason, extra=fields(**note))


class _PacedBuffer(BytesIO):
    """A buffer that makes its writer rest after each millisecond of work.

    Otherwise the event loop would wait 5 ms for the GIL after each of its system calls.
    """

    _rest_at = 0.0

    def write(self, data: Any, /) -> int:
        if time.monotonic() > self._rest_at:
            time.sleep(_REST_S)
            self._rest_at = time.monotonic() + _WORK_S
        return super().write(data)
