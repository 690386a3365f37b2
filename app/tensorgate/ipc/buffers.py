"""Large buffers between two processes: copied once into shared memory, and used where they lie.

Each side writes to its own half. The other side owns such a block until it reports that nothing
refers to it any more, so whoever gets an array may keep it, or write to it.
"""

import ctypes
import mmap
import os
import threading
import weakref

import numpy as np

from tensorgate.tensors.datatypes import Array

_HALF = 16 << 20  # Only the pages that have been used take memory, but those stay.
_KEPT_BELOW = 8 << 20  # Blocks past this are copied out, so that kept arrays never fill a half.
_SMALLEST_KEPT = 128 << 10
_MAP_FIXED = 0x10

_in_use = weakref.WeakValueDictionary[int, Array]()
_forking = threading.local()


class SharedBuffers:
    """One side's use of the memory that it shares with the other. Both give the same file."""

    def __init__(self, descriptor: int, is_parent: bool) -> None:
        os.ftruncate(descriptor, 2 * _HALF)
        memory = memoryview(mmap.mmap(descriptor, 2 * _HALF))
        halves = memory[:_HALF], memory[_HALF:]
        self._ours, self._theirs = halves if is_parent else halves[::-1]
        self._sent: dict[int, int] = {}  # Where each block starts, and where the next may start.
        self.received: dict[int, weakref.ref[Array]] = {}

    def put(self, data: memoryview) -> int | None:
        """Copy into the first gap that fits, and return its offset. None if there is no room."""
        start, size = 0, len(data)
        for taken in sorted(self._sent):
            if start + size <= taken:
                break
            start = self._sent[taken]
        if (end := start + size) > _HALF:
            return None
        self._ours[start:end] = data
        self._sent[start] = end + -end % mmap.PAGESIZE
        return start

    def get(self, offset: int, size: int) -> memoryview:
        block = np.frombuffer(self._theirs, np.uint8, size, offset)
        self.received[offset] = weakref.ref(block)
        if size < _SMALLEST_KEPT or offset + size > _KEPT_BELOW:
            return block.copy().data
        _in_use[id(block)] = block
        return block.data

    def take_unused(self) -> list[int]:
        """The offsets that the other side may now `free`."""
        unused = [offset for offset, block in self.received.items() if block() is None]
        for offset in unused:
            del self.received[offset]
        return unused

    def free(self, offset: int) -> None:
        del self._sent[offset]


def _copy_before_fork() -> None:
    blocks = (reference() for reference in _in_use.valuerefs())
    _forking.copies = [(block, block.copy()) for block in blocks if block is not None]


def _unshare_in_fork() -> None:
    """A fork expects arrays of its own, so private memory takes the place of each block."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    for block, copy in vars(_forking).pop("copies", ()):
        place = ctypes.c_void_p(block.ctypes.data), ctypes.c_size_t(block.size)
        ctypes.CDLL(None).mmap(*place, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long())
        block[:] = copy


os.register_at_fork(
    before=_copy_before_fork,
    after_in_parent=lambda: vars(_forking).clear(),
    after_in_child=_unshare_in_fork,
)
