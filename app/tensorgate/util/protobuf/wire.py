"""Protocol Buffers' binary form, as far as we need it. The library would pin a version against
TensorFlow's and ONNX's."""

from collections.abc import Iterator

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


def _read_varint(data: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for shift, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * shift
        if byte < 0x80:
            return value, position + shift + 1
    raise ValueError("a protobuf integer is cut short")


def fields(message: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    """Yield each field's number with its integer or its bytes. Nothing is copied."""
    position = 0
    while position < len(message):
        key, position = _read_varint(message, position)
        number, kind = key >> 3, key & 7
        if kind == _VARINT:
            value, position = _read_varint(message, position)
            yield number, value
            continue
        if kind == _DELIMITED:
            size, position = _read_varint(message, position)
        elif kind in (_FIXED32, _FIXED64):
            size = 4 if kind == _FIXED32 else 8
        else:
            raise ValueError(f"unknown protobuf wire type {kind}")
        if position + size > len(message):
            raise ValueError("a protobuf field is cut short")
        yield number, message[position : position + size]
        position += size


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
        value, position = _read_varint(data, position)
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


def delimited(number: int, payload: bytes) -> bytes:
    """A field that holds bytes, a string, a message or packed numbers."""
    return b"".join((varint(number << 3 | _DELIMITED), varint(len(payload)), payload))
