"""KServe v2 `infer`: JSON, binary, mixed and raw bodies."""

import math
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from tensorgate.contract import Description, Signature
from tensorgate.errors import InvalidInput
from tensorgate.protocols.base import Body
from tensorgate.protocols.kserve import prepared
from tensorgate.protocols.kserve.raw import IMAGE_START, decode_image, decode_raw
from tensorgate.protocols.kserve.reply import InferCall
from tensorgate.protocols.kserve.request import RequestBuilder, member, start_request
from tensorgate.protocols.tables.frames import has_frame, read_frame
from tensorgate.tensors.binary import read_binary
from tensorgate.tensors.datatypes import BY_DTYPE, Array, Datatype
from tensorgate.tensors.json.document import describe, each, first, is_list, read_document
from tensorgate.tensors.limits import MAX_RANK
from tensorgate.util.text import counted, listing, quote

_ENTRY = '{"name", "datatype", "shape", "data"}'


def decode(body: Body, description: Description) -> InferCall:
    if prepared.is_small(body.json, description):
        return prepared.decode(body, description, _decode_fully)
    return _decode_fully(body, description)


def _decode_fully(body: Body, description: Description) -> InferCall:
    if body.binary is not None and not body.json:
        return decode_raw(body.binary, description)
    if IMAGE_START.match(body.json):
        return decode_image(body.json, description)
    return read_document(body.json, lambda document: _interpret(document, body.binary, description))


def _interpret(
    document: dict[str, Any], binary: memoryview | None, description: Description
) -> InferCall:
    builder = RequestBuilder(description, document)
    parts = _BinaryParts(binary)
    if is_frame := "inputs" not in document and has_frame(document):
        signature = description.signature(start_request(document).signature)
        for name, array in read_frame(document, signature).items():
            kind = BY_DTYPE[array.dtype].name
            builder.add_input(name, kind, list(array.shape), None, lambda x, *_: x, array)
    for index, entry in enumerate(() if is_frame else _input_entries(document)):
        name = _entry_name(entry, "inputs", index) or f"inputs[{index}]"
        datatype, shape = entry.get("datatype"), _shape(entry.get("shape"), name)
        if type(datatype) is not str:
            raise InvalidInput(
                f'input {quote(name)}: "datatype" must be a name such as "FP32", '
                f"got {describe(datatype)}"
            )
        parameters = member(entry, "parameters", dict, name)
        size = member(parameters, "binary_data_size", int, name) if parameters else None
        if parameters and parameters.get("shared_memory_region") and entry.get("data") is not None:
            raise InvalidInput(f"input {quote(name)} has both data and a shared_memory_region")
        if size is None:
            builder.add_input(name, datatype, shape, parameters, _read_data, entry)
        elif entry.get("data") is None:
            builder.add_input(name, datatype, shape, parameters, parts.read, size)
        else:
            raise InvalidInput(f"input {quote(name)} has both data and a binary_data_size")
    if (wanted := document.get("outputs")) is not None:
        if not is_list(wanted):
            raise InvalidInput(f'"outputs" must be a list, got {describe(wanted)}')
        for index, entry in enumerate(each(wanted)):
            name = _entry_name(entry, "outputs", index)
            builder.add_output(name, member(entry, "parameters", dict, name) or {})
    call = builder.finish()
    parts.check_all_taken()
    return call


def _input_entries(document: dict[str, Any]) -> Iterable[Any]:
    entries = document.get("inputs")
    if type(first(entries)) is dict or entries == []:
        return each(entries)
    expected = f'"inputs" must be a list of {_ENTRY} objects'
    if entries is None and "instances" not in document:
        raise InvalidInput(f"{expected}; the body's keys are {listing(document)}")
    raise InvalidInput(
        f"{expected}; this looks like a TF-Serving body, which goes to /v1/models/NAME:predict"
    )


def _entry_name(entry: Any, key: str, index: int) -> str:
    name = entry.get("name") if type(entry) is dict else None
    if type(name) is not str:
        raise InvalidInput(
            f'{key}[{index}] must be an object with a "name" string, got {describe(entry)}'
        )
    return name


class _BinaryParts:
    """Hands out the bytes after the JSON, in the order of the inputs."""

    __slots__ = ("_binary", "_taken")

    def __init__(self, binary: memoryview | None) -> None:
        self._binary = binary
        self._taken = 0

    def read(
        self, size: int, name: str, datatype: Datatype, shape: Sequence[int], _: Signature
    ) -> Array:
        binary = self._binary or memoryview(b"")
        left = len(binary) - self._taken
        if not 0 <= size <= left:
            fix = "; set Inference-Header-Content-Length" if self._binary is None else ""
            raise InvalidInput(
                f"input {quote(name)}: binary_data_size is {describe(size)}, but "
                f"{counted(left, 'byte')} of binary data remain{fix}"
            )
        self._taken += size
        return read_binary(binary[self._taken - size : self._taken], name, datatype, shape)

    def check_all_taken(self) -> None:
        if self._binary and self._taken != len(self._binary):
            raise InvalidInput(
                f"the body has {counted(len(self._binary), 'byte')} after its JSON, but the "
                f"inputs' binary_data_size values add up to {self._taken}"
            )


def _shape(shape: Any, name: str) -> list[Any]:
    if not is_list(shape):
        raise InvalidInput(
            f'input {quote(name)}: "shape" must be a list of sizes, got {describe(shape)}'
        )
    return shape if type(shape) is list else list(islice(each(shape), MAX_RANK + 1))


def _read_data(
    entry: dict[str, Any], name: str, datatype: Datatype, shape: Sequence[int], signature: Signature
) -> Array:
    if (data := entry.get("data")) is None:
        raise InvalidInput(f'input {quote(name)} has neither "data" nor a binary_data_size')
    parameters = entry.get("parameters")
    content_type = parameters.get("content_type") if parameters else None
    array = signature.read_as(data, name, datatype, content_type)
    if array.ndim == 0 and shape:
        raise InvalidInput(f'input {quote(name)}: "data" must be a list, got {describe(data)}')
    if array.ndim == len(shape) and list(array.shape) != shape and array.size == math.prod(shape):
        raise InvalidInput(
            f'input {quote(name)}: the shape is {shape}, but "data" is nested as '
            f"{list(array.shape)}"
        )
    return array
