"""Tables in JSON: pandas' `dataframe_split` and `dataframe_records`, and rows of objects."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from tensorgate.contract import Signature, Tensors
from tensorgate.errors import InvalidInput
from tensorgate.protocols.tables.columns import MOST_COLUMNS, Block, Columns
from tensorgate.protocols.tables.request import read_blocks
from tensorgate.tensors.json.document import describe, each, first, is_list
from tensorgate.util.text import counted, listing

_SPLIT, _RECORDS = "dataframe_split", "dataframe_records"
_BLOCK_CELLS = 1 << 15


def has_frame(document: dict[str, Any]) -> bool:
    return _SPLIT in document or _RECORDS in document


def read_frame(document: dict[str, Any], signature: Signature) -> Tensors:
    """The inputs in a body for which `has_frame` holds."""
    if _SPLIT in document and _RECORDS in document:
        raise InvalidInput(f'the body has both "{_SPLIT}" and "{_RECORDS}"; send one')
    if _RECORDS in document:
        rows = document[_RECORDS]
        if type(head := first(rows)) is not dict:
            raise InvalidInput(f'"{_RECORDS}" must be a list of objects, got {describe(rows)}')
        columns = Columns(list(head), signature)
        return read_blocks(columns, (read_records(*x, columns) for x in _slices(rows, columns)))
    frame = document[_SPLIT]
    if type(frame) is not dict or not (
        is_list(frame.get("columns")) and is_list(frame.get("data"))
    ):
        raise InvalidInput(
            f'"{_SPLIT}" must be an object with the lists "columns" and "data", '
            f"got {describe(frame)}"
        )
    names = list(islice(each(frame["columns"]), MOST_COLUMNS + 1))
    for name in (name for name in names if type(name) not in (str, int)):
        raise InvalidInput(f'"columns" must hold names, got {describe(name)}')
    columns = Columns(list(map(str, names)), signature)
    return read_blocks(columns, (_read_lists(*x, columns) for x in _slices(frame["data"], columns)))


def _slices(rows: Any, columns: Columns) -> Iterator[tuple[list[Any], range]]:
    items, start = iter(each(rows)), 1
    while some := list(islice(items, _BLOCK_CELLS // len(columns.header))):
        yield some, range(start, start + len(some))
        start += len(some)


def _read_lists(rows: list[Any], numbers: range, columns: Columns) -> Block:
    width = len(columns.header)
    for index, row in enumerate(rows):
        if is_list(row) and type(row) is not list:
            rows[index] = row = list(islice(each(row), width + 1))
        if type(row) is not list or len(row) != width:
            raise InvalidInput(
                f"row {numbers[index]}: expected a list of {counted(width, 'cell')}, one for each "
                f"column; got {describe(row)}"
            )
    return Block({x: [row[x] for row in rows] for x in columns.specs}, (), numbers)


def read_records(
    rows: list[Any], numbers: Sequence[int], columns: Columns, unit: str = "row"
) -> Block:
    """A block of JSON objects, which each need the keys that the model takes from the first."""
    header = columns.header
    names = set(header)
    for number, row in zip(numbers, rows, strict=True):
        if type(row) is dict and row.keys() == names:
            continue
        try:
            if type(row) is not dict:
                raise InvalidInput(f"expected an object, got {describe(row)}")
            if lacking := [header[x] for x in columns.specs if header[x] not in row]:
                raise InvalidInput(f"it lacks {listing(lacking)}; write null for a missing value")
            for name in row.keys() - names:
                columns.note_unknown(name)
        except InvalidInput as fault:
            raise InvalidInput(f"{unit} {number}: {fault}") from None
    cells = {x: [row[header[x]] for row in rows] for x in columns.specs}
    kept = [[row.get(header[x]) for row in rows] for x in columns.kept]
    return Block(cells, kept, numbers, unit)
