"""Messages between a parent and its child: a pickle, and the large buffers that it refers to.

Writable buffers go through shared memory where they fit, as a socket takes them a few pages at a
time. Read-only ones hold further pickles. They take the socket, so that their message counts as
long, and no event loop unpacks it.

One thread at a time uses each end. An event loop gives it a socket that does not block, and uses
`try_send` and `read_ahead`.
"""

import contextlib
import pickle
import select
import socket
import struct
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeAlias

import numpy as np

from tensorgate.ipc.buffers import SharedBuffers

_SIZES = struct.Struct("=QQQ")  # all that is on the socket; the pickle; the positions
_POSITION = struct.Struct("=Qq")  # a buffer's size, or 0 to free it; its offset in shared memory
_ON_THE_SOCKET = -1
_READ_AHEAD = 64 << 10
_LONGEST_AHEAD = 256 << 10
_CHECK_EVERY_MS = 50

Deadline: TypeAlias = Callable[[], float]
Parts: TypeAlias = list[bytes | memoryview]


class TensorPipe:
    """One end of the connection between a parent and its child.

    Raises EOFError or OSError if the other side is gone, and TimeoutError past the deadline.
    """

    def __init__(self, connection: socket.socket, buffers: SharedBuffers | None = None) -> None:
        self.deadline: Deadline | None = None
        self.buffers = buffers
        self._socket = connection
        self._unread = b""
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(connection, select.POLLIN)
        self._writable.register(connection, select.POLLOUT)

    def send(self, message: object) -> None:
        if rest := self.try_send(message):
            self.write(rest)

    def try_send(self, message: object) -> Parts:
        """Send what the socket takes at once. Returns the rest, which must go to `write`."""
        large: list[pickle.PickleBuffer] = []
        head = pickle.dumps(message, 5, buffer_callback=large.append)
        if large or (self.buffers and self.buffers.received):
            data, *rest = self._with_buffers(head, large)
        else:
            data, rest = _SIZES.pack(_SIZES.size + len(head), len(head), 0) + head, []
        try:
            count = self._socket.send(data)
        except BlockingIOError:
            count = 0
        return rest if count == len(data) else [memoryview(data)[count:], *rest]

    def _with_buffers(self, head: bytes, large: list[pickle.PickleBuffer]) -> Parts:
        buffers, streamed = self.buffers, []
        positions = [_POSITION.pack(0, x) for x in buffers.take_unused()] if buffers else []
        for data in map(pickle.PickleBuffer.raw, large):
            offset = buffers.put(data) if buffers and data and not data.readonly else None
            if offset is None:
                offset = _ON_THE_SOCKET
                streamed.append(data)
            positions.append(_POSITION.pack(len(data), offset))
        tail = b"".join(positions)
        size = sum(map(len, streamed), _SIZES.size + len(head) + len(tail))
        return [b"".join((_SIZES.pack(size, len(head), len(tail)), head, tail)), *streamed]

    def write(self, parts: Parts) -> None:
        for part in parts:
            data = memoryview(part)
            while data:
                self._wait_until(self._writable)
                with contextlib.suppress(BlockingIOError):
                    data = data[self._socket.send(data) :]

    def read_ahead(self) -> None:
        """Only when the socket is readable."""
        if not (data := self._socket.recv(_READ_AHEAD)):
            raise EOFError
        self._unread += data

    def has_message(self) -> bool:
        """Whether `receive` would return without a wait."""
        unread = self._unread
        return len(unread) >= _SIZES.size and len(unread) >= _SIZES.unpack_from(unread)[0]

    def has_long_message(self) -> bool:
        """Whether one has begun to arrive that is too long to gather with `read_ahead`."""
        unread = self._unread
        return len(unread) >= _SIZES.size and _SIZES.unpack_from(unread)[0] > _LONGEST_AHEAD

    def receive(self) -> Any:
        while len(self._unread) < _SIZES.size:
            # Not a blocking read, which would also wake when the other side reads from us.
            self._wait_until(self._readable)
            self.read_ahead()
        size, head_size, tail_size = _SIZES.unpack_from(data := self._unread)
        if size == len(data) and not tail_size:
            self._unread = b""
            return pickle.loads(data[_SIZES.size :])
        self._unread = data[_SIZES.size :]
        head, found = self._read(head_size), []
        for size, offset in _POSITION.iter_unpack(self._read(tail_size)):
            if offset == _ON_THE_SOCKET or not self.buffers:
                found.append(self._read_into_new(size))
            elif size:
                found.append(self.buffers.get(offset, size))
            else:
                self.buffers.free(offset)
        return pickle.loads(head, buffers=found)

    def _read(self, size: int) -> bytes | memoryview:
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
            self._wait_until(self._readable)
            if not (count := self._socket.recv_into(unfilled)):
                raise EOFError
            unfilled = unfilled[count:]
        return view

    def _wait_until(self, ready: "select.poll") -> None:
        while not ready.poll(None if self.deadline is None else _CHECK_EVERY_MS):
            if self.deadline and monotonic() >= self.deadline():
                raise TimeoutError
