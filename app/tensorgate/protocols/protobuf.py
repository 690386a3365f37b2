"""Reads and writes the protobuf messages that carry tensors.

The protobuf library parses a whole message in one call, during which no other thread runs, and two
bytes can become a 40-byte object. Here a field is only a position in the request's bytes, the
number of fields is limited, and packed numbers are converted by NumPy in slices.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from typing import TypeAlias

import numpy as np

from tensorgate.errors import InvalidInput
from tensorgate.tensors.datatypes import Array
from tensorgate.tensors.limits import MAX_STRINGS
from tensorgate.util.protobuf.wire import (
    DELIMITED,
    FIXED32,
    FIXED64,
    VARINT,
    prefix,
    read_varint,
    spans,
    varint,
)

Parts: TypeAlias = list[bytes | memoryview]
"""An encoded message in pieces, so that a large tensor is copied only by the final join."""

MAX_FIELDS = 2 * MAX_STRINGS
MAX_HEAD_FIELDS = 2**16
"""At a request's top level, and in the part that names its model."""

WEIGHT = 16
"""For `Endpoint.weight`. At worst a field has two bytes, and takes a Python step."""

AT_ONCE = 1 << 15
"""How many elements one call converts. No other thread can run during such a call."""

_WIDTHS = {FIXED32: 4, FIXED64: 8}
_HIGHEST_NUMBER = 31  # No field that we read has a higher one.
_prefix = lru_cache(maxsize=4096)(prefix)


@dataclass(slots=True)
class Encoded:
    """A request's bytes, and what a decoder needs to keep to the limits."""

    data: bytes
    max_size: int
    """The most that a request may ask to have filled in."""

    reserve: Callable[[int], object] = lambda size: None
    """Charges bytes to the budget, or raises."""


def _malformed(problem: str) -> InvalidInput:
    return InvalidInput(f"the request is not a valid protobuf message: {problem}")


class FieldCount:
    """How many more fields the messages of one request may have."""

    def __init__(self, limit: int) -> None:
        self.limit = self.left = limit

    def take(self, count: int) -> None:
        self.left -= count
        if self.left < 0:
            raise InvalidInput(
                f"the request is past the limit of {self.limit} protobuf fields, where each string "
                "and each number that is not packed is one; send less at a time"
            )


class Message:
    """A protobuf message, whose fields are read by number and on demand."""

    __slots__ = ("_data", "_found", "field_count")

    def __init__(self, data: bytes, pieces: Iterator[tuple[int, int]], count: FieldCount) -> None:
        """A message may come in several pieces, each with a start and an end in `data`."""
        self._data, self.field_count = data, count
        self._found: dict[int, array[int]] = {}  # The wire type, start and end of each value.
        for start, end in pieces:
            self._scan(start, memoryview(data)[start:end])

    @staticmethod
    def parse(data: bytes, max_fields: int = MAX_FIELDS) -> "Message":
        return Message(data, iter([(0, len(data))]), FieldCount(max_fields))

    def _scan(self, offset: int, piece: memoryview) -> None:
        found, count = self._found, 0
        try:
            for key, _, start, end in islice(spans(piece), self.field_count.left + 1):
                count += 1
                if (number := key >> 3) in found:
                    found[number].extend((key & 7, offset + start, offset + end))
                elif not 0 < number < 2**29:
                    raise ValueError(f"a field has the number {number}")
                elif number <= _HIGHEST_NUMBER:
                    found[number] = array("I", (key & 7, offset + start, offset + end))
        except ValueError as error:
            raise _malformed(str(error)) from None
        self.field_count.take(count)

    def _values(self, number: int) -> Iterator[tuple[int, int, int]]:
        items = iter(self._found.get(number, ()))
        return zip(items, items, items, strict=True)

    def _spans(self, number: int, wanted: int = DELIMITED) -> Iterator[tuple[int, int]]:
        """As in any protobuf, a value of another wire type counts as an unknown field."""
        return ((start, end) for kind, start, end in self._values(number) if kind == wanted)

    def _last(self, number: int, kind: int = DELIMITED) -> tuple[int, int]:
        return max(self._spans(number, kind), default=(0, 0))

    def has(self, number: int) -> bool:
        return number in self._found

    def count(self, number: int) -> int:
        """How many strings or messages the field has."""
        return self._found[number][::3].count(DELIMITED) if number in self._found else 0

    def integer(self, number: int) -> int:
        """A signed integer or an enum. 0 if it is absent."""
        start, end = self._last(number, VARINT)
        value = read_varint(memoryview(self._data), start)[0] % 2**64 if end else 0
        return value - (value >> 63 << 64)

    def view(self, number: int) -> memoryview:
        start, end = self._last(number)
        return memoryview(self._data)[start:end]

    def text(self, number: int) -> str:
        return _text(self.view(number))

    def texts(self, number: int) -> Iterator[str]:
        return (_text(self._data[start:end]) for start, end in self._spans(number))

    def strings(self, number: int) -> list[bytes]:
        data = self._data
        return [data[start:end] for kind, start, end in self._values(number) if kind == DELIMITED]

    def message(self, number: int) -> "Message":
        """An empty one if it is absent."""
        return Message(self._data, self._spans(number), self.field_count)

    def messages(self, number: int) -> Iterator["Message"]:
        return (Message(self._data, iter([x]), self.field_count) for x in self._spans(number))

    def choose(self, first: int, second: int) -> int | None:
        """Which field of a `oneof` is set. Each one clears what came before it in the other."""
        (cleared, _), (latest, number) = sorted((self._last(x)[1], x) for x in (first, second))
        if cleared:
            kept = (value for value in self._values(number) if value[2] > cleared)
            self._found[number] = array("I", chain.from_iterable(kept))
        return number if latest else None

    def packed(self, number: int, kind: int) -> memoryview:
        """The bytes of a repeated field of numbers, as if all had come packed together."""
        data, joined, only = memoryview(self._data), bytearray(), memoryview(b"")
        for given, start, end in self._values(number):
            if given in (kind, DELIMITED) and end > start:
                if (end - start) % _WIDTHS[kind] if kind in _WIDTHS else data[end - 1] > 0x7F:
                    raise _malformed(f"the last number in field {number} is cut short")
                joined += only
                only = data[start:end]
        if joined:
            joined += only
        return memoryview(joined) if joined else only


def _text(data: bytes | memoryview) -> str:
    try:
        return str(data, "utf-8")
    except UnicodeDecodeError:
        raise _malformed("a string is not UTF-8") from None


def count_varints(packed: memoryview) -> int:
    octets, step = np.frombuffer(packed, np.uint8), 32 * AT_ONCE
    return sum(
        int(np.count_nonzero(octets[x : x + step] < 0x80)) for x in range(0, len(octets), step)
    )


def read_varints(packed: memoryview) -> Iterator[Array]:
    """Yield the numbers in slices, as UINT64."""
    rest = np.frombuffer(packed, np.uint8)
    while len(rest):
        ends = np.flatnonzero(rest[:AT_ONCE] < 0x80) + 1
        starts = np.concatenate(([0], ends[:-1]))
        if not len(ends) or (lengths := ends - starts).max() > 10:
            raise _malformed("an integer does not end")
        octets, rest = rest[: ends[-1]], rest[ends[-1] :]
        shifts = 7 * (np.arange(len(octets)) - np.repeat(starts, lengths)).astype(np.uint64)
        yield np.bitwise_or.reduceat((octets & 0x7F).astype(np.uint64) << shifts, starts)


def write_varints(values: Array) -> Parts:
    """A flat array of integers or booleans, packed."""
    parts: Parts = []
    for start in range(0, len(values), AT_ONCE):
        unsigned = values[start : start + AT_ONCE].astype(np.uint64)
        bits = max(1, int(unsigned.max()).bit_length())
        rest = unsigned[:, None] >> np.arange(0, bits, 7, dtype=np.uint64)  # A row for each number.
        octets = rest.astype(np.uint8) & 0x7F | (rest > 0x7F).view(np.uint8) << 7
        is_needed = rest > 0
        is_needed[:, 0] = True
        parts.append(octets[is_needed].tobytes())
    return parts


def field(number: int, *parts: bytes | memoryview) -> Parts:
    """A field that holds bytes, a string, a message or packed numbers."""
    return [_prefix(number, sum(map(len, parts))), *parts]


def integer_field(number: int, value: int) -> bytes:
    return varint(number << 3 | VARINT) + varint(value)


def string_fields(number: int, items: Sequence[bytes] | Array) -> Parts:
    """A repeated field of strings or messages."""
    return [
        b"".join([x for item in some for x in (_prefix(number, len(item)), item)])
        for some in (items[start : start + AT_ONCE] for start in range(0, len(items), AT_ONCE))
    ]
