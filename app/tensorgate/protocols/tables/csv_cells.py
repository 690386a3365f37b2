"""From a CSV's text cells to values. The model's column types decide what each must be."""

import contextlib
import re
from decimal import Decimal
from typing import Any

import numpy as np
import orjson

from tensorgate.errors import InvalidInput
from tensorgate.protocols.tables.columns import Block, Columns
from tensorgate.tensors.datatypes import DATATYPES, Array, Kind
from tensorgate.util.text import quote

_MISSING = {"", "na", "n/a", "#n/a", "<na>", "null", "none"}
_BOOLEANS = {"true", "false"}
_NOT_FINITE = {"nan", "inf", "-inf", "infinity", "-infinity"}
_OTHER_MARK = {".": ",", ",": "."}
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(?:(?:\d+|[1-9]\d?\d?(?:[{other} '\u2019\xa0\u202f]\d\d\d)+)(?:[{mark}]\d*)?"
        rf"|[{mark}]\d+)(?:[eE][-+]?\d{{1,4}})?",
        re.ASCII,
    )
    for mark, other in _OTHER_MARK.items()
}
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d?\d?([.,])\d\d\d")
# Text that shows a mark to be the decimal one: 1.5, 1.2345, 0.123, 1234.567, 1,234.567, 1,234,567.
_SHOWS_MARK = {
    mark: re.compile(
        rf"[{mark}](?:\d\d?|\d{{4,}})(?![\d.,])|(?:(?<![\d.,])0|\d{{4}})[{mark}]\d"
        rf"|[{other}]\d\d\d[.,]\d"
    )
    for mark, other in _OTHER_MARK.items()
}
_LEADING_ZERO = re.compile(r"\s*0\d")
_LONGEST_NUMBER = 400


def is_number(cell: str) -> bool:
    cell = cell.strip()
    return len(cell) <= _LONGEST_NUMBER and any(x.fullmatch(cell) for x in _NUMBER.values())


def is_value(cell: str) -> bool:
    """Whether a column of numbers could hold this."""
    word = cell.strip().lower()
    return word in _MISSING or word in _BOOLEANS or word in _NOT_FINITE or is_number(cell)


class CellReader:
    """Reads the blocks of one CSV, and remembers what they showed of its way to write numbers."""

    def __init__(self, columns: Columns, delimiter: str) -> None:
        self._columns = columns
        self._delimiter = delimiter
        self._usual_marks = {"."} if delimiter == "," else set()
        self._shown_marks: set[str] = set()
        self._kinds: dict[int, Kind | None] = {
            position: None if columns.is_untyped(spec) else DATATYPES[spec.datatype].kind
            for position, spec in columns.specs.items()
        }

    def read_floats(self, text: str, lines: list[str]) -> dict[int, Array]:
        """All the float columns of rows with no quotes, or none if a cell needs a closer look."""
        positions = [position for position, kind in self._kinds.items() if kind == "float"]
        marks, delimiter = self._shown_marks or self._usual_marks, self._delimiter
        if not positions or len(marks) != 1:
            return {}
        if marks == {","}:
            if delimiter == ",":
                return {}
            text = text.replace(".", "?").replace(",", ".")
            lines = []
        try:
            table = self._load(text, lines, positions)
        except ValueError:
            if not self._columns.signature.table:
                return {}
            text = "\n" + text.replace("\r\n", "\n") + "\n"
            for gap in (delimiter * 2, delimiter * 2, "\n" + delimiter, delimiter + "\n"):
                text = text.replace(gap, "nan".join(gap))
            try:
                table = self._load(text, [], positions)
            except ValueError:
                return {}
        if np.isinf(table).any():
            return {}
        if not self._shown_marks and (table % 1 > 0).any():
            self._shown_marks = set(marks)
        return dict(zip(positions, table.T, strict=True))

    def _load(self, text: str, lines: list[str], positions: list[int]) -> Array:
        """`lines` are those of `text`, if they are at hand."""
        data, ends = text.rstrip("\r\n").encode(), b"\n" + self._delimiter.encode()
        if not data.translate(None, b"0123456789.eE+-\r" + ends):
            with contextlib.suppress(orjson.JSONDecodeError):  # Far faster for long numbers.
                cells = orjson.loads(b"[%b]" % data.translate(bytes.maketrans(ends, b",,")))
                table = np.fromiter(cells, np.float64, len(cells))
                return table.reshape(-1, len(self._columns.header))[:, positions]
        lines = lines or text.split("\n")
        return np.loadtxt(lines, np.float64, None, self._delimiter, usecols=positions, ndmin=2)

    def read(self, block: Block) -> Block:
        """Replace the block's texts with values."""
        texts = {}
        unread = {x: cells for x, cells in block.cells.items() if type(cells) is list}
        for position, cells in unread.items():
            if self._kinds[position] is None and any(cells):
                is_text = any(not is_value(x) or _LEADING_ZERO.match(x) for x in set(cells))
                self._kinds[position] = "bytes" if is_text else "integer"
            if self._kinds[position] != "bytes":
                texts[position] = text = "\n".join(cells)
                for mark in _SHOWS_MARK.keys() - self._shown_marks:
                    if ("." in text or "," in text) and _shows(mark, text):
                        self._shown_marks.add(mark)
        block.cells = {**block.cells, **{x: self._column(block, x, texts.get(x)) for x in unread}}
        return block

    def _column(self, block: Block, position: int, text: str | None) -> Any:
        cells, columns = block.cells[position], self._columns
        kind = self._kinds[position]
        if text is None:
            if not columns.signature.table:
                return cells
            encoded = {cell: cell.encode() or None for cell in set(cells)}
            return np.fromiter(map(encoded.__getitem__, cells), object, len(cells))
        marks = self._shown_marks or self._usual_marks
        if kind != "bool" and (plain := self._plain(cells, text, position, marks)) is not None:
            return plain
        values = {}
        for cell in dict.fromkeys(cells):
            try:
                values[cell] = self._value(cell, position, marks)
            except ValueError as problem:
                name = quote(columns.header[position].strip())
                where = block.where(cells.index(cell))
                raise InvalidInput(f"{where}, column {name}: {problem}") from None
        found = list(map(values.__getitem__, cells))
        return np.array(found, np.float64) if kind == "float" else found

    def _plain(self, cells: list[str], text: str, position: int, marks: set[str]) -> Array | None:
        """A fast path for a column whose numbers are also JSON's. It only accepts."""
        columns = self._columns
        mark = "".join(marks).encode() if len(marks) == 1 else b""
        data = text.encode()
        not_digits = data.translate(None, b"0123456789-\n")
        is_float = self._kinds[position] == "float" or (
            bool(not_digits) and columns.is_untyped(columns.specs[position])
        )
        if not_digits.translate(None, b"eE+" + mark if is_float else b""):
            return None
        if self._kinds[position] == "float" and columns.signature.table and not all(cells):
            data = "\n".join([cell or "null" for cell in cells]).encode()
        with contextlib.suppress(orjson.JSONDecodeError, OverflowError):
            numbers = orjson.loads(b"[%b]" % data.replace(b",", b".").replace(b"\n", b","))
            array: Array = np.array(numbers, np.float64 if is_float else np.int64)
            # An integer past 2^53 may have been rounded.
            is_exact = self._kinds[position] == "float" or np.abs(array / 2**53).max(initial=0) < 1
            return array if is_exact and len(array) == len(cells) else None
        return None

    def _value(self, cell: str, position: int, marks: set[str]) -> Any:
        columns, kind = self._columns, self._kinds[position]
        is_untyped = columns.is_untyped(columns.specs[position])
        word = cell.strip().lower().replace("\u2212", "-")
        if word in _MISSING and columns.signature.table:
            return None
        if word in _BOOLEANS and (kind == "bool" or columns.signature.table):
            return word == "true"
        if word in _NOT_FINITE:
            return float(word)
        if not is_number(word) or (is_untyped and _LEADING_ZERO.match(word)):
            expected = "true or false" if kind == "bool" else "a number"
            if is_untyped:
                expected += ' like those above it (or declare it as "text" in parameters.columns)'
            raise ValueError(f"expected {expected}, got {quote(cell) if word else 'an empty cell'}")
        if found := _AMBIGUOUS.fullmatch(word):
            if marks != {mark := found[1]}:
                raise ValueError(
                    f"{quote(cell)} is ambiguous, as {mark!r} may mark decimals or thousands; "
                    f"write {word.replace(mark, '')} or {word}0, or save the file with commas "
                    "between cells, decimal points and no thousands separators"
                )
        else:
            mark = "." if _NUMBER["."].fullmatch(word) else ","
        number = Decimal(re.sub(rf"[^-+\de{mark}]", "", word).replace(",", "."))
        if kind == "bool" and number in (0, 1):
            return bool(number)
        is_whole = abs(number) < 2**64 and number == number.to_integral_value()
        if kind == "integer" and is_whole and not (is_untyped and mark in word):
            return int(number)
        if np.isinf(float(number)):
            raise ValueError(f"{quote(cell)} is too large")
        return float(number)


def _shows(mark: str, text: str) -> bool:
    other = _OTHER_MARK[mark]
    if mark in text:
        return bool(_SHOWS_MARK[mark].search(text))
    return bool(re.search(rf"{re.escape(other)}\d\d\d[.,]\d", text))  # Faster than the whole rule.
