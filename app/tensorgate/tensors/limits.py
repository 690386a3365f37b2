"""The fixed limits on tensors and JSON. Those that are settings are in `settings`."""

import math
from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from tensorgate.errors import InvalidInput
from tensorgate.util.text import quote, shorten

MAX_ELEMENTS = 2**31 - 1
MAX_STRINGS = 2**22
"""In one BYTES tensor. Each is a Python object, and costs far more than a number."""

MAX_EMPTY_ROWS = 2**16
MAX_EMPTY_EXTENT = 2**25
"""The product of an empty tensor's other sizes. A model may allocate that many elements."""

MAX_RANK = 32
MAX_NESTING = 64

SLICE_BYTES = 256 << 10
"""How much JSON is parsed in one call. No other thread can run during such a call."""

_ALL_BUT_NESTING = bytes(set(range(256)) - set(b'[]{}"'))
_DEPTH_STEPS = bytes.maketrans(b'[{]}"', b"\x01\x01\xff\xff\x00")


def check_rank(name: str, rank: int) -> None:
    if rank > MAX_RANK:
        raise InvalidInput(f"input {quote(name)} has rank {rank}; the limit is {MAX_RANK}")


def check_string_count(name: str, count: int, role: str = "input") -> None:
    if count > MAX_STRINGS:
        raise InvalidInput(
            f"{role} {quote(name)} is past the limit of {MAX_STRINGS} elements in a BYTES tensor; "
            "send less at a time"
        )


def empty_rows(shape: Sequence[int]) -> int:
    """How many empty lists it takes to write an empty tensor as nested JSON."""
    return math.prod(takewhile(bool, shape))


def element_count(name: str, shape: Sequence[int]) -> int:
    """Multiply a caller's shape out, in unbounded integers, and hold it to the limits."""
    check_rank(name, len(shape))
    count = math.prod(shape)
    if count > MAX_ELEMENTS:
        limit = f"{MAX_ELEMENTS} elements"
    elif count:
        return count
    elif empty_rows(shape) > MAX_EMPTY_ROWS:
        limit = f"{MAX_EMPTY_ROWS} rows in an empty tensor"
    elif math.prod(filter(None, shape)) > MAX_EMPTY_EXTENT:
        limit = f"{MAX_EMPTY_EXTENT} for the product of an empty tensor's other sizes"
    else:
        return 0
    raise InvalidInput(
        f"input {quote(name)}: shape {shorten(str(list(shape)))} is past the limit of {limit}"
    )


def check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise InvalidInput(f"the JSON is nested deeper than the limit of {MAX_NESTING} levels")


def check_nesting(text: str) -> None:
    """Runs before parsing, because the parser recurses on the C stack."""
    if len(text) <= MAX_NESTING or text.count("[") + text.count("{") <= MAX_NESTING:
        return
    unescaped = text.encode().replace(b"\\\\", b"").replace(b'\\"', b"")
    steps = np.frombuffer(unescaped.translate(_DEPTH_STEPS, _ALL_BUT_NESTING), np.int8)
    in_string = np.logical_xor.accumulate(steps == 0)
    # Eight bits do: the depth passes the limit before it can wrap.
    check_depth(np.cumsum(steps[~in_string], dtype=np.int8).max(initial=0))
