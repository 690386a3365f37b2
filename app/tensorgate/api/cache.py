"""The response cache: which requests count as the same, and which answers may be given again.

Each load keeps its own answers, so a reload starts with none. A model that calls others also
depends on which of their loads answer, so its answers go when one of those models changes.
"""

import asyncio
import hashlib
import pickle
from collections import defaultdict
from time import monotonic
from types import SimpleNamespace

import numpy as np

from tensorgate.api.codec_scheduler import CodecScheduler
from tensorgate.contract import Address, Request, Tensors
from tensorgate.engine.answers import StoredAnswers
from tensorgate.engine.engine import Engine
from tensorgate.engine.queue import Job
from tensorgate.engine.version import Version
from tensorgate.tensors.sizes import size_in_memory


def request_key(request: Request) -> bytes:
    """A hash of all that a model can see of a request, but its id. Any thread may call this.

    What is hashed is a pickle. That could be read back, so different requests never share one.
    """
    digest = hashlib.sha256()
    pickler = pickle.Pickler(SimpleNamespace(write=digest.update), 5)
    pickler.fast = True  # Otherwise the bytes would depend on which equal values are one object.
    pickler.dump((request.signature, request.outputs, sorted(request.parameters.items())))
    pickler.dump((request.protocol, request.priority, request.timeout_s))
    for name, array in request.inputs.items():
        flat = array.ravel()
        if array.dtype.hasobject:
            values: object = flat.tolist()
        else:
            values = pickle.PickleBuffer(flat.view(np.uint8).data.toreadonly())
        pickler.dump((name, array.dtype.str, array.shape, values))
    return digest.digest()


class ResponseCache:
    """Answers repeated requests to the versions that have a cache. The event loop owns it."""

    def __init__(self, engine: Engine, codec: CodecScheduler) -> None:
        self._engine = engine
        self._codec = codec
        self._callees: defaultdict[str, set[str]] = defaultdict(set)
        self._varied_at: dict[str, float] = {}
        """When each model last made a call that might go differently another time."""

    async def submit_later(self, version: Version, request: Request, held: int) -> Job:
        """As `submit`, for a request that may be too large to hash on the event loop."""
        size = max(held, size_in_memory(request.inputs))
        return self.submit(version, request, await self._codec.run(size, request_key, request))

    def submit(self, version: Version, request: Request, key: bytes = b"") -> Job:
        """As `Version.submit`. A hit is a job that is already done, and needs no room."""
        if version.is_closed:
            return _done_job(request, None)
        if request.sequence:  # It may pass through this model to one that keeps state.
            version.check_room()
            return version.submit(request)
        started_at, key = monotonic(), key or request_key(request)
        outputs = self._fresh_answers(version).get(key)
        lookup_s = monotonic() - started_at
        if outputs is None:
            version.check_room()
            job = version.submit(request)
            # The first callback, so it runs before a caller can write to the arrays.
            job.future.add_done_callback(lambda _: self._keep(version, key, job))
        else:
            job = _done_job(request, outputs)
        version.statistics.count_lookup(outputs is not None, lookup_s)
        if not self._engine.is_shadow(version):
            self._engine.metrics_for(version.spec.name).cache_lookups[outputs is not None] += 1
        return job

    def _keep(self, version: Version, key: bytes, job: Job) -> None:
        outputs = None if job.future.cancelled() else job.future.result()
        if not isinstance(outputs, dict) or version.is_closed:
            return
        callees = self._callees_of(version.spec.name)
        varied_at = max(self._varied_at.get(x, 0) for x in (version.spec.name, *callees))
        if max(varied_at, self._last_change(callees)) < job.queued_at:
            self._fresh_answers(version).put(key, outputs)

    def note_call(self, caller: str, address: Address, answered: Address | None) -> None:
        """One model's call to another has ended. `answered` is None if it failed."""
        is_repeatable = False
        if answered and (view := self._engine.table.views.get(answered.name)):
            self._callees[caller].add(answered.name)
            shares = view.traffic if address.is_plain else {}
            is_repeatable = not shares or shares.get(answered.version or 0) == 100
        if not is_repeatable:
            self._varied_at[caller] = monotonic()

    def _fresh_answers(self, version: Version) -> StoredAnswers:
        """They are dropped if a model that this one calls has changed."""
        answers = version.answers
        assert answers
        if self._last_change(self._callees_of(version.spec.name)) >= answers.checked_at:
            answers.clear()
        answers.checked_at = monotonic()
        return answers

    def _last_change(self, names: set[str]) -> float:
        return max((self._engine.changed_at[name] for name in names), default=0)

    def _callees_of(self, name: str) -> set[str]:
        """The models that this one has called, those that they have called, and so on."""
        found, callers = set[str](), {name}
        while callers := {x for each in callers for x in self._callees.get(each, ())} - found:
            found |= callers
        return found


def _done_job(request: Request, outputs: Tensors | None) -> Job:
    now = monotonic()
    job = Job(request, asyncio.get_running_loop().create_future(), request.deadline, now)
    job.started_at = job.ended_at = now
    job.future.set_result(outputs)
    return job
