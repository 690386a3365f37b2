"""The inputs of a tabular model: a table's named columns, or one matrix.

Such a model's clients know it by its training data, not by a signature, so a table is taken in any
form that has one meaning. A missing value is NaN among numbers and None among strings.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorgate.errors import InvalidInput
from tensorgate.tensors.conform import conform, to_tensor
from tensorgate.tensors.datatypes import BY_DTYPE, DATATYPES, Array, Datatype
from tensorgate.tensors.json.document import describe
from tensorgate.tensors.json.reader import read_items, read_slices, read_tensor
from tensorgate.tensors.limits import check_string_count
from tensorgate.tensors.spec import TensorSpec, fits, shape_mismatch
from tensorgate.util.text import counted, listing, quote, unknown

_FP64, _INT64, _BYTES = DATATYPES["FP64"], DATATYPES["INT64"], DATATYPES["BYTES"]
_FILLERS = {"bool": False, "integer": 0, "float": 0, "bytes": ""}
_LARGEST_EXACT = 2**53


def natural_datatype(items: list[Any]) -> Datatype:
    """The one that pandas would give these JSON values."""
    types = {type(item) for item in items if item is not None and item == item}
    if types & {str, dict}:
        return _BYTES
    if types == {bool}:
        return DATATYPES["BOOL"]
    return _INT64 if types == {int} else _FP64


def copy_cells(value: Any, name: str) -> Array:
    """Copy an in-memory column or matrix, which may have missing cells. Raises ValueError."""
    if np.ma.isMaskedArray(value) or (hasattr(value, "dtype") and np.asarray(value).dtype != "O"):
        return to_tensor(value)
    cells = np.array(value, object, order="C")
    if set(map(type, cells.ravel().tolist())) - {type(None)} == {bytes}:
        return cells
    items = [x.item() if isinstance(x, np.generic) else x for x in cells.flat]
    # NAType is pandas' own missing value.
    items = [None if type(x).__name__ == "NAType" else x for x in items]
    if not any(isinstance(item, str | bytes) for item in items):
        if strangers := set(map(type, items)) - {bool, int, float, type(None)}:
            raise ValueError(f"expected numbers or strings, got {strangers.pop().__name__}")
        return _read_plain_cells(items, list(cells.shape), name, natural_datatype(items))
    gaps = [index for index, item in enumerate(items) if item is None or item != item]
    cells.flat[gaps] = ""
    array = conform(cells, _BYTES)
    array.flat[gaps] = None
    return array


def _read_cells(items: list[Any], shape: list[int], name: str, datatype: Datatype) -> Array:
    """As `read_items`, but null is missing. Integers and booleans with a gap become FP64."""
    # Python's json writes a pandas gap as NaN, among strings too.
    gaps = [index for index, item in enumerate(items) if item is None or item != item]
    if not gaps:
        return read_items(items, shape, name, datatype)
    items = items.copy()
    for index in gaps:
        items[index] = _FILLERS[datatype.kind]
    array = read_items(items, shape, name, datatype)
    if datatype.kind in ("bool", "integer"):
        array = array.astype(np.float64)
    array.flat[gaps] = None if datatype is _BYTES else math.nan
    return array


@dataclass(frozen=True, slots=True)
class Table:
    """The columns that a tabular model takes, and how to read and arrange them."""

    specs: Mapping[str, TensorSpec]
    """Columns, each of shape [-1], in the model's order; or one matrix."""

    untyped: frozenset[str] = frozenset()
    """Columns whose type the model does not tell. They reach it as they came."""

    examples: Mapping[str, Any] = field(default_factory=dict)
    """A value that the model takes, for each column that may not take just any."""

    has_underscores: bool = False
    """Whether the model's library put underscores for the spaces in its columns' names."""

    column_prefix: str | None = None
    """Set if the library names a matrix's columns itself: by this text and a number from 0."""

    holds_objects: bool = False
    """Whether its one input takes each row's JSON object whole."""

    keeps_float32: bool = False
    """Whether the model computes in the type that it is given, so that FP32 is not widened."""

    def for_names(self, names: Collection[str]) -> "Table":
        """Itself; or its matrix as columns, if these are the library's own names for them."""
        prefix, matrix = self.column_prefix, self.matrix
        if prefix is None or not matrix or not matrix.shape:
            return self
        if not any(x.startswith(prefix) and x[len(prefix) :].isdigit() for x in names):
            return self
        own = [f"{prefix}{index}" for index in range(matrix.shape[1])]
        return Table({name: TensorSpec(name, matrix.datatype, [-1]) for name in own})

    @property
    def matrix(self) -> TensorSpec | None:
        first = next(iter(self.specs.values()))
        return first if len(first.shape or ()) == 2 else None

    @property
    def is_numeric(self) -> bool:
        return not self.untyped and all(x.datatype == "FP64" for x in self.specs.values())

    def find(self, name: str) -> TensorSpec | None:
        return self.specs.get(name.replace(" ", "_") if self.has_underscores else name)

    def spec(self, name: str) -> TensorSpec:
        if (spec := self.find(name)) is None:
            raise InvalidInput(unknown("input", name, self.specs))
        return spec

    def read(self, value: Any, name: str) -> Array:
        """Read one input from JSON that names no datatype."""
        spec = self.spec(name)
        if spec.name not in self.untyped and spec.datatype in ("FP64", "BYTES"):
            return read_plainly(value, name, DATATYPES[spec.datatype])

        def convert(items: list[Any], shape: list[int], name: str, _: None) -> Array:
            datatype = natural_datatype(items)
            if datatype is _BYTES and spec.name not in self.untyped:
                datatype = DATATYPES[spec.datatype]  # For the error.
            return _read_cells(items, shape, name, datatype)

        return read_tensor(value, name, None, convert)

    def read_as(self, value: Any, name: str, datatype: Datatype, content_type: object) -> Array:
        """Read one input from JSON that names its datatype."""
        if content_type == "pd_json":
            return read_slices(value, lambda texts: {name: _read_json_texts(texts, name)})[name]
        return read_tensor(value, name, datatype, _read_cells)

    def arrange(self, given: Mapping[str, Array]) -> dict[str, Array]:
        """Return the tensors under the model's names, in its shapes and, if exact, its types."""
        arranged: dict[str, Array] = {}
        named = self._named(given)
        is_narrow = self._is_narrow(named)
        for name, array in named.items():
            spec = self.spec(name)
            if spec.name in arranged:
                raise InvalidInput(f"input {quote(spec.name)} is given twice")
            if array.shape[1:] == (1,) and spec.shape == (-1,):
                array = array.reshape(-1)
            if not fits(array.shape, spec.shape):
                raise InvalidInput(
                    f"input {quote(name)}: {shape_mismatch(array.shape, spec.shape)}"
                )
            arranged[spec.name] = self._typed(array, spec, is_narrow)
        if missing := [x for x, s in self.specs.items() if not s.optional and x not in arranged]:
            raise InvalidInput(f"missing input {listing(missing)}; got {listing(given)}")
        _check_row_counts(arranged)
        return arranged

    def _named(self, given: Mapping[str, Array]) -> Mapping[str, Array]:
        """Where the names say nothing, go by position."""
        if not given or any(map(self.find, given)):
            return given
        (name, array), *others = given.items()
        if matrix := self.matrix:
            if (own := self.for_names(given).specs).keys() == given.keys():
                return {matrix.name: self._joined({x: given[x] for x in own}, matrix)}
            return {matrix.name: self._joined(given, matrix) if others else array}
        if others or (array.ndim < 2 and len(self.specs) > 1):
            return given
        if len(self.specs) == 1 and array.shape[1:] in ((), (1,)):
            return dict.fromkeys(self.specs, array)
        if array.shape[1:] != (len(self.specs),):
            raise InvalidInput(
                f"input {quote(name)} has shape {list(array.shape)}; expected the columns "
                f"{listing(self.specs)} by name, or in that order as [-1, {len(self.specs)}]"
            )
        return dict(zip(self.specs, array.T.copy(), strict=True))

    def _joined(self, columns: Mapping[str, Array], matrix: TensorSpec) -> Array:
        for name, array in columns.items():
            if not array.ndim or array.shape[1:] not in ((), (1,)) or array.dtype.kind == "O":
                raise InvalidInput(
                    f"input {quote(name)}: the model takes one matrix, or its columns of numbers "
                    f"in order; got {BY_DTYPE[array.dtype].name} {list(array.shape)} among several"
                )
        _check_row_counts(columns)
        is_narrow = self._is_narrow(columns)
        return np.column_stack([self._typed(x, matrix, is_narrow) for x in columns.values()])

    def _is_narrow(self, tensors: Mapping[str, Array]) -> bool:
        return self.keeps_float32 and "f" in [array.dtype.char for array in tensors.values()]

    def _typed(self, array: Array, spec: TensorSpec, is_narrow: bool) -> Array:
        """Requests of one type can share a batch, so cast whatever keeps its value."""
        came, wanted = BY_DTYPE[array.dtype], DATATYPES[spec.datatype]
        if came is wanted or spec.name in self.untyped:
            return array
        if _BYTES in (came, wanted):
            check_string_count(spec.name, array.size)
            if _is_all_missing(array):  # pandas guesses the type of an empty column.
                return np.full(array.shape, None if wanted is _BYTES else math.nan)
            expected = "strings (BYTES)" if wanted is _BYTES else f"numbers ({wanted.name})"
            raise InvalidInput(f"input {quote(spec.name)}: expected {expected}, got {came.name}")
        if wanted is _FP64:
            if is_narrow and np.can_cast(array.dtype, np.float32):  # NumPy joins these as float32.
                return array.astype(np.uint8) if came.kind == "bool" else array
            is_exact = came.kind != "integer" or _is_within(array, _LARGEST_EXACT)
            return array.astype(np.float64) if is_exact else array
        with np.errstate(invalid="ignore"):
            cast = array.astype(wanted.dtype)
        return cast if np.array_equal(cast, array) else array


def read_plainly(value: Any, name: str, datatype: Datatype) -> Array:
    """Read FP64 or BYTES. To a tabular model, true and false are the numbers 1 and 0."""
    return read_tensor(value, name, datatype, _read_plain_cells)


def _read_plain_cells(items: list[Any], shape: list[int], name: str, datatype: Datatype) -> Array:
    if datatype is _FP64 and bool in set(map(type, items)):
        items = [int(item) if type(item) is bool else item for item in items]
    return _read_cells(items, shape, name, datatype)


def _read_json_texts(texts: Any, name: str) -> Array:
    """MLServer's pandas codec writes each cell of a non-string object column as JSON."""
    import orjson  # A model's own environment need not have it, and never comes here.

    try:
        # Only a string may be long: parsing a long list costs many times its size.
        if type(texts) is list and all(len(x) < 1024 or x[:1] == '"' for x in texts):
            cells = list(map(orjson.loads, texts))
            return read_tensor(cells, name, natural_datatype(cells), _read_cells)
    except (TypeError, KeyError, orjson.JSONDecodeError):
        pass
    raise InvalidInput(
        f'input {quote(name)}: with the content_type pd_json, "data" must be a list of JSON '
        f"texts, one for each cell; got {describe(texts)}"
    )


def _is_within(array: Array, limit: int) -> bool:
    return not array.size or (-limit <= int(array.min()) and int(array.max()) <= limit)


def _is_all_missing(array: Array) -> bool:
    return all(item is None or item != item for item in array.flat)


def _check_row_counts(tensors: Mapping[str, Array]) -> None:
    first = next(iter(tensors), "")
    if not first or not (rows := len(tensors[first])):
        raise InvalidInput(
            f"expected at least one row; got the inputs {listing(tensors)} with none"
        )
    for name, array in tensors.items():
        if len(array) != rows:
            raise InvalidInput(
                f"input {quote(name)} has {counted(len(array), 'row')}, but {quote(first)} has "
                f"{rows}; all columns must be equally long"
            )
