"""Turns the body of a v2 `infer` request into a `ModelInferRequest`. It needs the grpc extra."""

from collections.abc import Mapping
from typing import Any

from tensorgate.errors import InvalidInput
from tensorgate.protocols.messages import Message, message_class
from tensorgate.tensors.binary import write_binary
from tensorgate.tensors.datatypes import DATATYPES
from tensorgate.tensors.json.reader import read_null_as_nan, read_tensor
from tensorgate.util.text import quote

_HTTP_ONLY = ("binary_data", "binary_data_size", "binary_data_output")
_PARAMETER_FIELDS = {
    bool: "bool_param",
    int: "int64_param",
    float: "double_param",
    str: "string_param",
}


def infer_request(model: str, version: str, document: Any, binary: bytes = b"") -> Message:
    """Its tensors are raw. Raises InvalidInput for a body that no such message can hold."""
    try:
        return message_class("inference.ModelInferRequest")(
            model_name=model,
            model_version=version,
            id=document.get("id"),
            parameters=_parameters(document),
            inputs=[_entry(x, "name", "datatype", "shape") for x in document["inputs"]],
            outputs=[_entry(x, "name") for x in document.get("outputs") or ()],
            raw_input_contents=_raw_inputs(document["inputs"], binary),
        )
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InvalidInput(f"its body is not a v2 request ({error!r})") from None


def _entry(tensor: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {**{key: tensor[key] for key in keys}, "parameters": _parameters(tensor)}


def _parameters(holder: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    for key, value in (holder.get("parameters") or {}).items():
        if value is None or key in _HTTP_ONLY:
            continue
        if type(value) not in _PARAMETER_FIELDS:
            raise InvalidInput(f"parameter {quote(key)} is a list or an object")
        is_unsigned = type(value) is int and value >= 2**63
        field = "uint64_param" if is_unsigned else _PARAMETER_FIELDS[type(value)]
        # Before protobuf 6, a map's value cannot be given as a dict.
        found[key] = message_class("inference.InferParameter")(**{field: value})
    return found


def _raw_inputs(entries: list[Any], binary: bytes) -> list[bytes]:
    parts, end = [], 0
    for entry in entries:
        parameters = entry.get("parameters") or {}
        if (size := parameters.get("binary_data_size")) is not None:
            parts.append(binary[end : end + size])
            end += size
        else:
            convert = read_null_as_nan if parameters.get("content_type") else None
            array = read_tensor(entry["data"], entry["name"], DATATYPES[entry["datatype"]], convert)
            parts.append(bytes(write_binary(array)))
    if end != len(binary):
        raise InvalidInput(f"it has {len(binary)} bytes of binary data, and its inputs take {end}")
    return parts
