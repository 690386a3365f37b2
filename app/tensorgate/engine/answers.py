"""The storage of one version's response cache. `api/cache.py` decides what goes in it."""

import math
import pickle
from collections import OrderedDict
from time import monotonic

from tensorgate.contract import Tensors
from tensorgate.tensors.sizes import size_in_memory

_ENTRY_BYTES = 352  # What an entry takes beside its pickle: its key, its time and its links.


class StoredAnswers:
    """Answers by key, up to `max_size` bytes. The one used longest ago goes first.

    Each is kept as a pickle, which has an exact size and shares no memory with a model or a caller.
    """

    def __init__(self, max_size: int, ttl_s: float | None) -> None:
        self.size = 0
        self.checked_at = 0.0
        """When the answers were last known to hold."""

        self._max_size = max_size
        self._ttl_s = ttl_s or math.inf
        self._entries: OrderedDict[bytes, tuple[bytes, float]] = OrderedDict()

    def get(self, key: bytes) -> Tensors | None:
        if key not in self._entries:
            return None
        data, expires_at = self._entries[key]
        if monotonic() >= expires_at:
            self._remove(key)
            return None
        self._entries.move_to_end(key)
        outputs: Tensors = pickle.loads(data)
        return outputs

    def put(self, key: bytes, outputs: Tensors) -> None:
        if key in self._entries or size_in_memory(outputs) > self._max_size:
            return
        data = pickle.dumps(outputs, 5)
        if (size := len(data) + _ENTRY_BYTES) <= self._max_size:
            while self.size + size > self._max_size:
                self._remove(next(iter(self._entries)))
            self._entries[key] = data, monotonic() + self._ttl_s
            self.size += size

    def clear(self) -> None:
        self._entries.clear()
        self.size = 0

    def _remove(self, key: bytes) -> None:
        self.size -= len(self._entries.pop(key)[0]) + _ENTRY_BYTES
