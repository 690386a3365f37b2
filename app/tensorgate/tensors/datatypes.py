"""The thirteen datatypes, under their KServe v2 names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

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
        Datatype("BYTES", np.dtype(object), "bytes"),
    )
}
BY_DTYPE = {datatype.dtype: datatype for datatype in DATATYPES.values()}

_OTHER_SPELLINGS = {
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
    # Inverting an integer's bits reverses the order, and unlike negating cannot overflow.
    falling = -scores if scores.dtype.kind == "f" else ~scores
    return np.argsort(falling, axis=-1, kind="stable")[..., :count].copy()
