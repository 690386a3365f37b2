"""Small v2 requests whose envelope has been seen before.

A client sends the same names, datatypes and shapes again and again, and checking those costs more
than reading a few values. So once an envelope has passed, what it meant is remembered, and the next
request that has the same bytes around its values and its id needs only those read and checked.
No value is ever kept. Anything wrong goes to the full decoder, which words the error.

An envelope is remembered only if what is remembered gives a request equal to the full decoder's.
So a request with a field that this module does not know is always decoded in full.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import orjson

from tensorgate.contract import Description, Request, Tensors
from tensorgate.errors import InvalidInput
from tensorgate.protocols.base import Body
from tensorgate.protocols.kserve.reply import InferCall
from tensorgate.tensors.binary import read_binary
from tensorgate.tensors.datatypes import BY_DTYPE, DATATYPES, Datatype
from tensorgate.tensors.json.reader import read_items
from tensorgate.tensors.table import Table

_LONGEST_JSON = 1024
_LONGEST_TABLE_JSON = 4096  # It has an entry for each column.
_MOST_ENVELOPES = 64  # for each version of a model
_LEADING_ID = re.compile(rb'\{"id": ?"([-\w]+)"')
_FLAT_VALUES = re.compile(rb'"data": ?(\[(?:[-+0-9.eE, ]++|true|false|"[^"\\]*+")*+\])')

_Input: TypeAlias = tuple[str, Datatype, tuple[int, ...], int]
"""Its name, datatype, shape and number of elements, as it comes."""


@dataclass(frozen=True, slots=True)
class _Meaning:
    inputs: list[_Input]
    table: Table | None
    outputs: tuple[str, ...]
    signature: str
    timeout_s: float | None
    binary_outputs: tuple[str, ...]
    classes: dict[str, int] | None

    def call(self, inputs: Tensors, request_id: str, description: Description) -> InferCall:
        request = Request(inputs, self.outputs, self.signature, request_id, {}, self.timeout_s)
        return InferCall(request, description, self.binary_outputs, self.classes)


def is_small(text: bytes, description: Description) -> bool:
    if len(text) > _LONGEST_JSON:
        signatures = description.signatures.values()
        return len(text) <= _LONGEST_TABLE_JSON and any(x.table for x in signatures)
    return bool(text)


def decode(
    body: Body, description: Description, decode_fully: Callable[[Body, Description], InferCall]
) -> InferCall:
    text, request_id = body.json, ""
    if match := _LEADING_ID.match(text):
        text, request_id = text[match.end() :], match[1].decode()
    pieces = _FLAT_VALUES.split(text)
    key = (not request_id, not body.binary, *pieces[::2])
    known: _Meaning | None = description.envelopes.get(key)
    if known is None:
        call = decode_fully(body, description)
        if told := _inputs_told(call, text, len(pieces) // 2, body):
            _remember(key, call, request_id, told)
        return call
    try:
        inputs = (
            _read_binary(body.binary, known) if body.binary else _read_json(pieces[1::2], known)
        )
        if known.table:
            inputs = known.table.arrange(inputs)
    except (InvalidInput, ValueError):
        return decode_fully(body, description)
    return known.call(inputs, request_id, description)


def _read_json(texts: list[bytes], known: _Meaning) -> Tensors:
    inputs = {}
    for index, (name, datatype, shape, count) in enumerate(known.inputs):
        flat = read_items(orjson.loads(texts[index]), [count], name, datatype)
        inputs[name] = flat.reshape(shape)
    return inputs


def _read_binary(binary: memoryview, known: _Meaning) -> Tensors:
    inputs, left = {}, binary
    for name, datatype, shape, count in known.inputs:
        size = count * datatype.dtype.itemsize
        inputs[name], left = read_binary(left[:size], name, datatype, shape), left[size:]
    if left:
        raise ValueError("bytes are left over")
    return inputs


def _inputs_told(call: InferCall, text: bytes, list_count: int, body: Body) -> list[_Input]:
    """Empty unless the inputs are all binary, or all the lists that were cut out, in that order."""
    # With no escapes and one byte to a character, a key can be spelt in only one way.
    if (
        not body.json.startswith(b"{")
        or any(part in text for part in (b"\\", b"\0", b'"id"', b'"dataframe_', b'"pd_json"'))
        or text.count(b'"data"') != list_count
    ):
        return []
    request = call.request
    inputs = [(name, BY_DTYPE[x.dtype], x.shape, x.size) for name, x in request.inputs.items()]
    if table := call.description.signature(request.signature).table:
        inputs = _as_they_came(body.json)  # The request's own have been rearranged.
    if (body.binary or not table) and any(x[1].kind == "bytes" for x in inputs):
        return []
    if body.binary:
        return [] if list_count else inputs
    return inputs if list_count == len(inputs) and b'"binary_data_size"' not in text else []


def _as_they_came(text: bytes) -> list[_Input]:
    """The full decoder has checked the entries, and it makes up a name for one that has none."""
    try:
        entries = orjson.loads(text)["inputs"]
    except orjson.JSONDecodeError:  # Only the full decoder reads NaN.
        return []
    inputs = [
        (x["name"], DATATYPES[x["datatype"]], tuple(x["shape"]), math.prod(x["shape"]))
        for x in entries
    ]
    return inputs if all(name for name, *_ in inputs) else []


def _remember(
    key: tuple[object, ...], call: InferCall, request_id: str, inputs: list[_Input]
) -> None:
    request, envelopes = call.request, call.description.envelopes
    meaning = _Meaning(
        inputs,
        call.description.signature(request.signature).table,
        request.outputs,
        request.signature,
        request.timeout_s,
        call.binary_outputs,
        call.classes,
    )
    if meaning.call(request.inputs, request_id, call.description) == call:
        if len(envelopes) >= _MOST_ENVELOPES:
            envelopes.clear()
        envelopes[key] = meaning
