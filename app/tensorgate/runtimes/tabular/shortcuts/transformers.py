"""Short cuts for `transform` of the usual imputer, scalers and encoders."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
import sklearn

from tensorgate.runtimes.tabular.columns import is_missing
from tensorgate.runtimes.tabular.shortcuts.data import LARGEST, Reader, Shortcut
from tensorgate.tensors.datatypes import Array

_NO_COLUMN = -1


def standard_scaler(step: Any) -> Shortcut:
    return _scaler(step, step.mean_ if step.with_mean else 0, step.scale_ if step.with_std else 1)


def robust_scaler(step: Any) -> Shortcut:
    centre = step.center_ if step.with_centering else 0
    return _scaler(step, centre, step.scale_ if step.with_scaling else 1)


def _scaler(step: Any, centre: Any, scale: Any) -> Shortcut:
    reader = Reader(step)
    return lambda data: None if (x := reader.numbers(data)) is None else (x - centre) / scale


def min_max_scaler(step: Any) -> Shortcut:
    reader = Reader(step)

    def transform(data: Any) -> Any:
        if (matrix := reader.numbers(data)) is None:
            return None
        scaled = matrix * step.scale_ + step.min_
        return scaled.clip(*step.feature_range) if step.clip else scaled

    return transform


def simple_imputer(step: Any) -> Shortcut | None:
    looks_for_nan = isinstance(step.missing_values, float) and is_missing(step.missing_values)
    if step.add_indicator or not looks_for_nan or any(map(is_missing, step.statistics_.tolist())):
        return None
    if step._fit_dtype not in (object, np.float64):
        return None
    reader, fills = Reader(step), step.statistics_.astype(step._fit_dtype)
    keeps_type = step.strategy not in ("mean", "median")

    def fill_numbers(data: Any) -> Any:
        if keeps_type and {x.dtype.char for x in reader.columns(data) or ()} != {"d"}:
            return None
        matrix = reader.numbers(data)
        return None if matrix is None else np.where(np.isnan(matrix), fills, matrix)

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
