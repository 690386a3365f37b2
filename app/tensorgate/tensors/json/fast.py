"""The tuned reader: long arrays go from JSON text to NumPy with no Python code run for an item.

`read` cuts such arrays out of a body, so that the general parser sees only the small envelope
around them. This reader only ever accepts. Anything doubtful raises `NeedsSlowPath`, and the
general reader starts again on the whole body; a property test holds the two equal.
"""

import json
import math
import re
import struct
import threading
from codecs import BOM_UTF8
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from tensorgate.errors import InvalidInput
from tensorgate.tensors.datatypes import Array, Datatype, object_array
from tensorgate.tensors.limits import MAX_RANK, SLICE_BYTES, check_nesting

with suppress(ImportError):  # A model's own environment imports this module, but reads no request.
    from pydantic_core import from_json
try:
    import simdjson
except ImportError:  # It has no wheels for Python 3.14.
    HAS_SIMDJSON = False
else:
    HAS_SIMDJSON = True

T = TypeVar("T")

SHORTEST_BLOCK = 400  # bytes; below this the general reader is as fast
LONGEST_BODY = 4 << 20  # A longer one comes here in slices.
PLACEHOLDER = b"NaN"  # the one kind of token for which the general parser calls back

_MOST_SHORT_LISTS = 64  # for each long one, past which the search costs more than it saves
_LONGEST_GAP = 1024  # bytes from a list to the next key; a longer gap may need the general reader
_MEMBER = re.compile(rb':\s*+(\[)(?:(")|[\s\[]*+[-0-9])')
_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b"[],"))
_DTYPES = {"d": np.float64, "q": np.int64, "Q": np.uint64}
_SIMDJSON_TYPES = {"d": "d", "q": "i", "Q": "u"}

_per_thread = threading.local()  # A parser refuses a text while its last one is still in use.


class NeedsSlowPath(Exception):
    """The general reader has to decide."""


class ListBlock:
    """A member's value: unparsed text that starts like an array of numbers, or plain strings."""

    __slots__ = ("_body", "_end", "_start", "_strings", "was_read")

    def __init__(self, body: bytes, start: int, end: int, strings: list[bytes]) -> None:
        self._body, self._start, self._end, self._strings = body, start, end, strings
        self.was_read = False

    def read(self, datatype: Datatype) -> Array:
        if self._strings and datatype.kind == "bytes":
            self.was_read = True
            return object_array(self._strings)
        try:
            values, shape = self._parse(datatype)
            array = _narrow(values, datatype)
        except (ValueError, TypeError, RuntimeError, IndexError, FloatingPointError, struct.error):
            raise NeedsSlowPath from None
        self.was_read = True
        return array.reshape(shape)

    def _parse(self, datatype: Datatype) -> tuple[Array, Sequence[int]]:
        if datatype.kind not in ("float", "integer"):
            raise NeedsSlowPath
        code = "d" if datatype.kind == "float" else "Q" if datatype.name == "UINT64" else "q"
        text = memoryview(self._body)[self._start : self._end]
        parse = _parse_with_simdjson if HAS_SIMDJSON else _parse_through_lists
        values, parsed = parse(text, code)
        if self._body.find(b"[", self._start + 1, self._end) < 0:
            return values, values.shape
        shape = _shape_of(parsed)
        if len(shape) > MAX_RANK or math.prod(shape) != values.size:
            raise NeedsSlowPath
        # Both parsers flatten ragged lists without an error, so compare brackets and commas.
        if text.tobytes().translate(None, _ALL_BUT_STRUCTURE) != _structure_of(shape):
            raise NeedsSlowPath
        return values, shape


def parse_plain(text: bytes) -> Any:
    """Faster than `json.loads`. It gives the same, or raises ValueError: for NaN, say."""
    return from_json(text, allow_inf_nan=False, cache_strings="keys")


def _parse_with_simdjson(text: memoryview, code: str) -> tuple[Array, Any]:
    """The numbers as a flat array of the `struct` type `code`, and the parsed list."""
    if not hasattr(_per_thread, "parser"):
        _per_thread.parser = simdjson.Parser()
    parsed = _per_thread.parser.parse(text)
    return np.frombuffer(parsed.as_buffer(of_type=_SIMDJSON_TYPES[code]), _DTYPES[code]), parsed


def _parse_through_lists(text: memoryview, code: str) -> tuple[Array, Any]:
    """The same, by way of a Python object for each number. That takes about twice as long."""
    copy = text.tobytes()
    if b"t" in copy or b"f" in copy:  # `struct` would take true and false as numbers.
        raise NeedsSlowPath
    items = parsed = parse_plain(copy)
    while type(items[0]) is list:
        items = list(chain.from_iterable(items))
    values = np.empty(len(items), _DTYPES[code])
    struct.Struct(f"{len(items)}{code}").pack_into(values.data, 0, *items)
    if not np.isfinite(values).all():  # A number such as 1e999.
        raise NeedsSlowPath
    return values, parsed


def _shape_of(parsed: Any) -> list[int]:
    """Going by the first item at each depth."""
    shape, list_type = [], type(parsed)
    while type(parsed) is list_type:
        shape.append(len(parsed))
        parsed = parsed[0]
    return shape


def _structure_of(shape: Sequence[int]) -> bytes:
    structure = b""
    for size in reversed(shape):
        structure = b"[%b%b]" % ((structure + b",") * (size - 1), structure)
    return structure


def _narrow(values: Array, datatype: Datatype) -> Array:
    if values.dtype == datatype.dtype:
        return values
    if datatype.kind == "integer" and not (
        datatype.lowest <= values.min() and values.max() <= datatype.highest
    ):
        raise NeedsSlowPath
    with np.errstate(over="raise", under="ignore"):
        return datatype.cast(values)


def read(body: bytes, interpret: Callable[[dict[str, Any]], T]) -> T:
    """Return what `interpret` makes of the document, in which long arrays are `ListBlock`s."""
    if len(body) > LONGEST_BODY:
        raise NeedsSlowPath
    envelope, blocks = _lift(body)
    unplaced = blocks[::-1]

    def constant(token: str) -> object:
        return unplaced.pop() if token == "NaN" and unplaced else json.loads(token)

    try:
        check_nesting(text := envelope.removeprefix(BOM_UTF8).decode())
        document = json.JSONDecoder(parse_constant=constant).decode(text)
        if unplaced or type(document) is not dict:
            raise NeedsSlowPath
        result = interpret(document)
    except (InvalidInput, ValueError):
        raise NeedsSlowPath from None
    if not all(block.was_read for block in blocks):
        raise NeedsSlowPath  # An unread block may be malformed, or be meant for the model.
    return result


def _lift(body: bytes) -> tuple[bytes, list[ListBlock]]:
    """Return the body with a placeholder for each long array, and those arrays.

    A match may lie inside a string. The caller finds that out when the parser meets fewer
    placeholders than there are blocks, which is why the body may hold none of its own.
    """
    pieces: list[bytes] = []
    blocks: list[ListBlock] = []
    copied = position = next_key = too_short = 0
    while match := _MEMBER.search(body, position):
        start = match.start(1)
        if match[2]:
            position = _end_of_strings(body, start)
            is_long = position - start >= SHORTEST_BLOCK
            strings = split_plain(body[start + 2 : position - 2]) if is_long else []
            end = position if strings else start
        else:
            strings = []
            # Only the next key or the end of its object can follow a member's value.
            if next_key < start:
                next_key = _find(body, b'"', start, len(body))
            position = _find(body, b"}", max(start, next_key - _LONGEST_GAP), next_key)
            end = body.rfind(b"]", start, position) + 1
        if end - start >= SHORTEST_BLOCK:
            pieces.append(body[copied:start])
            blocks.append(ListBlock(body, start, end, strings))
            copied = end
        elif (too_short := too_short + 1) > _MOST_SHORT_LISTS * (len(blocks) + 1):
            raise NeedsSlowPath
    pieces.append(body[copied : copied + SLICE_BYTES + 1])
    if not blocks or sum(map(len, pieces)) > SLICE_BYTES or any(PLACEHOLDER in x for x in pieces):
        raise NeedsSlowPath
    return PLACEHOLDER.join(pieces), blocks


def _end_of_strings(body: bytes, start: int) -> int:
    # One byte is found a hundred times faster than two, and it is nearly always the right one.
    end = body.find(b'"]', _find(body, b"]", start + 3, len(body)) - 1)
    if end < 0:
        raise NeedsSlowPath
    return end + 2


def _find(body: bytes, byte: bytes, start: int, end: int) -> int:
    found = body.find(byte, start, end)
    return end if found < 0 else found


_QUOTE, _BACKSLASH = b'"\\'
_SPACE = ord(" ")  # JSON must escape the characters below it.


def split_plain(text: bytes) -> list[bytes]:
    """The items of a JSON list, given without its `["` and `"]`; none unless all are plain."""
    if _BACKSLASH in text or not _is_utf8(text):
        return []
    is_spaced = text.startswith(b'", "', text.find(_QUOTE))
    items = text.split(b'", "' if is_spaced else b'","')
    codes = np.frombuffer(text, np.uint8)
    has_no_other_quote = np.count_nonzero(codes == _QUOTE) == 2 * (len(items) - 1)
    return items if has_no_other_quote and codes.min(initial=_SPACE) == _SPACE else []


def _is_utf8(text: bytes) -> bool:
    try:
        return text.isascii() or bool(text.decode())
    except UnicodeDecodeError:
        return False
