"""Blocking messages between an instance and its child: a small pickle, then arrays' raw buffers."""

import pickle
import socket
import struct
from time import monotonic
from typing import Any

import numpy as np

_COUNTS = struct.Struct("=QI")  # the pickle's size; the number of buffers
_LONGEST_COPY = 16 << 10  # Smaller arrays travel inside the pickle, which saves system calls.


class Channel:
    """Raises EOFError or OSError if the other side is gone, and TimeoutError past `deadline`."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection

    def send(self, message: object, deadline: float | None = None) -> None:
        buffers: list[memoryview] = []

        def keep_inside(buffer: pickle.PickleBuffer) -> bool:
            if small := memoryview(buffer).nbytes <= _LONGEST_COPY:
                return small
            buffers.append(buffer.raw())
            return False

        head = pickle.dumps(message, protocol=5, buffer_callback=keep_inside)
        sizes = struct.pack(f"={len(buffers)}Q", *map(len, buffers))
        self._limit(deadline)
        self._socket.sendall(b"".join((_COUNTS.pack(len(head), len(buffers)), sizes, head)))
        for buffer in buffers:
            self._socket.sendall(buffer)

    def receive(self, deadline: float | None = None) -> Any:
        self._limit(deadline)
        head_size, count = _COUNTS.unpack(self._read(_COUNTS.size))
        head = self._read(8 * count + head_size)
        buffers = [self._read(size) for size in struct.unpack_from(f"={count}Q", head)]
        return pickle.loads(head[8 * count :], buffers=buffers)

    def has_news(self, deadline: float) -> bool:
        """Wait for the start of a message, or for the other side's end."""
        self._limit(deadline)
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except TimeoutError:
            return False
        return True

    def close(self) -> None:
        self._socket.close()

    def _limit(self, deadline: float | None) -> None:
        if deadline is not None:
            self._socket.settimeout(max(deadline - monotonic(), 1e-3))

    def _read(self, size: int) -> memoryview:
        unfilled = view = np.empty(size, np.uint8).data
        while unfilled:
            if not (count := self._socket.recv_into(unfilled)):
                raise EOFError
            unfilled = unfilled[count:]
        return view
