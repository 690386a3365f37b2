"""The life of one inference call, whichever way it came in.

    call = api.begin(endpoint, caller)   # checks the key, and starts the clock
    with call:                           # on the way out: release, log, hide, count, trace
        call.accept(address, message)    # finds the version, or refuses
        reply = await call.result()      # decodes, queues, waits and encodes

`try_submit` and `try_reply` take the steps of `result` in plain calls, for a transport that has no
task for the request. `result` goes on from wherever they stopped.
"""

import asyncio
import copy
from collections.abc import Callable
from functools import partial
from time import monotonic
from types import TracebackType
from typing import Generic, Self

from tensorgate.api.call.admission import Admission, TooMuchForTheLoop
from tensorgate.api.call.resources import Resources
from tensorgate.api.call.single_answer import joined_answer, only_response
from tensorgate.api.caller import TIMING_HEADER, Caller, Endpoint, In, Out
from tensorgate.api.capture.predictions import Prediction
from tensorgate.api.capture.requests import RecordedRequest
from tensorgate.api.codec_scheduler import LARGE_WORK, SMALL_WORK
from tensorgate.api.observer import server_timing
from tensorgate.api.region_transfer import RegionTransfer
from tensorgate.api.rollout.copies import ShadowCopy
from tensorgate.contract import Request, Response, Tensors
from tensorgate.engine.queue import Job
from tensorgate.engine.stream import Stream
from tensorgate.errors import (
    Fault,
    HungUp,
    Unsupported,
)
from tensorgate.protocols.base import Decoded
from tensorgate.runtimes.base import Outputs
from tensorgate.runtimes.text.signatures import TRUNCATED, generates
from tensorgate.tensors.limits import empty_rows
from tensorgate.tensors.sizes import size_in_memory, text_size
from tensorgate.util.text import quote

_ENCODED_ELEMENT = 16  # About what an element takes in JSON.
_CLOCK_SLACK_S = 0.02


class Call(Admission[In], Generic[In, Out]):
    """One inference request, from its first byte to its reply's last. Every call must be ended,
    by `finish` or by a `with` block."""

    sample: RecordedRequest | None = None
    """Set if the request is to be recorded. The transport gives it the body as it arrives."""

    prediction: Prediction | None = None
    """Set if the call is to have a line in the prediction log."""

    job: Job | None = None
    """Its entry in a queue. A stream keeps its own."""

    _replied_at = 0.0
    _decoded: Decoded[Out] | None = None
    _transfer: RegionTransfer | None = None
    _copy: ShadowCopy | None = None
    _has_stream = False
    _reply: Out | None = None
    _streamed_fault: Fault | None = None

    def __init__(self, api: Resources, endpoint: Endpoint[In, Out], caller: Caller | None) -> None:
        super().__init__(api, caller)
        self._endpoint = endpoint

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
        request = (self._decoded or await self.decode()).request
        if self._version.is_closed:
            self._move_to_successor(request)
        stream = self._version.open_stream(await self._queue(request), is_bounded)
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
        request = (self._decoded or await self.decode()).request
        while True:
            if self.job is None:
                if self._version.is_closed:
                    self._move_to_successor(request)
                if (version := self._version).description.streams:
                    return await self._single_answer(request)
                if version.answers:
                    self.job = await self._api.cache.submit_later(version, request, self.held)
                else:
                    self.job = await self._queue(request)
            outcome = await self.job.future
            if isinstance(outcome, dict):
                return outcome
            if outcome is not None:
                raise copy.copy(outcome)  # The original would keep its traceback, in the job.
            self.job = None  # Its version closed before it could run.

    async def _single_answer(self, request: Request) -> Tensors:
        if generates(self._version.description.signature(request.signature)):
            return await joined_answer(await self.open_stream())
        if advice := self._endpoint.stream_advice:
            raise Unsupported(
                f"model {quote(self.model)} streams its responses; {advice.format(name=self.model)}"
            )
        return await only_response(await self.open_stream(), self._endpoint.verb)

    async def decode(self) -> Decoded[Out]:
        """The first step of `result` and `open_stream`, for a transport that must act after it."""
        if self._awaits_model:
            await self._wait_for_model()
        arguments = self._message, self._version.description
        size = self.held * self._endpoint.weight
        self._decodes_on_loop, reserved = size < LARGE_WORK, self._reserved
        try:
            decoded = await self._api.codec.run(size, self._endpoint.decode, *arguments)
        except TooMuchForTheLoop:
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
            # A caller in this process may write to its arrays once it has been answered.
            message = self._message if self.caller else copy.deepcopy(self._message)
            decode = partial(self._endpoint.decode, message)
            self._copy = self._api.shadows.copy(
                self._version, view.shadow, request, decode, self.held
            )
        del self._message

    async def _queue(self, request: Request) -> Job:
        version = self._version
        version.check_room()
        if version.sequences:
            return await version.submit_in_sequence(request, version.sequences)
        return version.submit(request)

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
        if caller := self.caller:
            request_id = caller.request_id.decode()
            return self._api.faults.report(error, self.model, request_id, caller.version)
        return self._api.faults.report_local(error, self.model)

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
