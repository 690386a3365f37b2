"""Example requests for a signature, in each dialect: for the banner, the console and `check`."""

import json
import math
from dataclasses import dataclass
from io import BytesIO
from typing import Any
from urllib.parse import quote

import numpy as np

from tensorgate.contract import DEFAULT_SIGNATURE, Description, Signature, Tensors
from tensorgate.tensors.datatypes import BY_DTYPE, DATATYPES, Array
from tensorgate.tensors.json.writer import write_tensor

_SAMPLES = {"bool": True, "integer": 1, "float": 1.0, "bytes": b"hello"}
_ONE_STEP_SEQUENCE = {"sequence_id": 1, "sequence_start": True, "sequence_end": True}


@dataclass(frozen=True, slots=True)
class Example:
    """A sample request for a model: its route and its body."""

    prefix: str
    suffix: str
    body: dict[str, Any]
    """For `json.dumps`."""

    def path(self, name: str, version: int | None = None) -> str:
        pinned = "" if version is None else f"/versions/{version}"
        return f"{self.prefix}{quote(name, safe='')}{pinned}{self.suffix}"


def sample_shapes(signature: Signature) -> dict[str, list[int]]:
    """Of the inputs that a caller must send, with 1 for each size that is open."""
    return {
        name: [1] if spec.shape is None else list(map(abs, spec.shape))
        for name, spec in signature.inputs.items()
        if not spec.optional
    }


def sample_inputs(signature: Signature, most_elements: int) -> Tensors | None:
    """None if they would have more elements than that."""
    if signature.example:
        return {name: np.array(value, object) for name, value in signature.example.items()}
    shapes = sample_shapes(signature)
    if sum(map(math.prod, shapes.values())) > most_elements:
        return None
    datatypes = {name: DATATYPES[signature.inputs[name].datatype] for name in shapes}
    inputs = {
        name: np.full(shapes[name], _SAMPLES[x.kind], x.dtype) for name, x in datatypes.items()
    }
    if table := signature.table:  # An encoder may refuse a category that it has not seen.
        inputs |= {x: table.read([cell], x) for x, cell in table.examples.items() if x in inputs}
    return inputs


def examples(
    description: Description,
    signature: Signature,
    inputs: Tensors,
    parameters: dict[str, Any] | None = None,
) -> dict[str, Example]:
    """By dialect, "v2" and "tfserving". The latter has no streams, sequences or parameters."""
    parameters = {**(parameters or {}), **(_ONE_STEP_SEQUENCE if description.sequences else {})}
    named = {} if signature.name == DEFAULT_SIGNATURE else {"signature_name": signature.name}
    extra = {"parameters": parameters | named} if parameters or named else {}
    if description.streams:
        values = {name: _nested(array) for name, array in inputs.items()}
        return {"v2": Example("/v2/models/", "/generate_stream", values | extra)}
    entries = [
        {
            "name": name,
            "datatype": BY_DTYPE[array.dtype].name,
            "shape": list(array.shape),
            "data": _nested(array.ravel()),
        }
        for name, array in inputs.items()
    ]
    found = {"v2": Example("/v2/models/", "/infer", {"inputs": entries} | extra)}
    if not parameters:
        body = named | _predict(description, signature, inputs)
        found["tfserving"] = Example("/v1/models/", ":predict", body)
    return found


def _predict(description: Description, signature: Signature, inputs: Tensors) -> dict[str, Any]:
    columns = {name: _nested(array) for name, array in inputs.items()}
    specs = [*map(signature.input, inputs), *map(signature.output, signature.default_outputs)]
    row_counts = {array.shape[:1] for array in inputs.values()}
    has_rows = all(spec.shape and spec.shape[0] == -1 for spec in specs)
    # Rows need outputs of one length, which only a batched or tabular model promises.
    is_even = len(signature.default_outputs) == 1 or description.is_batched or signature.table
    if not (has_rows and is_even) or len(row_counts) != 1 or row_counts & {(), (0,)}:
        return {"inputs": columns}
    if len(signature.inputs) == 1:
        return {"instances": next(iter(columns.values()))}
    rows = zip(*columns.values(), strict=True)
    return {"instances": [dict(zip(columns, row, strict=True)) for row in rows]}


def _nested(array: Array) -> Any:
    """By way of the codec, which gives FP32 its short spelling and bytes their b64 form."""
    if array.dtype == object and None in array:  # A table's missing text.
        return [None if cell is None else _nested(np.array(cell, object)) for cell in array]
    write_tensor(out := BytesIO(), "", array)
    return json.loads(out.getvalue())
