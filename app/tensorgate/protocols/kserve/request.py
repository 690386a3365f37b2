"""The rules of a v2 request, whatever carries it: JSON, protobuf fields or shared memory."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from tensorgate.contract import (
    Description,
    RegionInput,
    RegionPart,
    RegionTensors,
    Request,
    SequenceStep,
    Signature,
)
from tensorgate.errors import InvalidInput
from tensorgate.protocols.kserve.reply import InferCall, check_classifiable
from tensorgate.tensors.datatypes import Array, Datatype, object_array
from tensorgate.tensors.json.document import describe, each, is_list
from tensorgate.tensors.limits import element_count
from tensorgate.util.text import counted, quote

T = TypeVar("T")

Read: TypeAlias = Callable[[Any, str, Datatype, Sequence[int], Signature], Array]
"""Makes an input's array, flat or in its shape, from its `source`, name, datatype and shape."""

_TYPE_NAMES: dict[type, str] = {
    bool: "true or false",
    dict: "an object",
    int: "a whole number",
    str: "a string",
}
_SERVER_PARAMETERS = {
    *("binary_data_output", "priority", "timeout", "signature_name"),
    *("sequence_id", "sequence_start", "sequence_end"),
}
_UNREAD = object_array([])  # Holds the name of an input in shared memory, until `finish`.
_LONGEST_TIMEOUT_US = 2**63
_LONGEST_SEQUENCE_ID = 128
_LONGEST_ID = 2**16
_MOST_TENSORS = 2**16
_MOST_PARAMETER_VALUES = 2**16
_MOST_PARAMETER_CHARACTERS = 2**24


class RequestBuilder:
    """Checks the parts of a v2 request. Add the inputs, then the outputs, and call `finish`."""

    __slots__ = (
        "_all_binary",
        "_classes",
        "_description",
        "_entries",
        "_is_binary",
        "_request",
        "_signature",
    )

    def __init__(self, description: Description, head: Mapping[str, Any]) -> None:
        """`head` has the request's "id" and "parameters", if it has any."""
        self._description = description
        self._request = start_request(head)
        self._signature = description.signature(self._request.signature)
        parameters = head.get("parameters")
        self._all_binary = bool(parameters and member(parameters, "binary_data_output", bool))
        self._is_binary: dict[str, bool] = {}
        self._classes: dict[str, int] = {}
        self._entries = 0

    def add_input(
        self,
        name: str,
        datatype: str,
        shape: list[Any],
        parameters: Mapping[str, Any] | None,
        read: Read,
        source: Any,
    ) -> None:
        """`read` is called only after the name, the datatype and the shape have passed, and never
        for an input in shared memory."""
        inputs = self._request.inputs
        if name in inputs:
            raise InvalidInput(f"input {quote(name)} is given twice")
        _check_sizes(shape, name)
        count = element_count(name, shape)
        accepted = self._signature.accept(name, datatype, shape)
        if part := self._check_entry(name, parameters):
            self._regions().inputs.append(RegionInput(len(inputs), name, datatype, shape, part))
            inputs[name] = _UNREAD
            return
        array = read(source, name, accepted, shape, self._signature)
        if array.size != count:
            raise InvalidInput(
                f"input {quote(name)}: shape {shape} takes {counted(count, 'element')}, "
                f"got {array.size}"
            )
        inputs[name] = array.reshape(shape)

    def add_output(self, name: str, parameters: Mapping[str, Any]) -> None:
        spec = self._signature.output(name)
        binary = member(parameters, "binary_data", bool, name)
        if part := self._check_entry(name, parameters):
            self._regions().outputs.setdefault(name, part)
        regions = self._request.regions
        if name in self._is_binary and regions and name in regions.outputs:
            raise InvalidInput(f"output {quote(name)} is in shared memory, and is asked for twice")
        self._is_binary.setdefault(name, self._all_binary if binary is None else binary)
        if count := member(parameters, "classification", int, name):
            check_classifiable(name, spec.datatype, count)
            self._classes.setdefault(name, count)

    def finish(self) -> InferCall:
        request, is_binary = self._request, self._is_binary
        if request.regions and request.regions.inputs:  # The API completes it, once it has them.
            request.inputs = {x: y for x, y in request.inputs.items() if y is not _UNREAD}
        else:
            request.inputs = self._signature.complete(request.inputs)
        if is_binary:
            request.outputs = tuple(is_binary)
            binary = tuple(filter(is_binary.get, is_binary))
        else:
            request.outputs = self._signature.default_outputs
            binary = request.outputs if self._all_binary else ()
        return InferCall(request, self._description, binary, self._classes)

    def _regions(self) -> RegionTensors:
        self._request.regions = self._request.regions or RegionTensors([], {})
        return self._request.regions

    def _check_entry(self, name: str, parameters: Mapping[str, Any] | None) -> RegionPart | None:
        """Returns where the tensor is, if that is in shared memory."""
        self._entries += 1
        if self._entries > _MOST_TENSORS:
            raise InvalidInput(
                f"the request is past the limit of {_MOST_TENSORS} inputs and outputs"
            )
        if parameters and parameters.get("shared_memory_region"):
            return _region_part(name, parameters)
        return None


def _region_part(name: str, parameters: Mapping[str, Any]) -> RegionPart:
    for other in ("binary_data", "binary_data_size", "classification"):
        if parameters.get(other):
            raise InvalidInput(f"tensor {quote(name)} has both a shared_memory_region and {other}")
    region = member(parameters, "shared_memory_region", str, name) or ""
    offset = member(parameters, "shared_memory_offset", int, name) or 0
    size = member(parameters, "shared_memory_byte_size", int, name)
    if size is None or not (0 <= size < 2**63 and 0 <= offset < 2**63):
        raise InvalidInput(
            f"tensor {quote(name)}: shared_memory_byte_size and shared_memory_offset count bytes, "
            f"0 or more; got {describe(size)} and {describe(offset)}"
        )
    return RegionPart(region, offset, size)


def _check_sizes(shape: list[Any], name: str) -> None:
    for size in shape:
        if type(size) is not int or not 0 <= size < 2**64:
            fix = "; give the real size, as -1 is only for metadata" if size == -1 else ""
            raise InvalidInput(
                f'input {quote(name)}: each size in "shape" must be a whole number, 0 or more, '
                f"got {describe(size)}{fix}"
            )


def member(holder: Mapping[str, Any], key: str, kind: type[T], owner: str = "") -> T | None:
    """An optional member; null is the same as absent, as MLServer's clients send it."""
    value = holder.get(key)
    if value is None or type(value) is kind:
        return value
    where = owner and f"tensor {quote(owner)}: "
    raise InvalidInput(f'{where}"{key}" must be {_TYPE_NAMES[kind]}, got {describe(value)}')


def start_request(document: Mapping[str, Any]) -> Request:
    """A request with no tensors yet."""
    request = Request({}, ())
    if "parameters" in document and (parameters := member(document, "parameters", dict)):
        request.signature = member(parameters, "signature_name", str) or request.signature
        request.timeout_s = _timeout_s(parameters)
        request.sequence = _sequence(parameters)
        priority = parameters.get("priority") or 0  # Only a model that has levels judges it.
        request.priority = priority if type(priority) is int else -1
        request.parameters = _model_parameters(parameters)
    if "id" in document and (request_id := member(document, "id", str)):
        request.id = _checked_id(request_id)
    return request


def _sequence(parameters: dict[str, Any]) -> SequenceStep | None:
    identity = parameters.get("sequence_id")
    if identity is None or identity in (0, ""):
        return None
    is_name = type(identity) is str and len(identity) <= _LONGEST_SEQUENCE_ID
    if not (is_name and identity.isprintable()) and not (
        type(identity) is int and 0 < identity < 2**64
    ):
        raise InvalidInput(
            f'"sequence_id" must be a UINT64 or up to {_LONGEST_SEQUENCE_ID} printable '
            f"characters, got {describe(identity)}"
        )
    starts, ends = (member(parameters, key, bool) for key in ("sequence_start", "sequence_end"))
    return SequenceStep(identity, bool(starts), bool(ends))


def _timeout_s(parameters: dict[str, Any]) -> float | None:
    microseconds = member(parameters, "timeout", int) or 0
    if microseconds < 0:
        raise InvalidInput(f'"timeout" is microseconds, 0 or more; got {describe(microseconds)}')
    return min(microseconds, _LONGEST_TIMEOUT_US) / 1e6 or None


def _model_parameters(parameters: dict[str, Any]) -> dict[str, Any]:
    for key in parameters:
        if key.startswith("triton_"):
            raise InvalidInput(
                f"parameter {quote(key)}: names that start with triton_ are reserved"
            )
    own = {x: y for x, y in parameters.items() if y is not None and x not in _SERVER_PARAMETERS}
    return _bounded_copy(own) if own else own


def _bounded_copy(parameters: dict[str, Any]) -> dict[str, Any]:
    """Parameters are copied for each call, on the model's time, so they have limits."""
    values = characters = 0

    def copy(value: Any) -> Any:
        nonlocal values, characters
        values += 1
        characters += len(value) if type(value) is str else 0
        if values > _MOST_PARAMETER_VALUES or characters > _MOST_PARAMETER_CHARACTERS:
            raise InvalidInput(
                f"the parameters are past the limit of {_MOST_PARAMETER_VALUES} keys and values, "
                f"or of {_MOST_PARAMETER_CHARACTERS} characters; send large data as an input"
            )
        if type(value) is dict:
            return {copy(key): copy(item) for key, item in value.items()}
        return [copy(item) for item in each(value)] if is_list(value) else value

    return {copy(key): copy(value) for key, value in parameters.items()}


def _checked_id(request_id: str) -> str:
    if len(request_id) > _LONGEST_ID:
        raise InvalidInput(f'"id" is past the limit of {_LONGEST_ID} characters')
    try:
        request_id.encode()
    except UnicodeEncodeError:
        raise InvalidInput('"id" has a lone surrogate, which has no UTF-8 form') from None
    return request_id
