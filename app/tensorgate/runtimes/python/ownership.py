"""Spares a large output its copy, if the model can no longer reach its memory.

A model may overwrite a buffer while the reply is still being written. But it cannot if only we
refer to the array, as with the `x * 2` of `return {"y": x * 2}`.
"""

import sys
import weakref
from typing import Any

import numpy as np

from tensorgate.contract import Tensors
from tensorgate.tensors.conform import conform
from tensorgate.tensors.datatypes import Array, Datatype

_LARGE = 64 << 10


def conform_or_borrow(value: Any, datatype: Datatype) -> Array:
    """Like `conform`, but a large array may be the model's own. `copy_shared` must follow."""
    if (
        type(value) is np.ndarray
        and value.nbytes >= _LARGE
        and value.dtype == datatype.dtype
        and datatype.kind != "bytes"
        and value.flags.carray
    ):
        return value
    return conform(value, datatype)


def copy_shared(outputs: Tensors) -> Tensors:
    """Copy each large array whose memory can be reached other than through `outputs`."""
    for name in outputs:
        if outputs[name].nbytes >= _LARGE and not _is_unshared(outputs, name):
            outputs[name] = outputs[name].copy()
    return outputs


def _is_unshared(outputs: Tensors, name: str) -> bool:
    own_count, base_count = _count_references(outputs, name)
    array = outputs[name]
    if own_count != _ONE_REFERENCE or weakref.getweakrefcount(array):
        return False
    if (base := array.base) is None:
        return array.flags.owndata
    # A view, as from `reshape`. One of a larger array would keep all of that in memory.
    return (
        type(base) is np.ndarray
        and base.flags.owndata
        and base.nbytes == array.nbytes
        and base_count == _ONE_REFERENCE
        and not weakref.getweakrefcount(base)
    )


def _count_references(outputs: Tensors, name: str) -> tuple[int, int]:
    return sys.getrefcount(outputs[name]), sys.getrefcount(outputs[name].base)


# Measured, because what the counting itself adds is up to the interpreter.
_ONE_REFERENCE = min(_count_references({"view": np.empty(1)[:]}, "view"))
