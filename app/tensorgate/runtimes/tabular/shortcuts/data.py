"""The data that short cuts take."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tensorgate.runtimes.tabular.inputs import LazyFrame
from tensorgate.tensors.datatypes import Array

Shortcut: TypeAlias = Callable[[Any], Any]

LARGEST = 1e15
"""Up to here, a whole number is exact as a float64, and no number overflows a float32."""

_NUMBER_TYPES = {np.dtype(np.float64), np.dtype(np.int64), np.dtype(bool)}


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
        """As a float64 matrix, which may be the data itself."""
        matrix = self._matrix(data)
        if matrix is None or not matrix.size:
            return None
        sizes = np.abs(matrix)
        is_usual = not (sizes > LARGEST).any() if allows_nan else sizes.max() <= LARGEST
        return matrix if is_usual else None

    def _matrix(self, data: Any) -> Array | None:
        if type(data) is np.ndarray:
            return (
                data.astype(float, copy=False) if self.fits(data) and _are_numbers(data) else None
            )
        if columns := self.columns(data):
            are_numbers = all(column.dtype in _NUMBER_TYPES for column in columns)
            return np.array(columns, float).T if are_numbers else None
        if type(data).__name__ == "DataFrame" and list(data.columns) == self._names:
            are_numbers = hasattr(data, "iloc") and set(data.dtypes) <= _NUMBER_TYPES
            return data.to_numpy(float) if are_numbers else None
        return None


def _are_numbers(matrix: Array) -> bool:
    if matrix.dtype == object:  # As pandas joins booleans and numbers.
        return set(map(type, matrix.ravel().tolist())) <= {float, int, bool}
    return matrix.dtype in _NUMBER_TYPES


def is_plain_csr(data: Any, width: int) -> bool:
    """Whether it is a sparse matrix of float64 with no missing or huge value."""
    is_csr = getattr(data, "format", None) == "csr" and data.shape[1:] == (width,) and data.shape[0]
    return bool(is_csr and data.dtype == "d" and np.abs(data.data).max(initial=0) <= LARGEST)
