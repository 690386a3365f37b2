"""Carries out the plan, and keeps the one table of every load's state."""

import asyncio
import itertools
import logging
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from tensorgate.contract import Description
from tensorgate.errors import Code, LoadFailure, Reason
from tensorgate.lifecycle.eviction import Use
from tensorgate.lifecycle.plan import Actual, plan
from tensorgate.lifecycle.status import TRANSITIONS, State
from tensorgate.lifecycle.view import LoadStatus, ModelView, problems, rollout_warnings, statuses
from tensorgate.repository.wanted import Download, VersionSpec, Wanted
from tensorgate.runtimes.faults import as_load_failure
from tensorgate.telemetry.logs import fields
from tensorgate.util.aio import Tasks

log = logging.getLogger("tensorgate")

_REMEMBERED_VERSIONS = 32
_REMEMBERED_MODELS = 32
_LONGEST_BACKOFF_S = 30
_CHANGING = (State.LOADING, State.LOADED)


class Fleet(Protocol):
    """Holds the loaded models: this process's engine, or all the workers.

    Every method is called on the controller's event loop, and takes effect in the order called.
    For one `load_id` the order is: `load`; `publish` of a view that serves it; `publish` of a view
    that does not; `unload`. Each `load` gets one `unload`, also if it failed or is still running,
    except at shutdown, when the fleet unloads what is left. Different loads overlap.
    """

    async def load(self, load_id: int, spec: VersionSpec) -> Description:
        """Load and warm up, or raise LoadFailure."""

    def publish(self, name: str, view: ModelView) -> None:
        """Route by this view from now on. An empty one means that the model is forgotten."""

    async def unload(self, load_id: int) -> None:
        """Drain and unload, or cancel a load that is running. An unknown id is ignored."""

    async def settle(self, ready: bool) -> None:
        """Return once all that was published is in force. `ready` ends the start-up."""

    def offer(self, names: Mapping[str, str]) -> None:
        """In on-demand mode: the model that each name or alias in the repository leads to."""

    async def pause(self, names: frozenset[str]) -> dict[str, Use]:
        """In on-demand mode: hold back new calls to just these, and say what each model does."""


@dataclass(slots=True)
class _Record:
    spec: VersionSpec
    load_id: int
    state: State = State.LOADING
    failure: LoadFailure | None = None
    description: Description | None = None
    downloading: asyncio.Task[None] | None = None

    def move(self, state: State) -> None:
        assert state in TRANSITIONS[self.state], f"{self.state} cannot become {state}"
        self.state = state


@dataclass(slots=True)
class _Model:
    wanted: Wanted = field(default_factory=Wanted)
    records: dict[VersionSpec, _Record] = field(default_factory=dict)
    view: ModelView = field(default_factory=ModelView)
    rollout_warnings: list[str] = field(default_factory=list)
    retried: Counter[VersionSpec] = field(default_factory=Counter)
    temporary_failures: Counter[VersionSpec] = field(default_factory=Counter)


class Reconciler:
    """Loads and unloads versions until the fleet has what is wanted. The event loop owns it."""

    def __init__(self, fleet: Fleet, retries: int = 0, retry_interval_s: float = 0) -> None:
        self._fleet = fleet
        self._retries, self._retry_interval_s = retries, retry_interval_s
        self._models: dict[str, _Model] = {}
        self._unloaded: dict[str, None] = {}  # Models kept only for their status, oldest first.
        self._ensembles: dict[str, set[str]] = {}  # The steps of each.
        self._load_ids = itertools.count(1)
        self._tasks = Tasks()
        self._changed = asyncio.Event()

    def want(self, name: str, wanted: Wanted, retry: bool = False) -> None:
        """With `retry`, files that failed to load are tried again."""
        if name not in self._models and wanted == Wanted():
            return
        model = self._models.setdefault(name, _Model())
        if wanted == model.wanted and not retry:
            return
        for note in set(wanted.notes) - set(model.wanted.notes):
            log.warning("model %r: %s", name, note)
        model.wanted = wanted
        model.retried = Counter({spec: model.retried[spec] for spec in wanted.specs})
        model.temporary_failures = Counter({x: model.temporary_failures[x] for x in wanted.specs})
        self._ensembles.pop(name, None)
        if steps := wanted.steps:
            self._ensembles[name] = steps
        for problem in problems(wanted).values():
            log.error("model %r: %s", name, problem)
        for spec, record in list(model.records.items()):
            if record.state is State.FAILED and (retry or spec not in wanted.specs):
                del model.records[spec]
        self._advance(name)

    def wanted(self, name: str) -> Wanted:
        return (self._models.get(name) or _Model()).wanted

    def view(self, name: str) -> ModelView:
        return (self._models.get(name) or _Model()).view

    def warnings(self, name: str) -> list[str]:
        """All that has been logged about the model's files, and still holds."""
        model = self._models.get(name) or _Model()
        of_manifests = [x for spec in model.wanted.specs for x in spec.manifest.warnings]
        return [*model.wanted.notes, *of_manifests, *model.rollout_warnings]

    def has_failed_for_now(self, name: str) -> bool:
        """Whether the store or the machine, and not the files, made one of its loads fail."""
        return any(self._models.get(name, _Model()).temporary_failures.values())

    def forget(self, name: str) -> None:
        """Drop the status of a model that has been unloaded."""
        self._unloaded.pop(name, None)
        if self._models.pop(name, None):
            self._fleet.publish(name, ModelView())

    def lose(self, spec: VersionSpec, failure: LoadFailure) -> None:
        """No worker holds this version any more, and loading it again has failed."""
        record = self._record_of(spec)
        if record and State.FAILED in TRANSITIONS[record.state]:
            self._fail(record, failure)
            self._advance(spec.name)

    async def settled(self, name: str | None = None, unloaded: bool = False) -> None:
        """Wait until the model, or every model, has finished loading (and unloading)."""
        busy = (*_CHANGING, State.UNLOADING) if unloaded else _CHANGING

        def is_busy(model: _Model) -> bool:
            return any(record.state in busy for record in model.records.values())

        while models := list(filter(is_busy, self._select(name))):
            for model in models:  # One at a time, or each change would look at thousands.
                while is_busy(model):
                    self._changed.clear()
                    await self._changed.wait()

    def failures(self, name: str | None = None) -> list[str]:
        return [
            status.reason
            for model in self._select(name)
            if not model.wanted.is_awaited
            for status in model.view.statuses
            if status.reason
        ]

    def served(self) -> dict[str, Description]:
        """Each model that is serving, as its highest version describes it."""
        return {
            name: record.description
            for name, model in sorted(self._models.items())
            for record in sorted(model.records.values(), key=lambda record: record.spec.version)
            if record.state is State.SERVING and record.description
        }

    async def close(self) -> None:
        await self._tasks.cancel()

    def _select(self, name: str | None) -> Iterable[_Model]:
        return self._models.values() if name is None else [self._models.get(name, _Model())]

    def _record_of(self, spec: VersionSpec) -> _Record | None:
        return self._models.get(spec.name, _Model()).records.get(spec)

    def _advance(self, name: str) -> None:
        if (model := self._models.get(name)) is None:  # A cancelled load can end this late.
            return
        records = model.records
        states = {spec: record.state for spec, record in records.items()}
        view = model.view
        step = plan(model.wanted, Actual(states, view.labels, view.traffic, view.shadow))
        for spec in step.load:
            records.pop(spec, None)
            records[spec] = _Record(spec, next(self._load_ids))
            self._tasks.start(self._load(records[spec]))
        for spec in step.serve.values():
            if records[spec].state is State.LOADED:
                records[spec].move(State.SERVING)
        for spec in step.unload:
            records[spec].move(State.UNLOADING)
            # The task first runs after the publish below, so traffic has left by then.
            self._tasks.start(self._unload(records[spec]))
        retired = [spec for spec, record in records.items() if record.state is State.RETIRED]
        for spec in retired[:-_REMEMBERED_VERSIONS]:
            del records[spec]
        serving = {version: records[spec].load_id for version, spec in step.serve.items()}
        has_arrived = bool(serving.items() - model.view.serving.items())
        loads = [LoadStatus(spec.version, x.state, x.failure) for spec, x in records.items()]
        rows = statuses(model.wanted, loads)
        model.view = ModelView(
            serving, step.labels, rows, model.wanted.aliases, step.traffic, step.shadow
        )
        self._fleet.publish(name, model.view)
        self._warn_of_rollout(name, model)
        self._changed.set()
        self._unloaded.pop(name, None)
        if model.wanted == Wanted() and len(retired) == len(states):
            self._remember_unloaded(name)
        if has_arrived:  # An ensemble that failed without this version may load now.
            for ensemble in [x for x, steps in self._ensembles.items() if name in steps]:
                self.want(ensemble, self.wanted(ensemble), retry=True)

    def _warn_of_rollout(self, name: str, model: _Model) -> None:
        records = model.records.values()
        if any(record.state in _CHANGING for record in records):
            return
        descriptions = {
            x.spec.version: x.description
            for x in records
            if x.state is State.SERVING and x.description
        }
        warnings = rollout_warnings(model.wanted, model.view, descriptions)
        for warning in warnings:
            if warning not in model.rollout_warnings:
                log.warning("model %r: %s", name, warning)
        model.rollout_warnings = warnings

    def _remember_unloaded(self, name: str) -> None:
        if not self._models[name].records:  # Its view is empty already.
            del self._models[name]
            return
        self._unloaded[name] = None
        if len(self._unloaded) > _REMEMBERED_MODELS:
            oldest = next(iter(self._unloaded))
            del self._unloaded[oldest], self._models[oldest]
            self._fleet.publish(oldest, ModelView())

    async def _load(self, record: _Record) -> None:
        spec = record.spec
        if spec.download and not await self._download(record, spec.download):
            self._advance(spec.name)
            return
        started = time.monotonic()
        for warning in spec.manifest.warnings:
            log.warning("model %r: %s", spec.name, warning)
        try:
            record.description = await self._fleet.load(
                record.load_id, replace(spec, download=None)
            )
        except Exception as error:  # Whatever went wrong, the load must not stay LOADING.
            if record.state is State.LOADING:
                self._fail(record, as_load_failure(error, spec.location))
        else:
            if record.state is State.LOADING:
                record.move(State.LOADED)
                del self._models[spec.name].temporary_failures[spec]
                seconds, device = time.monotonic() - started, record.description.device
                log.info(
                    "loaded %r version %d in %.2f s%s",
                    *(spec.name, spec.version, seconds, device and f" on {device}"),
                )
        self._advance(spec.name)

    async def _download(self, record: _Record, download: Download) -> bool:
        """Whether the files are there, and still wanted."""
        record.downloading = asyncio.current_task()
        try:
            await download.fetch()
        except Exception as error:
            if record.state is State.LOADING and isinstance(error, OSError):
                self._fail_for_now(record, LoadFailure(str(error), code=Code.UNAVAILABLE))
            elif record.state is State.LOADING:
                self._fail(record, as_load_failure(error, record.spec.location))
        finally:
            record.downloading = None
        return record.state is State.LOADING

    def _fail(self, record: _Record, failure: LoadFailure) -> None:
        if failure.reason is Reason.OUT_OF_RESOURCES:
            self._fail_for_now(record, failure)
            return
        self._mark_failed(record, failure, logging.ERROR)
        if self._models[record.spec.name].retried[record.spec] < self._retries:
            self._tasks.start(self._retry(record))

    def _fail_for_now(self, record: _Record, failure: LoadFailure) -> None:
        """The store or the machine is at fault, not the files, so the tries have no limit."""
        failures = self._models[record.spec.name].temporary_failures
        self._mark_failed(
            record, failure, logging.DEBUG if failures[record.spec] else logging.ERROR
        )
        pause_s = min(2 ** failures[record.spec], _LONGEST_BACKOFF_S)
        failures[record.spec] += 1
        self._tasks.start(self._retry_after(record, pause_s))

    def _mark_failed(self, record: _Record, failure: LoadFailure, level: int) -> None:
        record.move(State.FAILED)
        spec = record.spec
        record.failure = spec.download.shown(failure) if spec.download else failure
        kept = "; what was serving stays" if self._is_served_without(record) else ""
        log.log(
            level,
            "could not load %r version %d: %s%s",
            *(spec.name, spec.version, record.failure, kept),
            extra=fields(trace=failure.trace),
        )
        self._tasks.start(self._discard(record))

    def _is_served_without(self, record: _Record) -> bool:
        return bool(set(self._models[record.spec.name].view.serving.values()) - {record.load_id})

    async def _retry(self, record: _Record) -> None:
        await asyncio.sleep(self._retry_interval_s)
        self._try_again(record, counts=True)

    async def _retry_after(self, record: _Record, pause_s: float) -> None:
        await asyncio.sleep(pause_s)
        # Wait for the fallback version to load; retrying now would cancel its download.
        await self.settled(record.spec.name)
        self._try_again(record, counts=False)

    def _try_again(self, record: _Record, counts: bool) -> None:
        if self._record_of(record.spec) is record:
            model = self._models[record.spec.name]
            model.retried[record.spec] += counts
            del model.records[record.spec]
            self._advance(record.spec.name)

    async def _discard(self, record: _Record) -> None:
        if record.downloading:
            record.downloading.cancel()
        await self._fleet.unload(record.load_id)
        if record.spec.download:
            await record.spec.download.release()

    async def _unload(self, record: _Record) -> None:
        await self._discard(record)
        record.move(State.RETIRED)
        record.description = None
        name, version = record.spec.name, record.spec.version
        older = "the old copy of " if version in self._models[name].view.serving else ""
        log.info("unloaded %s%r version %d", older, name, version)
        self._advance(record.spec.name)
