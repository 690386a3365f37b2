"""The fixed limits on tensors and JSON. Those that are settings are in `settings`."""

import math
from collections.abc import Sequence

from tensorgate.errors import InvalidInput
from tensorgate.util.text import quote, shorten

MAX_ELEMENTS = 2**31 - 1
MAX_RANK = 32
MAX_NESTING = 64


def check_rank(name: str, rank: int) -> None:
    if rank > MAX_RANK:
        raise InvalidInput(f"input {quote(name)} has rank {rank}; the limit is {MAX_RANK}")


def element_count(name: str, shape: Sequence[int]) -> int:
    """Multiply a caller's shape out, in unbounded integers, and hold it to the limits."""
    check_rank(name, len(shape))
    count = math.prod(shape)
    # An empty tensor's other dimensions must be sane too: NumPy and the model multiply them.
    if (count or math.prod(filter(None, shape))) > MAX_ELEMENTS:
        raise InvalidInput(
            f"input {quote(name)}: shape {shorten(str(list(shape)))} is past the limit of "
            f"{MAX_ELEMENTS} elements"
        )
    return count
