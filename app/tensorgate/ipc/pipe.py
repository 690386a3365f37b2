"""Blocking messages between an instance and its child: a small pickle, then arrays' raw buffers.

The buffers go through shared memory where they fit, as a socket takes them a few pages at a time.
The sides take turns: each has read all that was sent to it before it sends. So whatever one of
them receives tells it that its own half of that memory is free again.
"""

import math
import mmap
import os
import pickle
import socket
import struct
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeAlias

import numpy as np

from tensorgate.ipc.pickles import dumps

_COUNTS = struct.Struct("=QI")  # the pickle's size; the number of buffers
_POSITION = struct.Struct("=Qq")  # a buffer's size; its offset in the shared memory
_ON_THE_SOCKET = -1
_LONGEST_COPY = 16 << 10  # Smaller arrays travel inside the pickle.
_READ_AHEAD = 64 << 10
_HALF = 8 << 20  # Only the pages that have been used take memory, but those stay.
_CHECK_EVERY = struct.pack("ll", 0, 50_000)  # A timeval. Python's own timeouts cost system calls.

Deadline: TypeAlias = Callable[[], float]


class TensorPipe:
    """One end of the connection between an instance and its child.

    Raises EOFError or OSError if the other side is gone, and TimeoutError past the deadline.
    """

    def __init__(self, connection: socket.socket, is_parent: bool) -> None:
        self.deadline: Deadline = lambda: math.inf
        self._socket = connection
        self._is_parent = is_parent
        self._unread = b""
        self._ours = self._theirs = memoryview(b"")
        self._used = 0
        if is_parent:
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                connection.setsockopt(socket.SOL_SOCKET, option, _CHECK_EVERY)

    def share(self, descriptor: int) -> None:
        """Both sides call this with the same `memory_file`."""
        os.ftruncate(descriptor, 2 * _HALF)
        memory = memoryview(mmap.mmap(descriptor, 2 * _HALF))
        halves = memory[:_HALF], memory[_HALF:]
        self._ours, self._theirs = halves if self._is_parent else halves[::-1]

    def send(self, message: object) -> None:
        positions: list[bytes] = []
        streamed: list[memoryview] = []

        def keep_inside(buffer: pickle.PickleBuffer) -> bool:
            data = buffer.raw()
            if (size := len(data)) <= _LONGEST_COPY:
                return True
            if self._used + size <= len(self._ours):
                self._ours[self._used : self._used + size] = data
                positions.append(_POSITION.pack(size, self._used))
                self._used += size
            else:
                positions.append(_POSITION.pack(size, _ON_THE_SOCKET))
                streamed.append(data)
            return False

        head = dumps(message, keep_inside)
        self._write(b"".join((_COUNTS.pack(len(head), len(positions)), head, *positions)))
        for data in streamed:
            self._write(data)

    def receive(self) -> Any:
        head_size, count = _COUNTS.unpack(self._read(_COUNTS.size))
        head = self._read(head_size)
        self._used = 0
        if not count:
            return pickle.loads(head)
        buffers = [
            self._read_into_new(size)
            if offset == _ON_THE_SOCKET
            # A copy, because whoever gets the array may keep it.
            else np.array(self._theirs[offset : offset + size]).data
            for size, offset in _POSITION.iter_unpack(self._read(count * _POSITION.size))
        ]
        return pickle.loads(head, buffers=buffers)

    def close(self) -> None:
        self._socket.close()
        self._ours = self._theirs = memoryview(b"")

    def _write(self, data: bytes | memoryview) -> None:
        while (count := self._before_deadline(self._socket.send, data)) < len(data):
            data = memoryview(data)[count:]

    def _read(self, size: int) -> bytes | memoryview:
        if not self._unread:
            self._unread = self._before_deadline(self._socket.recv, _READ_AHEAD)
        if len(self._unread) < size:
            return self._read_into_new(size)
        data, self._unread = self._unread[:size], self._unread[size:]
        return data

    def _read_into_new(self, size: int) -> memoryview:
        view = np.empty(size, np.uint8).data
        start, self._unread = self._unread[:size], self._unread[size:]
        view[: len(start)] = start
        unfilled = view[len(start) :]
        while unfilled:
            if not (count := self._before_deadline(self._socket.recv_into, unfilled)):
                raise EOFError
            unfilled = unfilled[count:]
        return view

    def _before_deadline(self, operation: Callable[[Any], Any], argument: object) -> Any:
        while True:
            try:
                return operation(argument)
            except BlockingIOError:
                if monotonic() >= self.deadline():
                    raise TimeoutError from None
