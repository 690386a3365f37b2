"""Runs a graph with BF16 inputs or outputs, which ONNX Runtime cannot exchange as arrays."""

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnxruntime import OrtValue

from tensorgate.contract import Tensors
from tensorgate.errors import LoadFailure
from tensorgate.tensors.datatypes import BF16, Array
from tensorgate.util.text import quote

_TYPE = "tensor(bfloat16)"
_TYPE_NUMBER = 16  # TensorProto.BFLOAT16


def has_bfloat16(session: Any) -> bool:
    nodes = *session.get_inputs(), *session.get_overridable_initializers(), *session.get_outputs()
    return any(_TYPE in node.type for node in nodes)


class Bfloat16Session:
    """A session's `run`, by way of OrtValues."""

    def __init__(self, session: Any, file: Path) -> None:
        self._session = session
        self._gives_bf16 = any(_TYPE in node.type for node in session.get_outputs())
        # A BF16 result needs OrtValues throughout. Python makes none of text, and reads no maps.
        others = [x for x in session.get_inputs() if "string" in x.type]
        others += [x for x in session.get_outputs() if "map(" in x.type]
        if self._gives_bf16 and others:
            raise LoadFailure(
                f"{file}: ONNX Runtime cannot give a BF16 output beside {quote(others[0].name)}, "
                f"a {others[0].type}; cast the BF16 output to FP32 in the graph"
            )

    def run(self, outputs: Sequence[str], feed: Tensors, options: Any) -> Any:
        values = {name: _to_value(array) for name, array in feed.items()}
        if not self._gives_bf16:
            return self._session.run(outputs, values, options)
        return list(map(_to_array, self._session.run_with_ort_values(outputs, values, options)))


def _to_value(array: Array) -> Any:
    if array.dtype.kind == "O":
        return array
    array = np.asarray(array, order="C")
    if array.dtype == BF16.dtype:
        return OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _TYPE_NUMBER)
    return OrtValue.ortvalue_from_numpy(array)


def _to_array(value: Any) -> Any:
    if not value.has_value():
        return None
    if value.data_type() != _TYPE:
        return value.numpy().copy()  # It may share the memory of the value, or of an input.
    array = np.empty(value.shape(), BF16.dtype)
    ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array
