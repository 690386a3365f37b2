"""One worker's models, and the one way to call them that every transport shares."""

import asyncio
import contextlib
import copy
from collections.abc import Awaitable, Callable
from dataclasses import replace

from tensorgate.config.settings import Settings
from tensorgate.contract import Address, Description, Request, Tensors
from tensorgate.engine.nested_calls import NestedCalls
from tensorgate.engine.queue import Job
from tensorgate.engine.routing import RoutingTable, StillLoading
from tensorgate.engine.stream import Stream
from tensorgate.engine.version import Version
from tensorgate.errors import Fault, Unavailable, Unsupported
from tensorgate.lifecycle.controller import Control
from tensorgate.lifecycle.status import State
from tensorgate.lifecycle.view import ModelView
from tensorgate.repository.wanted import VersionSpec
from tensorgate.telemetry import metrics
from tensorgate.util.aio import Tasks
from tensorgate.util.text import quote

_HEALTH_CHECK_EVERY_S = 0.25
_LONGEST_FINAL_UNLOAD_S = 10.0


class Engine:
    """It is the `Fleet` of a server with one worker."""

    control: Control

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.table = RoutingTable()
        self.is_draining = False
        self.held_bytes = 0
        self.nested_calls = NestedCalls(self)
        self.custom_metrics: metrics.MetricValues = {}
        """Series that are not ours: a model's own, and TF-Serving's."""

        self._metrics = {"": metrics.ModelMetrics()}
        self._versions: dict[int, Version] = {}
        self._tasks = Tasks()

    def open(
        self, control: Control, totals: Callable[[], Awaitable[metrics.MetricValues]] | None = None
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
        is_open = self.table.is_complete and not self.is_draining
        return is_open and not (self.settings.strict_readiness and self.broken_models())

    def broken_models(self) -> list[str]:
        """Those that are wanted and cannot answer."""
        return [
            name
            for name, view in self.table.views.items()
            if (view.serving or any(status.state is State.FAILED for status in view.statuses))
            and not self.is_model_ready(Address(name))
        ]

    def is_model_ready(self, address: Address) -> bool:
        try:
            return not self.find(address).refusal
        except Fault:
            return False

    @property
    def is_stuck(self) -> bool:
        return any(version.is_stuck for version in self._versions.values())

    async def _check_health(self) -> None:
        while True:
            await asyncio.sleep(_HEALTH_CHECK_EVERY_S)
            for version in self._versions.values():
                version.check_health()
            for counts in self._metrics.values():
                counts.fold()

    async def load(self, load_id: int, spec: VersionSpec) -> Description:
        self._metrics.setdefault(spec.name, metrics.ModelMetrics())
        version = Version(spec, self)
        self._versions[load_id] = version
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

    async def unload(self, load_id: int) -> None:
        if version := self._versions.get(load_id):
            await version.stop()
            self._versions.pop(load_id, None)

    async def settle(self, ready: bool) -> None:
        if ready:
            self.table = replace(self.table, is_complete=True)

    def find(self, address: Address) -> Version:
        version = self._versions.get(self.table.load_id(address))
        if version is None or not version.is_started:  # Only in a worker that is catching up.
            raise StillLoading
        return version

    async def find_when_loaded(self, address: Address) -> Version:
        """A model may call, or be made of, others that are loading at the same time."""
        while True:
            with contextlib.suppress(StillLoading):
                return self.find(address)
            self._changed.clear()
            await self._changed.wait()

    async def infer(
        self, address: Address, version: Version, request: Request, job: Job | None = None
    ) -> tuple[Version, Job, Tensors]:
        """Run a request that was checked against `version`, and say which version answered.

        The caller holds the timer for its deadline. Cancelling withdraws a job that has not begun.
        `job` is for a request that the caller has queued already.
        """
        while True:
            if job is None:
                if version.is_closed:
                    version = self._successor(address, request)
                if version.description.streams:
                    raise Unsupported(
                        f"model {quote(address.name)} streams its responses; call it at "
                        f"/v2/models/{address.name}/generate_stream, or in BLS with decoupled=True"
                    )
                job = await _submit(version, request)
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
            job = None

    async def open_stream(
        self, address: Address, version: Version, request: Request, is_bounded: bool = True
    ) -> Stream:
        """Like `infer`, for any number of responses. The caller must close the stream."""
        if version.is_closed:
            version = self._successor(address, request)
        return version.open_stream(await _submit(version, request), is_bounded)

    def _successor(self, address: Address, request: Request) -> Version:
        """For a request whose version was replaced before it could run."""
        version = self.find(address)
        if version.is_closed:
            raise Unavailable("the server is shutting down")
        version.description.signature(request.signature).check(request)
        return version

    def metrics_for(self, name: str) -> metrics.ModelMetrics:
        """Names that the repository never had share one nameless series."""
        return self._metrics.get(name) or self._metrics[""]

    async def totals(self) -> metrics.MetricValues:
        totals = await self._totals() if self._totals else self.samples()
        totals.setdefault((metrics.RESTARTS, ("worker", "")), [0])
        for name, view in self.table.views.items():
            for status in view.statuses:
                totals[metrics.VERSION_STATE, (name, str(status.version), status.state.value)] = [1]
        return totals

    def samples(self) -> metrics.MetricValues:
        """This worker's part of the totals."""
        parts = [counts.samples(name) for name, counts in self._metrics.items()]
        parts += [
            {(metrics.QUEUE_DEPTH, (version.spec.name,)): [len(version.queue)]}
            for version in self._versions.values()
        ]
        parts += [
            version.statistics.samples(load_id) for load_id, version in self._versions.items()
        ]
        parts.append({key: values.copy() for key, values in self.custom_metrics.items()})
        parts.append({(metrics.HELD_BYTES, ()): [self.held_bytes], (metrics.WORKERS, ()): [1]})
        return metrics.add_up(parts)


async def _submit(version: Version, request: Request) -> Job:
    version.check_room()
    if version.sequences:
        return await version.submit_in_sequence(request, version.sequences)
    return version.submit(request)
