"""Runs a copy on the shadow version, and compares the answers by `compare`'s rules."""

import contextlib
import logging
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TypeVar

from tensorgate.api.call.call import Call
from tensorgate.api.caller import Endpoint
from tensorgate.api.codec_scheduler import SMALL_WORK
from tensorgate.api.inference import InferenceApi
from tensorgate.api.nested_calls import LocalRequest
from tensorgate.api.rollout.copies import ShadowCopy
from tensorgate.contract import Request, Response, Tensors
from tensorgate.errors import Fault, InvalidInput, Unavailable
from tensorgate.telemetry.logs import RateLimiter, fields
from tensorgate.tensors.comparison import USUAL_TOLERANCE
from tensorgate.tensors.comparison.arrays import array_differences
from tensorgate.tensors.comparison.tolerance import Tolerance
from tensorgate.util.aio import in_background
from tensorgate.util.text import listing

T = TypeVar("T")
R = TypeVar("R")

log = logging.getLogger("tensorgate")

_TOLERANCE = Tolerance(*USUAL_TOLERANCE)
_MOST_BYTES_ON_THE_LOOP = 16 * SMALL_WORK


_COPY: Endpoint[Request, Response] = Endpoint(
    lambda request, _: LocalRequest(request), verb="infer"
)


class ShadowRunner:
    """Gives each copy its result: same, different, failed or dropped."""

    def __init__(self, api: InferenceApi) -> None:
        self._api = api
        self._limiter = RateLimiter()

    async def run(self, copy: ShadowCopy) -> str:
        engine = self._api.engine
        try:
            shadow = engine.find(copy.address)
            shadow.check_room()
        except Fault:  # It is loading, did not load, or is full.
            return "dropped"
        try:
            with self._api.begin_local(
                _COPY, copy.address.name, monotonic() + shadow.timeout_s
            ) as call:
                call.routing_key = copy.request.routing_key
                request = await _off_the_loop_if_large(copy, copy.request_for, shadow.description)
                call.accept(copy.address, request, may_load=False)
                answers = await _answers(call, copy)
        except Fault as fault:
            if isinstance(fault, InvalidInput) and isinstance(copy.fault, InvalidInput):
                return "same"
            if isinstance(fault, Unavailable) and shadow.is_closed:
                return "dropped"
            return self._logged(copy, "failed", f"failed: {fault}", fault.trace)
        if copy.fault:
            return self._logged(copy, "different", "answered what the served version did not")
        # An answer from the response cache took no time in the model.
        if copy.job and call.job and all(x.ended_at > x.started_at for x in (copy.job, call.job)):
            times = engine.metrics_for(shadow.spec.name).versions[shadow.spec.version].copy_time
            for role, job in (("served", copy.job), ("shadow", call.job)):
                times[role].observe(job.ended_at - job.started_at)
        difference = await _off_the_loop_if_large(copy, partial(_difference, copy.answers), answers)
        return self._logged(copy, "different", difference) if difference else "same"

    def _logged(self, copy: ShadowCopy, result: str, text: str, trace: str = "") -> str:
        name, version, *_ = copy.address
        if (note := self._limiter.allow((name, version, result))) is not None:
            extra = fields(request_id=copy.request_id, trace=trace, **note)
            log.warning("model %r: the shadow, version %s, %s", name, version, text, extra=extra)
        return result


async def _off_the_loop_if_large(copy: ShadowCopy, work: Callable[[T], R], argument: T) -> R:
    """Not on the codec's thread, where callers' work would wait behind it."""
    if copy.held > _MOST_BYTES_ON_THE_LOOP:
        return await in_background(lambda: work(argument))
    return work(argument)


async def _answers(call: Call[Request, Response], copy: ShadowCopy) -> list[Tensors]:
    """A stream is read only until it is known to be longer than the served one."""
    if not copy.is_whole_stream:
        return [(await call.result()).outputs]
    answers: list[Tensors] = []
    with contextlib.closing(await call.open_stream()) as stream:
        while len(answers) <= len(copy.answers) and (outcome := await stream.get()) is not None:
            if isinstance(outcome, Fault):
                raise outcome
            answers.append(outcome)
    return answers


def _difference(served: list[Tensors], shadow: list[Tensors]) -> str:
    """Names outputs, and no values: the log is no place for predictions."""
    if len(served) != len(shadow):
        return f"sent {'fewer' if len(shadow) < len(served) else 'more'} responses"
    for one, other in zip(served, shadow, strict=True):
        if found := array_differences(one, other, _TOLERANCE):
            return f"differs in output {listing(found)}"
    return ""
