"""The fourteen datatypes, under their KServe v2 names."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorgate.errors import Unsupported
from tensorgate.util.text import quote

Array: TypeAlias = NDArray[Any]
Kind: TypeAlias = Literal["bool", "integer", "float", "bytes"]


@dataclass(frozen=True, slots=True)
class Datatype:
    """The type of a tensor's elements, with its NumPy dtype and its range."""

    name: str
    dtype: np.dtype[Any]
    kind: Kind
    lowest: float = 0
    highest: float = 0

    @property
    def config_name(self) -> str:
        """As a Triton config spells it."""
        return f"TYPE_{self.name.replace('BYTES', 'STRING')}"

    def cast(self, values: Any) -> Array:
        """A new contiguous array. Floats round to the nearest, and overflow obeys `np.errstate`."""
        return np.array(values, self.dtype, order="C")


class _Bfloat16(Datatype):
    """Its dtype comes from ml_dtypes, which is optional and is imported on first use.

    That dtype's `kind` is "V", not "f", and its arrays have no buffer. See `widened`.
    """

    name, kind = "BF16", "float"
    highest = (2 - 2**-7) * 2**127
    lowest = -highest

    def __init__(self) -> None:
        pass

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        try:
            import ml_dtypes
        except ImportError:
            raise Unsupported("BF16 needs the ml_dtypes package: pip install ml_dtypes") from None
        dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return dtype

    def cast(self, values: Any) -> Array:
        # ml_dtypes would round twice, by way of FP32, and can overflow without an error.
        wide = np.asarray(values, np.float64)
        last_bit = np.maximum(np.frexp(wide)[1] - 8, -133)
        rounded = np.ldexp(np.rint(np.ldexp(wide, -last_bit)), last_bit)
        return super().cast(rounded.astype(np.float32))


BF16: Datatype = _Bfloat16()


class _ByDtype(dict[np.dtype[Any], Datatype]):
    def __missing__(self, dtype: np.dtype[Any]) -> Datatype:
        if dtype.name != "bfloat16":
            raise KeyError(dtype)
        return self.setdefault(dtype, BF16)


def _integer(dtype: Any) -> Datatype:
    info = np.iinfo(dtype)
    return Datatype(info.dtype.name.upper(), info.dtype, "integer", info.min, info.max)


def _float(dtype: Any) -> Datatype:
    info = np.finfo(dtype)
    return Datatype(f"FP{info.bits}", info.dtype, "float", float(info.min), float(info.max))


DATATYPES = {
    datatype.name: datatype
    for datatype in (
        Datatype("BOOL", np.dtype(np.bool_), "bool"),
        *map(_integer, (np.int8, np.int16, np.int32, np.int64)),
        *map(_integer, (np.uint8, np.uint16, np.uint32, np.uint64)),
        *map(_float, (np.float16, np.float32, np.float64)),
        BF16,
        Datatype("BYTES", np.dtype(object), "bytes"),
    )
}
BY_DTYPE = _ByDtype({x.dtype: x for x in DATATYPES.values() if x is not BF16})
"""To test whether a dtype has a datatype, use `find_datatype`."""

_OTHER_SPELLINGS = {
    "BFLOAT16": "BF16",
    "BOOLEAN": "BOOL",
    "DOUBLE": "FP64",
    "FLOAT": "FP32",
    "FLOAT16": "FP16",
    "FLOAT32": "FP32",
    "FLOAT64": "FP64",
    "HALF": "FP16",
    "INT": "INT32",
    "LONG": "INT64",
    "OBJECT": "BYTES",
    "STR": "BYTES",
    "STRING": "BYTES",
}


def find_datatype(dtype: np.dtype[Any]) -> Datatype | None:
    try:
        return BY_DTYPE[dtype]
    except KeyError:
        return None


def widened(array: Array) -> Array:
    """BF16 as FP32, which holds it exactly, for code that knows only NumPy's own floats."""
    is_bf16 = array.dtype.kind == "V" and find_datatype(array.dtype)
    return array.astype(np.float32) if is_bf16 else array


def unknown_datatype(name: str) -> str:
    """Explain that `name` is no datatype, with our spelling if it is another library's."""
    bare = name.strip().upper().removeprefix("TYPE_").removeprefix("DT_")
    meant = _OTHER_SPELLINGS.get(bare, bare)
    if meant in DATATYPES:
        return f"unknown datatype {quote(name)}; write {meant!r}"
    return f"unsupported datatype {quote(name)}; the datatypes are {', '.join(DATATYPES)}"


def object_array(items: list[Any]) -> Array:
    # np.array would inspect each item for nesting, which takes twice as long.
    return np.fromiter(items, object, len(items))


def blank(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Zeros, or empty strings."""
    return np.full(shape, b"" if dtype.kind == "O" else 0, dtype)


def best_first(scores: Array, count: int) -> Array:
    """The indexes of the highest scores along the last axis. Of equal ones, the first wins."""
    scores = widened(scores)
    # Inverting an integer's bits reverses the order, and unlike negating cannot overflow.
    falling = -scores if scores.dtype.kind == "f" else ~scores
    return np.argsort(falling, axis=-1, kind="stable")[..., :count].copy()
