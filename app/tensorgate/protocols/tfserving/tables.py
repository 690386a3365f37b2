"""A table in a `:predict` body: rows or columns as for any model, and what KServe's v1 adds."""

from itertools import islice
from typing import Any

from tensorgate.contract import Tensors
from tensorgate.errors import InvalidInput
from tensorgate.tensors.datatypes import DATATYPES
from tensorgate.tensors.json import b64
from tensorgate.tensors.json.document import describe, each, first, is_list, is_unparsed
from tensorgate.tensors.json.reader import read_slices
from tensorgate.tensors.json.slices import ItemError
from tensorgate.tensors.table import Table, read_plainly
from tensorgate.util.text import counted, listing, quote


def is_named(value: object) -> bool:
    return type(value) is dict and not b64.is_element(value)


def read_table(value: Any, key: str, table: Table) -> Tensors:
    """`value` is the body's member `key`."""

    def arranged(columns: dict[str, Any]) -> Tensors:
        return table.arrange({name: table.read(cells, name) for name, cells in columns.items()})

    head = value if is_named(value) else first(value)
    if is_named(head) and (columns := table.for_names(head)) is not table:
        return table.arrange(read_table(value, key, columns))
    if is_named(value):
        return arranged(value)
    if is_named(head) and not table.holds_objects:
        return read_slices(value, lambda x: arranged(_columns_of_objects(x, head, key, table)))
    if len(table.specs) == 1:
        return arranged(dict.fromkeys(table.specs, value))
    if table.is_numeric and (_cells(head, table) or (head is None and is_unparsed(value))):
        return table.arrange({key: read_plainly(value, key, DATATYPES["FP64"])})
    return read_slices(value, lambda rows: arranged(_columns_of_lists(rows, key, table)))


def _cells(row: Any, table: Table) -> list[Any] | None:
    """None unless `row` is a list with an item for each column."""
    if is_unparsed(row):
        row = list(islice(each(row), len(table.specs) + 1))
    return row if type(row) is list and len(row) == len(table.specs) else None


def _columns_of_lists(rows: Any, key: str, table: Table) -> dict[str, Any]:
    if type(rows) is not list or not rows:
        raise InvalidInput(f'"{key}" must hold rows or named columns, got {describe(rows)}')
    if _cells(rows, table) and not any(is_list(row) or type(row) is dict for row in rows):
        raise InvalidInput(f'"{key}" must be a list of rows; put this one in a list of its own')
    cells = [_cells(row, table) or () for row in rows]
    if () in cells:
        index = cells.index(())
        raise ItemError(
            key,
            (index,),
            f": expected an object with {listing(table.specs)}, or a list of those "
            f"{len(table.specs)} in that order; got {describe(rows[index])}",
        )
    return dict(zip(table.specs, map(list, zip(*cells, strict=True)), strict=True))


def _columns_of_objects(rows: Any, head: dict[str, Any], key: str, table: Table) -> dict[str, Any]:
    names = head.keys()
    for name in names:
        table.spec(name)
    for index, row in enumerate(each(rows)):
        if type(row) is not dict or row.keys() != names:
            raise ItemError(key, (index,), f": {_unlike_first(row, list(names), table)}")
    if table.matrix or not names or not all(map(_is_several, head.values())):
        return {name: [row[name] for row in rows] for name in names}
    cells = rows[0].values()
    if len(rows) == 1 and all(map(is_list, cells)) and any(map(is_unparsed, cells)):
        return dict(rows[0])
    blocks = [_block(row, key, index) for index, row in enumerate(rows)]
    return {name: [cell for block in blocks for cell in block[name]] for name in names}


def _unlike_first(row: Any, names: list[str], table: Table) -> str:
    if type(row) is not dict:
        return f"expected an object with {listing(names)}, like the first; got {describe(row)}"
    if lacking := [name for name in names if name not in row]:
        return f"missing input {listing(lacking)}; write null for a missing value"
    extra = [name for name in row if name not in names]
    table.spec(extra[0])
    return f"has {listing(extra)}, but the first has not; all must be alike"


def _is_several(cells: Any) -> bool:
    return is_list(cells) or is_named(cells)


def _block(columns: dict[str, Any], key: str, index: int) -> dict[str, list[Any]]:
    """KServe takes an object for several rows, as `DataFrame.to_dict` writes them."""
    head_name, head = next(iter(columns.items()))
    block = {}
    for name, cells in columns.items():
        if type(cells) is type(head) is list and len(cells) == len(head):
            block[name] = cells
        elif is_named(cells) and is_named(head) and cells.keys() == head.keys():
            block[name] = [cells[label] for label in head]
        else:
            size = "many rows" if is_unparsed(head) else "one value"
            if type(head) is list or is_named(head):
                size = counted(len(head), "row")
            raise ItemError(
                key,
                (index,),
                ": each column must be a list or object with the same rows; "
                f"{quote(head_name)} has {size}, and {quote(name)} is {describe(cells)}",
            )
    return block
