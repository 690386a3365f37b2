"""The Python backend's requests: those that a model is given, and those that it makes (BLS)."""

import json
import weakref
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral, Real
from typing import Any

from tensorgate.contract import Address, Request, SequenceStep, Tensors
from tensorgate.errors import Fault
from tensorgate.runtimes.server_client import ServerClient, Services, plain_text
from tensorgate.runtimes.triton.pb_utils.host import find_host, require_host, routing_key
from tensorgate.runtimes.triton.pb_utils.messages import (
    InferenceResponse,
    Tensor,
    TritonModelException,
    checked_tensors,
    plain_parameters,
    tensor_list,
    to_arrays,
    to_response,
)

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 2
TRITONSERVER_MEMORY_CPU, TRITONSERVER_MEMORY_GPU = 0, 2


class PreferredMemory:
    """Where a caller wants its outputs. It has no effect: tensors are in the CPU's memory."""

    def __init__(self, preferred_memory_type: int, preferred_device_id: int = 0) -> None:
        pass


class InferenceTrace:
    """A request's trace, as Triton gives it while its tracing is off."""

    def get_context(self) -> None:
        return None


class ResponseSender:
    """Sends a streaming model's responses. With no server, it keeps them in `responses`."""

    is_closed = was_taken = False

    def __init__(self) -> None:
        self.responses: list[InferenceResponse] = []

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        is_last = flags == TRITONSERVER_RESPONSE_COMPLETE_FINAL
        if self.is_closed:
            raise TritonModelException("the final response has been sent already")
        if response is None and not is_last:
            raise TritonModelException("send needs a response, or the COMPLETE_FINAL flag")
        self._deliver(response, is_last)
        if is_last:
            self._close()

    def _close(self) -> None:
        self.is_closed = True

    def _deliver(self, response: InferenceResponse | None, is_last: bool) -> None:
        if response is not None:
            self.responses.append(response)

    def is_cancelled(self) -> bool:
        return False


class InferenceRequest:
    """A request that a model receives, or one that it sends to another model."""

    def __init__(
        self,
        request_id: str | bytes = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] = (),
        requested_output_names: Iterable[str | bytes] = (),
        model_name: str | bytes = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: object = None,
        parameters: Mapping[str, object] | None = None,
    ) -> None:
        self._id, self._correlation_id = _text(request_id), correlation_id
        self._inputs = tensor_list(inputs, "inputs")
        self._output_names = tuple(map(_text, requested_output_names))
        self._address = Address(
            _text(model_name), None if model_version < 0 else int(model_version)
        )
        self._flags, self._timeout = flags, timeout
        self._parameters = plain_parameters(parameters)
        self._check(requested_output_names, model_version)
        self._sender = ResponseSender()
        self._host = find_host()

    def _check(self, output_names: object, model_version: object) -> None:
        """The exceptions' types are Triton's."""
        if isinstance(output_names, str | bytes):
            raise TypeError("requested_output_names must be a list of names, got one name")
        if "" in self._output_names:
            raise TritonModelException("a requested output's name cannot be empty")
        numbers = {"model_version": model_version, "flags": self._flags, "timeout": self._timeout}
        for name, value in numbers.items():
            if not isinstance(value, Real if name == "timeout" else Integral):
                raise TypeError(f"{name} must be an int, got {type(value).__name__}")
        if self._timeout < 0:
            raise TypeError(f"timeout must be 0 or more, got {self._timeout}")
        if not isinstance(self._correlation_id, Integral | str | bytes | None):
            raise TritonModelException("correlation_id must be an int or a str")

    def inputs(self) -> list[Tensor]:
        return self._inputs

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = flags

    def timeout(self) -> int:
        return self._timeout

    def parameters(self) -> str:
        return json.dumps(self._parameters, separators=(",", ":"), ensure_ascii=False)

    def requested_output_names(self) -> set[str]:
        return set(self._output_names)

    def trace(self) -> InferenceTrace:
        return InferenceTrace()

    def get_response_sender(self) -> ResponseSender:
        self._sender.was_taken = True
        return self._sender

    def is_cancelled(self) -> bool:
        return self._sender.is_cancelled()

    def exec(self, decoupled: bool = False) -> Any:
        server, request = self._outgoing()
        try:
            if decoupled:  # Loosely bounded, as a caller with two streams may read either first.
                return _Responses(
                    server, server.ask(Services.open_stream, self._address, request, False)
                )
            return to_response(server.ask(Services.infer, self._address, request))
        except Fault as fault:
            return iter([to_response(fault)]) if decoupled else to_response(fault)

    async def async_exec(self, decoupled: bool = False) -> Any:
        server, request = self._outgoing()
        try:
            if decoupled:
                stream = await server.ask_async(Services.open_stream, self._address, request, False)
                return _Responses(server, stream)
            return to_response(await server.ask_async(Services.infer, self._address, request))
        except Fault as fault:
            return iter([to_response(fault)]) if decoupled else to_response(fault)

    def _outgoing(self) -> tuple[ServerClient, Request]:
        host = self._host or require_host("calling another model")
        request = Request(  # Of plain values only; see `Services`.
            to_arrays(self._inputs),
            self._output_names,
            id=self._id,
            parameters=json.loads(self.parameters()) if self._parameters else {},
            timeout_s=float(self._timeout) / 1e6 or None,
            deadline=host.deadline,
            routing_key=routing_key.get(host.routing_key),
        )
        if self._correlation_id:
            starts = self._flags & TRITONSERVER_REQUEST_FLAG_SEQUENCE_START
            ends = self._flags & TRITONSERVER_REQUEST_FLAG_SEQUENCE_END
            given = self._correlation_id
            sequence_id = _text(given) if isinstance(given, str | bytes) else int(given)
            request.sequence = SequenceStep(sequence_id, bool(starts), bool(ends))
        return host.server, request


def received(
    request: Request, inputs: Tensors, address: Address, sender: ResponseSender
) -> InferenceRequest:
    """A request that the server has checked, as its model gets it."""
    made, step = InferenceRequest.__new__(InferenceRequest), request.sequence
    made._id, made._correlation_id = request.id, step.id if step else 0
    made._inputs, made._output_names = checked_tensors(inputs), request.outputs
    made._address, made._parameters = address, request.parameters
    made._flags = step.starts + 2 * step.ends if step else 0
    made._timeout = round(request.timeout_s * 1e6) if request.timeout_s else 0
    made._sender, made._host = sender, None
    return made


def _text(name: str | bytes) -> str:
    """Triton takes either, and models pass the elements of BYTES tensors as names."""
    return name.decode() if isinstance(name, bytes) else plain_text(name, "a name or an id")


class _Responses(Iterator[InferenceResponse]):
    def __init__(self, server: ServerClient, stream: int) -> None:
        self._server, self._stream = server, stream
        self._close = weakref.finalize(self, server.tell, Services.close_stream, stream)
        self._close.atexit = False

    def __next__(self) -> InferenceResponse:
        try:
            outcome = self._server.ask(Services.next_response, self._stream)
        except Fault as fault:
            return to_response(fault)
        if outcome is None:
            raise StopIteration
        return to_response(outcome)

    def cancel(self) -> None:
        self._close()
