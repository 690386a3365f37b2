"""KServe v2 `infer`: JSON, binary, mixed and raw bodies."""

import math
from dataclasses import dataclass
from typing import Any

import orjson

from tensorgate.errors import InvalidInput
from tensorgate.inference import Description, Request, Signature, Tensors
from tensorgate.protocols.v2_classification import check_classifiable, top_classes
from tensorgate.protocols.v2_envelope import member, start_request
from tensorgate.protocols.v2_tables import spec_as_sent, unwrap_cells
from tensorgate.protocols.wire import Body, Reply
from tensorgate.tensors.binary import read_binary, write_binary
from tensorgate.tensors.datatypes import BY_DTYPE, DATATYPES, Array, object_array, unknown_datatype
from tensorgate.tensors.json_document import describe, read_document
from tensorgate.tensors.json_reader import read_tensor
from tensorgate.tensors.json_writer import write_tensor
from tensorgate.tensors.limits import element_count
from tensorgate.tensors.spec import TensorSpec
from tensorgate.tensors.table import read_cells
from tensorgate.wording import counted, listing, quote

_ENTRY = '{"name", "datatype", "shape", "data"}'
_IMAGE_STARTS = (b"\xff\xd8\xff", b"\x89PNG", b"RIFF")


@dataclass(slots=True)
class InferCall:
    request: Request
    description: Description
    binary_outputs: tuple[str, ...]
    classes: dict[str, int] | None = None
    """How many of its best classes are wanted in place of each of these outputs."""

    def reply(self, outputs: Tensors, model_name: str, version: int) -> Reply:
        entries = []
        parts = []
        for name, array in outputs.items():
            if self.classes and name in self.classes:
                array = top_classes(name, array, self.classes[name], self.description)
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
        return _decode_raw(body.binary, description)
    if body.json.startswith(_IMAGE_STARTS):
        return _decode_image(body.json, description)
    return read_document(body.json, lambda document: _interpret(document, body.binary, description))


def _interpret(
    document: dict[str, Any], binary: bytearray | None, description: Description
) -> InferCall:
    request = start_request(document)
    signature = description.signature(request.signature)
    parameters = document.get("parameters")
    all_binary = bool(parameters and member(parameters, "binary_data_output", bool))

    parts = _BinaryParts(binary)
    table = signature.table
    for index, entry in enumerate(_input_entries(document)):
        name = _entry_name(entry, "inputs", index)
        spec = spec_as_sent(entry, name, index) if table else signature.input(name)
        if name in request.inputs:
            raise InvalidInput(f"input {quote(name)} is given twice")
        request.inputs[name] = _read_input(entry, spec, signature, parts)
    if table:
        request.inputs = table.arrange(request.inputs)
    else:
        signature.check_complete(request.inputs)
    parts.check_all_taken()

    if "outputs" in document and (wanted := member(document, "outputs", list)):
        return _with_outputs(wanted, request, description, all_binary)
    request.outputs = signature.default_outputs
    return InferCall(request, description, request.outputs if all_binary else ())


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
    if (given := entry.get("datatype")) != spec.datatype:
        spec = signature.variant(spec, given)
        if given != spec.datatype:
            raise InvalidInput(f"input {quote(name)}: {_wrong_datatype(given, spec)}")
    datatype = DATATYPES[spec.datatype]
    shape = _shape(entry.get("shape"), name)
    count = element_count(name, shape)
    signature.check_shape(spec, shape)

    data = entry.get("data")
    null_is_nan = False
    if "parameters" in entry and (parameters := member(entry, "parameters", dict, name)):
        _refuse_shared_memory(parameters, name)
        size = member(parameters, "binary_data_size", int, name)
        if size is not None and data is not None:
            raise InvalidInput(f"input {quote(name)} has both data and a binary_data_size")
        if size is not None:
            return read_binary(parts.take(name, size), name, datatype, shape)
        if signature.table and parameters.get("content_type") == "pd_json":
            data, datatype = unwrap_cells(data, name)
        # MLServer's codecs write NaN as null. From anyone else it may have been Infinity.
        null_is_nan = parameters.get("content_type") is not None
    if data is None:
        raise InvalidInput(f'input {quote(name)} has neither "data" nor a binary_data_size')

    if signature.table:
        array = read_cells(data, name, datatype)
    else:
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
    if given is None:
        return f'"datatype" is missing; it is {spec.datatype!r}'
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


def _refuse_shared_memory(parameters: dict[str, Any], name: str) -> None:
    if parameters.get("shared_memory_region"):
        raise InvalidInput(f"tensor {quote(name)}: shared memory is not supported")


def _with_outputs(
    entries: list[Any], request: Request, description: Description, all_binary: bool
) -> InferCall:
    signature = description.signature(request.signature)
    is_binary: dict[str, bool] = {}
    classes: dict[str, int] = {}
    for index, entry in enumerate(entries):
        spec = signature.output(_entry_name(entry, "outputs", index))
        parameters = member(entry, "parameters", dict, spec.name) or {}
        _refuse_shared_memory(parameters, spec.name)
        binary = member(parameters, "binary_data", bool, spec.name)
        is_binary.setdefault(spec.name, all_binary if binary is None else binary)
        if count := member(parameters, "classification", int, spec.name):
            check_classifiable(spec.name, spec.datatype, count)
            classes.setdefault(spec.name, count)
    request.outputs = tuple(is_binary)
    return InferCall(request, description, tuple(filter(is_binary.get, is_binary)), classes)


def _decode_image(data: bytes, description: Description) -> InferCall:
    """A file sent as it is, with no header. Whoever does that wants JSON back."""
    signature = description.signature()
    if len(signature.inputs) != 1 or not signature.variants or signature.table:
        raise InvalidInput(
            "the body is a file, not JSON; that needs Inference-Header-Content-Length: 0, or a "
            "model whose only input is under [images] in model.toml"
        )
    return InferCall(_decode_raw(bytearray(data), description).request, description, ())


def _decode_raw(data: bytearray, description: Description) -> InferCall:
    signature = description.signature()
    if len(signature.inputs) != 1:
        raise InvalidInput(
            "a raw request (Inference-Header-Content-Length: 0) needs a model with one input; "
            f"this one has {listing(signature.inputs)}"
        )
    spec = signature.variant(next(iter(signature.inputs.values())), "BYTES")
    datatype = DATATYPES[spec.datatype]
    declared = [-1] if spec.shape is None else list(spec.shape)
    if description.batching.needs_rows:
        declared[0] = 1
    if datatype.kind == "bytes":
        shape = [1] * len(declared)
        signature.check_shape(spec, shape)
        array = object_array([bytes(data)]).reshape(shape)
    else:
        shape = _raw_shape(spec, declared, len(data))
        array = read_binary(memoryview(data), spec.name, datatype, shape)
    request = Request({spec.name: array}, signature.default_outputs, signature.name)
    if signature.table:
        signature.check(request)
    return InferCall(request, description, request.outputs)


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
