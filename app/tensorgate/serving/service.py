"""One worker's models, and the one way to call them that every transport shares."""

import asyncio
import contextlib
import copy
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace
from time import monotonic

from tensorgate.errors import DeadlineExceeded, InvalidInput, ModelFailure, NotFound, Unavailable
from tensorgate.inference import Address, Description, Request, Tensors
from tensorgate.serving import metrics
from tensorgate.serving.controller import Control
from tensorgate.serving.job_queue import Job
from tensorgate.serving.plan import Load
from tensorgate.serving.reconciler import ModelView
from tensorgate.serving.routing import RoutingTable, StillLoading
from tensorgate.serving.tasks import Tasks
from tensorgate.serving.version import Version
from tensorgate.settings import Settings
from tensorgate.tensors.conform import conform
from tensorgate.tensors.datatypes import DATATYPES
from tensorgate.wording import quote

_HEALTH_CHECK_EVERY_S = 0.25
_LONGEST_FINAL_UNLOAD_S = 10.0


class Service:
    """It is the `Fleet` of a server with one worker."""

    control: Control

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.table = RoutingTable()
        self.is_draining = False
        self.held_bytes = 0
        self._metrics = {"": metrics.ModelMetrics()}
        self._versions: dict[int, Version] = {}
        self._waits: Counter[tuple[str, str]] = Counter()
        self._tasks = Tasks()

    def open(
        self, control: Control, totals: Callable[[], Awaitable[metrics.Samples]] | None = None
    ) -> None:
        """`totals` gathers the metrics of all workers, where there are several."""
        self.control = control
        self._totals = totals
        self.table = RoutingTable()
        self.is_draining = False
        self._changed = asyncio.Event()
        self._tasks.start(self._check_health())

    async def close(self) -> None:
        self.is_draining = True
        await self._tasks.cancel()
        patience_s = min(self.settings.shutdown_timeout_s, _LONGEST_FINAL_UNLOAD_S)
        await asyncio.gather(*(version.stop(patience_s) for version in self._versions.values()))
        self._versions.clear()

    @property
    def is_ready(self) -> bool:
        return self.table.is_complete and not self.is_draining

    @property
    def is_stuck(self) -> bool:
        return any(version.is_stuck for version in self._versions.values())

    async def _check_health(self) -> None:
        while True:
            await asyncio.sleep(_HEALTH_CHECK_EVERY_S)
            for version in self._versions.values():
                version.check_health()

    async def load(self, serial: int, load: Load) -> Description:
        self._metrics.setdefault(load.name, metrics.ModelMetrics())
        version = Version(load, self.settings, self._metrics[load.name], self)
        self._versions[serial] = version
        description = await version.start()
        self._changed.set()
        return description

    def publish(self, name: str, view: ModelView) -> None:
        if self.settings.hide_model_errors:
            hidden = [replace(x, reason=x.reason and "see the server's log") for x in view.statuses]
            view = replace(view, statuses=tuple(hidden))
        self._metrics.setdefault(name, metrics.ModelMetrics())
        self.table = self.table.with_view(name, view)
        self._changed.set()

    async def unload(self, serial: int) -> None:
        if version := self._versions.get(serial):
            await version.stop()
            self._versions.pop(serial, None)

    async def settle(self, ready: bool) -> None:
        if ready:
            self.table = replace(self.table, is_complete=True)

    async def refresh(self, name: str) -> None:
        await self.control.refresh(name)

    def find(self, address: Address) -> Version:
        version = self._versions.get(self.table.serial(address))
        if version is None or not version.is_started:  # Only in a worker that is catching up.
            raise StillLoading
        return version

    async def infer(
        self, address: Address, version: Version, request: Request, deadline: float
    ) -> tuple[Version, Job, Tensors]:
        """Run a request that was checked against `version`, and say which version answered.

        The caller holds the timer for `deadline`. Cancelling withdraws a job that has not begun.
        """
        while True:
            if version.queue.closed:  # It was replaced before the request could run.
                version = self.find(address)
                if version.queue.closed:
                    raise Unavailable("the server is shutting down")
                version.description.signature(request.signature).check(request)
            job = version.submit(request, deadline)
            try:
                outcome = await job.future
            except asyncio.CancelledError:
                version.queue.withdraw(job)
                raise
            if isinstance(outcome, dict):
                return version, job, outcome
            if outcome is not None:
                # A copy: the job holds the original, and the traceback will hold the job.
                raise copy.copy(outcome)

    async def call_for(self, caller: str, deadline: float, name: str, inputs: Tensors) -> Tensors:
        """One model's call to another. Its mistakes are that model's, and not its client's."""
        if self._waits_for(name, caller):
            raise ModelFailure(f"calling {quote(name)} would make models wait in a circle")
        self._waits[caller, name] += 1
        try:
            async with asyncio.timeout(deadline - monotonic()):
                try:
                    version = await self._find_when_loaded(Address(name))
                    request = _nested_request(version.description, inputs)
                except (NotFound, InvalidInput) as fault:
                    raise ModelFailure(f"calling {quote(name)}: {fault}") from None
                *_, outputs = await self.infer(Address(name), version, request, deadline)
                return outputs
        except TimeoutError:
            raise DeadlineExceeded(f"time ran out in a call to model {quote(name)}") from None
        finally:
            self._waits -= Counter([(caller, name)])

    def _waits_for(self, model: str, other: str) -> bool:
        return model == other or any(
            self._waits_for(callee, other) for caller, callee in self._waits if caller == model
        )

    async def _find_when_loaded(self, address: Address) -> Version:
        """A warm-up may call a model that is loading at the same time."""
        while True:
            with contextlib.suppress(StillLoading):
                return self.find(address)
            self._changed.clear()
            await self._changed.wait()

    def metrics_for(self, name: str) -> metrics.ModelMetrics:
        """Names that the repository never had share one nameless series."""
        return self._metrics.get(name) or self._metrics[""]

    async def totals(self) -> metrics.Samples:
        totals = await self._totals() if self._totals else self.samples()
        totals.setdefault((metrics.RESTARTS, ("worker", "")), [0])
        for name, view in self.table.views.items():
            for status in view.statuses:
                totals[metrics.VERSION_STATE, (name, str(status.version), status.state.value)] = [1]
        return totals

    def samples(self) -> metrics.Samples:
        """This worker's part of the totals."""
        parts = [counts.samples(name) for name, counts in self._metrics.items()]
        parts += [
            {(metrics.QUEUE_DEPTH, (version.load.name,)): [len(version.queue)]}
            for version in self._versions.values()
        ]
        parts.append({(metrics.HELD_BYTES, ()): [self.held_bytes], (metrics.WORKERS, ()): [1]})
        return metrics.add_up(parts)


def _nested_request(description: Description, inputs: Tensors) -> Request:
    signature = description.signature()
    request = Request({}, tuple(signature.outputs))
    for name, array in inputs.items():
        try:
            request.inputs[name] = conform(array, DATATYPES[signature.input(name).datatype])
        except ValueError as error:
            raise InvalidInput(f"input {quote(name)}: {error}") from None
    signature.check(request)
    return request
