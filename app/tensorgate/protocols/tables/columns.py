"""Matches a table's header to a model's inputs, and turns blocks of rows into tensors."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType
from typing import Any

import numpy as np

from tensorgate.contract import Signature, Tensors
from tensorgate.errors import InvalidInput
from tensorgate.tensors.datatypes import DATATYPES, Array, Datatype, object_array
from tensorgate.tensors.spec import TensorSpec
from tensorgate.util.text import counted, listing, quote, suggestion, unknown

MOST_COLUMNS = 2**14
_LARGEST_EXACT = 2**53


@dataclass(slots=True)
class Block:
    """Some rows of a table."""

    cells: Mapping[int, Any]
    """A list or an array for each column that the model takes, by its position in the header."""

    kept: Sequence[Any]
    """The columns that pass through, as the file has them."""

    numbers: Sequence[int]
    unit: str = "row"

    def where(self, index: int) -> str:
        return f"{self.unit} {self.numbers[index]}"


def folded(name: str) -> str:
    """A name without what people vary when they type it: letter case, spaces and underscores."""
    return " ".join(name.replace("_", " ").casefold().split())


class InputNames:
    """Finds the input that a column's name means."""

    def __init__(self, specs: Mapping[str, TensorSpec]) -> None:
        self._specs = specs
        self._by_folded: dict[str, TensorSpec | None] = {}
        for name, spec in specs.items():
            self._by_folded[folded(name)] = None if folded(name) in self._by_folded else spec

    def find(self, name: str) -> TensorSpec | None:
        return self._specs.get(name) or self._by_folded.get(folded(name))


def matrix_input(signature: Signature) -> TensorSpec | None:
    """The input that takes all of a table's columns, in order, if the model has such a one."""
    specs = [x for x in signature.inputs.values() if not x.optional or len(signature.inputs) == 1]
    if len(specs) != 1 or len(specs[0].shape or ()) > 2:
        return None
    is_one_column = specs[0].shape is not None and tuple(specs[0].shape[1:]) in ((), (1,))
    is_named = specs[0].datatype == "BYTES" or (signature.table and not signature.table.matrix)
    return None if is_one_column and is_named else specs[0]


class Columns:
    """Which column of one table feeds which input.

    With `keep` as None, a column that the model does not take is refused; otherwise it is ignored.
    A column with no name, such as pandas' index, is always ignored.
    """

    def __init__(
        self, header: Sequence[str], signature: Signature, keep: Collection[str] | None = None
    ) -> None:
        if len(header) > MOST_COLUMNS:
            raise InvalidInput(f"the table has {len(header)} columns; the limit is {MOST_COLUMNS}")
        self.header, self.signature = header, signature
        self.kept = [self._position(name) for name in dict.fromkeys(keep or ())]
        self.ignored: dict[str, None] = {}
        self._is_strict = keep is None
        self._names = InputNames(signature.inputs)
        named = [index for index, name in enumerate(header) if name.strip()]
        self.matrix = matrix_input(signature)
        if self.matrix and any(self._names.find(header[index]) for index in named):
            # A column with the input's name holds all of it, unless it is one of just enough.
            self.matrix = self.matrix if 1 < len(named) == self._width(self.matrix) else None
        self.specs = self._in_order(named, self.matrix) if self.matrix else self._by_name(named)

    def _position(self, name: str) -> int:
        if self.header.count(name) > 1:
            raise InvalidInput(f"--keep: the file has the column {quote(name)} twice; rename one")
        if name in self.header:
            return self.header.index(name)
        alike = [index for index, other in enumerate(self.header) if folded(other) == folded(name)]
        if len(alike) != 1:
            raise InvalidInput(f"--keep: {unknown('column', name, self.header, 'the file')}")
        return alike[0]

    @staticmethod
    def _width(matrix: TensorSpec) -> int:
        return -1 if matrix.shape is None else [*matrix.shape[1:], 1][0]

    def _in_order(self, named: list[int], matrix: TensorSpec) -> dict[int, TensorSpec]:
        width = self._width(matrix)
        if width != len(named):
            named = [index for index in named if index not in self.kept]
        if not named or width not in (-1, len(named)):
            fix = "leave the others out" if self._is_strict else "name the others with --keep"
            raise InvalidInput(
                f"input {quote(matrix.name)} takes {counted(abs(width), 'column')} in order, but "
                f"the table has {len(named)}: {listing([self.header[index] for index in named])}"
                + (f"; {fix}" if len(named) > width else "")
            )
        if table := self.signature.table:  # A booster's own names, such as f1, give the order.
            own = InputNames(specs := table.for_names([f"{table.column_prefix}0"]).specs)
            found = {spec.name: x for x in named if (spec := own.find(self.header[x]))}
            if len(found) == len(named):
                named = [found[name] for name in specs]
        return dict.fromkeys(named, matrix)

    def _by_name(self, named: list[int]) -> dict[int, TensorSpec]:
        positions: dict[str, int] = {}
        others = []
        for index in named:
            if (spec := self._names.find(self.header[index])) is None:
                others += [] if index in self.kept else [self.header[index]]
            elif positions.setdefault(spec.name, index) != index:
                raise InvalidInput(f"the table has the column {quote(spec.name)} twice")
        if missing := self.signature.missing(positions):
            hints = (
                f"; it has {quote(x)}{y}" for x in others[:20] if (y := suggestion(x, missing))
            )
            raise InvalidInput(
                f"the table lacks the column {listing(missing)}; its header is "
                f"{listing(self.header)}{next(hints, '')}"
            )
        for name in others:
            self.note_unknown(name)
        specs = {positions[x]: spec for x, spec in self.signature.inputs.items() if x in positions}
        used = {x: y for x, y in specs.items() if not (y.optional and self.is_untyped(y))}
        if not used:
            raise InvalidInput(f"the table has none of the inputs {listing(self.signature.inputs)}")
        return used

    def note_unknown(self, name: str) -> None:
        """Refuse or ignore a column that feeds no input."""
        if self.matrix or self._names.find(name):
            raise InvalidInput(f"the first row has no {quote(name)}; all rows must be alike")
        if self._is_strict:
            raise InvalidInput(unknown("column", name, self.signature.inputs))
        self.ignored[name] = None

    @property
    def keeps_float32(self) -> bool:
        return self.signature.table is not None and self.signature.table.keeps_float32

    def is_untyped(self, spec: TensorSpec) -> bool:
        return self.signature.table is not None and spec.name in self.signature.table.untyped

    def tensors(self, block: Block) -> Tensors:
        """The block's inputs, for `Signature.arrange` to check."""
        arrays = [self._read(block, position) for position in self.specs]
        if matrix := self.matrix:
            if any(array.ndim != 1 for array in arrays):
                raise InvalidInput(f"input {quote(matrix.name)}: a cell must hold one value")
            arrays = [np.column_stack(arrays) if len(arrays) > 1 else arrays[0]]
        return {
            spec.name: array[:, None] if array.ndim == 1 and len(spec.shape or ()) == 2 else array
            for spec, array in zip(self.specs.values(), arrays, strict=False)
        }

    def _read(self, block: Block, position: int) -> Array:
        cells, spec = block.cells[position], self.specs[position]
        datatype = DATATYPES[spec.datatype]
        if isinstance(cells, np.ndarray):
            if cells.dtype == datatype.dtype or self.is_untyped(spec):
                return cells
            if self.keeps_float32 and spec.datatype == "FP64" and np.can_cast(cells.dtype, "f"):
                return cells  # `Table.arrange` widens them, unless one column is float32.
            if datatype.kind == "float" and (cast := _as_floats(cells, datatype)) is not None:
                return cast
            cells = cells.tolist()
        elif datatype.kind == "bytes" and (texts := self._as_texts(cells)) is not None:
            return texts
        try:
            array = self.signature.read(cells, spec.name)
        except InvalidInput:
            for index, cell in enumerate(cells):
                try:
                    self.signature.read(cell, spec.name)
                except InvalidInput as fault:
                    column = f", column {quote(self.header[position])}" if self.matrix else ""
                    raise InvalidInput(f"{block.where(index)}{column}: {fault}") from None
            raise
        if array.dtype.kind == "f" and (datatype.kind == "integer" or self.is_untyped(spec)):
            for index, *_ in np.argwhere(np.abs(array) >= _LARGEST_EXACT):
                if type(cells[index]) is int:
                    raise InvalidInput(f"{block.where(index)}: {_would_round(spec.name)}")
        return array

    def _as_texts(self, cells: list[Any]) -> Array | None:
        allowed = {str, bytes, NoneType} if self.signature.table else {str, bytes}
        if not set(map(type, cells)) <= allowed:
            return None
        try:
            return object_array([x.encode() if type(x) is str else x for x in cells])
        except UnicodeEncodeError:
            return None


def _as_floats(numbers: Array, datatype: Datatype) -> Array | None:
    """None if one of them is too large."""
    try:
        with np.errstate(all="ignore", over="raise"):
            return datatype.cast(numbers)
    except FloatingPointError:
        return None


def _would_round(name: str) -> str:
    return (
        f"input {quote(name)} has an integer past 2^53 as well as missing values or fractions, "
        "so it would be rounded; send those rows apart"
    )


def concatenate(name: str, parts: Sequence[Array]) -> Array:
    """Join the blocks of one input. A tabular model's column may have another type in each."""
    if len({part.shape[1:] for part in parts}) > 1:
        raise InvalidInput(f"input {quote(name)} has rows of unequal length")
    if any(part.dtype.hasobject for part in parts):
        if not all(x.dtype.hasobject or np.isnan(x).all() for x in parts):
            raise InvalidInput(f"input {quote(name)} has both numbers and text")
        parts = [x if x.dtype.hasobject else np.full(x.shape, None) for x in parts]
    whole = np.concatenate(parts)
    integers = [part for part in parts if part.dtype.kind in "iu" and whole.dtype.kind == "f"]
    if any(max(int(part.max()), -int(part.min())) > _LARGEST_EXACT for part in integers):
        raise InvalidInput(_would_round(name))
    return whole
