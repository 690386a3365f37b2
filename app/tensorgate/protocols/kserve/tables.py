"""A table's tensors in a v2 request, as MLServer's and KServe's clients write them."""

from typing import Any

import orjson

from tensorgate.errors import InvalidInput
from tensorgate.tensors.datatypes import DATATYPES, Datatype, unknown_datatype
from tensorgate.tensors.json.document import describe
from tensorgate.tensors.spec import TensorSpec
from tensorgate.tensors.table import natural_datatype
from tensorgate.util.text import quote


def spec_as_sent(entry: dict[str, Any], name: str, index: int) -> TensorSpec:
    """They are read as they describe themselves, and then arranged."""
    name = name or f"inputs[{index}]"
    datatype = entry.get("datatype")
    if type(datatype) is not str:
        raise InvalidInput(
            f'input {quote(name)}: "datatype" must be a name such as "FP64", '
            f"got {describe(datatype)}"
        )
    if datatype not in DATATYPES:
        raise InvalidInput(f"input {quote(name)}: {unknown_datatype(datatype)}")
    return TensorSpec(name, datatype, None)


def unwrap_cells(data: Any, name: str) -> tuple[list[Any], Datatype]:
    """MLServer's pandas codec writes each cell of a non-string object column as JSON."""
    try:
        if type(data) is list:
            cells = list(map(orjson.loads, data))
            return cells, natural_datatype(cells)
    except orjson.JSONDecodeError:
        pass
    raise InvalidInput(
        f'input {quote(name)}: with the content_type pd_json, "data" must be a list of JSON '
        f"texts; got {describe(data)}"
    )
