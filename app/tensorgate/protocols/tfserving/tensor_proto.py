"""TensorFlow's `TensorProto`, to and from arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensorgate.contract import Signature
from tensorgate.errors import InvalidInput, TooLarge
from tensorgate.protocols import protobuf
from tensorgate.protocols.protobuf import Encoded, Message, Parts, field, integer_field
from tensorgate.tensors.binary import read_binary, write_binary
from tensorgate.tensors.datatypes import BY_DTYPE, Array, Datatype, object_array
from tensorgate.tensors.limits import check_rank, check_string_count, element_count
from tensorgate.util.protobuf.wire import FIXED32, FIXED64, VARINT, read_varint
from tensorgate.util.text import counted, quote


class _Type(NamedTuple):
    """A datatype's number, and the field for its values: its name, number and integer type."""

    code: int
    values_name: str
    values: int
    integers: Any = None


_TYPES = {
    "FP32": _Type(1, "float_val", 5),
    "FP64": _Type(2, "double_val", 6),
    "INT32": _Type(3, "int_val", 7, np.int32),
    "UINT8": _Type(4, "int_val", 7, np.int32),
    "INT16": _Type(5, "int_val", 7, np.int32),
    "INT8": _Type(6, "int_val", 7, np.int32),
    "BYTES": _Type(7, "string_val", 8),
    "INT64": _Type(9, "int64_val", 10, np.int64),
    "BOOL": _Type(10, "bool_val", 11, np.bool_),
    "BF16": _Type(14, "half_val", 13, np.int32),
    "UINT16": _Type(17, "int_val", 7, np.int32),
    "FP16": _Type(19, "half_val", 13, np.int32),
    "UINT32": _Type(22, "uint32_val", 16, np.uint32),
    "UINT64": _Type(23, "uint64_val", 17, np.uint64),
}
_NAMES = {kind.code: name for name, kind in _TYPES.items()}
_VALUE_FIELDS = {kind.values: kind.values_name for kind in _TYPES.values()} | {
    9: "scomplex_val",
    12: "dcomplex_val",
    14: "resource_handle_val",
    15: "variant_val",
    18: "float8_val",
}
_DTYPE, _SHAPE, _CONTENT = 1, 2, 4
_DIM, _SIZE = 2, 1


class TensorReader:
    """Reads one request's tensors, and holds all that they fill in to the size limit."""

    def __init__(self, request: Encoded, signature: Signature) -> None:
        self._request, self._signature = request, signature
        self._filled_size = 0

    def read(self, tensor: Message, name: str) -> Array:
        def wrong(problem: str) -> InvalidInput:
            return InvalidInput(f"input {quote(name)}: {problem}")

        dims = tensor.message(_SHAPE)
        check_rank(name, dims.count(_DIM))
        shape = [dim.integer(_SIZE) for dim in dims.messages(_DIM)]
        if min(shape, default=0) < 0:
            raise wrong(f"a size cannot be negative, got the shape {shape}")
        if (code := tensor.integer(_DTYPE)) not in _NAMES:
            raise wrong(f"dtype {code} is not supported" if code else "it has no dtype")
        datatype = self._signature.accept(name, _NAMES[code], shape)
        count = element_count(name, shape)
        if datatype.kind == "bytes":
            check_string_count(name, count)
        if content := tensor.view(_CONTENT):
            if datatype.kind == "bytes":
                tensor.field_count.take(count)
                return object_array(_split_content(content, count, wrong)).reshape(shape)
            if datatype.kind == "bool" and np.frombuffer(content, np.uint8).max() > 1:
                raise wrong("each byte of a BOOL tensor_content must be 0 or 1")
            return read_binary(content, name, datatype, shape)
        values = self._values(tensor, name, datatype, count, wrong)
        if len(values) < count:
            values = self._filled(values, name, shape, count)
        return values.reshape(shape)

    def _values(
        self,
        tensor: Message,
        name: str,
        datatype: Datatype,
        count: int,
        wrong: Callable[[str], InvalidInput],
    ) -> Array:
        """Those in the datatype's own field, of which there may be fewer than `count`."""
        kind, width = _TYPES[datatype.name], datatype.dtype.itemsize
        if datatype.kind == "bytes":
            given = tensor.count(kind.values)
        elif kind.integers:
            packed = tensor.packed(kind.values, VARINT)
            given = protobuf.count_varints(packed)
        else:
            packed = tensor.packed(kind.values, FIXED32 if width == 4 else FIXED64)
            given = len(packed) // width
        if given > count:
            holds = counted(count, "element")
            raise wrong(f"its shape holds {holds}, but {kind.values_name} has {given}")
        for number, other in () if given else _VALUE_FIELDS.items():
            if number != kind.values and tensor.has(number):
                raise wrong(f"{datatype.name} values go in {kind.values_name}, got them in {other}")
        if datatype.kind == "bytes":
            return object_array(tensor.strings(kind.values))
        if not kind.integers:
            return read_binary(packed, name, datatype, [given])
        self._request.reserve(given * width)
        values, start = _as_integers(np.empty(given, datatype.dtype)), 0
        for unsigned in protobuf.read_varints(packed):
            some = unsigned.astype(kind.integers)
            narrowed = values[start : start + len(some)] = some.astype(values.dtype)
            if len(misfits := some[narrowed != some]):
                what = f"the 16 bits of {datatype.name}" if datatype.kind == "float" else None
                raise wrong(
                    f"{misfits[0]} in {kind.values_name} does not fit {what or datatype.name}"
                )
            start += len(some)
        return values.view(datatype.dtype)

    def _filled(self, values: Array, name: str, shape: list[int], count: int) -> Array:
        """The last value repeats. With none, the tensor is zeros or empty strings."""
        last = values[-1] if len(values) else b"" if values.dtype.hasobject else 0
        size = count * (values.itemsize + (len(last) if isinstance(last, bytes) else 0))
        self._filled_size += size
        if self._filled_size > self._request.max_size:
            raise TooLarge(
                f"input {quote(name)}: filling the shape {shape} from "
                f"{counted(len(values), 'value')} would take the request to {self._filled_size} "
                f"bytes, past the limit of {self._request.max_size} (max_body_size)"
            )
        self._request.reserve(size)
        filled = np.empty(count, values.dtype)
        filled[: len(values)], filled[len(values) :] = values, last
        return filled


def _as_integers(values: Array) -> Array:
    """A 16-bit float travels as its bits."""
    return values if values.dtype.kind in "biu" else values.view(np.uint16)


def _split_content(
    content: memoryview, count: int, wrong: Callable[[str], InvalidInput]
) -> list[bytes]:
    rule = "a string tensor_content is every length as a varint, and then all the bytes"
    lengths, start = [], 0
    try:
        for _ in range(count):
            length, start = read_varint(content, start)
            lengths.append(length)
    except ValueError:
        raise wrong(f"expected {counted(count, 'length')}, got {len(lengths)}; {rule}") from None
    if sum(lengths) != len(content) - start:
        left = len(content) - start
        raise wrong(f"the lengths add up to {sum(lengths)} bytes, but {left} follow; {rule}")
    strings = []
    for length in lengths:
        strings.append(content[start : start + length].tobytes())
        start += length
    return strings


def write_tensor(array: Array, as_content: bool) -> Parts:
    """With `as_content`, the elements go in `tensor_content` and not in the field for values."""
    kind, flat = _TYPES[BY_DTYPE[array.dtype].name], array.ravel()
    dims = protobuf.string_fields(_DIM, [integer_field(_SIZE, size) for size in array.shape])
    parts = [integer_field(_DTYPE, kind.code), *field(_SHAPE, *dims)]
    if not len(flat):
        return parts
    if flat.dtype.hasobject:
        if not as_content:
            return parts + protobuf.string_fields(kind.values, flat)
        lengths = np.fromiter(map(len, flat), np.int64, len(flat))
        texts = map(b"".join, np.array_split(flat, 1 + len(flat) // protobuf.AT_ONCE))
        return parts + field(_CONTENT, *protobuf.write_varints(lengths), *texts)
    if as_content or not kind.integers:
        return parts + field(_CONTENT if as_content else kind.values, write_binary(flat))
    return parts + field(kind.values, *protobuf.write_varints(_as_integers(flat)))
