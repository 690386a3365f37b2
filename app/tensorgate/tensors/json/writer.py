"""From an array to JSON text whose every value reads back the same at its own width."""

from itertools import chain, zip_longest
from typing import Any

import numpy as np
import orjson

from tensorgate.tensors.datatypes import Array, object_array
from tensorgate.tensors.json import b64

# Most clients parse to FP64 and then narrow. Of all FP32 values, this one's shortest spelling
# lands on its neighbour that way, so it gets one more digit.
_MISREAD_FP32, _SAFE_FP32 = b"7.038531e-26", b"7.0385307e-26"
_N, _E = b"ne"  # Only null and exponents have these; as integers they are found fastest.
_MISREAD_VALUE = np.float32(7.0385307e-26)
_JOINT = b"\x7f"  # Rare in text, and not escaped in JSON.


def write_tensor(array: Array, always_b64: bool = False) -> bytes:
    """Write `array` nested as its shape is; a scalar is a bare value."""
    if array.ndim == 0:
        return write_tensor(array.reshape(1), always_b64)[1:-1]
    if array.size == 0:
        return orjson.dumps(array.tolist())
    if (kind := array.dtype.kind) == "O":
        items = array.ravel().tolist()
        if array.ndim == 1 and not always_b64 and (text := _write_as_one_string(items)):
            return text
        elements = _text_elements(items, always_b64)
        if array.ndim > 1:
            elements = object_array(elements).reshape(array.shape).tolist()
        return orjson.dumps(elements)
    text = orjson.dumps(np.ascontiguousarray(array), option=orjson.OPT_SERIALIZE_NUMPY)
    if kind != "f":
        return text
    if _N in text:
        text = _restore_non_finite(text, array)
    if _E in text and array.itemsize == 4 and (abs(array) == _MISREAD_VALUE).any():
        text = text.replace(_MISREAD_FP32, _SAFE_FP32)
    return text


def write_rows(array: Array, always_b64: bool = False) -> list[bytes]:
    """Write each slice along the first axis."""
    if array.ndim == 1 and array.size and array.dtype.kind != "O":
        return write_tensor(array)[1:-1].split(b",")
    return [write_tensor(array[index, ...], always_b64) for index in range(len(array))]


def _restore_non_finite(text: bytes, array: Array) -> bytes:
    """orjson writes all three as null, which would lose them."""
    tokens = [
        b"Infinity" if value > 0 else b"-Infinity" if value < 0 else b"NaN"
        for value in array[~np.isfinite(array)].tolist()
    ]
    return b"".join(chain.from_iterable(zip_longest(text.split(b"null"), tokens, fillvalue=b"")))


def _write_as_one_string(items: list[bytes]) -> bytes | None:
    """Decode and escape them all in one call. None unless all are UTF-8 and free of the joint."""
    try:
        joined = orjson.dumps([_JOINT.join(items).decode()])
    except UnicodeDecodeError:
        return None
    text = joined.replace(_JOINT, b'","')
    return text if len(text) - len(joined) == 2 * (len(items) - 1) else None


def _text_elements(items: list[bytes], always_b64: bool) -> list[Any]:
    if always_b64:
        return list(map(b64.element, items))
    try:
        return list(map(bytes.decode, items))
    except UnicodeDecodeError:
        return list(map(_text_or_b64, items))


def _text_or_b64(item: bytes) -> str | dict[str, str]:
    try:
        return item.decode()
    except UnicodeDecodeError:
        return b64.element(item)
