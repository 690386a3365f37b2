"""Protocol Buffers' binary form, as far as we need it. The library would pin a version against
TensorFlow's and ONNX's."""

from collections.abc import Iterator

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5


def read_varint(data: memoryview, position: int) -> tuple[int, int]:
    if position < len(data) and (value := data[position]) < 0x80:
        return value, position + 1
    value = 0
    for shift, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * shift
        if byte < 0x80:
            return value, position + shift + 1
    raise ValueError("a protobuf integer is cut short")


def spans(message: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Yield each field's key, and where it starts, where its value starts and where it ends."""
    end = 0
    while (start := end) < len(message):
        key, position = read_varint(message, start)
        if (kind := key & 7) == DELIMITED:
            size, position = read_varint(message, position)
        elif kind == VARINT:
            size = read_varint(message, position)[1] - position
        elif kind in (FIXED32, FIXED64):
            size = 4 if kind == FIXED32 else 8
        else:
            raise ValueError(f"unknown protobuf wire type {kind}")
        if (end := position + size) > len(message):
            raise ValueError("a protobuf field is cut short")
        yield key, start, position, end


def fields(message: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    """Yield each field's number with its integer or its bytes. Nothing is copied."""
    for key, _, start, end in spans(message):
        yield key >> 3, message[start:end] if key & 7 else read_varint(message, start)[0]


def find(message: memoryview, *path: int) -> Iterator[memoryview]:
    """Yield the bytes of every field that the field numbers in `path` lead to."""
    for number, value in fields(message):
        if number == path[0] and isinstance(value, memoryview):
            yield from find(value, *path[1:]) if path[1:] else [value]


def integers(message: memoryview, field: int) -> Iterator[int]:
    """Yield a repeated int64 field's values, whether or not they are packed."""
    for number, value in fields(message):
        if number == field:
            for unsigned in [value] if isinstance(value, int) else _unpack(value):
                yield unsigned - (unsigned >> 63 << 64)


def _unpack(data: memoryview) -> Iterator[int]:
    position = 0
    while position < len(data):
        value, position = read_varint(data, position)
        yield value


def varint(number: int) -> bytes:
    """A negative number is written as its 64-bit two's complement."""
    number &= 2**64 - 1
    groups = bytearray()
    while number > 0x7F:
        groups.append(number & 0x7F | 0x80)
        number >>= 7
    groups.append(number)
    return bytes(groups)


def prefix(number: int, size: int) -> bytes:
    """What goes before a payload of `size` bytes, to make it a field."""
    return varint(number << 3 | DELIMITED) + varint(size)


def delimited(number: int, payload: bytes | memoryview) -> bytes:
    """A field that holds bytes, a string, a message or packed numbers."""
    return prefix(number, len(payload)) + payload
