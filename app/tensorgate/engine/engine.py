"""One worker's loaded versions, and its routing table."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from time import monotonic
from typing import TypeAlias

from tensorgate.config.settings import Settings
from tensorgate.contract import Address, Description
from tensorgate.engine.instances.readiness import Readiness
from tensorgate.engine.instances.services import ModelCalls
from tensorgate.engine.leases import WAITING_FOR_LOAD, Leases
from tensorgate.engine.routing import RoutingTable, StillLoading
from tensorgate.engine.version import Version
from tensorgate.errors import Fault
from tensorgate.lifecycle.controller import Control
from tensorgate.lifecycle.eviction import Use
from tensorgate.lifecycle.status import State
from tensorgate.lifecycle.view import ModelView
from tensorgate.repository.wanted import VersionSpec
from tensorgate.telemetry import metrics
from tensorgate.util.aio import Tasks

_HEALTH_CHECK_EVERY_S = 0.25
_IDLE_VERSIONS_PER_CHECK = 8
_IDLE_MODELS_WITH_ZEROS = 32
_LONGEST_FINAL_UNLOAD_S = 10.0

Totals: TypeAlias = Callable[[], Awaitable[metrics.MetricValues]]


class Engine:
    """Holds this process's loaded versions, and finds the one that a request is for.

    It is the `Fleet` of a server with one worker. It can be used between `open` and `close`.
    """

    control: Control
    nested_calls: ModelCalls

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.table = RoutingTable()
        self.changed_at: dict[str, float] = {}
        """When each model's entry in the table last changed."""

        self.is_draining = False
        self.custom_metrics: metrics.MetricValues = {}
        """Series that are not ours: a model's own, and TF-Serving's."""

        self.has_news = False
        """Whether the metrics may have changed since `samples`."""

        self._counted: set[metrics.ModelMetrics] = set()  # Since the last health check.
        self._metrics = {"": metrics.ModelMetrics()}
        self._forgotten: metrics.MetricValues = {}
        self._exported: dict[metrics.Series, Callable[[], float]] = {metrics.WORKERS: lambda: 1}
        self._found: dict[Address, Version] = {}  # What `find` has answered since the last change.
        self._versions: dict[int, Version] = {}
        self._tasks = Tasks()
        self.leases: Leases | None = None
        """Only in on-demand mode."""

    def open(self, control: Control, nested_calls: ModelCalls, totals: Totals | None) -> None:
        """`totals` gathers the metrics of all workers, where there are several."""
        self.control, self.nested_calls = control, nested_calls
        self._totals = totals
        self.table = RoutingTable()
        self.is_draining = False
        self._changed = asyncio.Event()
        if self.settings.is_on_demand:
            self.leases = leases = Leases(control, self._versions, self.settings.max_queue_size)
            self.export(WAITING_FOR_LOAD, leases.waiting.total)
        self._tasks.start(self._check_health())

    async def close(self) -> None:
        self.is_draining = True
        await self._tasks.cancel()
        if self.leases:
            await self.leases.close()
        timeout_s = min(self.settings.shutdown_timeout_s, _LONGEST_FINAL_UNLOAD_S)
        await asyncio.gather(*(version.stop(timeout_s) for version in self._versions.values()))
        self._versions.clear()
        self._found.clear()

    @property
    def is_ready(self) -> bool:
        is_open = self.table.is_complete and not self.is_draining
        return is_open and not (self.settings.strict_readiness and self.broken_models())

    def broken_models(self) -> list[str]:
        """Those that are wanted and cannot answer. On demand, only loaded ones are wanted."""
        return [
            name
            for name, view in self.table.views.items()
            if (view.serving or any(status.state is State.FAILED for status in view.statuses))
            and (view.serving or not self.leases)
            and not self.is_model_ready(Address(name))
        ]

    def is_model_ready(self, address: Address) -> bool:
        try:
            return any(version.can_answer for version in self.shares(address))
        except Fault:
            return self.loads_on_demand(address.name)

    def loads_on_demand(self, name: str) -> bool:
        """Whether the model serves nothing now, and a request would wait for it to load."""
        if not (self.leases and name in self.leases.names):
            return False
        if (view := self.table.views.get(self.leases.names[name])) is None:
            return True
        has_failed = {status.state for status in view.statuses} == {State.FAILED}
        return not (view.serving or has_failed)

    async def check_readiness(self, address: Address | None = None) -> None:
        """Run the own checks of one model, or of all that decide whether the server is ready."""
        names = self.table.views if self.settings.strict_readiness else ()
        found: list[Readiness] = []
        for each in [address] if address else map(Address, names):
            with contextlib.suppress(Fault):
                found += [x for version in self.shares(each) for x in version.readiness]
        await asyncio.gather(*(x.check() for x in found if x.has_check))

    @property
    def is_stuck(self) -> bool:
        """A shadow does not count, as restarting the server for it would fail callers."""
        return any(x.is_stuck and not self.is_shadow(x) for x in self._versions.values())

    def is_shadow(self, version: Version) -> bool:
        view = self.table.views.get(version.spec.name)
        return view is not None and view.shadow == version.spec.version

    async def _check_health(self) -> None:
        """Idle versions take turns, so that their number does not add to the cost."""
        end = 0
        while True:
            await asyncio.sleep(_HEALTH_CHECK_EVERY_S)
            versions, now = list(self._versions.values()), monotonic()
            start = end if end < len(versions) else 0
            end = start + _IDLE_VERSIONS_PER_CHECK
            for version in {*versions[start:end], *(x for x in versions if x.watched_until > now)}:
                self.has_news |= bool(version.statistics.notes)
                version.check_health()
                version.statistics.fold(self.is_shadow(version))
            self.has_news |= bool(self._counted)
            while self._counted:
                self._counted.pop().fold()

    async def load(self, load_id: int, spec: VersionSpec) -> Description:
        self._metrics.setdefault(spec.name, metrics.ModelMetrics())
        version = Version(spec, self)
        self._versions[load_id] = version
        description = await version.start()
        self._changed.set()
        return description

    def shown(self, view: ModelView) -> ModelView:
        """The view as callers may see it."""
        if not self.settings.hide_model_errors:
            return view
        hidden = [replace(x, reason=x.reason and "see the server's log") for x in view.statuses]
        return replace(view, statuses=tuple(hidden))

    def publish(self, name: str, view: ModelView) -> None:
        view = self.shown(view)
        if view.statuses:
            self._metrics.setdefault(name, metrics.ModelMetrics()).forget_old(view.serving)
        elif counts := self._metrics.pop(name, None):
            forgotten = metrics.as_forgotten(counts.samples(name))
            self._forgotten = metrics.add_up([self._forgotten, forgotten])
            self.custom_metrics = metrics.without_model(self.custom_metrics, name)
        if view != self.table.views.get(name):
            self.changed_at[name] = monotonic()
        self.table.set_view(name, view)
        self.has_news = True
        if self.leases:
            self.leases.note(name, view)
        self._found.clear()
        self._changed.set()

    async def unload(self, load_id: int) -> None:
        if version := self._versions.get(load_id):
            await version.stop()
            version.statistics.fold(self.is_shadow(version))
            self._versions.pop(load_id, None)
            self._found.clear()

    async def settle(self, ready: bool) -> None:
        self.table.is_complete |= ready

    def offer(self, names: Mapping[str, str]) -> None:
        assert self.leases
        self.leases.names, self.leases.has_names = names, True

    async def pause(self, names: frozenset[str]) -> dict[str, Use]:
        assert self.leases
        return self.leases.pause(names)

    def find(self, address: Address) -> Version:
        """Where the traffic is split, this is the version with the largest share."""
        if address not in self._found:
            self._found[address] = next(iter(self.shares(address)))
        return self._found[address]

    def shares(self, address: Address) -> dict[Version, float]:
        """The versions that may answer, each with its share. The largest share is first."""
        shares = {
            version: share
            for load_id, share in self.table.shares(address).items()
            if (version := self._versions.get(load_id)) and version.is_started
        }
        if not shares:  # Only in a worker that is catching up.
            raise StillLoading
        return shares

    async def find_when_loaded(self, address: Address) -> Version:
        """A model may call, or be made of, others that are loading at the same time."""
        if self.leases:
            await self.leases.load(address.name, is_nested=True)
        while True:
            with contextlib.suppress(StillLoading):
                return self.find(address)
            self._changed.clear()
            await self._changed.wait()

    def metrics_for(self, name: str) -> metrics.ModelMetrics:
        """Names that the repository never had share one nameless series."""
        counts = self._metrics.get(name) or self._metrics[""]
        self._counted.add(counts)
        return counts

    def export(self, series: metrics.Series, read: Callable[[], float]) -> None:
        """Add a number that is kept elsewhere to the metrics."""
        self._exported[series] = read

    async def totals(self) -> metrics.MetricValues:
        totals = await self._totals() if self._totals else self.samples()
        totals.setdefault((metrics.RESTARTS, ("worker", "")), [0])
        if self.leases:
            totals |= await self.control.controller_metrics()
        for name, view in self.table.views.items():
            for status in view.statuses:
                totals[metrics.VERSION_STATE, (name, str(status.version), status.state.value)] = [1]
        return totals

    def samples(self) -> metrics.MetricValues:
        """This worker's part of the totals. Of the models with no traffic, only a few are in it.

        Those give zeros, as an autoscaler or an alert may take a missing series for a fault.
        """
        self.has_news = False
        idle = [name for name, counts in self._metrics.items() if name and counts.is_unused]
        shown = self._metrics.keys() - idle[_IDLE_MODELS_WITH_ZEROS:]
        versions = {key: x for key, x in self._versions.items() if x.spec.name in shown}
        for version in versions.values():
            version.statistics.fold(self.is_shadow(version))
        parts = [self._forgotten, *(self._metrics[name].samples(name) for name in shown)]
        parts += [
            {(metrics.QUEUE_DEPTH, (version.spec.name,)): [len(version.queue)]}
            for version in versions.values()
            if not self.is_shadow(version)
        ]
        parts += [
            {(metrics.CACHE_BYTES, (version.spec.name,)): [version.answers.size]}
            for version in versions.values()
            if version.answers
        ]
        parts += [version.statistics.samples(load_id) for load_id, version in versions.items()]
        parts.append({key: values.copy() for key, values in self.custom_metrics.items()})
        parts.append({(series, ()): [read()] for series, read in self._exported.items()})
        return metrics.add_up(parts)
