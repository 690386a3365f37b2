"""The data that short cuts take."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tensorgate.runtimes.tabular.inputs import LazyFrame
from tensorgate.tensors.datatypes import Array

Shortcut: TypeAlias = Callable[[Any], Any]

LARGEST = 1e15
"""Up to here, a whole number is exact as a float64, and no number overflows a float32."""

_NUMBER_TYPES = {np.dtype(x) for x in ("f8", "f4", "i8", "i2", "i1", "u2", "u1", "bool")}


class Reader:
    """Gets the data for one step as arrays, if it has the columns that the step was fitted on."""

    def __init__(self, step: Any, takes_unnamed: bool = False) -> None:
        self._width: int = step.n_features_in_
        self._names = list(getattr(step, "feature_names_in_", ()))
        self._takes_unnamed = takes_unnamed or not self._names

    def fits(self, data: Any) -> bool:
        if type(data) is LazyFrame:
            return list(data.series) == self._names
        is_matrix = type(data) is np.ndarray and data.shape[1:] == (self._width,)
        return is_matrix and self._takes_unnamed and len(data) > 0

    def columns(self, data: Any) -> list[Array] | None:
        if not self.fits(data):
            return None
        columns = list(data.series.values() if type(data) is LazyFrame else data.T)
        return columns if all(type(column) is np.ndarray for column in columns) else None

    def numbers(self, data: Any, allows_nan: bool = True) -> Array | None:
        """As a matrix of the floats that the library computes in. It may be the data itself."""
        matrix = self._matrix(data)
        if matrix is None or not matrix.size:
            return None
        sizes = np.abs(matrix)
        is_usual = not (sizes > LARGEST).any() if allows_nan else sizes.max() <= LARGEST
        return matrix if is_usual else None

    def _matrix(self, data: Any) -> Array | None:
        if type(data) is np.ndarray:
            are_numbers = self.fits(data) and _are_numbers(data)
            return data.astype(_float_type({data.dtype}), copy=False) if are_numbers else None
        if columns := self.columns(data):
            dtypes = {column.dtype for column in columns}
            return np.array(columns, _float_type(dtypes)).T if dtypes <= _NUMBER_TYPES else None
        if type(data).__name__ == "DataFrame" and list(data.columns) == self._names:
            are_numbers = hasattr(data, "iloc") and set(data.dtypes) <= _NUMBER_TYPES
            return data.to_numpy(_float_type(set(data.dtypes))) if are_numbers else None
        return None


def _float_type(dtypes: set[np.dtype[Any]]) -> type:
    return np.float32 if np.result_type(*dtypes) == np.float32 else np.float64


def _are_numbers(matrix: Array) -> bool:
    if matrix.dtype == object:  # As pandas joins booleans and numbers.
        return set(map(type, matrix.ravel().tolist())) <= {float, int, bool}
    return matrix.dtype in _NUMBER_TYPES


def is_plain_csr(data: Any, width: int) -> bool:
    """Whether it is a sparse matrix of floats with no missing or huge value."""
    is_csr = getattr(data, "format", None) == "csr" and data.shape[1:] == (width,) and data.shape[0]
    return bool(is_csr and data.dtype.char in "df" and np.abs(data.data).max(initial=0) <= LARGEST)
