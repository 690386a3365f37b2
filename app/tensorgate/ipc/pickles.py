"""Pickles that another release of Python or NumPy can read.

Arrays and paths would name private modules, and those differ between releases.
"""

import copyreg
import io
import pickle
from pathlib import Path, PosixPath
from typing import Any

import numpy as np

from tensorgate.tensors.datatypes import Array, object_array


def _reduce_array(array: Array) -> tuple[Any, ...]:
    if array.dtype.hasobject:
        return _objects, (array.ravel().tolist(), array.shape)
    return np.ndarray, (array.shape, array.dtype, raw_buffer(array))


def raw_buffer(array: Array) -> pickle.PickleBuffer:
    """An array's bytes in row-major order, which will be writable when they are unpickled."""
    flat = array.ravel() if array.flags.writeable else array.flatten()
    return pickle.PickleBuffer(flat.view(np.uint8).data)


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


def dumps(message: object) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream, 5).dump(message)
    return stream.getvalue()
