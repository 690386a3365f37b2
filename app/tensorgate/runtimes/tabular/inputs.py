"""From a request's tensors to the matrix or DataFrame that a model was fitted on."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from random import Random
from typing import Any

import numpy as np

from tensorgate.contract import Tensors
from tensorgate.errors import ConfigError, InvalidInput
from tensorgate.runtimes.tabular import probes
from tensorgate.runtimes.tabular.columns import (
    FLOAT32,
    NUMBER,
    Categories,
    Column,
    is_missing,
    with_declared,
)
from tensorgate.tensors.conform import conform
from tensorgate.tensors.datatypes import DATATYPES, Array, object_array
from tensorgate.tensors.spec import TensorSpec
from tensorgate.tensors.table import Table
from tensorgate.util.text import listing, quote, shorten

MATRIX = "features"
FLOAT32_MATRIX = {MATRIX: FLOAT32}
"""All that `model.toml` can declare of a matrix."""

_MOST_VARIED = 1000
"""A wider made-up matrix repeats its columns."""

_DATATYPES = {"integer": "INT64", "boolean": "BOOL"}
_DATATYPES |= dict.fromkeys(("text", "datetime", "label"), "BYTES")
_EXAMPLES = {"datetime": "2024-01-31T12:00:00", "text": "hello", "label": "a", "boolean": True}


def _pandas() -> Any:
    """Imported on use: the environment of a model that takes a matrix need not have it."""
    return import_module("pandas")


class LazyFrame:
    """A DataFrame's columns. Building the frame itself can cost more than a prediction."""

    def __init__(self, series: dict[str, Any]) -> None:
        self.series = series

    def frame(self) -> Any:
        series = self.series
        types = {x.dtype.char if type(x) is np.ndarray else "" for x in series.values()}
        if types in ({"d"}, {"f"}):
            # One block is many times faster to build, and for the model to read.
            return _pandas().DataFrame(np.column_stack(list(series.values())), columns=list(series))
        return _pandas().DataFrame(series)

    def take(self, indices: int | list[int]) -> Any:
        """Some of the columns by position; or one, as a pandas Series."""
        names = list(self.series)
        if isinstance(indices, list):
            return LazyFrame({names[x]: self.series[names[x]] for x in indices})
        return _pandas().Series(self.series[names[indices]], name=names[indices], copy=True)


class Inputs:
    """A model's named columns; or, with none, a matrix of `width` numbers in each row."""

    def __init__(
        self,
        found: Mapping[str, Column],
        declared: Mapping[str, Column],
        width: int = -1,
        has_underscores: bool = False,
        column_prefix: str | None = None,
        in_matrix: Sequence[Column] = (),
    ) -> None:
        if not found and declared not in ({}, FLOAT32_MATRIX):
            raise ConfigError(
                "parameters.columns: the model takes one matrix, which has no named columns; "
                f'it can only be declared as a whole, with {MATRIX} = "float32"'
            )
        self.columns = columns = with_declared(found, declared) if found else {}
        self._rounded = [name for name, column in columns.items() if column.kind == "float32"]
        if not columns and (declared or any(column.kind == "float32" for column in in_matrix)):
            self._rounded = [MATRIX]
        self._in_matrix = in_matrix
        specs = [
            TensorSpec(name, _DATATYPES.get(column.kind, "FP64"), [-1], not column.is_used)
            for name, column in columns.items()
        ]
        self.table = Table(
            {spec.name: spec for spec in specs or [TensorSpec(MATRIX, "FP64", [-1, width])]},
            frozenset(name for name, column in columns.items() if column.kind in ("any", "label")),
            {name: _example(column) for name, column in columns.items() if column.kind != "any"},
            has_underscores,
            column_prefix,
        )

    @property
    def are_known(self) -> bool:
        """Whether `sample` is more than a guess."""
        guessed = [x for x in self.columns.values() if x.is_used and x.kind == "any"]
        return not guessed and self.table.specs.get(MATRIX) != TensorSpec(MATRIX, "FP64", [-1, -1])

    def sample(self) -> Tensors:
        """Two made-up rows; with one, some models drop the row axis."""
        if matrix := self.table.matrix:
            return {MATRIX: np.ones((2, abs((matrix.shape or ())[1])))}
        cells = {name: self.table.examples.get(name, 1) for name in self.columns}
        return {
            name: np.full(2, cell.encode(), object) if isinstance(cell, str) else np.full(2, cell)
            for name, cell in cells.items()
        }

    def probe_rows(self) -> Iterator[Tensors]:
        """Varied made-up rows, each as a request of its own."""
        random = Random(0)
        if matrix := self.table.matrix:
            width = abs((matrix.shape or ())[1])
            first = self._in_matrix[:_MOST_VARIED] or [NUMBER] * min(width, _MOST_VARIED)
            block = np.column_stack([probes.cells(column, random) for column in first])
            return ({MATRIX: np.resize(row, (1, width))} for row in block)
        cells = {name: probes.cells(column, random) for name, column in self.columns.items()}
        return (
            self.table.arrange({name: x[row : row + 1] for name, x in cells.items()})
            for row in range(probes.ROW_COUNT)
        )

    @property
    def merging_risk(self) -> str:
        """Why a row might reach the model in another form when it is among others."""
        for name, column in self.columns.items():
            if column.kind == "datetime":
                return f"pandas chooses the time unit of column {quote(name)} from all its rows"
            if column.is_category and not column.categories:
                return f"pandas numbers the categories of column {quote(name)} from all its rows"
        return ""

    def rounded(self, tensors: Tensors) -> Tensors:
        """With the inputs that were float32 in training as float32."""
        result = dict(tensors)
        for name in self._rounded:
            try:
                result[name] = conform(tensors[name].astype(float), DATATYPES["FP32"])
            except ValueError as error:
                raise InvalidInput(f"input {quote(name)}: {error}") from None
        return result

    def matrix(self, tensors: Tensors) -> Array:
        """All as numbers, with categories as their codes."""
        if not self.columns:
            return tensors[MATRIX]
        matrix = np.empty((len(next(iter(tensors.values()))), len(self.columns)))
        for index, (name, column) in enumerate(self.columns.items()):
            values = _decoded(name, tensors[name], column)
            if column.categories:
                codes = _codes(name, values, column.categories)
                values = np.where(codes < 0, np.nan, codes)
            matrix[:, index] = values
        return matrix

    def frame(self, tensors: Tensors) -> Any:
        return self.lazy_frame(tensors).frame()

    def lazy_frame(self, tensors: Tensors) -> LazyFrame:
        rows = len(next(iter(tensors.values())))
        series = {
            name: _series(name, tensors[name], column) if name in tensors else np.full(rows, np.nan)
            for name, column in self.columns.items()
        }
        return LazyFrame(series)

    def likely_causes(self, tensors: Tensors) -> str:
        """A library's error counts columns within some inner step, so name the likely ones."""
        found: dict[str, list[str]] = {}
        for name, array in self.rounded(tensors).items():
            column = self.columns.get(name, Column())
            if column.is_used and (
                problem := _unusual_value(_decoded(name, array, column), column)
            ):
                found.setdefault(problem, []).append(name)
        causes = "".join(f"; {problem} in {listing(names)}" for problem, names in found.items())
        return causes + self._advice_on_dates(tensors)

    def _advice_on_dates(self, tensors: Tensors) -> str:
        """Only model.toml can tell that the user's own step wants dates, and not their text."""
        untyped = [name for name, x in self.columns.items() if x.kind == "any" and x.is_used]
        dates = [name for name in untyped if name in tensors and _starts_with_a_date(tensors[name])]
        lines = " and ".join(
            f'{json.dumps(name, ensure_ascii=False)} = "datetime"' for name in dates
        )
        return (
            lines
            and f"; if it needs dates, write in model.toml, under [parameters.columns]: {lines}"
        )


def _starts_with_a_date(cells: Array) -> bool:
    first = next((cell for cell in cells.flat if cell is not None), None)
    return isinstance(first, bytes) and bool(re.match(rb"\d{4}-\d\d-\d\d", first))


def _example(column: Column) -> Any:
    known = (value for value in column.seen if not is_missing(value))
    return next(known, _EXAMPLES.get(column.kind, 1 if column.kind == "integer" else 1.0))


def _unusual_value(values: Array, column: Column) -> str:
    if (
        column.seen
        and column.kind != "datetime"
        and not {x for x in values.tolist() if not is_missing(x)} <= set(column.seen)
    ):
        return "an unseen category"
    if any(map(is_missing, values.ravel().tolist())):
        return "a missing value"
    return "an infinite value" if values.dtype.kind == "f" and np.isinf(values).any() else ""


def _decoded(name: str, array: Array, column: Column) -> Array:
    if array.dtype != DATATYPES["BYTES"].dtype:
        return array
    texts: list[Any] = []
    try:
        texts.extend(column.missing_value if x is None else x.decode() for x in array.tolist())
    except UnicodeDecodeError:
        raise InvalidInput(
            f"input {quote(name)} at [{len(texts)}]: expected UTF-8 text, got other bytes"
        ) from None
    return object_array(texts)


def _series(name: str, array: Array, column: Column) -> Any:
    values = _decoded(name, array, column)
    if column.categories:
        codes = _codes(name, values, column.categories)
        return _pandas().Categorical.from_codes(codes, column.categories.values)
    if column.is_category:
        return _pandas().Categorical(values)
    if column.kind == "datetime":
        return _datetimes(name, values, _example(column))
    if column.kind == "label":
        return _labels(name, values)
    if column.needs_objects:
        return _pandas().Series(
            [column.missing_value if is_missing(x) else x for x in values.tolist()], dtype=object
        )
    return values


def _labels(name: str, values: Array) -> Array:
    labels = [int(x) if type(x) is float and x.is_integer() else x for x in values.tolist()]
    for row, label in enumerate(labels):
        if not isinstance(label, str | int):
            raise InvalidInput(
                f"input {quote(name)} at [{row}]: expected a string or a whole number, got "
                f"{'a missing value' if is_missing(label) else label}; send the category that "
                "stood for it in training"
            )
    return object_array(labels)


def _codes(name: str, values: Array, categories: Categories) -> Array:
    """-1 is missing, as in pandas."""
    codes = []
    for row, value in enumerate(values.tolist()):
        code = -1 if is_missing(value) else categories.code(value)
        if code is None and categories.refuses_unseen:
            raise InvalidInput(
                f"input {quote(name)} at [{row}]: got the unseen category {shorten(repr(value))}; "
                f"expected null or {categories.expectation()}"
            )
        codes.append(-1 if code is None else code)
    return np.array(codes, np.int64)


def _datetimes(name: str, texts: Array, example: str) -> Any:
    try:
        times = _pandas().to_datetime(texts, format="ISO8601", errors="coerce")
    except ValueError:
        raise InvalidInput(f"input {quote(name)}: all times must have the same offset") from None
    for row in np.flatnonzero(_pandas().isna(times) & ~_pandas().isna(texts)):
        raise InvalidInput(
            f"input {quote(name)} at [{row}]: expected an ISO 8601 date or time, such as "
            f"{example}; got {quote(texts[row])}"
        )
    return times
