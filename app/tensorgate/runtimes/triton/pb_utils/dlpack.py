"""DLPack by way of NumPy, which has no BF16: that passes as UINT16, and its capsule is relabelled.

NumPy's own types cannot hold BF16, so a Triton model hands such a tensor to PyTorch in this way.
"""

import ctypes
from typing import Any

import numpy as np

from tensorgate.tensors.datatypes import BF16, Array

_UNSIGNED, _BFLOAT = 1, 4  # of dlpack.h's DLDataTypeCode
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}  # with 64-bit pointers

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def to_dlpack(array: Array, **options: Any) -> Any:
    if array.dtype.kind != "V":
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _relabel(capsule, _UNSIGNED, _BFLOAT)
    return capsule


def from_dlpack(source: Any) -> Array:
    """`source` is a capsule, or has `__dlpack__`."""
    exporter = _Exporter(source)
    array = np.from_dlpack(exporter)
    return array.view(BF16.dtype) if exporter.is_bf16 else array


class _Exporter:
    is_bf16 = False

    def __init__(self, source: Any) -> None:
        self._source = source

    def __dlpack__(self, **options: Any) -> Any:
        source = self._source
        capsule = source.__dlpack__(**options) if hasattr(source, "__dlpack__") else source
        self.is_bf16 = _relabel(capsule, _BFLOAT, _UNSIGNED)
        return capsule


def _relabel(capsule: object, old: int, new: int) -> bool:
    """Change the type code of a capsule that is not yet used, if it is `old`."""
    if (name := _name_of(capsule)) not in _CODE_OFFSETS:
        return False
    code = ctypes.c_uint8.from_address(_pointer_of(capsule, name) + _CODE_OFFSETS[name])
    if code.value != old:
        return False
    code.value = new
    return True
