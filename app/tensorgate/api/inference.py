"""The life of one inference call, whichever way it came in.

    call = api.begin(endpoint, caller)   # checks the key, and starts the clock
    with call:                           # on the way out: release, log, hide, count, trace
        call.accept(address, message)    # finds the version, or refuses
        reply = await call.result()      # decodes, queues, waits and encodes

`try_submit` and `try_reply` take the steps of `result` in plain calls, for a transport that has no
task for the request. `result` goes on from wherever they stopped.
"""

import asyncio
import contextlib
import copy
import math
from collections.abc import Callable
from time import monotonic
from types import TracebackType
from typing import Generic, Self

from tensorgate.api.auth import Keys
from tensorgate.api.cache import ResponseCache
from tensorgate.api.caller import GRPC, ROUTING_KEY_HEADER, TIMING_HEADER, Caller, Endpoint, In, Out
from tensorgate.api.capture.capture import Capture
from tensorgate.api.capture.predictions import Prediction
from tensorgate.api.capture.requests import RecordedRequest
from tensorgate.api.codec_scheduler import LARGE_WORK, SMALL_WORK, CodecScheduler
from tensorgate.api.faults import FaultReporter
from tensorgate.api.in_flight import InFlightCalls, Interruptible
from tensorgate.api.observer import RequestObserver, server_timing
from tensorgate.api.region_transfer import RegionTransfer
from tensorgate.api.rollout.copies import ShadowCopy, Shadows
from tensorgate.api.rollout.split import TrafficSplit
from tensorgate.api.shared_memory import SharedMemoryApi
from tensorgate.contract import Address, Request, Response, Tensors
from tensorgate.engine.engine import Engine
from tensorgate.engine.leases import Lease
from tensorgate.engine.queue import Job
from tensorgate.engine.stream import Stream
from tensorgate.engine.version import Version
from tensorgate.errors import (
    DeadlineExceeded,
    Fault,
    HungUp,
    InvalidInput,
    Unauthorized,
    Unavailable,
    Unsupported,
    UploadTimeout,
)
from tensorgate.protocols.base import Decoded
from tensorgate.runtimes.base import Outputs
from tensorgate.runtimes.text.signatures import TRUNCATED, generates, whole_answer
from tensorgate.telemetry.metrics import HELD_BYTES
from tensorgate.tensors.limits import empty_rows
from tensorgate.tensors.sizes import size_in_memory, text_size
from tensorgate.util.text import quote

_ENCODED_ELEMENT = 16  # About what an element takes in JSON.
_CLOCK_SLACK_S = 0.02


class _TooMuchForTheLoop(Exception):
    """A small request is about to become a large one, so its decoding starts again on a thread."""


class InferenceApi:
    """Begins calls, and holds what they share. The event loop owns it and its calls."""

    shadows: Shadows

    def __init__(self, engine: Engine, keys: Keys) -> None:
        self.settings = settings = engine.settings
        self.engine = engine
        self.in_flight = InFlightCalls(settings)
        engine.export(HELD_BYTES, lambda: self.in_flight.held)
        self.codec = CodecScheduler()
        self.cache = ResponseCache(engine, self.codec)
        self.faults = FaultReporter(settings.hide_model_errors)
        self.observer = RequestObserver(engine)
        self.shared_memory = SharedMemoryApi(settings)
        self.split = TrafficSplit(engine)
        self._keys = keys if settings.has_api_keys else None
        captures = settings.record_requests or settings.log_predictions
        self._capture = Capture(engine) if captures else None
        self._first_timeout_s = min(settings.client_timeout_s, settings.timeout_s)

    def begin(
        self, endpoint: Endpoint[In, Out], caller: Caller, model: str = ""
    ) -> "Call[In, Out]":
        """Begin a call from outside, to `model` if that is known before the body.

        This never raises: a refusal comes at the call's next step.
        """
        if endpoint.variant_for:
            header = caller.headers.get
            endpoint = endpoint.variant_for(header(b"content-type", b""), header(b"accept", b""))
        call = Call(self, endpoint, caller)
        call.transfer_began_at = call.started_at
        call.deadline = call.started_at + self._first_timeout_s
        if self._keys:
            try:
                self._keys.check_caller(caller.headers)
            except Unauthorized as fault:
                call.interrupt(fault)
                return call
        call.model, call.routing_key = model, caller.headers.get(ROUTING_KEY_HEADER, b"")
        if self._capture:
            call.sample, call.prediction = self._capture.samples(endpoint, caller)
        return call

    def begin_local(
        self, endpoint: Endpoint[In, Out], model: str, deadline: float
    ) -> "Call[In, Out]":
        """Begin a call from a model, or from the program that holds the server.

        It needs no key, has only its own deadline, and is neither counted nor logged as a request.
        """
        call = Call(self, endpoint, None)
        call.model, call.deadline = model, deadline
        return call

    async def close(self) -> None:
        """The event loop is about to end. Later calls may come on another."""
        self.in_flight.close()
        self.codec.close()
        if self._capture:
            await self._capture.flush()


class Call(Interruptible, Generic[In, Out]):
    """One inference request, from its first byte to its reply's last. Every call must be ended,
    by `finish` or by a `with` block."""

    _version: Version

    model = ""
    routing_key = b""

    sample: RecordedRequest | None = None
    """Set if the request is to be recorded. The transport gives it the body as it arrives."""

    prediction: Prediction | None = None
    """Set if the call is to have a line in the prediction log."""

    job: Job | None = None
    """Its entry in a queue. A stream keeps its own."""

    accepted_at = 0.0
    _replied_at = 0.0
    _allowed_s = 0.0
    _reserved = 0
    _lease: Lease | None = None
    _awaits_model = False
    _own_deadline = math.inf
    _decodes_on_loop = False
    _decoded: Decoded[Out] | None = None
    _transfer: RegionTransfer | None = None
    _copy: ShadowCopy | None = None
    _has_stream = False
    _reply: Out | None = None
    _streamed_fault: Fault | None = None

    def __init__(
        self, api: InferenceApi, endpoint: Endpoint[In, Out], caller: Caller | None
    ) -> None:
        self.started_at = monotonic()
        self.caller = caller
        self._api = api
        self._endpoint = endpoint
        api.in_flight.add(self)

    # The request arrives.

    def hold(self, size: int) -> None:
        """Charge bytes that have arrived to the budget. A promised length takes no room."""
        self._api.in_flight.hold(self, size)

    def reserve(self, size: int) -> None:
        """Charge bytes that a decoder is about to make. Any thread may call this."""
        self._api.in_flight.check_room(self, self._reserved + size)
        self._reserved += size
        if self._decodes_on_loop and self._reserved >= LARGE_WORK:
            raise _TooMuchForTheLoop

    def note_progress(self) -> None:
        """More of the request has come. An upload may neither stall nor trickle for ever."""
        settings = self._api.settings
        self.deadline = min(
            monotonic() + settings.client_timeout_s, self.started_at + settings.timeout_s
        )

    def accept(self, address: Address, message: In, may_load: bool = True) -> None:
        """The whole request is in. Under overload, refuse it before paying for the decoding.

        In on-demand mode the call loads its model and keeps it loaded, if it `may_load`.
        """
        if self.interruption:
            raise self.interruption
        self.model, self._address = address.name, address
        if (leases := self._api.engine.leases) and may_load:
            self._lease = lease = leases.take(address.name, is_nested=not self.caller)
            self.model, self._awaits_model = lease.name, lease.must_wait
        timeout_s = self._api.settings.timeout_s if self._awaits_model else self._find().timeout_s
        self._message = message
        self.accepted_at, self.transfer_began_at = monotonic(), math.inf
        if self.caller:
            self._allowed_s = timeout_s
            self.deadline = self.accepted_at + timeout_s

    def _find(self) -> Version:
        self._use(self._api.split.choose(self._address, self.routing_key))
        if not self._version.answers:  # A hit in the cache needs no room.
            self._version.check_room()
        return self._version

    async def _wait_for_model(self) -> None:
        """In on-demand mode. The wait uses up the server's timeout, but not a shorter model's."""
        assert self._lease
        await self._lease.wait()
        timeout_s, now = self._find().timeout_s, monotonic()
        if self.caller:
            longest_s = max(timeout_s, self._api.settings.timeout_s)
            self.deadline = min(self._own_deadline, self.accepted_at + longest_s, now + timeout_s)
            self._allowed_s = min(timeout_s, max(0, self._own_deadline - self.accepted_at))
        self.accepted_at, self._awaits_model = now, False

    def _use(self, version: Version) -> None:
        self._version = version
        self.model = version.spec.name  # The address may have an alias.
        if self.caller:
            self.caller.version = version.spec.version

    def end_by(self, deadline: float) -> None:
        """After `accept`: the caller has a deadline of its own."""
        self._allowed_s = min(self._allowed_s, max(0, deadline - self.accepted_at))
        self.deadline, self._own_deadline = min(self.deadline, deadline), deadline

    @property
    def queued_version(self) -> int | None:
        """The version whose queue took the request. None if it was refused before that."""
        return self._version.spec.version if self.job or self._has_stream else None

    # It runs, in plain calls.

    def try_submit(self, on_done: Callable[[object], None]) -> bool:
        """Decode and queue the request, unless that needs a wait. Then `on_done` will be called."""
        if self._awaits_model:
            return False
        version, codec = self._version, self._api.codec
        if version.is_closed or version.sequences or version.description.streams:
            return False
        size = self.held * self._endpoint.weight
        if self._endpoint.needs_task:
            return False
        if size <= SMALL_WORK:
            decoded = self._endpoint.decode(self._message, version.description)
        elif codec.may_run_now(size):
            try:
                decoded = self._endpoint.decode(self._message, version.description)
            finally:
                codec.count(self.accepted_at)
        else:
            return False
        if decoded.request.regions or decoded.request.sequence:  # `result` will decode it again.
            return False
        if self.prediction:
            self.prediction.add_request(decoded.request, self._address, version.description)
        self._set_decoded(decoded)
        if version.answers:
            self.job = self._api.cache.submit(version, decoded.request)
        else:
            self.job = version.submit(decoded.request)
        self.job.future.add_done_callback(on_done)
        return True

    def try_reply(self) -> Out | None:
        """After `on_done`: the reply, or None if the call has failed, if encoding needs a wait,
        or if there are notices to send with it."""
        assert self.job
        assert self._decoded
        outputs, codec = self.job.future.result(), self._api.codec
        if not isinstance(outputs, dict):
            return None
        size = self._work_to_encode(outputs)
        if size > SMALL_WORK and not codec.may_run_now(size):
            return None
        started_at = monotonic()
        if self.prediction:
            self.prediction.add_outputs(outputs)
        self._reply = self._decoded.reply(self._response(outputs))
        self._replied_at = monotonic()
        if size > SMALL_WORK:
            codec.count(started_at)
        return None if self.caller and self.caller.truncated else self._reply

    # It runs, in a task.

    async def result(self) -> Out:
        if self._reply is None:
            self._reply = await self._encode(await self._outputs())
            self._replied_at = monotonic()
            if self.caller and TIMING_HEADER in self.caller.headers:
                times = self.started_at, self.accepted_at, self._replied_at
                self.caller.timing = server_timing(times, self.job)
        return self._reply

    async def open_stream(self, is_bounded: bool = True) -> Stream:
        """Start a call with any number of responses. The transport must close the stream."""
        decoded = self._decoded or await self.decode()
        if self._version.is_closed:
            self._move_to_successor(decoded)
        stream = self._version.open_stream(await self._queue(decoded), is_bounded)
        self._has_stream = True
        return stream

    async def next_reply(self, stream: Stream) -> Out | Fault | None:
        """A reply, a failure that the model sent, or None after the last.

        The model has its whole timeout for each response, and the reader has as long to take it.
        """
        self.deadline = monotonic() + self._allowed_s
        outcome = await stream.get()
        self.deadline = monotonic() + self._allowed_s
        if self._copy and outcome is None:
            self._copy.is_whole_stream = True
        if isinstance(outcome, Fault):
            self._streamed_fault = self._reported(outcome)
            return self._streamed_fault
        return None if outcome is None else await self._encode(outcome)

    async def _outputs(self) -> Tensors:
        decoded = self._decoded or await self.decode()
        while True:
            if self.job is None:
                if self._version.is_closed:
                    self._move_to_successor(decoded)
                if (description := self._version.description).streams:
                    if generates(description.signature(decoded.request.signature)):
                        return await self._whole_answer()
                    return await self._only_response()
                if (version := self._version).answers:
                    request = decoded.request
                    self.job = await self._api.cache.submit_later(version, request, self.held)
                else:
                    self.job = await self._queue(decoded)
            outcome = await self.job.future
            if isinstance(outcome, dict):
                return outcome
            if outcome is not None:
                raise copy.copy(outcome)  # The original would keep its traceback, in the job.
            self.job = None  # Its version closed before it could run.

    async def _whole_answer(self) -> Tensors:
        responses = []
        with contextlib.closing(await self.open_stream()) as stream:
            while (outcome := await stream.get()) is not None:
                if isinstance(outcome, Fault):
                    raise copy.copy(outcome)
                responses.append(outcome)
        return whole_answer(responses)

    async def _only_response(self) -> Tensors:
        if advice := self._endpoint.stream_advice:
            raise Unsupported(
                f"model {quote(self.model)} streams its responses; {advice.format(name=self.model)}"
            )
        with contextlib.closing(await self.open_stream()) as stream:
            first, second = await stream.get(), await stream.get()
        for outcome in (first, second):
            if isinstance(outcome, Fault):
                raise copy.copy(outcome)
        if not isinstance(first, dict) or second is not None:
            verb, sent = self._endpoint.verb, "none" if first is None else "more"
            raise InvalidInput(
                f"{verb} needs one response, but the model sent {sent}; use {verb}_stream"
            )
        return first

    async def decode(self) -> Decoded[Out]:
        """The first step of `result` and `open_stream`, for a transport that must act after it."""
        if self._awaits_model:
            await self._wait_for_model()
        arguments = self._message, self._version.description
        size = self.held * self._endpoint.weight
        self._decodes_on_loop, reserved = size < LARGE_WORK, self._reserved
        try:
            decoded = await self._api.codec.run(size, self._endpoint.decode, *arguments)
        except _TooMuchForTheLoop:
            self._decodes_on_loop, self._reserved = False, reserved
            decoded = await self._api.codec.run(LARGE_WORK, self._endpoint.decode, *arguments)
        self._decodes_on_loop = False
        if regions := decoded.request.regions:
            api = self._api
            self._transfer = transfer = RegionTransfer(
                api.shared_memory, regions, api.settings.max_body_size
            )
            self.hold(transfer.input_size)
            await api.codec.run(self.held, transfer.read_inputs, decoded.request, arguments[1])
        request = decoded.request
        if request.sequence and self._address.is_plain:
            version = self._api.split.follow(self._address, self.routing_key, request.sequence)
            self._move_to(version, request)
        if self.prediction:
            logged = request, self._address, arguments[1]
            await self._api.codec.run(self.held, self.prediction.add_request, *logged)
        self._set_decoded(decoded)
        return decoded

    def _set_decoded(self, decoded: Decoded[Out]) -> None:
        del self._message
        self._decoded, request = decoded, decoded.request
        if request.timeout_s:  # A caller may ask for less time than it has, but not for more.
            self._allowed_s = min(self._allowed_s, request.timeout_s)
            self.deadline = min(self.deadline, self.accepted_at + request.timeout_s)
        request.deadline, request.routing_key = self.deadline, self.routing_key
        # The arrays take the body's place. A small body cannot become much.
        if self.held > SMALL_WORK or self._reserved:
            self.hold(max(self._reserved, size_in_memory(request.inputs) - self.held))
        view = self._api.engine.table.views.get(self.model)
        if view and view.shadow is not None and self._address.is_plain:
            self._copy = self._api.shadows.copy(self._version, view.shadow, request)

    async def _queue(self, decoded: Decoded[Out]) -> Job:
        version = self._version
        version.check_room()
        if version.sequences:
            return await version.submit_in_sequence(decoded.request, version.sequences)
        return version.submit(decoded.request)

    def _move_to_successor(self, decoded: Decoded[Out]) -> None:
        """For a request whose version was replaced before it could run."""
        version = self._api.split.choose(self._address, self.routing_key)
        if version.is_closed:
            raise Unavailable("the server is shutting down")
        self._move_to(version, decoded.request)

    def _move_to(self, version: Version, request: Request) -> None:
        if version is not self._version:
            self._use(version)
            version.description.signature(request.signature).check(request)

    async def _encode(self, outputs: Tensors) -> Out:
        assert self._decoded
        size = self._work_to_encode(outputs) if self.caller else 0
        if size > SMALL_WORK:
            self._api.in_flight.hold_reply(self, size_in_memory(outputs))
        if self.prediction:
            await self._api.codec.run(size, self.prediction.add_outputs, outputs)
        if self._transfer:
            await self._transfer.write_outputs(outputs, self._api.codec, size)
        return await self._api.codec.run(size, self._decoded.reply, self._response(outputs))

    def _work_to_encode(self, outputs: Tensors) -> int:
        size = 0
        for array in outputs.values():
            size += _ENCODED_ELEMENT * (array.size or empty_rows(array.shape))
            if array.dtype.hasobject and size < LARGE_WORK:
                # A sample may miss a long text. After a long request, that has likely come with it.
                size += max(text_size(array, is_exact=self.held <= SMALL_WORK), self.held)
        return size * self._endpoint.weight

    def _response(self, outputs: Tensors) -> Response:
        if self._copy:
            self._copy.add_answer(outputs, may_change=not self.caller)
        parameters = outputs.parameters if type(outputs) is Outputs else None
        if parameters and type(rows := parameters.get(TRUNCATED)) is int and rows > 0:
            self._api.engine.metrics_for(self.model).truncated += rows
            if self.caller:
                self.caller.truncated += rows
        return Response(outputs, self._address.name, self._version.spec.version, parameters)

    # It ends.

    def begin_sending(self, size: int) -> None:
        """Charge the reply's bytes until it has left. The transport times a slow reader."""
        self._api.in_flight.hold_reply(self, size)
        self.deadline, self.transfer_began_at = math.inf, monotonic()

    def finish(self, error: Exception | None = None) -> Fault | None:
        """End the call. Returns the fault to show to the caller in place of `error`."""
        api, job = self._api, self.job
        api.in_flight.remove(self)
        self.reminder = self.interruption = self.task = None
        if self._copy:
            request_id = self.caller.request_id.decode() if self.caller else ""
            self._copy.send(error or self._streamed_fault, job, request_id)
            self._copy = None
        if error is None:
            fault, counted = None, self._streamed_fault
        else:
            if job and not job.ended_at:
                job.future.cancel()
                self._version.queue.withdraw(job)
            # A copy: raised again, the original would be a cycle that holds the whole body.
            fault = counted = copy.copy(self._reported(error))
            job = None
            vars(self).pop("_message", None)  # It points back here, through `reserve`.
        if caller := self.caller:
            times = self.started_at, self.accepted_at, self._replied_at or monotonic()
            api.observer.observe(self._endpoint, caller, self.model, counted, times, job)
            if self.prediction:
                self.prediction.save(self.model, caller.version, counted, times[2] - times[0])
        if self._lease:
            self._lease.release()
        return fault

    def _reported(self, error: Exception) -> Fault:
        if error is self._streamed_fault:  # `next_reply` has reported it.
            return self._streamed_fault
        if self.caller:
            return self._api.faults.report(error, self.model, self.caller.request_id.decode())
        return self._api.faults.report_local(error, self.model)

    def timeout_fault(self) -> Fault:
        name = quote(self.model)
        if not self.caller:
            return DeadlineExceeded(f"time ran out in a call to model {name}")
        if self._awaits_model:
            return DeadlineExceeded(
                f"model {name} was not loaded within the timeout of {self._allowed_s:.3g} s: its "
                "load is slow, or the loaded models are too busy to make room (max_loaded_models)"
            )
        if self.accepted_at:
            return DeadlineExceeded(
                f"model {name} did not answer within the timeout of {self._allowed_s:.3g} s"
            )
        seconds = self.deadline - self.started_at
        if self.caller.scheme == GRPC:
            return UploadTimeout(f"the request did not arrive in {seconds:.3g} s")
        return UploadTimeout(f"only {self.held} bytes of the body came in {seconds:.3g} s")

    def __enter__(self) -> Self:
        """The current task runs the call from here on, and an interruption cancels its wait."""
        if self.interruption:
            raise self.finish(self.interruption) or self.interruption
        self.task = asyncio.current_task()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.finish()
        elif isinstance(error, Exception):
            raise self.finish(error) or error from None
        elif self.interruption and self.task and not self.task.uncancel():
            raise self.finish(self.interruption) or error from None
        elif monotonic() > self.deadline - _CLOCK_SLACK_S:  # The caller left at its own deadline.
            self.finish(self.timeout_fault())
        else:  # Someone else has cancelled the task.
            self.finish(HungUp("the caller left"))
