"""From whatever Python code produced to an array of a declared datatype, within one kind."""

from operator import countOf
from typing import Any

import numpy as np

from tensorgate.tensors.datatypes import (
    DATATYPES,
    Array,
    Datatype,
    find_datatype,
    object_array,
    widened,
)

_KINDS = {"b": "bool", "i": "integer", "u": "integer", "f": "float"}


def conform(value: Any, datatype: Datatype) -> Array:
    """Return a new contiguous array, or raise ValueError with the reason.

    It is always a copy: a model may overwrite its buffer while the reply is still being written.
    """
    if datatype.kind == "bytes":
        return _conform_bytes(np.array(_without_buffers(value), dtype=object, order="C"))
    if type(value) is np.ndarray and value.dtype == datatype.dtype:
        return value.copy()
    if isinstance(value, np.ndarray) and np.any(getattr(value, "mask", False)):
        raise ValueError("got a masked array; fill it first")
    array = widened(np.asarray(value))
    if array.size == 0:
        return np.empty(array.shape, datatype.dtype)
    kind = _KINDS.get(array.dtype.kind)
    if datatype.kind == "integer" and kind != "integer":
        # NumPy makes floats of Python integers that need both a sign and 64 bits.
        boxed = np.array(value, dtype=object)
        if all(type(item) is int or isinstance(item, np.integer) for item in boxed.flat):
            array, kind = boxed, "integer"
    if kind != datatype.kind:
        raise ValueError(f"expected {datatype.name}, got {_type_name(array)} values")
    if kind == "integer":
        for extreme in (int(array.min()), int(array.max())):
            if not datatype.lowest <= extreme <= datatype.highest:
                raise ValueError(f"{extreme} does not fit {datatype.name}")
    try:
        with np.errstate(all="ignore", over="raise"):
            return datatype.cast(array)
    except FloatingPointError:
        finite = array[np.isfinite(array)]
        extreme = finite[np.abs(finite).argmax()]
        raise ValueError(f"{extreme} does not fit {datatype.name}") from None


def _type_name(array: Array) -> str:
    if array.dtype.kind == "O":
        strangers = (item for item in array.flat if not isinstance(item, int | float | np.number))
        return type(next(strangers, object())).__name__
    return str(array.dtype.type.__name__).rstrip("_")


def _without_buffers(value: Any) -> Any:
    """NumPy would take a bytearray for a row of numbers."""
    if isinstance(value, list | tuple) and not set(map(type, value)) <= {str, bytes}:
        return list(map(_without_buffers, value))
    return bytes(value) if isinstance(value, bytearray | memoryview) else value


def _conform_bytes(array: Array) -> Array:
    items = array.ravel().tolist()
    if countOf(map(type, items), bytes) == len(items):
        return array
    return object_array(list(map(_as_bytes, items))).reshape(array.shape)


def _as_bytes(item: object) -> bytes:
    if isinstance(item, str):
        return item.encode()
    if isinstance(item, bytes | bytearray | memoryview):
        return bytes(item)
    raise ValueError(f"expected bytes or str elements (BYTES), got {type(item).__name__}")


def to_tensor(value: Any) -> Array:
    """Copy `value` into the datatype that NumPy finds for it, for when none is declared."""
    dtype = np.asarray(_without_buffers(value)).dtype
    datatype = DATATYPES["BYTES"] if dtype.kind in "SUT" else find_datatype(dtype.newbyteorder("="))
    if datatype is None:
        raise ValueError(f"no datatype holds {dtype.name} values")
    return conform(value, datatype)
