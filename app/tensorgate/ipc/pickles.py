"""Pickles that another release of Python or NumPy can read.

Arrays and paths would name private modules, and those differ between releases.
"""

import copyreg
import io
import pickle
from collections.abc import Callable
from pathlib import Path, PosixPath
from typing import Any

import numpy as np

from tensorgate.tensors.datatypes import Array, object_array


def _reduce_array(array: Array) -> tuple[Any, ...]:
    if array.dtype.hasobject:
        return _objects, (array.ravel().tolist(), array.shape)
    data = np.require(array.ravel(), requirements=["C", "W"]).view(np.uint8).data
    return np.ndarray, (array.shape, array.dtype, pickle.PickleBuffer(data))


def _objects(items: list[Any], shape: tuple[int, ...]) -> Array:
    return object_array(items).reshape(shape)


def _path(text: str) -> Path:
    return Path(text)


class _Pickler(pickle.Pickler):
    dispatch_table = {
        **copyreg.dispatch_table,
        np.ndarray: _reduce_array,
        PosixPath: lambda path: (_path, (str(path),)),
    }


def dumps(
    message: object, keep_inside: Callable[[pickle.PickleBuffer], bool] | None = None
) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream, 5, buffer_callback=keep_inside).dump(message)
    return stream.getvalue()
