"""KServe v2 `infer`: JSON, binary, mixed and raw bodies."""

import math
from dataclasses import dataclass
from typing import Any, TypeVar

import orjson

from tensorgate.errors import InvalidInput
from tensorgate.inference import Description, Request, Signature, Tensors
from tensorgate.protocols.wire import Body, Reply
from tensorgate.tensors.binary import read_binary, write_binary
from tensorgate.tensors.datatypes import BY_DTYPE, DATATYPES, Array, object_array, unknown_datatype
from tensorgate.tensors.json_document import describe, read_document
from tensorgate.tensors.json_reader import read_tensor
from tensorgate.tensors.json_writer import write_tensor
from tensorgate.tensors.limits import element_count
from tensorgate.tensors.spec import TensorSpec
from tensorgate.wording import counted, listing, quote

T = TypeVar("T")

_TYPE_NAMES: dict[type, str] = {
    bool: "true or false",
    dict: "an object",
    int: "a whole number",
    list: "a list",
    str: "a string",
}
_SERVER_PARAMETERS = {
    *("binary_data_output", "priority", "timeout", "signature_name"),
    *("sequence_id", "sequence_start", "sequence_end"),
}
_LONGEST_TIMEOUT_US = 2**63
_ENTRY = '{"name", "datatype", "shape", "data"}'


@dataclass(slots=True)
class InferCall:
    request: Request
    binary_outputs: frozenset[str]

    def reply(self, outputs: Tensors, model_name: str, version: int) -> Reply:
        entries = []
        parts = []
        for name, array in outputs.items():
            entry: dict[str, Any] = {
                "name": name,
                "datatype": BY_DTYPE[array.dtype].name,
                "shape": array.shape,
            }
            if name in self.binary_outputs:
                part = write_binary(array)
                entry["parameters"] = {"binary_data_size": len(part)}
                if part:
                    parts.append(part)
            else:
                entry["data"] = orjson.Fragment(write_tensor(array.ravel()))
            entries.append(entry)
        document = {"model_name": model_name, "model_version": str(version), "outputs": entries}
        if self.request.id:
            document = {"id": self.request.id, **document}
        return Reply(orjson.dumps(document), parts)


def decode(body: Body, description: Description) -> InferCall:
    if body.binary is not None and not body.json:
        return _decode_raw(body.binary, description.signature())
    return read_document(body.json, lambda document: _interpret(document, body.binary, description))


def _member(holder: dict[str, Any], key: str, kind: type[T], owner: str = "") -> T | None:
    """An optional member; null is the same as absent, as MLServer's clients send it."""
    value = holder.get(key)
    if value is None or type(value) is kind:
        return value
    where = owner and f"tensor {quote(owner)}: "
    raise InvalidInput(f'{where}"{key}" must be {_TYPE_NAMES[kind]}, got {describe(value)}')


def _interpret(
    document: dict[str, Any], binary: bytearray | None, description: Description
) -> InferCall:
    request = Request({}, ())
    signature_name, all_binary = "", False
    if parameters := _member(document, "parameters", dict):
        signature_name = _member(parameters, "signature_name", str) or ""
        all_binary = bool(_member(parameters, "binary_data_output", bool))
        request.timeout_s = _timeout_s(parameters)
        request.parameters = _model_parameters(parameters)
    if request_id := _member(document, "id", str):
        request.id = _checked_id(request_id)
    signature = description.signature(signature_name)
    request.signature = signature.name

    parts = _BinaryParts(binary)
    for index, entry in enumerate(_input_entries(document)):
        spec = signature.input(_entry_name(entry, "inputs", index))
        if spec.name in request.inputs:
            raise InvalidInput(f"input {quote(spec.name)} is given twice")
        request.inputs[spec.name] = _read_input(entry, spec, signature, parts)
    signature.check_complete(request.inputs)
    parts.check_all_taken()

    if wanted := _member(document, "outputs", list):
        forms = _output_forms(wanted, signature, all_binary)
        request.outputs = tuple(forms)
        return InferCall(request, frozenset(name for name in forms if forms[name]))
    request.outputs = tuple(signature.outputs)
    return InferCall(request, frozenset(request.outputs if all_binary else ()))


def _timeout_s(parameters: dict[str, Any]) -> float | None:
    microseconds = _member(parameters, "timeout", int) or 0
    if microseconds < 0:
        raise InvalidInput(f'"timeout" is microseconds, 0 or more; got {describe(microseconds)}')
    return min(microseconds, _LONGEST_TIMEOUT_US) / 1e6 or None


def _model_parameters(parameters: dict[str, Any]) -> dict[str, Any]:
    for key in parameters:
        if key.startswith("triton_"):
            raise InvalidInput(
                f"parameter {quote(key)}: names that start with triton_ are reserved"
            )
    return {
        key: value
        for key, value in parameters.items()
        if value is not None and key not in _SERVER_PARAMETERS
    }


def _checked_id(request_id: str) -> str:
    try:
        request_id.encode()
    except UnicodeEncodeError:
        raise InvalidInput('"id" has a lone surrogate, which has no UTF-8 form') from None
    return request_id


def _input_entries(document: dict[str, Any]) -> list[Any]:
    entries = document.get("inputs")
    if type(entries) is list and (not entries or type(entries[0]) is dict):
        return entries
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

    def __init__(self, binary: bytearray | None) -> None:
        self._binary = binary
        self._taken = 0

    def take(self, name: str, size: int) -> memoryview:
        binary = self._binary or bytearray()
        left = len(binary) - self._taken
        if not 0 <= size <= left:
            fix = "; set Inference-Header-Content-Length" if self._binary is None else ""
            raise InvalidInput(
                f"input {quote(name)}: binary_data_size is {describe(size)}, but "
                f"{counted(left, 'byte')} of binary data remain{fix}"
            )
        self._taken += size
        return memoryview(binary)[self._taken - size : self._taken]

    def check_all_taken(self) -> None:
        if self._binary and self._taken != len(self._binary):
            raise InvalidInput(
                f"the body has {counted(len(self._binary), 'byte')} after its JSON, but the "
                f"inputs' binary_data_size values add up to {self._taken}"
            )


def _read_input(
    entry: dict[str, Any], spec: TensorSpec, signature: Signature, parts: _BinaryParts
) -> Array:
    name = spec.name
    if entry.get("datatype") != spec.datatype:
        raise InvalidInput(f"input {quote(name)}: {_wrong_datatype(entry.get('datatype'), spec)}")
    datatype = DATATYPES[spec.datatype]
    shape = _shape(entry.get("shape"), name)
    count = element_count(name, shape)
    signature.check_shape(spec, shape)

    data = entry.get("data")
    null_is_nan = False
    if parameters := _member(entry, "parameters", dict, name):
        _refuse_unsupported(parameters, name)
        size = _member(parameters, "binary_data_size", int, name)
        if size is not None and data is not None:
            raise InvalidInput(f"input {quote(name)} has both data and a binary_data_size")
        if size is not None:
            return read_binary(parts.take(name, size), name, datatype, shape)
        # MLServer's codecs write NaN as null. From anyone else it may have been Infinity.
        null_is_nan = parameters.get("content_type") is not None
    if data is None:
        raise InvalidInput(f'input {quote(name)} has neither "data" nor a binary_data_size')

    array = read_tensor(data, name, datatype, null_is_nan)
    if array.ndim == 0 and shape:
        raise InvalidInput(f'input {quote(name)}: "data" must be a list, got {describe(data)}')
    if array.size != count:
        raise InvalidInput(
            f"input {quote(name)}: shape {shape} takes {counted(count, 'element')}, "
            f"got {array.size}"
        )
    if array.ndim == len(shape) and list(array.shape) != shape:
        raise InvalidInput(
            f'input {quote(name)}: the shape is {shape}, but "data" is nested as '
            f"{list(array.shape)}"
        )
    return array.reshape(shape)


def _wrong_datatype(given: object, spec: TensorSpec) -> str:
    if type(given) is not str:
        return f'"datatype" must be {spec.datatype!r}, got {describe(given)}'
    if given in DATATYPES:
        return f"expected datatype {spec.datatype}, got {given}; values are never cast"
    return f"expected datatype {spec.datatype}, got the {unknown_datatype(given)}"


def _shape(shape: Any, name: str) -> list[int]:
    if type(shape) is not list:
        raise InvalidInput(
            f'input {quote(name)}: "shape" must be a list of sizes, got {describe(shape)}'
        )
    for size in shape:
        if type(size) is not int or not 0 <= size < 2**64:
            fix = "; give the real size, as -1 is only for metadata" if size == -1 else ""
            raise InvalidInput(
                f'input {quote(name)}: each size in "shape" must be a whole number, 0 or more, '
                f"got {describe(size)}{fix}"
            )
    return shape


def _refuse_unsupported(parameters: dict[str, Any], name: str) -> None:
    """Ignoring these would give an answer to another question."""
    for key in ("shared_memory_region", "classification"):
        if parameters.get(key):
            raise InvalidInput(f"tensor {quote(name)}: the {key} parameter is not supported")


def _output_forms(entries: list[Any], signature: Signature, all_binary: bool) -> dict[str, bool]:
    """Whether each wanted output is to be binary."""
    forms: dict[str, bool] = {}
    for index, entry in enumerate(entries):
        name = signature.output(_entry_name(entry, "outputs", index)).name
        parameters = _member(entry, "parameters", dict, name) or {}
        _refuse_unsupported(parameters, name)
        binary = _member(parameters, "binary_data", bool, name)
        forms.setdefault(name, all_binary if binary is None else binary)
    return forms


def _decode_raw(data: bytearray, signature: Signature) -> InferCall:
    if len(signature.inputs) != 1:
        raise InvalidInput(
            "a raw request (Inference-Header-Content-Length: 0) needs a model with one input; "
            f"this one has {listing(signature.inputs)}"
        )
    (spec,) = signature.inputs.values()
    datatype = DATATYPES[spec.datatype]
    declared = [-1] if spec.shape is None else list(spec.shape)
    if datatype.kind == "bytes":
        shape = [1] * len(declared)
        signature.check_shape(spec, shape)
        array = object_array([bytes(data)]).reshape(shape)
    else:
        shape = _raw_shape(spec, declared, len(data))
        array = read_binary(memoryview(data), spec.name, datatype, shape)
    request = Request({spec.name: array}, tuple(signature.outputs), signature.name)
    return InferCall(request, frozenset(request.outputs))


def _raw_shape(spec: TensorSpec, declared: list[int], size: int) -> list[int]:
    if -1 not in declared:
        return declared
    where = f"input {quote(spec.name)} is {spec.datatype} of shape {declared}"
    if declared.count(-1) > 1:
        raise InvalidInput(f"{where}: a raw request can leave only one size open; send a JSON head")
    step = -math.prod(declared) * DATATYPES[spec.datatype].dtype.itemsize
    if not step or size % step:
        raise InvalidInput(f"{where}: a raw body must be a multiple of {step} bytes, got {size}")
    return [size // step if dim == -1 else dim for dim in declared]
