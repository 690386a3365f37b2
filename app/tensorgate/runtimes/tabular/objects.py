"""The input of a model that takes a dict for each row, as a `DictVectorizer` does.

Such rows may lack keys, have new ones, or hold lists, and a key that is left out does not mean
null. No columns can say that, so each row travels as one JSON text. The server's own process
imports this module, so it needs no library of the model's.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tensorgate.contract import Tensors
from tensorgate.errors import InvalidInput
from tensorgate.tensors.datatypes import Array, object_array
from tensorgate.tensors.json.document import describe, each, is_list
from tensorgate.tensors.json.reader import read_slices
from tensorgate.tensors.json.slices import ItemError
from tensorgate.tensors.spec import TensorSpec
from tensorgate.tensors.table import Table
from tensorgate.util.text import listing, quote

ROWS = "json_rows"

ROW_SPECS = {ROWS: TensorSpec(ROWS, "BYTES", [-1])}


@dataclass(frozen=True, slots=True)
class ObjectTable(Table):
    """Takes rows as JSON objects, as their texts, or as columns with any names."""

    keys: frozenset[str] = frozenset()
    """Those that the model was fitted on, if it keeps them."""

    def find(self, name: str) -> TensorSpec:
        return ROW_SPECS.get(name) or TensorSpec(name, "FP64", [-1])

    def read(self, value: Any, name: str) -> Array:
        if name != ROWS:
            return _columns([name]).read(value, name)
        if not is_list(value):
            raise InvalidInput(f"input {quote(ROWS)}: expected a list, got {describe(value)}")
        return read_slices(value, texts_of_rows)[ROWS]

    def arrange(self, given: Mapping[str, Array]) -> Tensors:
        if ROWS in given or not given or (len(given) == 1 and _are_objects(*given.values())):
            return Table(ROW_SPECS).arrange(given)
        # Names that say nothing, such as input-0, would otherwise be answered as empty rows.
        if self.keys and self.keys.isdisjoint(given):
            raise InvalidInput(
                f"expected some of the columns {listing(sorted(self.keys))}, or {quote(ROWS)} "
                f"with a JSON object for each row; got {listing(given)}"
            )
        columns = [_cells(name, x) for name, x in _columns(list(given)).arrange(given).items()]
        rows = [dict(zip(given, cells, strict=True)) for cells in zip(*columns, strict=True)]
        return texts_of_rows(rows)


def _columns(names: list[str]) -> Table:
    return Table({name: TensorSpec(name, "FP64", [-1]) for name in names}, frozenset(names))


def _are_objects(array: Array) -> bool:
    return all(isinstance(cell, bytes) and cell.startswith(b"{") for cell in array.flat)


def _cells(name: str, column: Array) -> list[Any]:
    try:
        return [x.decode() if isinstance(x, bytes) else x for x in column.tolist()]
    except UnicodeDecodeError:
        raise InvalidInput(f"input {quote(name)}: expected UTF-8 text, got other bytes") from None


def texts_of_rows(rows: Any) -> Tensors:
    texts = []
    for index, row in enumerate(each(rows)):
        if type(row) not in (dict, str):
            raise ItemError("row ", (index,), f": expected an object, got {describe(row)}")
        text = row if type(row) is str else json.dumps(row, default=lambda x: list(each(x)))
        texts.append(text.encode(errors="surrogatepass"))
    return {ROWS: object_array(texts)}
