"""Models load side by side, but their frameworks must not be imported so.

Two threads that enter a package's import cycle at different modules may each get the other's
half-made one, and the load then fails by chance.
"""

import contextlib
import threading
from collections.abc import Iterator

_PATIENCE_S = 60  # A pickle that never finishes loading must not hold up every other model.
_lock = threading.Lock()


@contextlib.contextmanager
def load_lock() -> Iterator[None]:
    is_held = _lock.acquire(timeout=_PATIENCE_S)
    try:
        yield
    finally:
        if is_held:
            _lock.release()
