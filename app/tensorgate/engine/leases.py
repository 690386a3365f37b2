"""On-demand mode in a worker: which calls are using which models, and their wait for a load.

A call holds a lease on its model from `accept` to its end, also while the model loads. The
controller evicts a model only when it is paused and has no lease in any worker. So a call that has
a lease waits for one load at most. The event loop owns all of this.
"""

import asyncio
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from time import monotonic

from tensorgate.engine.routing import StillLoading
from tensorgate.engine.version import Version
from tensorgate.errors import Fault, NotFound, Unavailable
from tensorgate.lifecycle.controller import Control
from tensorgate.lifecycle.eviction import Activity, Use, combined
from tensorgate.lifecycle.view import ModelView
from tensorgate.telemetry.metrics import Series
from tensorgate.util.text import quote, unknown

WAITING_FOR_LOAD = Series(
    "tensorgate_on_demand_waiting_requests", "gauge", (), "Requests that wait for a model to load."
)


@dataclass(eq=False, slots=True)
class Lease:
    """One call's claim on a model."""

    owner: "Leases"
    name: str
    activity: Activity
    is_held: bool = False
    """False while the model is paused and the call is held back."""

    @property
    def must_wait(self) -> bool:
        return not (self.is_held and self.name in self.owner.settled)

    async def wait(self) -> None:
        """Return once the model can answer, or raise why it cannot."""
        await self.owner.wait(self)

    def release(self) -> None:
        self.owner.release(self)


class Leases:
    """The leases of one worker's calls."""

    def __init__(self, control: Control, versions: Mapping[int, Version], max_waiting: int) -> None:
        self.names: Mapping[str, str] = {}
        """The model that each name or alias in the repository leads to."""

        self.settled: set[str] = set()
        """The models that are serving, and whose versions have all loaded or failed once."""

        self.has_names = False
        self.waiting = Counter[str]()
        self._control = control
        self._versions = versions
        self._max_waiting = max_waiting
        self._held: set[Lease] = set()
        self._used_at: dict[str, float] = {}  # Has each model that is serving.
        self._paused: frozenset[str] = frozenset()
        self._resumed = asyncio.Event()
        self._demands: dict[str, asyncio.Task[Fault | None]] = {}

    def take(self, name: str, is_nested: bool) -> Lease:
        """The lease must be released."""
        activity = Activity.NEEDED if is_nested else Activity.REQUESTS
        lease = Lease(self, self.own_name(name), activity)
        self._try_to_hold(lease)
        return lease

    async def load(self, name: str, is_nested: bool) -> None:
        """Return once the model can answer. It may be evicted at the caller's next wait."""
        lease = self.take(name, is_nested)
        try:
            if lease.must_wait:
                await lease.wait()
        finally:
            lease.release()

    def own_name(self, name: str) -> str:
        if name in self.names:
            return self.names[name]
        if name in self._used_at:  # Its files are gone, and the next poll will say if for good.
            return name
        if not self.has_names:
            raise StillLoading
        raise NotFound(unknown("model", name, self.names, "the server"))

    def release(self, lease: Lease) -> None:
        self._held.discard(lease)
        if lease.name in self._used_at:
            self._used_at[lease.name] = monotonic()

    async def wait(self, lease: Lease) -> None:
        name = lease.name
        if self.waiting[name] >= self._max_waiting:
            raise Unavailable(
                f"{self._max_waiting} requests are waiting for model {quote(name)} to load, which "
                "is the limit (max_queue_size); try again shortly"
            )
        self.waiting[name] += 1
        try:
            while not self._try_to_hold(lease):
                await self._resumed.wait()
            while name not in self.settled:
                if name not in self._demands:
                    self._demands[name] = asyncio.create_task(self._demand(name))
                if fault := await asyncio.shield(self._demands[name]):
                    raise fault.reworded(str(fault))
        finally:
            self.waiting[name] -= 1
            if not self.waiting[name]:
                del self.waiting[name]

    async def _demand(self, name: str) -> Fault | None:
        try:
            if await self._control.demand(name) and name in self._used_at:
                self.settled.add(name)
        except Fault as fault:
            return fault
        finally:
            del self._demands[name]
        return None

    def _try_to_hold(self, lease: Lease) -> bool:
        if not lease.is_held and (lease.name not in self._paused or self._may_pass(lease)):
            lease.is_held = True
            self._held.add(lease)
        return lease.is_held

    def _may_pass(self, lease: Lease) -> bool:
        """Whether a paused model may be unable to finish what it has begun without this call.

        An idle one lets nothing pass, as the controller may already be unloading it.
        """
        use = self._uses().get(lease.name)
        if use is None or use.activity is Activity.IDLE:
            return False
        return lease.activity is Activity.NEEDED or use.activity >= Activity.SEQUENCES

    def note(self, name: str, view: ModelView) -> None:
        if view.serving:
            self._used_at.setdefault(name, 0)
        else:
            self._used_at.pop(name, None)
            self.settled.discard(name)

    def pause(self, names: frozenset[str]) -> dict[str, Use]:
        if names != self._paused:
            self._paused = names
            self._resumed.set()
            self._resumed = asyncio.Event()
        return self._uses()

    def _uses(self) -> dict[str, Use]:
        idle = {name: Use(Activity.IDLE, at) for name, at in self._used_at.items()}
        busy = [*((x.name, x.activity) for x in self._held), *_work_of(self._versions.values())]
        return combined([idle, *({name: Use(activity, 0)} for name, activity in set(busy))])

    async def close(self) -> None:
        for task in (tasks := list(self._demands.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _work_of(versions: Iterable[Version]) -> Iterable[tuple[str, Activity]]:
    """What goes on between calls, or after the call that began it."""
    for version in versions:
        if version.sequences and version.sequences.are_open:
            yield version.spec.name, Activity.SEQUENCES
        elif version.streams:
            yield version.spec.name, Activity.STREAMS
