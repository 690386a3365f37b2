"""A table in a `:predict` body: rows or columns as for any model, and what KServe's v1 adds."""

from itertools import chain
from typing import Any

from tensorgate.contract import Tensors
from tensorgate.errors import InvalidInput
from tensorgate.tensors.datatypes import DATATYPES
from tensorgate.tensors.json import b64
from tensorgate.tensors.json.document import describe
from tensorgate.tensors.json.fast import ListBlock, NeedsSlowPath
from tensorgate.tensors.table import Table, read_plainly
from tensorgate.util.text import counted, listing, quote


def is_named(value: object) -> bool:
    return type(value) is dict and not b64.is_element(value)


def read_table(value: Any, key: str, table: Table) -> Tensors:
    """`value` is the body's member `key`."""
    if is_named(value):
        columns = value
    elif type(value) is list and value and is_named(value[0]):
        columns = _columns_of_objects(value, key, table)
    elif len(table.specs) == 1:
        columns = dict.fromkeys(table.specs, value)
    elif table.is_numeric and (type(value) is ListBlock or _are_rows(value, table)):
        return table.arrange({key: read_plainly(value, key, DATATYPES["FP64"])})
    else:
        columns = _columns_of_lists(value, key, table)
    return table.arrange({name: table.read(cells, name) for name, cells in columns.items()})


def _is_row(row: Any, table: Table) -> bool:
    return type(row) is list and len(row) == len(table.specs)


def _are_rows(rows: Any, table: Table) -> bool:
    return type(rows) is list and bool(rows) and _is_row(rows[0], table)


def _columns_of_lists(rows: Any, key: str, table: Table) -> dict[str, Any]:
    if type(rows) is not list or not rows:
        raise InvalidInput(f'"{key}" must hold rows or named columns, got {describe(rows)}')
    if _is_row(rows, table) and not {list, dict, ListBlock} & set(map(type, rows)):
        raise InvalidInput(f'"{key}" must be a list of rows; put this one in a list of its own')
    for index, row in enumerate(rows):
        if not _is_row(row, table):
            raise InvalidInput(
                f"{key}[{index}]: expected an object with {listing(table.specs)}, or a list of "
                f"those {len(table.specs)} in that order; got {describe(row)}"
            )
    return dict(zip(table.specs, map(list, zip(*rows, strict=True)), strict=True))


def _columns_of_objects(rows: list[Any], key: str, table: Table) -> dict[str, Any]:
    names = rows[0].keys()
    for name in names:
        table.spec(name)
    for index, row in enumerate(rows):
        if type(row) is not dict or row.keys() != names:
            raise InvalidInput(f"{key}[{index}]: {_unlike_first(row, list(names), table)}")
    if ListBlock in set(map(type, chain.from_iterable(map(dict.values, rows)))):
        raise NeedsSlowPath
    if not table.matrix and names and all(map(_is_several, rows[0].values())):
        blocks = [_block(row, f"{key}[{index}]") for index, row in enumerate(rows)]
        return {name: [cell for block in blocks for cell in block[name]] for name in names}
    return {name: [row[name] for row in rows] for name in names}


def _unlike_first(row: Any, names: list[str], table: Table) -> str:
    if type(row) is not dict:
        return f"expected an object with {listing(names)}, like the first; got {describe(row)}"
    if lacking := [name for name in names if name not in row]:
        return f"missing input {listing(lacking)}; write null for a missing value"
    extra = [name for name in row if name not in names]
    table.spec(extra[0])
    return f"has {listing(extra)}, but the first has not; all must be alike"


def _is_several(cells: Any) -> bool:
    return type(cells) is list or is_named(cells)


def _block(columns: dict[str, Any], where: str) -> dict[str, list[Any]]:
    """KServe takes an object for several rows, as `DataFrame.to_dict` writes them."""
    first_name, first = next(iter(columns.items()))
    block = {}
    for name, cells in columns.items():
        if type(cells) is type(first) is list and len(cells) == len(first):
            block[name] = cells
        elif is_named(cells) and is_named(first) and cells.keys() == first.keys():
            block[name] = [cells[label] for label in first]
        else:
            size = counted(len(first), "row") if _is_several(first) else "one value"
            raise InvalidInput(
                f"{where}: each column must be a list or object with the same rows; "
                f"{quote(first_name)} has {size}, and {quote(name)} is {describe(cells)}"
            )
    return block
