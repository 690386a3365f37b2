"""One loaded version in one worker: its queue and its instances.

A job in the queue or in a call is the lease on the version: `stop` waits for both to empty.
"""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import partial
from time import monotonic
from typing import Any, Protocol, TypeVar

from tensorgate.errors import LoadFailure, ModelFailure, Unavailable
from tensorgate.inference import Description, Outcome, Request, Tensors
from tensorgate.runtimes.base import CallModel
from tensorgate.serving.batching import merge_key, row_count
from tensorgate.serving.inline_instance import InlineInstance
from tensorgate.serving.instance import Instance
from tensorgate.serving.job_queue import Job, JobQueue
from tensorgate.serving.metrics import ModelMetrics
from tensorgate.serving.plan import Load
from tensorgate.serving.process_instance import ProcessInstance
from tensorgate.serving.thread_instance import ThreadInstance
from tensorgate.settings import Settings
from tensorgate.wording import quote

T = TypeVar("T")

log = logging.getLogger("tensorgate")

_KILL_WAIT_S = 2.0


class Host(Protocol):
    """The service, as a version sees it."""

    async def call_for(
        self, caller: str, deadline: float, name: str, inputs: Tensors
    ) -> Tensors: ...

    async def refresh(self, name: str) -> None: ...


class Version:
    description: Description

    def __init__(self, load: Load, settings: Settings, metrics: ModelMetrics, host: Host) -> None:
        config = load.config
        self.load = load
        self.queue = JobQueue(config.max_batch_size, config.batch_delay_ms / 1000)
        self.threads = max(1, settings.threads_per_worker // config.instances)
        self.timeout_s = config.timeout_s or settings.timeout_s
        self.load_timeout_s = settings.load_timeout_s
        self.is_started = False
        self.is_stuck = False
        self.refusal = ""
        self._max_queue_size = config.max_queue_size or settings.max_queue_size
        self._stuck_after_s = self.timeout_s + settings.stuck_timeout_s
        self._metrics = metrics
        self._host = host
        self._loop = asyncio.get_running_loop()
        self._finished: deque[tuple[list[Job], list[Outcome], float, float]] = deque()
        self._delivery_is_due = False
        self._instances = [self._make_instance(settings) for _ in range(config.instances)]

    def _make_instance(self, settings: Settings) -> Instance:
        if self.load.config.execution == "process":
            return ProcessInstance(self, settings.log_level, settings.log_format)
        return (
            InlineInstance(self) if self.load.config.execution == "inline" else ThreadInstance(self)
        )

    async def start(self) -> Description:
        try:
            async with asyncio.timeout(self.load_timeout_s):
                self.description, *_ = await asyncio.gather(*(x.start() for x in self._instances))
        except TimeoutError:
            raise LoadFailure(
                f"{self.load.location}: still loading after {self.load_timeout_s:g} s "
                "(load_timeout_s)"
            ) from None
        self.is_started = True
        return self.description

    async def stop(self, patience_s: float | None = None) -> None:
        """Drain and unload. A thread that outlasts the wait unloads by itself if it ever ends.

        Cancelling this leaves the instances draining, and it may be called again.
        """
        self.queue.close()
        if self.is_started:
            await self._instances_stopped(patience_s or self.timeout_s + self._stuck_after_s)
        for instance in self._instances:
            instance.abort()
        for job in self.queue.take_all():
            _resolve(job, None)
        if self.load.config.execution == "process":
            await self._instances_stopped(_KILL_WAIT_S)

    async def _instances_stopped(self, patience_s: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience_s):
                for instance in self._instances:
                    if not self._has_overrun(instance):
                        await instance.stopped()

    def _has_overrun(self, instance: Instance) -> bool:
        busy_since = instance.busy_since
        return busy_since is not None and monotonic() - busy_since > self._stuck_after_s

    def check_room(self) -> None:
        if self.refusal:
            raise Unavailable(self.refusal)
        if len(self.queue) >= self._max_queue_size:
            raise Unavailable(
                f"model {quote(self.load.name)} has {self._max_queue_size} requests waiting, "
                "which is its limit (max_queue_size); try again shortly"
            )

    def submit(self, request: Request, deadline: float) -> Job:
        self.check_room()
        job = Job(request, self._loop.create_future(), deadline, monotonic(), row_count(request))
        if 0 < job.rows < self.load.config.max_batch_size:
            job.merge_key = merge_key(request, self.description.signatures[request.signature])
        self.queue.put(job)
        return job

    def check_health(self) -> None:
        """Refuse traffic while no instance can take it, and take it again when one can."""
        stuck = list(map(self._has_overrun, self._instances))
        if any(stuck) and not self.is_stuck:
            log.error(
                'a call to model %r has run for %g s and cannot be killed; execution = "process" '
                "would contain this",
                *(self.load.name, self._stuck_after_s),
            )
        self.is_stuck = any(stuck)
        problems = [
            "a call to it is stuck" if is_stuck else instance.problem
            for instance, is_stuck in zip(self._instances, stuck, strict=True)
        ]
        self.refusal = ""
        if all(problems) and not self.queue.closed:
            self.refusal = f"model {quote(self.load.name)} is unavailable: {problems[0]}"
            for job in self.queue.take_all():
                _resolve(job, Unavailable(self.refusal))

    # What follows is called by instances, from any thread.

    def finish(self, jobs: list[Job], outcomes: list[Outcome], started_at: float) -> None:
        self._finished.append((jobs, outcomes, started_at, monotonic()))
        if not self._delivery_is_due:  # One wake-up serves all the replies that are ready by then.
            self._delivery_is_due = True
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._delivery_is_due = False
        metrics = self._metrics
        while self._finished:
            jobs, outcomes, started_at, ended_at = self._finished.popleft()
            rows = 0
            for job, outcome in zip(jobs, outcomes, strict=True):
                rows += job.rows or 1
                job.started_at, job.ended_at = started_at, ended_at
                metrics.queue_time.observe(started_at - job.queued_at)
                metrics.model_time.observe(ended_at - started_at)
                _resolve(job, outcome)
            metrics.batch_rows.observe(rows)

    def caller(self, deadline: float) -> CallModel:
        return partial(self._call_model, deadline)

    def _call_model(self, deadline: float, name: str, inputs: Tensors) -> Tensors:
        with contextlib.suppress(RuntimeError):
            if asyncio.get_running_loop() is self._loop:
                raise ModelFailure("an inline model can call others only from an async def predict")
        return self._on_the_loop(
            self._host.call_for(self.load.name, deadline, name, inputs)
        ).result()

    def count_restart(self) -> None:
        async def count() -> None:
            self._metrics.restarts += 1

        self._on_the_loop(count())

    def reload_changed_files(self) -> Future[None]:
        return self._on_the_loop(self._host.refresh(self.load.name))

    def _on_the_loop(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)


def _resolve(job: Job, outcome: Outcome | None) -> None:
    if not job.future.done():
        job.future.set_result(outcome)
