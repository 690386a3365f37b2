"""A decoded v2 request, and the reply in the form that it asked for."""

import math
from dataclasses import dataclass
from functools import lru_cache
from io import BytesIO
from typing import Any

import numpy as np
import orjson

from tensorgate.contract import Description, Request, Response
from tensorgate.errors import InvalidInput
from tensorgate.protocols.base import Reply
from tensorgate.tensors.binary import write_binary
from tensorgate.tensors.datatypes import BY_DTYPE, Array, best_first, object_array
from tensorgate.tensors.json.writer import write_tensor
from tensorgate.util.text import counted, quote

_MOST_CLASSES = 2**20


@dataclass(slots=True)
class InferCall:
    """A v2 request, and how its caller wants each output."""

    request: Request
    description: Description
    binary_outputs: tuple[str, ...]
    classes: dict[str, int] | None = None
    """How many of its best classes are wanted in place of each of these outputs."""

    def is_in_region(self, output: str) -> bool:
        """Whether the API has written it to shared memory, so that the reply has no values."""
        return self.request.regions is not None and output in self.request.regions.outputs

    def reply(self, response: Response) -> Reply:
        head = _head(response.model, response.version)
        if self.request.id:
            head = b'"id":%b,%b' % (orjson.dumps(self.request.id), head)
        if response.parameters:
            head += b',"parameters":' + orjson.dumps(dict(response.parameters))
        out, parts, comma = BytesIO(), [], b""
        out.write(b'{%b,"outputs":[' % head)
        for name, array in response.outputs.items():
            if self.classes and name in self.classes:
                array = top_classes(name, array, self.classes[name], self.description)
            entry = comma + _entry(name, array.dtype, array.shape)
            if self.request.regions and self.is_in_region(name):
                out.write(entry)
            elif name in self.binary_outputs:
                if part := write_binary(array):
                    parts.append(part)
                out.write(b'%b,"parameters":{"binary_data_size":%d}' % (entry, len(part)))
            else:
                out.write(entry + b',"data":')
                write_tensor(out, name, array.ravel())
            comma = b"},"
        out.write(b"}]}" if comma else b"]}")
        return Reply(out.getvalue(), parts)


@lru_cache(maxsize=1024)
def _head(model: str, version: int) -> bytes:
    return orjson.dumps({"model_name": model, "model_version": str(version)})[1:-1]


@lru_cache(maxsize=1024)
def _entry(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """The start of an output's object, which is the same in most of a model's replies."""
    return orjson.dumps({"name": name, "datatype": BY_DTYPE[dtype].name, "shape": shape})[:-1]


def check_classifiable(name: str, datatype: str, count: int) -> None:
    if count < 0:
        raise InvalidInput(f"output {quote(name)}: classification is a count, 0 or more")
    if datatype in ("BYTES", "BOOL"):
        raise InvalidInput(f"output {quote(name)}: classification needs numbers, not {datatype}")


def top_classes(name: str, scores: Array, count: int, description: Description) -> Array:
    """Triton's classification extension: the best scores, as `score:index:label` strings."""
    check_classifiable(name, BY_DTYPE[scores.dtype].name, count)
    labels = description.class_labels.get(name, ())
    is_tabular = any(signature.table for signature in description.signatures.values())
    has_rows = is_tabular or description.classes or description.is_batched
    batch = scores.shape[:1] if has_rows else ()
    rows = scores.reshape(math.prod(batch), math.prod(scores.shape[len(batch) :]))
    count = min(count, rows.shape[1])
    if len(rows) * count > _MOST_CLASSES:
        raise InvalidInput(
            f"output {quote(name)}: {count} classes for each of {counted(len(rows), 'row')} is "
            f"past the limit of {_MOST_CLASSES} in all; ask for fewer, or for the scores"
        )
    if not rows.size:
        return np.empty((*batch, count), object)
    best = best_first(rows, count)
    form = "%f:%d" if BY_DTYPE[rows.dtype].kind == "float" else "%d:%d"
    elements = []
    for score, index in zip(np.take_along_axis(rows, best, 1).flat, best.flat, strict=True):
        label = labels[index] if index < len(labels) else ""
        elements.append((form % (score, index) + (label and f":{label}")).encode())
    return object_array(elements).reshape(*batch, count)
