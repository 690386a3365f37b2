"""The Python backend's tensors, errors and responses. None of them needs a server."""

import json
from collections.abc import Container, Iterable, Mapping
from enum import IntEnum
from operator import countOf
from typing import Any

import numpy as np

from tensorgate import errors
from tensorgate.contract import Outcome, Tensors
from tensorgate.errors import Code, Fault
from tensorgate.runtimes.base import Outputs
from tensorgate.runtimes.faults import broken_contract
from tensorgate.runtimes.server_client import plain_text
from tensorgate.runtimes.triton.pb_utils.dlpack import from_dlpack, to_dlpack
from tensorgate.runtimes.triton.schema import DATA_TYPES
from tensorgate.tensors.datatypes import Array, find_datatype, object_array


class TritonModelException(Exception):
    """What a model raises, and what a wrong use of this module raises."""

    def message(self) -> str:
        return str(self)


class _ErrorCode(IntEnum):
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG = 0, 1, 2, 3
    UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = 4, 5, 6, 7


class TritonError:
    """The error in a response: a message and a code."""

    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG = list(_ErrorCode)[:4]
    UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = list(_ErrorCode)[4:]

    def __init__(self, message: str, code: int = INTERNAL) -> None:
        if not isinstance(code, int):
            raise TypeError(f"code must be one such as TritonError.INTERNAL, got {code!r}")
        self._message = str(message)
        self._code = _ErrorCode(code) if code in list(_ErrorCode) else _ErrorCode.UNKNOWN

    def message(self) -> str:
        return self._message

    def code(self) -> int:
        return self._code

    def __repr__(self) -> str:
        return f"TritonError({self._message!r})"


# The class gives the HTTP status that Triton answers with. The code is the error's own.
_FAULTS: dict[int, tuple[type[Fault], Code]] = {
    TritonError.INTERNAL: (errors.ModelFailure, Code.INTERNAL),
    TritonError.NOT_FOUND: (errors.NotFound, Code.NOT_FOUND),
    TritonError.INVALID_ARG: (errors.InvalidInput, Code.INVALID_ARGUMENT),
    TritonError.UNAVAILABLE: (errors.Unavailable, Code.UNAVAILABLE),
    TritonError.UNSUPPORTED: (errors.Unsupported, Code.UNIMPLEMENTED),
    TritonError.UNKNOWN: (errors.InvalidInput, Code.UNKNOWN),
    TritonError.ALREADY_EXISTS: (errors.InvalidInput, Code.ALREADY_EXISTS),
    TritonError.CANCELLED: (errors.InvalidInput, Code.CANCELLED),
}
_TRITON_CODES = {code: number for number, (_, code) in _FAULTS.items()}


def numpy_to_triton_type(data_type: Any) -> int | None:
    dtype = np.dtype(data_type)
    if dtype.kind in "OS":
        return DATA_TYPES.index("TYPE_STRING")
    datatype = find_datatype(dtype)
    return DATA_TYPES.index(datatype.config_name) if datatype else None


class Tensor:
    """A named NumPy array."""

    def __init__(self, name: str, numpy_array: Array) -> None:
        if type(name) is not str:
            name = name.decode() if isinstance(name, bytes) else plain_text(name, "a Tensor's name")
        if not name:
            raise TritonModelException("a Tensor needs a name")
        if not isinstance(numpy_array, np.ndarray):
            raise TypeError(
                f"Tensor {name!r} takes a NumPy array, got {type(numpy_array).__name__}"
            )
        if not find_datatype(numpy_array.dtype) and numpy_array.dtype.kind != "S":
            fix = "; build strings with dtype=object" if numpy_array.dtype.kind == "U" else ""
            raise TritonModelException(
                f"Tensor {name!r}: {numpy_array.dtype} is not supported{fix}"
            )
        self._name, self._array = name, numpy_array

    @staticmethod
    def from_dlpack(name: str, source: Any) -> "Tensor":
        """`source` is a CPU tensor of another library, or a capsule from its `to_dlpack`."""
        try:
            return Tensor(name, from_dlpack(source))
        except (ValueError, BufferError, RuntimeError) as error:
            raise TritonModelException(f"Tensor {name!r} cannot come by DLPack: {error}") from None

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int | None:
        return numpy_to_triton_type(self._array.dtype)

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __dlpack__(self, **options: Any) -> Any:
        if self._array.dtype.kind in "OS":
            raise TritonModelException(f"Tensor {self._name!r}: DLPack cannot carry strings")
        return to_dlpack(self._array, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def __repr__(self) -> str:
        return f"Tensor({self._name!r}, {self._array!r})"


class InferenceResponse:
    """The output tensors for one request, or its error."""

    def __init__(
        self,
        output_tensors: Iterable[Tensor] | None = None,
        error: TritonError | str | None = None,
        parameters: Mapping[str, object] | None = None,
    ) -> None:
        self._tensors = tensor_list(output_tensors or (), "output_tensors")
        self._error = (
            error if error is None or isinstance(error, TritonError) else TritonError(error)
        )
        self._parameters = {} if parameters is None else plain_parameters(parameters)

    def output_tensors(self) -> list[Tensor]:
        return self._tensors

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters)


def checked_tensors(arrays: Tensors) -> list[Tensor]:
    """For arrays that come from the server, and so need none of a Tensor's checks."""
    tensors = []
    for name, array in arrays.items():
        tensor = Tensor.__new__(Tensor)
        tensor._name, tensor._array = name, array
        tensors.append(tensor)
    return tensors


def tensor_list(given: Iterable[Tensor], argument: str) -> list[Tensor]:
    tensors = list(given)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            kind = TritonModelException if tensor is None else TypeError
            raise kind(f"{argument} must be a list of Tensor, got a {type(tensor).__name__} in it")
    return tensors


def plain_parameters(given: Mapping[str, object] | None) -> dict[str, Any]:
    """A copy that holds only JSON's values; see `Services`."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise TritonModelException("parameters must be a dict whose keys are str")
    try:
        return json.loads(json.dumps(dict(given), allow_nan=False)) if given else {}
    except (TypeError, ValueError) as error:
        raise TritonModelException(f"parameters must be JSON values: {error}") from None


def to_arrays(tensors: Iterable[Tensor]) -> Tensors:
    """Copies, because the model may write to its arrays again."""
    return {tensor.name(): _to_array(tensor.as_numpy()) for tensor in tensors}


def _to_array(array: Array, may_share: bool = False) -> Array:
    if array.dtype.kind in "OS":
        items = array.ravel().tolist()
        if array.dtype.kind == "S" or countOf(map(type, items), bytes) < len(items):
            items = [bytes(x) if isinstance(x, bytes) else str(x).encode() for x in items]
            return object_array(items).reshape(array.shape)
    return np.asarray(array) if may_share else np.array(array, order="C")


def to_outcome(response: object, wanted: Container[str], may_share: bool = False) -> Outcome:
    """The arrays are copies, unless it `may_share` the model's own."""
    if not isinstance(response, InferenceResponse):
        return broken_contract(f"expected an InferenceResponse, got {type(response).__name__}")
    if error := response._error:
        kind, code = _FAULTS.get(error.code(), _FAULTS[TritonError.UNKNOWN])
        return kind(error.message(), code=code)
    outputs = {}
    for tensor in response._tensors:
        if tensor._name in wanted:
            outputs[tensor._name] = _to_array(tensor._array, may_share)
    return Outputs(outputs, response._parameters) if response._parameters else outputs


def to_response(outcome: Outcome) -> InferenceResponse:
    if not isinstance(outcome, Fault):
        parameters = outcome.parameters if isinstance(outcome, Outputs) else None
        return InferenceResponse(checked_tensors(outcome), parameters=parameters)
    code = _TRITON_CODES.get(outcome.code, TritonError.INTERNAL)
    return InferenceResponse(error=TritonError(str(outcome), code))
