"""A graph that skl2onnx made from a DataFrame has an input of shape [-1, 1] for each column.

It is served as a table, so that it takes the requests that its pipeline would.
"""

from collections.abc import Sequence

import numpy as np

from tensorgate.errors import InvalidInput
from tensorgate.tensors.datatypes import DATATYPES, Array
from tensorgate.tensors.spec import TensorSpec
from tensorgate.tensors.table import Table
from tensorgate.util.text import quote

_SERVED_AS = {"float": "FP64", "integer": "INT64", "bool": "BOOL", "bytes": "BYTES"}


def table_of(producer: str, inputs: Sequence[TensorSpec]) -> Table | None:
    """None for any other graph. One with a single input is served as an ordinary model."""
    if producer != "skl2onnx" or len(inputs) < 2 or any(x.shape != (-1, 1) for x in inputs):
        return None
    specs = [TensorSpec(x.name, _SERVED_AS[DATATYPES[x.datatype].kind], [-1]) for x in inputs]
    return Table({spec.name: spec for spec in specs})


def as_graph_input(column: Array, spec: TensorSpec) -> Array:
    """Floats are rounded to the graph's width. Any other value must fit as it is."""
    datatype = DATATYPES[spec.datatype]
    with np.errstate(over="ignore", invalid="ignore"):
        cast = column.astype(datatype.dtype)
    if datatype.kind == "float":
        is_lost = np.isinf(cast) & np.isfinite(column)
    elif datatype.kind == "bytes":
        is_lost = np.array([cell is None for cell in column])
    else:
        is_lost = cast != column
    for row in np.flatnonzero(is_lost):
        cell = column[row]
        came = "a missing value" if cell is None or cell != cell else cell
        raise InvalidInput(
            f"input {quote(spec.name)} at [{row}]: the graph takes {spec.datatype}, "
            f"which cannot hold {came}"
        )
    return cast.reshape(-1, 1)
