"""From an array to JSON text whose every value reads back the same at its own width.

Large arrays are written in slices, so that other threads can run in between.
"""

import codecs
from collections.abc import Iterator, Sequence
from io import BytesIO
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np
import orjson
import pybase64

from tensorgate.errors import InvalidInput
from tensorgate.tensors.datatypes import Array, object_array, widened
from tensorgate.tensors.json import b64
from tensorgate.tensors.limits import SLICE_BYTES, empty_rows
from tensorgate.util.text import quote

# Most clients parse to FP64 and then narrow. Of all FP32 values, this one's shortest spelling
# lands on its neighbour that way, so it gets one more digit.
_MISREAD_FP32, _SAFE_FP32 = b"7.038531e-26", b"7.0385307e-26"
_N, _E = b"ne"  # Only null and exponents have these; as integers they are found fastest.
_MISREAD_VALUE = np.float32(7.0385307e-26)
_JOINT = b"\x7f"  # Rare in text, and not escaped in JSON.
_SLICE_ELEMENTS = 1 << 15
_MOST_EMPTY_ROWS = 1 << 20


class Column(NamedTuple):
    """An output that is written row by row, with a fixed text before each of its values."""

    prefix: bytes
    name: str
    array: Array
    always_b64: bool = False


def write_tensor(out: BytesIO, name: str, array: Array, always_b64: bool = False) -> None:
    """Write the output `name`, nested as its shape is. A scalar is a bare value."""
    if array.dtype.hasobject and not always_b64 and (text := _write_as_one_string(array)):
        out.write(text)
    elif _is_small(array):
        out.write(_text(array, always_b64))
    elif array.ndim == 0:
        _write_long_string(out, array.item(), always_b64)
    else:
        _check_empty_rows(name, array)
        for number, (rows,) in enumerate(_slices([array])):
            out.write(b"," if number else b"[")
            if len(rows) == 1:
                write_tensor(out, name, rows[0, ...], always_b64)
            else:
                out.write(_text(rows, always_b64)[1:-1])
        out.write(b"]")


def write_rows(out: BytesIO, columns: Sequence[Column], end: bytes) -> None:
    """Write a list with an item for each row: each column's prefix and value, and then `end`."""
    for column in columns:
        _check_empty_rows(column.name, column.array)
    template = b"".join(x.prefix.replace(b"%", b"%%") + b"%b" for x in columns) + end
    out.write(b"[")
    for number, arrays in enumerate(_slices([column.array for column in columns])):
        out.write(b"," if number else b"")
        if all(map(_is_small, arrays)):
            texts = [_row_texts(x, y.always_b64) for x, y in zip(arrays, columns, strict=True)]
            out.write(b",".join(map(template.__mod__, zip(*texts, strict=True))))
            continue
        for column, row in zip(columns, arrays, strict=True):
            out.write(column.prefix)
            write_tensor(out, column.name, row[0, ...], column.always_b64)
        out.write(end)
    out.write(b"]")


def _check_empty_rows(name: str, array: Array) -> None:
    if not array.size and empty_rows(array.shape) > _MOST_EMPTY_ROWS:
        raise InvalidInput(
            f"output {quote(name)} has shape {list(array.shape)}, which is past the limit of "
            f"{_MOST_EMPTY_ROWS} empty rows in a reply; /v2/models/NAME/infer gives only the shape"
        )


def _is_small(array: Array) -> bool:
    """Whether one call writes it in a few milliseconds."""
    if (array.size or empty_rows(array.shape)) * array.ndim > _SLICE_ELEMENTS:
        return False
    return array.dtype.kind != "O" or sum(map(len, array.ravel().tolist())) <= SLICE_BYTES


def _slices(arrays: list[Array]) -> Iterator[list[Array]]:
    """Cut arrays with equally many rows into slices that are small, or have one row."""
    rows = len(arrays[0])
    if rows <= 1 or all(map(_is_small, arrays)):
        yield arrays
    else:
        yield from _slices([array[: rows // 2] for array in arrays])
        yield from _slices([array[rows // 2 :] for array in arrays])


def _write_long_string(out: BytesIO, item: bytes, always_b64: bool) -> None:
    step = SLICE_BYTES * 3  # Whole groups of base64.
    starts, before = range(0, len(item), step), out.tell()
    if not always_b64:
        try:
            out.write(b'"')
            for text in codecs.iterdecode((item[x : x + step] for x in starts), "utf-8"):
                out.write(orjson.dumps(text)[1:-1])
            out.write(b'"')
        except UnicodeDecodeError:
            out.truncate(out.seek(before))
        else:
            return
    out.write(b'{"b64":"')
    for start in starts:
        out.write(pybase64.b64encode(item[start : start + step]))
    out.write(b'"}')


def _text(array: Array, always_b64: bool) -> bytes:
    if array.ndim == 0:
        return _text(array.reshape(1), always_b64)[1:-1]
    if array.size == 0:
        return orjson.dumps(array.tolist())
    if (kind := array.dtype.kind) == "O":
        if not always_b64 and (text := _write_as_one_string(array)):
            return text
        return orjson.dumps(_nested_elements(array, always_b64))
    if kind == "V":
        array, kind = widened(array), "f"
    text = orjson.dumps(np.ascontiguousarray(array), option=orjson.OPT_SERIALIZE_NUMPY)
    if kind != "f":
        return text
    if _N in text:
        text = _restore_non_finite(text, array)
    if _E in text and array.itemsize == 4 and (abs(array) == _MISREAD_VALUE).any():
        text = text.replace(_MISREAD_FP32, _SAFE_FP32)
    return text


def _row_texts(array: Array, always_b64: bool) -> list[bytes]:
    if array.dtype.kind == "O":
        # Slicing copies the text out of orjson's buffer, which takes 4 KiB however short it is.
        return [orjson.dumps([row])[1:-1] for row in _nested_elements(array, always_b64)]
    text = _text(array, False)[1:-1]
    depth = len(text) - len(text.lstrip(b"["))
    closers, openers = b"]" * depth, b"[" * depth
    return text.replace(closers + b"," + openers, closers + b"\n" + openers).splitlines()


def _nested_elements(array: Array, always_b64: bool) -> list[Any]:
    elements = _text_elements(array.ravel().tolist(), always_b64)
    return elements if array.ndim == 1 else object_array(elements).reshape(array.shape).tolist()


def _restore_non_finite(text: bytes, array: Array) -> bytes:
    """orjson writes all three as null, which would lose them."""
    tokens = [
        b"Infinity" if value > 0 else b"-Infinity" if value < 0 else b"NaN"
        for value in array[~np.isfinite(array)].tolist()
    ]
    return b"".join(chain.from_iterable(zip_longest(text.split(b"null"), tokens, fillvalue=b"")))


def _write_as_one_string(array: Array) -> bytes | None:
    """Escape a small, flat list in one call. None unless all is UTF-8 and free of the joint."""
    if array.ndim != 1 or array.size > _SLICE_ELEMENTS:
        return None
    if len(content := _JOINT.join(array.tolist())) > SLICE_BYTES:
        return None
    try:
        joined = orjson.dumps([content.decode()])
    except UnicodeDecodeError:
        return None
    text = joined.replace(_JOINT, b'","')
    return text if len(text) - len(joined) == 2 * (array.size - 1) else None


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
