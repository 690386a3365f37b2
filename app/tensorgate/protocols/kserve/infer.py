"""KServe v2 `infer`: JSON, binary, mixed and raw bodies."""

from typing import Any

from tensorgate.contract import Description, Request, Signature
from tensorgate.errors import InvalidInput
from tensorgate.protocols.base import Body
from tensorgate.protocols.kserve import prepared
from tensorgate.protocols.kserve.classification import check_classifiable
from tensorgate.protocols.kserve.raw import IMAGE_START, decode_image, decode_raw
from tensorgate.protocols.kserve.reply import InferCall
from tensorgate.protocols.kserve.request import member, start_request
from tensorgate.protocols.kserve.tables import spec_as_sent, unwrap_cells
from tensorgate.tensors.binary import read_binary
from tensorgate.tensors.datatypes import DATATYPES, Array, unknown_datatype
from tensorgate.tensors.json.document import describe, read_document
from tensorgate.tensors.json.reader import read_tensor
from tensorgate.tensors.limits import element_count
from tensorgate.tensors.spec import TensorSpec
from tensorgate.tensors.table import read_cells
from tensorgate.util.text import counted, listing, quote

_ENTRY = '{"name", "datatype", "shape", "data"}'


def decode(body: Body, description: Description) -> InferCall:
    if 0 < len(body.json) <= prepared.LONGEST_JSON:
        return prepared.decode(body, description, _decode_fully)
    return _decode_fully(body, description)


def _decode_fully(body: Body, description: Description) -> InferCall:
    if body.binary is not None and not body.json:
        return decode_raw(body.binary, description)
    if IMAGE_START.match(body.json):
        return decode_image(body.json, description)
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
