"""The binary form of a tensor: little-endian and row-major; BYTES elements have length prefixes."""

import contextlib
import io
import struct
from collections.abc import Sequence

import numpy as np

from tensorgate.errors import InvalidInput
from tensorgate.tensors.datatypes import Array, Datatype, object_array
from tensorgate.tensors.limits import check_string_count, element_count
from tensorgate.util.text import counted, quote

_STRINGS_AT_ONCE = 1 << 14
_PREFIX = struct.Struct("<I")
_PREFIX_RULE = "each BYTES element is a 4-byte little-endian length and then that many bytes"


def read_binary(part: memoryview, name: str, datatype: Datatype, shape: Sequence[int]) -> Array:
    """The array shares `part`'s memory if that is writable and aligned."""
    count = element_count(name, shape)
    if datatype.kind == "bytes":
        return object_array(_split_elements(part.tobytes(), name, count)).reshape(shape)
    needed = count * datatype.dtype.itemsize
    if len(part) != needed:
        raise InvalidInput(
            f"input {quote(name)}: {datatype.name} of shape {list(shape)} takes "
            f"{counted(needed, 'byte')}, got {len(part)}{_width_hint(len(part), count)}"
        )
    if datatype.kind == "bool":
        return np.frombuffer(part, np.uint8).astype(np.bool_).reshape(shape)
    array = np.frombuffer(part, datatype.dtype).reshape(shape)
    return array if array.flags.behaved else array.copy()


def _width_hint(size: int, count: int) -> str:
    if size and size in (count, count * 2, count * 4, count * 8):
        return f"; were the values written {8 * size // count} bits wide?"
    return ""


def _split_elements(data: bytes, name: str, count: int) -> list[bytes]:
    def wrong(problem: str) -> InvalidInput:
        return InvalidInput(f"input {quote(name)}: {problem}; {_PREFIX_RULE}")

    size = len(data)
    if count * _PREFIX.size > size:
        raise wrong(f"{counted(size, 'byte')} cannot hold {counted(count, 'element')}")
    check_string_count(name, count)
    stream, length = io.BytesIO(data), 0
    read, unpack, width = stream.read, _PREFIX.unpack, _PREFIX.size
    elements = []
    with contextlib.suppress(struct.error):  # The checks follow, to keep the loop short.
        for _ in range(count):
            (length,) = unpack(read(width))
            elements.append(read(length))
    if elements and (remaining := len(elements[-1])) < length:
        raise wrong(f"element {len(elements) - 1} claims {length} bytes, but {remaining} remain")
    if len(elements) < count:
        raise wrong(f"the shape has {count} elements, but the data ends after {len(elements)}")
    if left := size - stream.tell():
        raise wrong(f"{counted(left, 'byte')} left after {counted(count, 'element')}")
    return elements


def write_binary(array: Array) -> bytes | memoryview:
    flat = array.ravel()
    if array.dtype.kind != "O":
        return flat.view(np.uint8).data
    if len(flat) > _STRINGS_AT_ONCE:  # A join takes 80 bytes of memory for each piece.
        starts = range(0, len(flat), _STRINGS_AT_ONCE)
        return b"".join(write_binary(flat[start : start + _STRINGS_AT_ONCE]) for start in starts)
    items = flat.tolist()
    pieces = items * 2
    pieces[::2], pieces[1::2] = map(_PREFIX.pack, map(len, items)), items
    return b"".join(pieces)
