"""KServe v2 `ModelInfer` and `ModelStreamInfer`: raw and typed requests, and their replies."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from tensorgate.contract import Description, Request, Response, Signature
from tensorgate.errors import InvalidInput
from tensorgate.protocols.kserve.grpc_message import Contents, InferMessage
from tensorgate.protocols.kserve.reply import InferCall, top_classes
from tensorgate.protocols.kserve.request import RequestBuilder, member
from tensorgate.protocols.messages import message_class
from tensorgate.protocols.protobuf import AT_ONCE, Parts, field
from tensorgate.tensors.binary import read_binary, write_binary
from tensorgate.tensors.datatypes import BY_DTYPE, Array, Datatype, object_array
from tensorgate.tensors.limits import MAX_RANK, check_string_count
from tensorgate.util.protobuf.wire import delimited, prefix
from tensorgate.util.text import counted, quote

_Response = message_class("inference.ModelInferResponse")
_Output = message_class("inference.ModelInferResponse.InferOutputTensor")

_BINARY_OUTPUT = "binary_data_output"
_WANTS_EMPTY_FINAL = "triton_enable_empty_final_response"
TYPED_FIELDS: dict[str, tuple[str, type]] = {
    "BOOL": ("bool_contents", np.bool_),
    **dict.fromkeys(("INT8", "INT16", "INT32"), ("int_contents", np.int32)),
    "INT64": ("int64_contents", np.int64),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), ("uint_contents", np.uint32)),
    "UINT64": ("uint64_contents", np.uint64),
    "FP32": ("fp32_contents", np.float32),
    "FP64": ("fp64_contents", np.float64),
    "BYTES": ("bytes_contents", object),
}
"""Each datatype's field in typed contents, and the type of that field's values."""


@dataclass(slots=True)
class GrpcInferCall:
    """A v2 request that came over gRPC, and how its caller wants the reply."""

    request: Request
    call: InferCall
    wants_typed: bool
    wants_empty_final: bool

    def reply(self, response: Response) -> bytes:
        outputs = response.outputs
        if classes := self.call.classes:
            outputs = {
                name: top_classes(name, x, classes[name], self.call.description)
                if name in classes
                else x
                for name, x in outputs.items()
            }
        parts: Parts = [reply_head(response.model, response.version)]
        if self.request.id:
            parts.append(delimited(3, self.request.id.encode()))
        if response.parameters:
            parts.append(_write_parameters(response.parameters))
        # A reply is wholly typed or wholly raw.
        if self.wants_typed and all(
            BY_DTYPE[x.dtype].name in TYPED_FIELDS for x in outputs.values()
        ):
            for name, array in outputs.items():
                contents = field(5, *_write_typed(array))
                parts += field(5, _entry(name, array.dtype, array.shape), *contents)
        else:
            for name, array in outputs.items():
                entry = _entry(name, array.dtype, array.shape)
                values = b"" if self.call.is_in_region(name) else write_binary(array)
                parts += prefix(5, len(entry)), entry, prefix(6, len(values)), values
        return b"".join(parts)


def decode(message: InferMessage, description: Description, always_raw: bool) -> GrpcInferCall:
    envelope, raw = message.envelope, iter(message.raw)
    parameters = _request_parameters(envelope.parameters)
    wants_empty_final = member(parameters, _WANTS_EMPTY_FINAL, bool) is True
    parameters.pop(_WANTS_EMPTY_FINAL, None)
    binary_output = parameters.pop(_BINARY_OUTPUT, None)
    builder = RequestBuilder(description, {"id": envelope.id, "parameters": parameters})
    is_typed = False
    for index, entry in enumerate(envelope.inputs):
        name, shape, options = entry.name, entry.shape[: MAX_RANK + 1], _tensor_parameters(entry)
        if (contents := message.contents(index)) is None:
            builder.add_input(name, entry.datatype, shape, options, _read_raw, raw)
        elif options.get("shared_memory_region"):
            raise InvalidInput(f"input {quote(name)} has both contents and a shared_memory_region")
        elif message.raw:
            raise InvalidInput(
                f"input {quote(name)} has contents, but the request has raw_input_contents; "
                "send all inputs in one of the two forms"
            )
        else:
            read = _read_json_cells if options.get("content_type") == "pd_json" else _read_typed
            builder.add_input(name, entry.datatype, shape, options, read, contents)
            is_typed = True
    if next(raw, None) is not None:
        raise InvalidInput(
            f"raw_input_contents has {counted(len(message.raw), 'part')}, more than the inputs take"
        )
    for entry in envelope.outputs:
        builder.add_output(entry.name, _tensor_parameters(entry))
    call = builder.finish()
    if binary_output is not None:  # Only HTTP reserves this name.
        call.request.parameters = call.request.parameters | {_BINARY_OUTPUT: binary_output}
    if call.request.regions and call.request.regions.outputs:  # Each needs its empty raw part.
        is_typed = False
    return GrpcInferCall(call.request, call, is_typed and not always_raw, wants_empty_final)


def parameter_values(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """A map of `InferParameter`, as JSON would give it. A map has no order of its own."""
    values = {}
    for key in sorted(parameters) if parameters else ():
        kind = parameters[key].WhichOneof("parameter_choice")
        values[key] = kind and getattr(parameters[key], kind)
    return values


def _tensor_parameters(entry: Any) -> dict[str, Any]:
    values = parameter_values(entry.parameters)
    if values and not values.get("shared_memory_region"):
        for key in values.keys() & {"shared_memory_byte_size", "shared_memory_offset"}:
            raise InvalidInput(f"tensor {quote(entry.name)} has {key}, but no shared_memory_region")
    return values


def _request_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    values = parameter_values(parameters)
    for key, value in values.items():
        if key == "priority":
            if type(value) is not int or value < 0:
                raise InvalidInput('"priority" must be a whole number, 0 or more')
        elif key in ("sequence_start", "sequence_end") and value is not None:
            member(values, key, bool)
        elif value is None or parameters[key].HasField("uint64_param"):
            raise InvalidInput(
                f"parameter {quote(key)} must be a bool_param, int64_param, string_param or "
                "double_param"
            )
    return values


def _read_raw(
    raw: Iterator[bytes], name: str, datatype: Datatype, shape: Sequence[int], _: Signature
) -> Array:
    if (part := next(raw, None)) is None:
        raise InvalidInput(
            f"input {quote(name)} has neither contents nor a part in raw_input_contents"
        )
    return read_binary(memoryview(part), name, datatype, shape)


def _read_typed(
    contents: Iterator[Any], name: str, datatype: Datatype, shape: Sequence[int], _: Signature
) -> Array:
    if datatype.name not in TYPED_FIELDS:
        raise InvalidInput(
            f"input {quote(name)}: {datatype.name} has no field in contents; "
            "send all inputs in raw_input_contents"
        )
    key, wide = TYPED_FIELDS[datatype.name]
    arrays, count, wanted = [], 0, math.prod(shape)
    for piece in contents:
        for found, values in piece.ListFields():
            if found.name != key:
                raise InvalidInput(
                    f"input {quote(name)}: {datatype.name} values go in {key}, got {found.name}"
                )
            if (count := count + len(values)) > wanted:
                raise InvalidInput(
                    f"input {quote(name)}: shape {shape} takes {counted(wanted, 'element')}, "
                    f"got {count} or more"
                )
            if wide is object:
                check_string_count(name, count)
                arrays.append(object_array(values[:]))
            else:
                arrays.append(_narrowed(np.array(values, wide), name, datatype))
    if len(arrays) == 1:
        return arrays[0]
    return np.concatenate(arrays) if arrays else np.empty(0, datatype.dtype)


def _narrowed(values: Array, name: str, datatype: Datatype) -> Array:
    narrow = values.astype(datatype.dtype, copy=False)
    if narrow is not values and (wrong := values[narrow != values]).size:
        raise InvalidInput(
            f"input {quote(name)}: {wrong[0]} is out of range for {datatype.name}, which holds "
            f"{datatype.lowest} to {datatype.highest}"
        )
    return narrow


def _read_json_cells(
    contents: Iterator[Any], name: str, datatype: Datatype, shape: Sequence[int], to: Signature
) -> Array:
    """MLServer's pandas codec writes some columns as one JSON text for each cell."""
    array = _read_typed(contents, name, datatype, shape, to)
    if not (to.table and array.dtype.hasobject):
        return array
    return to.read_as([x.decode(errors="replace") for x in array], name, datatype, "pd_json")


@lru_cache(maxsize=1024)
def reply_head(model: str, version: int) -> bytes:
    """The start of a `ModelInferResponse`. More fields may be appended, in any order."""
    return delimited(1, model.encode()) + delimited(2, b"%d" % version)


@lru_cache(maxsize=1024)
def _entry(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    return bytes(_Output(name=name, datatype=BY_DTYPE[dtype].name, shape=shape).SerializeToString())


def _write_typed(array: Array) -> Parts:
    key, flat = TYPED_FIELDS[BY_DTYPE[array.dtype].name][0], array.ravel()
    if array.dtype.kind == "f":  # Packed floats are laid out as raw ones are.
        return field(Contents.DESCRIPTOR.fields_by_name[key].number, write_binary(flat))
    return [
        Contents(**{key: flat[start : start + AT_ONCE].tolist()}).SerializeToString()
        for start in range(0, len(flat), AT_ONCE)
    ]


def _write_parameters(values: Mapping[str, Any]) -> bytes:
    """A value that no `InferParameter` can hold is written as JSON text."""
    response = _Response()
    for key, value in values.items():
        parameter = response.parameters[key]
        if type(value) is bool:
            parameter.bool_param = value
        elif type(value) is int and -(2**63) <= value < 2**63:
            parameter.int64_param = value
        elif type(value) is float:
            parameter.double_param = value
        else:
            parameter.string_param = value if type(value) is str else json.dumps(value)
    return bytes(response.SerializeToString())


_FLAGS = {x: _write_parameters({"triton_final_response": x}) for x in (False, True)}


def stream_reply(response: bytes, is_final: bool | None, error: str | None = None) -> bytes:
    """A `ModelStreamInferResponse` around a `ModelInferResponse`. A refusal has no final flag."""
    parts = field(2, response, b"" if is_final is None else _FLAGS[is_final])
    if error is not None:  # An empty text would read as a success.
        parts.append(delimited(1, error.encode(errors="replace") or b"the model failed"))
    return b"".join(parts)
