"""Writes log lines from a thread of its own, so that a slow reader holds up nobody else."""

import os
import select
import stat
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

_MAX_QUEUED_BYTES = 4 << 20
_PAUSE_S = 0.02
_FORK_WAIT_S = 0.2


def write_all(descriptor: int, data: bytes) -> bool:
    """Block until `data` is written. False if the file is closed or full."""
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            time.sleep(_PAUSE_S)
        except OSError:
            return False
    return True


class LogWriter:
    """A bounded queue of lines, and the thread that writes them. Any thread may add a line.

    Lines that do not fit, or cannot be written, are counted. Once writing works again,
    `describe_loss` turns the count into a line.
    """

    def __init__(self, descriptor: int, describe_loss: Callable[[int], bytes]) -> None:
        self._descriptor = descriptor
        self._describe_loss = describe_loss
        self._is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        self._reset(is_fork=False)
        os.register_at_fork(after_in_child=lambda: self._reset(is_fork=True))

    def _reset(self, is_fork: bool) -> None:
        self._is_fork = is_fork
        self._queue: SimpleQueue[bytes | threading.Event] = SimpleQueue()
        self._lock = threading.RLock()  # A signal handler or a finalizer may log while it is held.
        self._queued_bytes = self._dropped = 0
        self._has_thread = False

    def write(self, line: bytes) -> None:
        """Like `enqueue`, but sooner where that is safe, so that a crash does not lose the line."""
        if self._is_file:  # A file has no reader to wait for.
            self._write_lines([line])
            return
        was_empty = not self._queued_bytes
        self.enqueue(line)
        if self._is_fork and was_empty:  # A fork ends with os._exit, and nothing flushes it.
            self.flush(_FORK_WAIT_S)

    def enqueue(self, line: bytes) -> None:
        with self._lock:
            if self._queued_bytes + len(line) > _MAX_QUEUED_BYTES:
                self._dropped += 1
                return
            self._queued_bytes += len(line)
            self._queue.put(line)
            if not self._has_thread:
                try:
                    threading.Thread(target=self._run, name="tensorgate-log", daemon=True).start()
                except RuntimeError:  # No thread is to be had now. The next line tries again.
                    return
                self._has_thread = True

    def flush(self, timeout_s: float) -> None:
        """Wait until the lines so far are written, or the time is up."""
        if self._queued_bytes:
            self._queue.put(written := threading.Event())
            written.wait(timeout_s)

    def _run(self) -> None:
        while True:
            items = [self._queue.get()]
            items += [self._queue.get() for _ in range(self._queue.qsize())]
            lines = [item for item in items if isinstance(item, bytes)]
            self._write_lines(lines)
            with self._lock:
                self._queued_bytes -= sum(map(len, lines))
            flushes = [item for item in items if isinstance(item, threading.Event)]
            for written in flushes:
                written.set()
            if not flushes:
                time.sleep(_PAUSE_S)  # Lines gather meanwhile, and then share system calls.

    def _write_lines(self, lines: list[bytes]) -> None:
        # A pipe keeps a write of up to PIPE_BUF bytes apart from those of other processes.
        batches: list[list[bytes]] = []
        room = 0
        for line in lines:
            if len(line) > room:
                batches.append([])
                room = select.PIPE_BUF
            batches[-1].append(line)
            room -= len(line)
        lost = sum(len(x) for x in batches if not write_all(self._descriptor, b"".join(x)))
        with self._lock:
            lost, self._dropped = lost + self._dropped, 0
        if lost and not write_all(self._descriptor, self._describe_loss(lost)):
            with self._lock:
                self._dropped += lost
