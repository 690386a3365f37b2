"""Messages between a parent and its child: a pickle, and the raw buffers of its large arrays.

The buffers go through shared memory where they fit, as a socket takes them a few pages at a time.
One thread at a time uses each end. An event loop uses `try_send` and `poll`, which never wait.
"""

import math
import pickle
import select
import socket
import struct
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeAlias

import numpy as np

from tensorgate.ipc.buffers import SharedBuffers
from tensorgate.ipc.pickles import dumps

_SIZES = struct.Struct(
    "=QQQ"
)  # of the whole message on the socket; of its pickle; of its positions
_POSITION = struct.Struct("=Qq")  # a buffer's size, or 0 to free it; its offset in shared memory
_ON_THE_SOCKET = -1
_LONGEST_COPY = 16 << 10  # Smaller arrays travel inside the pickle.
_READ_AHEAD = 64 << 10
_LONGEST_POLLED = 256 << 10
_CHECK_EVERY_MS = 50

Deadline: TypeAlias = Callable[[], float]
Parts: TypeAlias = list[bytes | memoryview]


class TensorPipe:
    """One end of the connection between a parent and its child.

    Raises EOFError or OSError if the other side is gone. With a socket that does not block, a wait
    raises TimeoutError past the deadline.
    """

    def __init__(self, connection: socket.socket, buffers: SharedBuffers | None = None) -> None:
        self.deadline: Deadline = lambda: math.inf
        self.buffers = buffers
        self._socket = connection
        self._unread = b""

    def send(self, message: object) -> None:
        self.write(self._encode(message))

    def try_send(self, message: object) -> Parts:
        """Send what the socket takes at once. Returns the rest, which must go to `write`."""
        parts = self._encode(message)
        if (count := self._socket.send(parts[0])) == len(parts[0]):
            return parts[1:]
        return [memoryview(parts[0])[count:], *parts[1:]]

    def _encode(self, message: object) -> Parts:
        buffers = self.buffers
        positions = [_POSITION.pack(0, x) for x in buffers.take_unused()] if buffers else []
        streamed: list[memoryview] = []

        def keep_inside(buffer: pickle.PickleBuffer) -> bool:
            if len(data := buffer.raw()) <= _LONGEST_COPY:
                return True
            if not buffers or (offset := buffers.put(data)) is None:
                offset = _ON_THE_SOCKET
                streamed.append(data)
            positions.append(_POSITION.pack(len(data), offset))
            return False

        head, tail = dumps(message, keep_inside), b"".join(positions)
        size = sum(map(len, streamed), _SIZES.size + len(head) + len(tail))
        return [b"".join((_SIZES.pack(size, len(head), len(tail)), head, tail)), *streamed]

    def write(self, parts: Parts) -> None:
        for data in parts:
            while (count := self._when_ready(select.POLLOUT, self._socket.send, data)) < len(data):
                data = memoryview(data)[count:]

    def poll(self) -> None:
        """Read what has come, for `has_message` and `has_long_message`."""
        try:
            data = self._socket.recv(_READ_AHEAD)
        except BlockingIOError:
            return
        if not data:
            raise EOFError
        self._unread += data

    def has_message(self) -> bool:
        """Whether `receive` would return without a wait."""
        unread = self._unread
        return len(unread) >= _SIZES.size and len(unread) >= _SIZES.unpack_from(unread)[0]

    def has_long_message(self) -> bool:
        """Whether one has begun to arrive that is too long to gather with `poll`."""
        unread = self._unread
        return len(unread) >= _SIZES.size and _SIZES.unpack_from(unread)[0] > _LONGEST_POLLED

    def receive(self) -> Any:
        _, head_size, tail_size = _SIZES.unpack(self._read(_SIZES.size))
        head = self._read(head_size)
        if not tail_size:
            return pickle.loads(head)
        found = []
        for size, offset in _POSITION.iter_unpack(self._read(tail_size)):
            if offset == _ON_THE_SOCKET or not self.buffers:
                found.append(self._read_into_new(size))
            elif size:
                found.append(self.buffers.get(offset, size))
            else:
                self.buffers.free(offset)
        return pickle.loads(head, buffers=found)

    def _read(self, size: int) -> bytes | memoryview:
        if not self._unread:
            self._unread = self._when_ready(select.POLLIN, self._socket.recv, _READ_AHEAD)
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
            if not (count := self._when_ready(select.POLLIN, self._socket.recv_into, unfilled)):
                raise EOFError
            unfilled = unfilled[count:]
        return view

    def _when_ready(self, event: int, operation: Callable[[Any], Any], argument: object) -> Any:
        while True:
            try:
                return operation(argument)
            except BlockingIOError:
                waiting = select.poll()
                waiting.register(self._socket, event)
                if not waiting.poll(_CHECK_EVERY_MS) and monotonic() >= self.deadline():
                    raise TimeoutError from None
