"""Keeps copies of requests for a shadow version, and drops them first under load.

A copy is sent only after its caller has been answered. Copies have limits of their own, and take
nothing from the callers' byte budget or queues. The event loop owns all of this.
"""

import copy
import logging
from collections import Counter
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any, TypeAlias

from tensorgate.api.in_flight import InFlightCalls
from tensorgate.contract import Address, Description, Request, Tensors
from tensorgate.engine.engine import Engine
from tensorgate.engine.queue import Job
from tensorgate.engine.version import Version
from tensorgate.errors import InvalidInput, ModelFailure
from tensorgate.protocols.base import Decoded
from tensorgate.telemetry.logs import RateLimiter
from tensorgate.tensors.sizes import size_in_memory
from tensorgate.util.aio import Tasks

log = logging.getLogger("tensorgate")

Decode: TypeAlias = Callable[[Description], Decoded[Any]]
Run: TypeAlias = Callable[["ShadowCopy"], Coroutine[Any, Any, str]]
"""Runs a copy on the shadow, and returns its result."""

_MOST_UNDER_WAY = 64  # For each model.
_SHARE_OF_BUDGET = 1 / 8  # The bytes that copies may hold, beside max_held_size.
_LONG_WAIT_S = 0.01


class Shadows:
    """One worker's copies, from when they are made until they have been compared."""

    def __init__(self, engine: Engine, in_flight: InFlightCalls, run: Run) -> None:
        self._engine, self._in_flight, self._run = engine, in_flight, run
        self._budget = int(engine.settings.max_held_size)
        self._held = 0
        self._under_way: Counter[str] = Counter()
        self._tasks = Tasks()
        self._warnings = RateLimiter(period_s=3600)

    def copy(
        self, served: Version, shadow: int, request: Request, decode: Decode, size: int
    ) -> "ShadowCopy | None":
        """Call this before `served` runs the request. `size` is that of the request's message.

        A model may write to its inputs, which may lie in the message. So `request` gets new arrays.
        """
        made = ShadowCopy(self, served, Address(served.spec.name, shadow), decode)
        if served.sequences:  # One dropped request would leave the shadow's state wrong.
            if self._warnings.allow(served.spec.name) is not None:
                log.warning("model %r runs sequences, which no shadow gets", served.spec.name)
        elif self._has_room(made) and self.hold(made, max(size, size_in_memory(request.inputs))):
            made.request = replace(request)
            request.inputs = _copied(request.inputs)
            return made
        self.end(made, "dropped")
        return None

    def _has_room(self, made: "ShadowCopy") -> bool:
        is_behind = self._under_way[made.address.name] >= _MOST_UNDER_WAY
        return not (
            is_behind or self._engine.is_draining or self._in_flight.held > self._budget / 2
        )

    def hold(self, made: "ShadowCopy", size: int) -> bool:
        """False if there is no room for so many bytes."""
        if self._held + size > self._budget * _SHARE_OF_BUDGET:
            return False
        made.held += size
        self._held += size
        return True

    def start(self, made: "ShadowCopy") -> None:
        async def run() -> None:
            result = "dropped"
            try:
                result = await self._run(made)
            finally:
                self._under_way[name] -= 1
                if not self._under_way[name]:
                    del self._under_way[name]
                self.end(made, result)

        if not self._has_room(made):
            self.end(made, "dropped")
            return
        name = made.address.name
        self._under_way[name] += 1
        self._tasks.start(run())

    def end(self, made: "ShadowCopy", result: str) -> None:
        self._held -= made.held
        name, version, *_ = made.address
        assert version is not None
        self._engine.metrics_for(name).versions[version].copies[result] += 1

    async def cancel(self) -> None:
        await self._tasks.cancel()


class ShadowCopy:
    """One request for the shadow, with what the served version answered to it."""

    request: Request

    def __init__(self, shadows: Shadows, served: Version, address: Address, decode: Decode) -> None:
        self.address = address
        self._decode = decode
        self.held = 0
        self.answers: list[Tensors] = []
        self.is_whole_stream = False
        """Set if the caller has read a stream to its end. `answers` are then its responses."""

        self.fault: Exception | None = None
        self.job: Job | None = None
        self.request_id = ""
        self._shadows, self._served = shadows, served
        self._has_lost_answers = False

    def request_for(self, shadow: Description) -> Request:
        """The caller's request as the shadow reads it. Any thread may call this.

        Its columns may have another order, or its outputs be others, so it may be decoded again.
        """
        is_alike = _forms(self._served.description) == _forms(shadow)
        if is_alike or self.request.regions:  # The caller may have reused its regions by now.
            shadow.signature(self.request.signature).check(self.request)
            return replace(self.request, regions=None)
        return self._decode(shadow).request

    def add_answer(self, outputs: Tensors, may_change: bool) -> None:
        if self._has_lost_answers or not self._shadows.hold(self, size_in_memory(outputs)):
            self._has_lost_answers = True
        else:
            self.answers.append(_copied(outputs) if may_change else outputs)

    def send(self, error: Exception | None, job: Job | None, request_id: str) -> None:
        """The caller's call has ended. Without the model's own verdict, there is no comparing."""
        has_verdict = isinstance(error, InvalidInput | ModelFailure) or (
            error is None and (self.answers or self.is_whole_stream)
        )
        callers_wait = job and job.started_at - job.queued_at > _LONG_WAIT_S and self._served.queue
        if callers_wait or self._has_lost_answers or not has_verdict:
            self._shadows.end(self, "dropped")
        else:
            self.fault = copy.copy(error)  # The original's traceback holds the whole body.
            self.job, self.request_id = job, request_id
            self._shadows.start(self)


def _forms(description: Description) -> object:
    """All that decoding depends on. Dicts are equal in any order, so the inputs' is added."""
    return description.verbatim, [(x, *x.inputs) for x in description.signatures.values()]


def _copied(tensors: Tensors) -> Tensors:
    return {name: array.copy() for name, array in tensors.items()}
