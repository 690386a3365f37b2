"""On-demand mode in the controller: which models are loaded, and which make room for others.

A model waits for room, loads, serves and leaves, all in one task. To evict it, the controller
pauses it in every worker, which holds new calls back (`engine/leases.py`). Once all workers report
a paused model idle, no call can be using it. The event loop owns all of this.
"""

import asyncio
import contextlib
import enum
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field
from time import monotonic

from tensorgate.config.settings import Settings
from tensorgate.errors import Code, ConfigError, Fault, NotFound, Unavailable
from tensorgate.lifecycle.eviction import Activity, Use, combined, victims
from tensorgate.lifecycle.reconciler import Fleet, Reconciler
from tensorgate.lifecycle.status import State, VersionStatus
from tensorgate.lifecycle.view import ModelView
from tensorgate.repository.catalog import ListedModel
from tensorgate.repository.wanted import Wanted
from tensorgate.telemetry import metrics
from tensorgate.util.aio import Tasks
from tensorgate.util.text import counted, quote, shorten

log = logging.getLogger("tensorgate")

_ASK_EVERY_S = 0.01
_GRACE_S = 1.0
"""How long a model waits for another to fall idle or to unload, before more room is made."""

_TEMPORARY_FAILURE_S = 5.0
_REMEMBERED_FAILURES = 256
_NO_VERSION = VersionStatus(1, State.FAILED, "it has no version to serve", Code.NOT_FOUND.name)

_LOADS = metrics.Series(
    "tensorgate_on_demand_loads_total", "counter", ("result",), "Loads of models on demand."
)
_EVICTIONS = metrics.Series(
    "tensorgate_on_demand_evictions_total", "counter", (), "Models unloaded to make room."
)
_MODELS = metrics.Series(
    "tensorgate_on_demand_models", "gauge", ("stage",), "Models that have room, or wait for it."
)


class _Stage(enum.Enum):
    WAITING = "waiting"
    LOADING = "loading"
    LOADED = "loaded"
    LEAVING = "unloading"


@dataclass(slots=True)
class _Model:
    wanted: Wanted | None = None
    """None until its files have been read."""

    stage: _Stage = _Stage.WAITING
    since: float = field(default_factory=monotonic)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    is_gone: bool = False
    is_ordered: bool = False
    """An operator asked for it, so it loads even if no call is waiting."""

    must_leave: bool = False
    fault: Fault | None = None

    def move(self, stage: _Stage) -> None:
        self.stage, self.since = stage, monotonic()
        self.changed.set()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self.changed.clear()
            await self.changed.wait()


@dataclass(frozen=True, slots=True)
class _Failure:
    wanted: Wanted
    reason: str
    fault: Fault
    retry_at: float


class OnDemand:
    """Loads the models that workers ask for, within `max_loaded_models`."""

    def __init__(
        self,
        settings: Settings,
        reconciler: Reconciler,
        fleet: Fleet,
        read: Callable[[str], Awaitable[Wanted]],
    ) -> None:
        self._settings = settings
        self._reconciler = reconciler
        self._fleet = fleet
        self._read = read
        self._listed: Mapping[str, ListedModel] | None = None
        self._models: dict[str, _Model] = {}  # In the order in which they were asked for.
        self._failures: dict[str, _Failure] = {}  # Oldest first.
        self._paused: frozenset[str] = frozenset()
        self._loads = Counter({"loaded": 0, "failed": 0})
        self._evictions = 0
        self._changed = asyncio.Event()
        self._tasks = Tasks()

    async def start(self, names: Collection[str]) -> list[str]:
        """Load these, and return the reasons of the versions that failed."""
        if (limit := self._settings.max_loaded_models) and len(set(names)) > limit:
            raise ConfigError(
                f"--load-model names {counted(len(set(names)), 'model')}, but --max-loaded-models "
                f"is {limit}; name fewer, or raise the limit"
            )
        self._tasks.start(self._keep_making_room())
        reasons = await asyncio.gather(*map(self.load, names))
        return [*filter(None, reasons), *self._reconciler.failures()]

    async def close(self) -> None:
        await self._tasks.cancel()

    # What is in the repository.

    def offer(self, listed: Mapping[str, ListedModel]) -> None:
        """Tell the workers which names they may ask for."""
        if listed is not self._listed and listed != self._listed:
            aliases = {alias: name for name, model in listed.items() for alias in model.aliases}
            self._fleet.offer(aliases | {name: name for name in listed})
            self._forget_failed_ensembles()
        self._listed = listed

    def followed(self) -> set[str]:
        """The models whose files are polled."""
        return self._models.keys() | self._failures.keys()

    def follow(self, name: str, wanted: Wanted | None) -> None:
        """These are the model's files now. None means that it has been removed."""
        if name in self._failures and wanted != self._failures[name].wanted:
            self._forget_failure(name)
            self._forget_failed_ensembles()
        if (model := self._models.get(name)) is None or model.stage is _Stage.LEAVING:
            return
        if wanted is None:
            self._dismiss(name)
        elif model.wanted is not None and model.wanted is not wanted:
            model.wanted = wanted
            if model.stage is not _Stage.WAITING:
                self._reconciler.want(name, wanted)

    # What callers and operators ask for.

    async def demand(self, name: str, is_ordered: bool = False) -> bool:
        if (model := self._models.get(name)) is None:
            if (failure := self._failures.get(name)) and monotonic() < failure.retry_at:
                raise failure.fault.reworded(str(failure.fault))
            model = self._models[name] = _Model()
            self._tasks.start(self._live(name, model))
        model.is_ordered |= is_ordered
        await model.until(lambda: model.stage is _Stage.LOADED or model.is_gone)
        if not model.is_gone and self._reconciler.view(name).serving:
            return True
        if model.stage is _Stage.LOADED:  # It has lost its versions since.
            self._dismiss(name)
        await model.until(lambda: model.is_gone)
        if model.fault:
            raise model.fault.reworded(str(model.fault))
        return False

    async def load(self, name: str, wanted: Wanted | None = None) -> str:
        """Load a model whatever failed before, and return the reason if it cannot serve."""
        self._forget_failure(name)
        if wanted and (model := self._models.get(name)) and model.stage is _Stage.LOADED:
            model.wanted = wanted
            self._reconciler.want(name, wanted, retry=True)
        try:
            while not await self.demand(name, is_ordered=True):
                pass
        except Fault as fault:
            return self._failures[name].reason if name in self._failures else str(fault)
        return ""

    async def unload(self, name: str) -> None:
        """Unload a model once its calls have ended. A later call loads it again."""
        self._forget_failure(name)
        if model := self._models.get(name):
            model.must_leave = True
            self._changed.set()
            await model.until(lambda: model.is_gone)

    def samples(self) -> metrics.MetricValues:
        stages = Counter(model.stage for model in self._models.values())
        return {
            (_EVICTIONS, ()): [self._evictions],
            **{(_LOADS, (result,)): [count] for result, count in self._loads.items()},
            **{(_MODELS, (stage.value,)): [stages[stage]] for stage in _Stage},
        }

    # One model's life.

    async def _live(self, name: str, model: _Model) -> None:
        failed: tuple[VersionStatus, ...] = ()
        try:
            model.wanted = await self._read(name)
            if model.stage is _Stage.WAITING and not model.wanted.specs:
                self._admit(name)  # It will fail at once, so nothing need make room for it.
            self._changed.set()
            await model.until(lambda: model.stage is not _Stage.WAITING)
            failed = await self._load(name, model)
            if not failed:
                await model.until(lambda: model.stage is _Stage.LEAVING)
        except Fault as fault:  # The repository cannot be read, or no longer has it.
            model.fault = fault
        is_temporary = self._reconciler.has_failed_for_now(name)
        self._dismiss(name)
        await self._reconciler.settled(name, unloaded=True)
        self._reconciler.forget(name)
        if failed and model.wanted:
            model.fault = self._remember_failure(name, model.wanted, failed, is_temporary)
        await self._fleet.settle(ready=False)
        del self._models[name]
        model.is_gone = True
        model.changed.set()
        self._changed.set()

    def _admit(self, name: str) -> None:
        model = self._models[name]
        assert model.wanted
        model.move(_Stage.LOADING)
        self._failures.pop(name, None)
        self._reconciler.want(name, model.wanted, retry=True)

    async def _load(self, name: str, model: _Model) -> tuple[VersionStatus, ...]:
        """Wait for all its versions, so that a split holds from the first request on.

        If none can serve, returns their statuses.
        """
        await self._reconciler.settled(name)
        await self._fleet.settle(ready=False)
        if model.stage is not _Stage.LOADING:
            return ()
        view = self._reconciler.view(name)
        self._loads["loaded" if view.serving else "failed"] += 1
        if not view.serving:
            return tuple(x for x in view.statuses if x.reason) or (_NO_VERSION,)
        model.move(_Stage.LOADED)
        self._changed.set()
        return ()

    def _dismiss(self, name: str) -> None:
        self._models[name].move(_Stage.LEAVING)
        self._reconciler.want(name, Wanted())

    def _remember_failure(
        self, name: str, wanted: Wanted, statuses: tuple[VersionStatus, ...], is_temporary: bool
    ) -> Fault:
        """It takes no room. Its view stays, so that the status routes give the reason."""
        reason, pause_s = statuses[-1].reason, self._settings.load_retry_interval_s
        kind: type[Fault] = NotFound
        if is_temporary:
            kind, pause_s = Unavailable, min(pause_s, _TEMPORARY_FAILURE_S)
        shown = "see the server's log" if self._settings.hide_model_errors else shorten(reason, 400)
        fault = kind(f"model {quote(name)} is not served: {shown}")
        self._failures[name] = _Failure(wanted, reason, fault, monotonic() + pause_s)
        self._fleet.publish(name, ModelView(statuses=statuses, aliases=wanted.aliases))
        if len(self._failures) > _REMEMBERED_FAILURES:
            self._forget_failure(next(iter(self._failures)))
        return fault

    def _forget_failure(self, name: str) -> None:
        if self._failures.pop(name, None):
            self._fleet.publish(name, ModelView())

    def _forget_failed_ensembles(self) -> None:
        """A step that they lacked may have come, or been mended."""
        for name in [name for name, x in self._failures.items() if x.wanted.steps]:
            self._forget_failure(name)

    # Making room.

    async def _keep_making_room(self) -> None:
        while True:
            self._changed.clear()
            pause_s = await self._make_room()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause_s):
                    await self._changed.wait()

    async def _make_room(self) -> float | None:
        """Take one step, and return how soon the next is due."""
        waiting = self._in_stage(_Stage.WAITING)
        leavers = [name for name, model in self._models.items() if model.must_leave]
        if self._room() >= len(waiting) and not (self._paused or leavers):
            for name in waiting:
                self._admit(name)
            return None

        paused = self._paused
        reported = await self._fleet.pause(paused)
        uses = self._uses(reported)
        for name in self._in_stage(_Stage.WAITING):
            model = self._models[name]
            # One that was asked for during the wait above may be missing from the reports.
            is_abandoned = name in waiting and uses[name].activity is Activity.IDLE
            if is_abandoned and (model.must_leave or not model.is_ordered):
                self._dismiss(name)
        waiting = self._in_stage(_Stage.WAITING)
        waiting.sort(key=lambda name: uses[name].activity is not Activity.NEEDED)
        while waiting and self._room() > 0:
            self._admit(waiting.pop(0))

        chosen = self._choose(waiting, self._uses(reported))
        evicted = (chosen & paused) - {name for name, use in reported.items() if use.activity}
        for name in evicted:
            self._evictions += not self._models[name].must_leave
            self._dismiss(name)
        # The caller of such a model holds its own room, so waiting for it would never end.
        if not self._about_to_leave() and all(uses[x].activity for x in chosen):
            for name in waiting:
                if uses[name].activity is Activity.NEEDED:
                    self._admit(name)

        self._paused = frozenset(chosen - evicted)
        if self._paused != paused:
            if not self._paused:
                await self._fleet.pause(self._paused)
            return 0
        return _ASK_EVERY_S if waiting or chosen else _GRACE_S

    def _choose(self, waiting: list[str], uses: Mapping[str, Use]) -> set[str]:
        """The loaded models that should leave."""
        long_ago = monotonic() - _GRACE_S
        loaded = self._in_stage(_Stage.LOADED)
        leavers = {name for name in loaded if self._models[name].must_leave}
        # With nobody waiting there is no hurry, and the next request may need the same models.
        candidates = {
            x: uses[x]
            for x in loaded
            if x not in leavers and (waiting or uses[x].last_at < long_ago)
        }
        excess = -self._room() - self._about_to_leave() - len(leavers)
        overdue = sum(self._models[name].since < long_ago for name in waiting)
        busy = excess + overdue if overdue else 0
        return leavers.union(victims(candidates, self._paused, excess + len(waiting), busy))

    def _uses(self, reported: Mapping[str, Use]) -> dict[str, Use]:
        """What the workers say of each model, and what only the controller knows."""
        own = {name: Use(Activity.IDLE, model.since) for name, model in self._models.items()}
        steps = {
            step: Use(Activity.NEEDED, 0)
            for name in self._in_stage(_Stage.LOADING, _Stage.LOADED)
            for step in self._reconciler.wanted(name).steps
        }
        return combined([own, steps, reported])

    def _in_stage(self, *stages: _Stage) -> list[str]:
        return [name for name, x in self._models.items() if x.stage in stages and x.wanted]

    def _room(self) -> int:
        """How many more models may begin to load. It is negative past the limit."""
        taken = sum(model.stage is not _Stage.WAITING for model in self._models.values())
        return (self._settings.max_loaded_models or len(self._models)) - taken

    def _about_to_leave(self) -> int:
        """One that is slow to unload still takes room, but is not waited for."""
        long_ago = monotonic() - _GRACE_S
        return sum(x.stage is _Stage.LEAVING and x.since > long_ago for x in self._models.values())
