"""One loaded version in one worker: its queue and its instances.

A queued or running job, or an open stream, is a lease on the version: `stop` waits for them.
"""

import asyncio
import contextlib
import itertools
import logging
import socket
from collections import deque
from collections.abc import Coroutine
from concurrent.futures import Future
from dataclasses import replace
from time import monotonic
from typing import Any, TypeVar

from tensorgate.contract import Batching, Description, Outcome, Request
from tensorgate.engine.answers import StoredAnswers
from tensorgate.engine.batching import check_rows, merge_key, row_count
from tensorgate.engine.instances.base import Instance
from tensorgate.engine.instances.inline import InlineInstance
from tensorgate.engine.instances.process import ProcessInstance
from tensorgate.engine.instances.readiness import Readiness
from tensorgate.engine.instances.services import Host, ModelServices
from tensorgate.engine.instances.thread import ThreadInstance
from tensorgate.engine.parts import run_in_parts, split
from tensorgate.engine.priorities import put_by_priority
from tensorgate.engine.queue import Job, JobQueue
from tensorgate.engine.sequences import Sequences, Slot
from tensorgate.engine.statistics import Statistics
from tensorgate.engine.stream import Stream
from tensorgate.errors import InvalidInput, LoadFailure, Unavailable
from tensorgate.repository.wanted import VersionSpec
from tensorgate.telemetry.logs import fields
from tensorgate.util.aio import Tasks
from tensorgate.util.text import quote

T = TypeVar("T")

log = logging.getLogger("tensorgate")

_call_ids = itertools.count(1)
_KILL_WAIT_S = 2.0
_LONG_QUEUE = 8


class Version:
    """One load of a model version. Call `start`, then `submit` any number of times, then `stop`."""

    description: Description

    def __init__(self, spec: VersionSpec, engine: Host) -> None:
        config, settings = spec.config, engine.settings
        self.spec = spec
        self.queue = JobQueue()
        self.streams: dict[int, Stream] = {}
        self.sequences: Sequences | None = None
        self.answers: StoredAnswers | None = None
        self.threads = max(1, settings.threads_per_worker // config.instances)
        self.timeout_s = config.timeout_s or settings.timeout_s
        self.load_timeout_s = settings.load_timeout_s
        self.refuses_pickles = settings.refuse_pickles
        self.trusts_hub_code = settings.trust_hub_code
        self.is_started = False
        self.is_closed = False
        self.is_stuck = False
        self.refusal = ""
        self.watched_until = 0.0
        """Until then every health check looks at it, as a call may be running or stuck."""

        self._max_queue_size = config.max_queue_size or settings.max_queue_size
        self._stuck_after_s = self.timeout_s + settings.stuck_timeout_s
        self._metrics = engine.metrics_for(spec.name)
        self.statistics = Statistics(self._metrics)
        self._engine = engine
        self._children = Tasks()
        self._listed_rows: dict[str, int] = {}
        self._split_jobs: set[Job] = set()
        self._lease_ended = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._finished: deque[tuple[list[Job], list[Outcome], float, float]] = deque()
        self._has_threads = config.execution == "thread"
        self._announcement_is_due = self._delivery_is_due = False
        self._instances = list(map(self._make_instance, range(config.instances)))

    def _make_instance(self, index: int) -> Instance:
        execution, settings = self.spec.config.execution, self._engine.settings
        if execution == "process":
            return ProcessInstance(self, index, settings.log_level, settings.log_format)
        return (InlineInstance if execution == "inline" else ThreadInstance)(self, index)

    async def start(self) -> Description:
        found = await asyncio.gather(*(instance.start() for instance in self._instances))
        devices = dict.fromkeys(x.device for x in found if x.device)
        self.description = replace(found[0], device=",".join(devices))
        self._schedule_for(self.description)
        self._open_cache()
        self.is_started = True
        return self.description

    def _schedule_for(self, description: Description) -> None:
        signatures = description.signatures.values()
        self._listed_rows = {x.name: x.listed_rows for x in signatures if x.listed_rows}
        self.queue.max_rows = max([description.batching.max_rows, *self._listed_rows.values()])
        self.queue.delay_s = description.batching.delay_s
        self.statistics.describe(description)
        is_decided = description.manifest_config or description.batching.is_automatic
        self._may_suggest_batching = self.spec.config.max_batch_size is None and not (
            is_decided or description.streams or description.sequences
        )
        if description.sequences:
            if self._engine.settings.workers > 1:
                raise LoadFailure(
                    f"{self.spec.location}: sequence_batching needs --workers 1, as a sequence's "
                    "requests may arrive at any worker; use more instances instead"
                )
            self.sequences = Sequences(description.sequences, len(self._instances))

    def _open_cache(self) -> None:
        spec, usual_size = self.spec, self._engine.settings.response_cache_size
        if not (options := spec.config.cache):
            return
        if self.description.streams or self.sequences:
            log.warning(
                "the response cache has no effect on a model that %s; turn it off",
                "runs sequences" if self.sequences else "streams",
                extra=fields(model=spec.name, version=spec.version),
            )
        elif usual_size:
            self.answers = StoredAnswers(options.size or usual_size, options.ttl_s)
            self.statistics.start_counting_lookups()

    async def stop(self, timeout_s: float | None = None) -> None:
        """Drain and unload. A thread that outlasts the wait unloads by itself if it ever ends.

        Cancelling this leaves the instances draining, and it may be called again.
        """
        self.is_closed = True
        if self.answers:
            self.answers.clear()
        for readiness in self.readiness:
            readiness.close()
        if self.sequences:  # Their next requests go to the successor; free the backlog now.
            for index in range(len(self._instances)):
                self.sequences.forget(index)
        timeout_s = timeout_s or self.timeout_s + self._stuck_after_s
        await self._end_streams(timeout_s)
        self.queue.close()
        if self.is_started:
            await self._instances_stopped(timeout_s)
        for instance in self._instances:
            instance.abort()
        for job in self.queue.take_all():
            _resolve(job, None)
        if self.spec.config.execution == "process":
            await self._instances_stopped(_KILL_WAIT_S)
        await self._children.cancel()

    async def _end_streams(self, timeout_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self.streams or self._split_jobs:
                    self._lease_ended.clear()
                    await self._lease_ended.wait()
        for stream in list(self.streams.values()):
            stream.end(Unavailable(f"model {quote(self.spec.name)} was unloaded"))

    async def _instances_stopped(self, timeout_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                for instance in self._instances:
                    if not self._is_stuck(instance):
                        await instance.stopped()

    def _is_stuck(self, instance: Instance) -> bool:
        since = instance.silent_since()
        return since is not None and monotonic() - since > self._stuck_after_s

    @property
    def readiness(self) -> list[Readiness]:
        return [instance.services.readiness for instance in self._instances]

    @property
    def can_answer(self) -> bool:
        """As far as the last health check and the model's own last word on its readiness say."""
        return not self.refusal and all(x.is_ready for x in self.readiness)

    def check_room(self) -> None:
        if self.refusal:
            raise Unavailable(self.refusal)
        if (
            len(self.queue) + (self.sequences.waiting if self.sequences else 0)
            >= self._max_queue_size
        ):
            raise Unavailable(
                f"model {quote(self.spec.name)} has {self._max_queue_size} requests waiting, "
                "which is its limit (max_queue_size); try again shortly"
            )

    def submit(self, request: Request, slot: Slot | None = None) -> Job:
        description = self.description
        rows = row_count(request)
        job = Job(request, self._loop.create_future(), request.deadline, monotonic(), rows)
        request.call_id = next(_call_ids)
        batching = description.batching
        if request.signature in self._listed_rows:
            job.rows, job.merge_key = max(map(len, request.inputs.values())), request.signature
            check_rows(request, job.rows, batching)
            if parts := split(request, job.rows, self.queue.max_rows):
                self._start_parts(job, parts)
                return job
            # Inputs whose rows do not match are not split, and the runtime refuses them.
            job.rows = min(job.rows, self.queue.max_rows)
        elif batching.max_rows:
            check_rows(request, rows, batching)
            if 0 < rows < batching.max_rows and not slot:
                signature = description.signatures[request.signature]
                job.merge_key = merge_key(request, signature, batching)
        elif self._may_suggest_batching and len(self.queue) >= _LONG_QUEUE and rows:
            self._suggest_batching(request)
        if slot and request.sequence:
            request.sequence = request.sequence._replace(slot=slot.number)
            job.instance = slot.instance
        if batching.queue:
            put_by_priority(self.queue, job, batching.queue, self.spec.name)
        else:
            self.queue.put(job)
        if not self._has_threads:
            self._announce()
        elif not self._announcement_is_due:
            # Woken now, the model's thread would fight for the GIL with the rest of this turn.
            self._announcement_is_due = True
            self._loop.call_soon(self._announce)
        return job

    def _suggest_batching(self, request: Request) -> None:
        signature = self.description.signatures[request.signature]
        if merge_key(request, signature, Batching(mode="merged")):
            self._may_suggest_batching = False
            log.info(
                "requests are queuing for model %r, which runs them one by one. If no row's answer "
                "depends on the other rows, write max_batch_size = 32 in its model.toml",
                self.spec.name,
            )

    def _start_parts(self, job: Job, parts: list[list[int]]) -> None:
        """Each part joins the end of the queue once the one before it has been answered."""

        async def run_part(request: Request) -> Outcome | None:
            if self.queue.closed or job.future.done():
                return None
            part = self.submit(request)
            job.future.add_done_callback(lambda _: part.future.cancel())
            outcome = await part.future
            job.started_at = job.started_at or part.started_at
            return outcome

        async def run() -> None:
            outcome = None
            try:
                outcome = await run_in_parts(job.request, parts, run_part)
            finally:
                job.ended_at = monotonic()
                _resolve(job, outcome)
                self._split_jobs.remove(job)
                self._lease_ended.set()

        self._split_jobs.add(job)
        self._children.start(run())

    def _announce(self) -> None:
        self._announcement_is_due = False
        self.queue.announce()
        self.watched_until, self._metrics.has_had_jobs = monotonic() + self._stuck_after_s, True

    async def submit_in_sequence(self, request: Request, sequences: Sequences) -> Job:
        """Waits while every slot is taken."""

        def enqueue(slot: Slot) -> Job:
            if self.is_closed:
                raise Unavailable(f"model {quote(self.spec.name)} was replaced; start again")
            return self.submit(request, slot)

        if request.sequence is None:
            raise InvalidInput(
                f"model {quote(self.spec.name)} runs sequences: a request needs a v2 parameter "
                "sequence_id that is not 0, and the first also sequence_start"
            )
        if self.description.batching.max_rows and (rows := row_count(request)) > 1:
            raise InvalidInput(f"a request of a sequence must have a batch size of 1, got {rows}")
        return await sequences.submit(request.sequence, enqueue)

    def open_stream(self, job: Job, is_bounded: bool) -> Stream:
        """Call this in the same step as `submit`, before the model can respond."""
        call_id, streams = job.request.call_id, self.description.streams

        def forget() -> None:
            del self.streams[call_id]
            self.queue.withdraw(job)
            self._lease_ended.set()

        self.streams[call_id] = stream = Stream(job, self.spec.version, is_bounded, forget)
        job.future.add_done_callback(lambda _: stream.end_with_job(streams))
        return stream

    def check_health(self) -> None:
        """Refuse traffic while no instance can take it, and take it again when one can."""
        stuck = list(map(self._is_stuck, self._instances))
        if any(stuck) and not self.is_stuck:
            log.error(
                'a call to model %r has run for %g s and cannot be killed; execution = "process" '
                "would contain this",
                *(self.spec.name, self._stuck_after_s),
            )
        self.is_stuck = any(stuck) or any(instance.is_broken for instance in self._instances)
        problems = [
            "a call to it is stuck" if is_stuck else instance.problem
            for instance, is_stuck in zip(self._instances, stuck, strict=True)
        ]
        is_busy = any(instance.silent_since() is not None for instance in self._instances)
        if is_busy or any(problems) or self.streams or len(self.queue):
            self.watched_until = monotonic() + self._stuck_after_s
        self.refusal = ""
        if all(problems) and not self.queue.closed:
            self.refusal = f"model {quote(self.spec.name)} is unavailable: {problems[0]}"
            for job in self.queue.take_all():
                _resolve(job, Unavailable(self.refusal))

    # What follows is called by instances.

    def finish(self, jobs: list[Job], outcomes: list[Outcome], started_at: float) -> None:
        """`deliver`, from any thread."""
        self._finished.append((jobs, outcomes, started_at, monotonic()))
        if not self._delivery_is_due:  # One wake-up serves all the replies that are ready by then.
            self._delivery_is_due = True
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(self._deliver_finished)

    def _deliver_finished(self) -> None:
        self._delivery_is_due = False
        while self._finished:
            self.deliver(*self._finished.popleft())

    def deliver(
        self, jobs: list[Job], outcomes: list[Outcome], started_at: float, ended_at: float
    ) -> None:
        notes = self.statistics.notes
        for index, job in enumerate(jobs):
            job.started_at, job.ended_at, outcome = started_at, ended_at, outcomes[index]
            if not job.future.done():
                job.future.set_result(outcome)
            succeeded = isinstance(outcome, dict)
            notes += index, job.rows, succeeded, job.queued_at, started_at, ended_at

    def open_services(self, child: socket.socket | None = None) -> ModelServices:
        services = ModelServices(self, self._engine)
        if child:
            self._children.start(services.serve_child(child))
        return services

    def forget_sequences(self, instance: int) -> None:
        if self.sequences:
            self.sequences.forget(instance)
            for job in self.queue.take_all(instance):
                _resolve(job, Unavailable("the sequence was lost with its process; start again"))

    def count_restart(self) -> None:
        self._metrics.restarts += 1

    def reload_changed_files(self) -> Future[None]:
        return self.on_the_loop(self._engine.control.refresh(self.spec.name))

    def on_the_loop(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        try:
            return asyncio.run_coroutine_threadsafe(work, self._loop)
        except RuntimeError:  # A thread that a model started can outlive the loop.
            work.close()
            refusal: Future[T] = Future()
            refusal.set_exception(Unavailable("the server has stopped"))
            return refusal


def _resolve(job: Job, outcome: Outcome | None) -> None:
    if not job.future.done():
        job.future.set_result(outcome)
