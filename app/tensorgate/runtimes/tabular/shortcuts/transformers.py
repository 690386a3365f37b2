"""Short cuts for `transform` of the usual imputer, scalers and encoders."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
import sklearn

from tensorgate.runtimes.tabular.columns import is_missing
from tensorgate.runtimes.tabular.shortcuts.data import LARGEST, Reader, Shortcut
from tensorgate.tensors.datatypes import Array

_NO_COLUMN = -1
_SAMPLE_ROWS = 64


def standard_scaler(step: Any) -> Shortcut | None:
    centre = step.mean_ if step.with_mean else None
    return _scaler(step, (np.subtract, centre), (np.divide, step.scale_ if step.with_std else None))


def robust_scaler(step: Any) -> Shortcut | None:
    return _scaler(step, (np.subtract, step.center_), (np.divide, step.scale_))


def min_max_scaler(step: Any) -> Shortcut | None:
    lowest, highest = step.feature_range if step.clip else (None, None)
    clipping = (np.maximum, lowest), (np.minimum, highest)
    return _scaler(step, (np.multiply, step.scale_), (np.add, step.min_), *clipping)


def _scaler(step: Any, *operations: tuple[np.ufunc, Any]) -> Shortcut | None:
    """Applies each operation whose operand is not None.

    Some releases round the operands to suit float32 data, and some do not. One bit of difference
    can send a row down another branch of a tree, so the step itself shows which is right.
    """
    reader = Reader(step)
    exact = [(operation, x) for operation, x in operations if x is not None]
    rounded = [(operation, np.float32(x)) for operation, x in exact]
    sample = np.random.default_rng(0).lognormal(0, 3, (_SAMPLE_ROWS, 1)).astype(np.float32)
    sample = sample.repeat(step.n_features_in_, axis=1)
    vars(unnamed := copy.copy(step)).pop("feature_names_in_", None)
    expected = unnamed.transform(sample.copy())
    matching = (x for x in (exact, rounded) if np.array_equal(_apply(x, sample), expected, True))
    if (for_float32 := next(matching, None)) is None:
        return None

    def transform(data: Any) -> Any:
        if (matrix := reader.numbers(data)) is None:
            return None
        return _apply(for_float32 if matrix.dtype == np.float32 else exact, matrix)

    return transform


def _apply(operations: Sequence[tuple[np.ufunc, Any]], matrix: Array) -> Array:
    result = matrix.copy("K")
    for operation, operand in operations:
        operation(result, operand, out=result)
    return result


def simple_imputer(step: Any) -> Shortcut | None:
    looks_for_nan = isinstance(step.missing_values, float) and is_missing(step.missing_values)
    if step.add_indicator or not looks_for_nan or any(map(is_missing, step.statistics_.tolist())):
        return None
    if step._fit_dtype not in (object, np.float64, np.float32):
        return None
    reader, fills = Reader(step), step.statistics_.astype(step._fit_dtype)
    keeps_type = step.strategy not in ("mean", "median")

    def fill_numbers(data: Any) -> Any:
        if keeps_type and {x.dtype.char for x in reader.columns(data) or ()} != {fills.dtype.char}:
            return None
        if (matrix := reader.numbers(data)) is None or matrix.itemsize > fills.itemsize:
            return None
        return np.where(np.isnan(matrix), fills.astype(matrix.dtype), matrix)

    def fill_objects(data: Any) -> Any:
        # With no column of objects, pandas would first give the numbers one type.
        if not (columns := reader.columns(data)) or all(x.dtype != object for x in columns):
            return None
        matrix = np.array([column.astype(object) for column in columns]).T
        return np.where(matrix != matrix, fills, matrix)

    return fill_objects if fills.dtype == object else fill_numbers


class _Lookup:
    """Gives each of an encoder's categories a number. `unknown` is for all other values."""

    def __init__(
        self, step: Any, numbers: Sequence[Sequence[float]], unknown: float | None
    ) -> None:
        self._reader, self._unknown = Reader(step), unknown
        self._dtypes = [categories.dtype for categories in step.categories_]
        self._tables = [
            {x if x == x else np.nan: number for x, number in zip(known.tolist(), own, strict=True)}
            for known, own in zip(step.categories_, numbers, strict=True)
        ]

    def __call__(self, data: Any) -> Array | None:
        if not (columns := self._reader.columns(data)):
            return None
        found = []
        for column, table, dtype in zip(columns, self._tables, self._dtypes, strict=True):
            if not _are_comparable(column, dtype):
                return None
            # Every NaN becomes the one object np.nan, which a dict finds by its identity.
            numbers = [table.get(x if x == x else np.nan, self._unknown) for x in column.tolist()]
            if None in numbers:
                return None
            found.append(numbers)
        return np.array(found).T


def _are_comparable(column: Array, categories: np.dtype[Any]) -> bool:
    if column.dtype == object:
        return categories.kind == "O" and set(map(type, column.tolist())) <= {str, int, float, bool}
    is_alike = column.dtype == categories or column.dtype == np.float64
    return is_alike and categories.kind in "bif" and not (np.abs(column) > LARGEST).any()


def ordinal_encoder(step: Any) -> Shortcut | None:
    if step._infrequent_enabled:
        return None
    numbers = [
        [code if x == x else step.encoded_missing_value for code, x in enumerate(categories)]
        for categories in step.categories_
    ]
    unknown = step.unknown_value if step.handle_unknown == "use_encoded_value" else None
    lookup = _Lookup(step, numbers, unknown)
    return lambda data: None if (codes := lookup(data)) is None else codes.astype(step.dtype)


def one_hot_encoder(step: Any) -> Shortcut:
    starts = np.cumsum([0, *step._n_features_outs])
    hot = [_hot_columns(step, index, start) for index, start in enumerate(starts[:-1])]
    ignores_unknown = step.handle_unknown == "ignore" and step.drop is None  # Or else it warns.
    lookup, width = _Lookup(step, hot, _NO_COLUMN if ignores_unknown else None), int(starts[-1])
    is_array = sklearn.get_config().get("sparse_interface") == "sparray"
    csr = scipy.sparse.csr_array if is_array else scipy.sparse.csr_matrix

    def transform(data: Any) -> Any:
        if (columns := lookup(data)) is None:
            return None
        rows, places = np.nonzero(columns != _NO_COLUMN)
        if step.sparse_output:
            row_starts = np.searchsorted(rows, np.arange(len(columns) + 1)).astype(np.int32)
            parts = np.ones(len(rows), step.dtype), columns[rows, places].astype(np.int32)
            return csr((*parts, row_starts), (len(columns), width))
        result = np.zeros((len(columns), width), step.dtype)
        result[rows, columns[rows, places]] = 1
        return result

    return transform


def _hot_columns(step: Any, index: int, start: int) -> list[int]:
    """The column of the output that each of one input's categories sets to 1."""
    grouped = step._default_to_infrequent_mappings[index] if step._infrequent_enabled else None
    codes = np.arange(len(step.categories_[index])) if grouped is None else grouped
    drops = step._drop_idx_after_grouping
    dropped = len(codes) if drops is None or drops[index] is None else drops[index]
    return list(np.where(codes == dropped, _NO_COLUMN, start + codes - (codes > dropped)).tolist())
