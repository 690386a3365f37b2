"""What a v2 request says beside its tensors: its id and parameters."""

from typing import Any, TypeVar

from tensorgate.contract import Request, SequenceStep
from tensorgate.errors import InvalidInput
from tensorgate.tensors.json.document import describe
from tensorgate.util.text import quote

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
_LONGEST_SEQUENCE_ID = 128


def member(holder: dict[str, Any], key: str, kind: type[T], owner: str = "") -> T | None:
    """An optional member; null is the same as absent, as MLServer's clients send it."""
    value = holder.get(key)
    if value is None or type(value) is kind:
        return value
    where = owner and f"tensor {quote(owner)}: "
    raise InvalidInput(f'{where}"{key}" must be {_TYPE_NAMES[kind]}, got {describe(value)}')


def start_request(document: dict[str, Any]) -> Request:
    """A request with no tensors yet."""
    request = Request({}, ())
    if "parameters" in document and (parameters := member(document, "parameters", dict)):
        request.signature = member(parameters, "signature_name", str) or request.signature
        request.timeout_s = _timeout_s(parameters)
        request.sequence = _sequence(parameters)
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
