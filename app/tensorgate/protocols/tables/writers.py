"""Writes a model's outputs as a table. Each writer takes columns a block at a time."""

import csv
import io
import math
import re
from collections.abc import Mapping
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from tensorgate.contract import Description, Tensors
from tensorgate.errors import InvalidInput
from tensorgate.protocols.tables.columns import MOST_COLUMNS
from tensorgate.protocols.tables.csv_cells import is_number
from tensorgate.protocols.tables.parquet import arrow
from tensorgate.tensors.datatypes import Array, widened
from tensorgate.tensors.json.writer import write_tensor
from tensorgate.util.text import counted, quote

NamedColumns: TypeAlias = Mapping[str, Any]
"""Each is a NumPy array or a list; for Parquet it may be a pyarrow array too."""

_SLICE_CELLS = 1 << 15
_FORMULA = re.compile(r"[\t\r]|\s*[-+=@\uff0d\uff0b\uff1d\uff20]")
_ANY_FORMULA = re.compile(rf"\0(?:{_FORMULA.pattern})")


def check_rows(outputs: Tensors, rows: int) -> None:
    for name, array in outputs.items():
        if array.shape[:1] != (rows,):
            raise InvalidInput(
                f"output {quote(name)} has shape {list(array.shape)}, so it cannot be written as "
                f"a table of {counted(rows, 'row')}"
            )


def output_columns(outputs: Tensors, description: Description) -> dict[str, Array]:
    """A column for each value in a row: `name`, or `name_0` and so on, or `name_CLASS`."""
    columns: dict[str, Array] = {}
    for name, array in outputs.items():
        width = math.prod(array.shape[1:])
        if len(columns) + width > MOST_COLUMNS:
            raise InvalidInput(f"the outputs are past the limit of {MOST_COLUMNS} table columns")
        labels = description.class_labels.get(name, ())
        endings = labels if len(set(labels)) == len(labels) == width else range(width)
        matrix = widened(array).reshape(len(array), width)
        for ending, column in zip(endings, matrix.T, strict=True):
            if (heading := name if width == 1 else f"{name}_{ending}") in columns:
                raise InvalidInput(f"two outputs would make the column {quote(heading)}")
            columns[heading] = column
    if not columns:
        raise InvalidInput("the model returned no values to write as a table")
    return columns


def _decoded(name: str, array: Array) -> list[str]:
    try:
        return list(map(bytes.decode, array.tolist()))
    except UnicodeDecodeError:
        raise InvalidInput(f"output {quote(name)} is not UTF-8 text; ask for JSON") from None


class CsvWriter:
    """Writes UTF-8, with commas between cells and decimal points."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._has_header = False

    def write(self, columns: NamedColumns) -> None:
        if not self._has_header:
            self._write_rows([[name] for name in _without_formulas(list(columns))])
            self._has_header = True
        step = max(1, _SLICE_CELLS // len(columns))
        for start in range(0, len(next(iter(columns.values()))), step):
            texts = [_csv_cells(name, x[start : start + step]) for name, x in columns.items()]
            self._write_rows(texts)

    def _write_rows(self, columns: list[list[str]]) -> None:
        text, rows = io.StringIO(), zip(*columns, strict=True)
        cells = "".join(map("".join, columns))
        if any(x in cells for x in ',"\r\n') or not all(columns[0]):
            csv.writer(text).writerows(rows)
        else:  # The same, in a third of the time.
            text.write("\r\n".join(map(",".join, rows)) + "\r\n")
        self._file.write(text.getvalue().encode(errors="backslashreplace"))

    def close(self) -> None:
        pass


def _csv_cells(name: str, cells: Any) -> list[str]:
    if not isinstance(cells, np.ndarray):
        return _without_formulas(cells)
    if cells.dtype.hasobject:
        return _without_formulas(_decoded(name, cells))
    write_tensor(text := io.BytesIO(), name, np.ascontiguousarray(cells))
    return text.getvalue()[1:-1].decode().split(",")


def _without_formulas(texts: list[str]) -> list[str]:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if not _ANY_FORMULA.search("\0" + "\0".join(texts)):
        return texts
    return [f"'{x}" if _FORMULA.match(x) and not is_number(x) else x for x in texts]


class ParquetWriter:
    """The first block decides the columns' types."""

    def __init__(self, file: BinaryIO) -> None:
        self._arrow, self._file = arrow(), file
        self._writer: Any = None

    def write(self, columns: NamedColumns) -> None:
        try:
            table = self._arrow.table({x: self._column(x, y) for x, y in columns.items()})
            self._writer = self._writer or self._arrow.parquet.ParquetWriter(
                self._file, table.schema
            )
            self._writer.write_table(table.cast(self._writer.schema))
        except (self._arrow.ArrowException, OverflowError) as error:
            raise InvalidInput(f"a Parquet column must have one type: {error}") from None

    def _column(self, name: str, cells: Any) -> Any:
        is_text = isinstance(cells, np.ndarray) and cells.dtype.hasobject
        return _decoded(name, cells) if is_text else cells

    def close(self) -> None:
        if self._writer:
            self._writer.close()
