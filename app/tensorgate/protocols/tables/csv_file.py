"""Reads a CSV as spreadsheets save it: finds its delimiter and its header, then yields blocks."""

import contextlib
import csv
import io
import re
from bisect import bisect
from collections.abc import Collection, Iterable, Iterator
from itertools import accumulate, chain, islice, repeat
from typing import BinaryIO, NamedTuple

import numpy as np

from tensorgate.contract import Signature
from tensorgate.errors import InvalidInput
from tensorgate.protocols.tables.columns import (
    MOST_COLUMNS,
    Block,
    Columns,
    InputNames,
    matrix_input,
)
from tensorgate.protocols.tables.csv_cells import CellReader, is_number, is_value
from tensorgate.util.text import counted, listing

_DELIMITERS = "\t;|,"
_HEAD_SIZE = 16 << 10
_HEAD_ROWS = 30
_LONGEST_LINE = 1 << 20
# A whole cell in quotes that is on one line, and is not blank.
_QUOTED_CELL = r'"(?<![^,\n]")(?! *"[,\r\n]| *"$)(?:[^"\r\n]++|"")*+"(?![^,\r\n])'


class _Row(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]


class _Start(NamedTuple):
    """How a CSV begins. Its data follows the first `lines` lines."""

    delimiter: str
    header: list[str]
    lines: int


class CsvReader:
    """One CSV, read once from start to end."""

    def __init__(
        self, file: BinaryIO, signature: Signature, keep: Collection[str] | None = None
    ) -> None:
        # Bad bytes are kept for now, so that the error can name their line.
        self._text = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape", newline="")
        head = _checked(self._text.readlines(_HEAD_SIZE) + list(islice(self._text, 3)), 0)
        self._delimiter, header, self._lines_read = _find_start(head, signature)
        self._waiting = head[self._lines_read :]
        self.columns = Columns(header, signature, keep)
        self._cells = CellReader(self.columns, self._delimiter)
        # As in "age, city", unless the model's own names have those spaces.
        self._is_padded = len(header) > 1 and all(
            name.startswith(" ") and name not in signature.inputs for name in header[1:]
        )
        self._least_cells = max(index + 1 for index, name in enumerate(header) if name.strip())

    def blocks(self, size: int) -> Iterator[Block]:
        """Each block comes from about `size` bytes."""
        width = len(self.columns.header)
        while lines := self._waiting + self._text.readlines(size):
            self._waiting = []
            _checked(lines, self._lines_read)
            if block := self._read_plain(lines):
                yield self._cells.read(block)
                continue
            cells, numbers = self._parse(lines)
            if numbers:
                taken = {position: cells[position::width] for position in self.columns.specs}
                kept = [cells[position::width] for position in self.columns.kept]
                yield self._cells.read(Block(taken, kept, numbers, "line"))

    def _read_plain(self, lines: list[str]) -> Block | None:
        """A fast path through NumPy's reader, for lines that each hold a row. It only accepts."""
        columns, delimiter = self.columns, self._delimiter
        text, bare = "".join(lines), lines
        if '"' in text:
            text = re.sub(_QUOTED_CELL.replace(",", delimiter), "text", text)
            bare = text.removesuffix("\n").split("\n")
        if (
            '"' in text
            or "\0" in text
            or self._is_padded
            or len(bare) != len(lines)
            or max(map(len, lines)) > csv.field_size_limit()
            or set(map(str.count, bare, repeat(delimiter))) != {len(columns.header) - 1}
            or not all(map(str.lstrip, bare, repeat(delimiter + " \r\n")))
        ):
            return None
        floats = self._cells.read_floats(text, bare)
        texts = {}
        if others := sorted({*(columns.specs.keys() - floats.keys()), *columns.kept}):
            table = np.loadtxt(
                lines, object, None, delimiter, usecols=others, ndmin=2, quotechar='"'
            )
            texts = dict(zip(others, table.T.tolist(), strict=True))
        first = self._lines_read + 1
        self._lines_read += len(lines)
        cells = {x: floats[x] if x in floats else texts[x] for x in columns.specs}
        kept = [texts[position] for position in columns.kept]
        return Block(cells, kept, range(first, first + len(lines)), "line")

    def _parse(self, lines: list[str]) -> tuple[list[str], list[int]]:
        """All cells, row after row, and each row's line. The last row may go on past `lines`."""
        start, width = self._lines_read, len(self.columns.header)
        more = (_checked([y], x)[0] for x, y in enumerate(self._text, start + len(lines)))
        reader = csv.reader(
            chain(lines, more),
            delimiter=self._delimiter,
            skipinitialspace=self._is_padded,
            strict=True,
        )
        cells: list[str] = []
        numbers = []
        number = start + 1
        try:
            for row in reader:
                # In a table of one column, "" is a missing value and not an empty row.
                if "".join(row).strip(" ") or (width == 1 and row == [""]):
                    cells += row if len(row) == width else self._fitted(row, number)
                    numbers.append(number)
                number = start + reader.line_num + 1
                if reader.line_num >= len(lines):
                    break
        except csv.Error as error:
            raise InvalidInput(
                f"line {number} is not valid CSV ({error}); a cell that starts with a double "
                'quote must end with one, and a quote inside it is written as ""'
            ) from None
        self._lines_read = number - 1
        return cells, numbers

    def _fitted(self, row: list[str], number: int) -> list[str]:
        width = len(self.columns.header)
        if len(row) < self._least_cells or "".join(row[width:]).strip():
            fix = f"put double quotes around a cell that holds {self._delimiter!r}"
            raise InvalidInput(
                f"line {number} has {counted(len(row), 'cell')}, but the table has "
                f"{counted(width, 'column')}; "
                + (fix if len(row) > width else "fill in the row, or remove it")
            )
        return (row + [""] * width)[:width]


def _checked(lines: list[str], lines_before: int) -> list[str]:
    if max(map(len, lines), default=0) > _LONGEST_LINE:
        number = lines_before + lines.index(max(lines, key=len)) + 1
        raise InvalidInput(f"line {number} is past the limit of {_LONGEST_LINE} characters")
    try:
        "".join(lines).encode()
    except UnicodeEncodeError as error:
        number = lines_before + bisect(list(accumulate(map(len, lines))), error.start) + 1
        raise InvalidInput(
            f'line {number} is not UTF-8 text; save the file as "CSV UTF-8"'
        ) from None
    return lines


def _first_rows(lines: Iterable[str], delimiter: str) -> list[_Row]:
    """Those that are not empty."""
    reader = csv.reader(lines, delimiter=delimiter)
    rows: list[_Row] = []
    before = 0
    with contextlib.suppress(csv.Error):
        for cells in reader:
            if "".join(cells).strip():
                rows.append(_Row(before + 1, reader.line_num, cells[: MOST_COLUMNS + 1]))
            before = reader.line_num
            if len(rows) == _HEAD_ROWS:
                break
    return rows


def _find_start(head: list[str], signature: Signature) -> _Start:
    readings = {delimiter: _first_rows(head, delimiter) for delimiter in _DELIMITERS}
    if not readings[","]:
        raise InvalidInput("the table is empty; expected a header and at least one row")
    names = InputNames(signature.inputs)
    # The header is the row that names the most inputs. Of equals, the first wins, then the comma.
    count, _, _, delimiter, header = max(
        (
            len({spec.name for spec in map(names.find, row.cells) if spec}),
            -row.first_line,
            _DELIMITERS.index(delimiter),
            delimiter,
            row,
        )
        for delimiter, rows in readings.items()
        for row in rows
    )
    is_text = any(spec.datatype == "BYTES" for spec in signature.inputs.values())
    if count:
        for row in readings[delimiter]:
            if row.first_line < header.first_line and not _is_title(row.cells, len(header.cells)):
                raise InvalidInput(
                    f"line {row.first_line} looks like data, but the header is on line "
                    f"{header.first_line}; remove the lines above the header"
                )
        return _Start(delimiter, header.cells, header.last_line)
    splitting = (x for x, rows in readings.items() if rows and len(rows[-1].cells) > 1)
    delimiter = next(splitting, ",")
    rows = readings[delimiter]
    if is_text or not (matrix_input(signature) or all(map(is_value, rows[0].cells))):
        raise InvalidInput(
            f"expected a header that names the columns {listing(signature.inputs)}; "
            f"line {rows[0].first_line} has {listing(rows[0].cells)}"
        )
    return _start_by_position(rows, delimiter, signature)


def _filled(cells: list[str]) -> list[str]:
    return list(filter(None, map(str.strip, cells)))


def _is_title(cells: list[str], width: int) -> bool:
    filled = _filled(cells)
    return len(filled) == 1 < width or not any(map(is_number, filled))


def _start_by_position(rows: list[_Row], delimiter: str, signature: Signature) -> _Start:
    """For columns of numbers that go by their order. The header is optional."""
    first = next((x for x, row in enumerate(rows) if _is_data(row.cells)), len(rows))
    if first:
        header = rows[first - 1]
        names = _filled(header.cells)
        # A title is narrower than its header, unless the table has just one column.
        is_one_name = len(names) == 1 and names[0][0].isalpha()
        for row in rows[: first - 1]:
            if len(_filled(row.cells)) >= len(names) and not is_one_name:
                raise InvalidInput(
                    f"line {header.first_line} has no numbers: {listing(names)}; correct it if it "
                    f"is data, or remove line {row.first_line} if that is a title"
                )
        return _Start(delimiter, header.cells, header.last_line)
    cells = [cell.strip() for cell in rows[0].cells]
    if len(cells) > 1 and cells in (_counting(len(cells)), ["", *_counting(len(cells) - 1)]):
        raise InvalidInput(
            f"line {rows[0].first_line} is ambiguous: it may be data, or pandas' numbers for the "
            "columns; start the file with a header of names, such as x0,x1"
        )
    if matrix_input(signature):
        return _Start(delimiter, [f"column {x + 1}" for x in range(len(cells))], 0)
    if len(cells) != len(signature.inputs):
        raise InvalidInput(
            f"the table has no header and {counted(len(cells), 'column')}; expected "
            f"{listing(signature.inputs)}, by name or in that order"
        )
    return _Start(delimiter, list(signature.inputs), 0)


def _is_data(cells: list[str]) -> bool:
    filled = _filled(cells)
    return all(map(is_value, filled)) or any(map(is_number, filled))


def _counting(count: int) -> list[str]:
    return list(map(str, range(count)))
