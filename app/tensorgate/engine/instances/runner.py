"""One copy of a model, in whichever thread or process runs it. Its exceptions end here, as faults.

The methods are coroutines so that one body serves async and ordinary models. With an ordinary
model they never suspend, and `Driver` runs them with no event loop, as such a model expects.
"""

import asyncio
import contextlib
import contextvars
import logging
import math
import socket
import sys
from collections.abc import Coroutine, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any, TypeVar

from tensorgate.config.model_toml import ModelConfig, Warmup
from tensorgate.contract import Batching, Description, Outcome, Request
from tensorgate.engine.batching import Merger, alike
from tensorgate.engine.instances.overlap import CallTasks
from tensorgate.errors import Fault, InvalidInput, LoadFailure, ModelFailure, Reason
from tensorgate.repository.layout import file_to_load, model_folder
from tensorgate.repository.wanted import VersionSpec
from tensorgate.runtimes.base import ModelSource
from tensorgate.runtimes.environments.requirements import warn_of_unmet
from tensorgate.runtimes.event_loops import run_until_done
from tensorgate.runtimes.faults import as_call_fault, as_load_failure, cause_of, trace_of
from tensorgate.runtimes.frameworks.devices import warn_if_gpu_is_asked_for
from tensorgate.runtimes.registry import runtime_for
from tensorgate.runtimes.server_client import ServerClient, Services
from tensorgate.runtimes.transforms.chain import Transforms
from tensorgate.runtimes.warmup import warmup_request
from tensorgate.telemetry.logs import fields
from tensorgate.util.host import release_memory

T = TypeVar("T")

log = logging.getLogger("tensorgate")


@dataclass(frozen=True, slots=True)
class InstanceSetup:
    """What it takes to load one instance. It is sent to a child process as it is."""

    spec: VersionSpec
    instance: int
    threads: int
    load_timeout_s: float
    refuses_pickles: bool
    trusts_hub_code: bool

    @property
    def concurrency(self) -> int:
        """How many calls may be under way. An ensemble only waits, so it has no limit."""
        limit = self.spec.config.max_concurrency
        return sys.maxsize if self.spec.manifest.steps and limit == 1 else limit


class ModelRunner:
    """Loads a runtime, and runs batches of requests through it and its transforms."""

    def __init__(self, setup: InstanceSetup, server: ServerClient) -> None:
        self._spec = spec = setup.spec
        self._file = spec.location
        self._load_timeout_s = setup.load_timeout_s
        try:
            self._file = file_to_load(spec)
            self._source = source = ModelSource(
                name=spec.name,
                version=spec.version,
                file=self._file,
                model_folder=model_folder(spec.location),
                config=spec.config,
                manifest=spec.manifest,
                server=server,
                instance=setup.instance,
                threads=setup.threads,
                refuses_pickles=setup.refuses_pickles,
                trusts_hub_code=setup.trusts_hub_code,
            )
            if not setup.instance:
                warn_of_unmet(self._file, source.model_folder)
            self._runtime = runtime_for(self._file, spec.manifest.format)(source)
        except BaseException as error:
            raise as_load_failure(error, self._file) from None
        self.name, self.is_async = spec.name, self._runtime.is_async
        self.overlaps = setup.concurrency > 1

    async def start(self) -> Description:
        """Finish loading and warm up. Call `close` afterwards, whether or not this fails."""
        try:
            if self.overlaps and not self._runtime.overlaps:
                raise LoadFailure(
                    f"{self._file}: max_concurrency is only for a Python model with an async def "
                    "predict; to run this one's calls side by side, set instances in its place"
                )
            await self._runtime.start()
            description, config = self._runtime.description, self._spec.config
            if not description.device:
                warn_if_gpu_is_asked_for(self._source, "the model's own code chooses its device")
            self._batching = _batching(description, config)
            self._listed = {x.name for x in description.signatures.values() if x.listed_rows}
            self._merger = Merger(description, self._runtime.checks_outputs)
            batched = replace(description, batching=self._batching)
            self._transforms = Transforms(self._source, batched)
            for label, warmup in self._warmups():
                await self._warm_up(label, warmup, description)
        except BaseException as error:
            raise as_load_failure(error, self._file) from None
        return self._transforms.description

    def _warmups(self) -> Iterator[tuple[str, Request | Warmup]]:
        yield from self._runtime.warmups
        for number, warmup in enumerate(self._spec.config.warmup, 1):
            yield f"warm-up request {number}", warmup

    async def _warm_up(
        self, label: str, warmup: Request | Warmup, description: Description
    ) -> None:
        try:
            request = warmup if isinstance(warmup, Request) else warmup_request(warmup, description)
            description.signature(request.signature).check(request)
            deadline = monotonic() + self._load_timeout_s
            outcome = await self._run_one(replace(request, deadline=deadline))
        except InvalidInput as fault:
            outcome = fault
        if isinstance(outcome, Fault):
            raise LoadFailure(f"{self._file}: {label}: {outcome}", trace=outcome.trace)

    def run(self, requests: Sequence[Request]) -> Coroutine[Any, Any, list[Outcome]]:
        if self._transforms.is_empty:
            return self._run_together(requests)
        return self._run_transformed(requests)

    def run_to_send(self, requests: Sequence[Request]) -> Coroutine[Any, Any, list[Outcome]]:
        """For a caller that copies the outcomes before anything else runs."""
        self._runtime.may_share_outputs = not self.is_async and (
            len(requests) == 1 or (self._batching.mode == "listed" and self._transforms.is_empty)
        )
        return self.run(requests)

    async def _run_transformed(self, requests: Sequence[Request]) -> list[Outcome]:
        # Each is decoded apart, so that a bad image fails one request, under its own index.
        transforms = self._transforms
        prepared = [await transforms.for_the_model(request) for request in requests]
        outcomes: dict[int, Outcome] = {
            index: fault for index, fault in enumerate(prepared) if isinstance(fault, Fault)
        }
        ready = {index: x for index, x in enumerate(prepared) if isinstance(x, Request)}
        for group in alike(ready, self._batching):
            answers = await self._run_together(list(group.values()))
            outcomes.update(zip(group, answers, strict=True))
        return [transforms.for_the_caller(x, outcomes[i]) for i, x in enumerate(requests)]

    async def _run_together(self, requests: Sequence[Request]) -> list[Outcome]:
        if self._batching.mode == "merged" and requests[0].signature not in self._listed:
            return await self._merger.run(requests, self._run_one)
        if len(requests) == 1:
            return [await self._run_one(requests[0])]
        name = self._spec.name
        try:
            outcomes = self._runtime.run_listed(requests)
        except BaseException as error:
            return [as_call_fault(error, name) for _ in requests]
        return [as_call_fault(x, name) if isinstance(x, Fault) else x for x in outcomes]

    async def _run_one(self, request: Request) -> Outcome:
        try:
            result = self._runtime.run(request)
            return result if isinstance(result, dict) else await result
        except BaseException as error:  # sys.exit() in a model is only its own failure.
            if self.overlaps and request.call_id and _is_being_cancelled():
                raise asyncio.CancelledError from None  # As a fault, a batch would run again.
            return as_call_fault(error, self._spec.name)

    async def close(self) -> None:
        try:
            await self._runtime.close()
        except BaseException as error:
            extra = fields(trace=trace_of(error))
            log.error("unloading %r raised %s", self._spec.name, cause_of(error), extra=extra)
        del self._runtime
        release_memory()  # Modules and classes are cycles, which may hold the weights.


class Driver:
    """Runs a `ModelRunner`'s coroutines to their end on the calling thread."""

    def __init__(self, model: ModelRunner) -> None:
        self._runner = asyncio.Runner() if model.is_async else None
        self._loop = self._runner.get_loop() if self._runner else None
        self._context = contextvars.copy_context()
        self._woken = asyncio.Event()

    def idle(self, seconds: float) -> None:
        """Run an async model's background tasks for so long, or until `wake`."""
        assert self._loop
        timer = None if seconds == math.inf else self._loop.call_later(seconds, self._woken.set)
        # A model may cancel all of its loop's tasks, or stop the loop.
        with contextlib.suppress(asyncio.CancelledError, RuntimeError):
            self.run(self._woken.wait())
        self._woken.clear()
        if timer:
            timer.cancel()

    def wake(self) -> None:
        """May be called from any thread."""
        assert self._loop
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._woken.set)

    def idle_until_readable(self, connection: socket.socket) -> None:
        if self._loop:
            self._loop.add_reader(connection.fileno(), self._woken.set)
            self.idle(math.inf)
            self._loop.remove_reader(connection.fileno())

    def run_overlapping(self, model: ModelRunner, server: ServerClient) -> None:
        """Follow the server's orders until there are no more."""
        assert self._loop

        def end(call_id: int, outcomes: list[Outcome] | Fault) -> None:
            server.tell(Services.end_call, call_id, outcomes)

        tasks = CallTasks(model.name, model.run, self._loop, self._context, end)
        while order := self._idle_until(server.tell(Services.next_order)):
            tasks.follow(order)
            del order  # Not to be held while the next one is awaited.

    def _idle_until(self, answer: Future[T]) -> T:
        answer.add_done_callback(lambda _: self.wake())
        while not answer.done():
            self.idle(math.inf)
        return answer.result()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        if self._loop:
            return run_until_done(
                self._loop.create_task(work, context=self._context), obeys_stop=True
            )
        try:
            work.send(None)
        except StopIteration as end:
            result: T = end.value
            return result
        work.close()
        raise ModelFailure("the model awaited something, but has no async def method")

    def close(self) -> None:
        if self._runner:
            self._runner.close()


def _is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())


def has_lost_device(outcomes: list[Outcome]) -> bool:
    for outcome in outcomes:
        if isinstance(outcome, Fault) and outcome.reason is Reason.DEVICE_LOST:
            return True
    return False


def _batching(description: Description, config: ModelConfig) -> Batching:
    """A manifest's config comes before ours. A stream's responses could not be split."""
    if description.manifest_config or not config.max_batch_size:
        return description.batching
    return Batching(
        config.max_batch_size,
        config.batch_delay_ms / 1000,
        "none" if description.streams else "merged",
        refuses_larger=config.larger_requests == "refuse",
    )
