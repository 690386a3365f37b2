"""The parent of `--workers N`. It holds the socket and the controller, and runs no model code.

It is the controller's `Fleet`: a load succeeds only when every member holds it. A worker becomes
a member, and accepts connections, only once it holds every load that has succeeded.
"""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from subprocess import Popen
from time import monotonic
from typing import Protocol, TypeVar

from tensorgate.api.shared_memory import Region, RegionControl, RegionRegistry
from tensorgate.config.settings import Settings
from tensorgate.contract import Description
from tensorgate.errors import ConfigError, Fault, LoadFailure
from tensorgate.ipc.rpc import ConnectionClosed, Methods, Remote, RpcConnection
from tensorgate.ipc.spawn import (
    STEADY_AFTER_S,
    backoff_s,
    how_it_ended,
    kill,
    memory_file,
    spawn,
)
from tensorgate.lifecycle.controller import Control, Controller
from tensorgate.lifecycle.eviction import Use, combined
from tensorgate.lifecycle.reconciler import Fleet
from tensorgate.lifecycle.view import ModelView
from tensorgate.repository.catalog import Source
from tensorgate.repository.fingerprint import fingerprint
from tensorgate.repository.wanted import VersionSpec
from tensorgate.runtimes.faults import as_load_failure
from tensorgate.telemetry import metrics
from tensorgate.util.aio import Tasks

T = TypeVar("T")

log = logging.getLogger("tensorgate")

_POLL_EVERY_S = 0.05
_SHORTEST_SILENCE_S = 2.0  # Several heartbeats, however low stuck_timeout_s is.
_REPORT_WAIT_S = 1.0
_EXIT_ALLOWANCE_S = 15.0
_IMPORT_ALLOWANCE_S = 30.0


@dataclass(frozen=True, slots=True)
class WorkerConfig:
    """A worker's first message. The descriptors are those that it has inherited."""

    settings: Settings
    index: int
    counts_descriptor: int
    listener_descriptors: list[int]
    grpc_address: str


class WorkerMethods(Protocol):
    """What the supervisor asks of a worker, beside the methods of `Fleet`."""

    def accept(self) -> None:
        """Start taking connections."""

    async def report(self) -> None:
        """Send a heartbeat now."""

    async def set_regions(self, regions: Mapping[str, Region]) -> None:
        """These are now all the regions of shared memory."""


class SupervisorMethods(Protocol):
    """What a worker asks of the supervisor, beside `Control` and `RegionControl`."""

    def heartbeat(self, samples: metrics.MetricValues | None) -> None:
        """With no samples, the last ones stand."""

    async def totals(self) -> metrics.MetricValues: ...


@dataclass(eq=False)
class _Worker:
    """The supervisor's end of one worker. It implements `SupervisorMethods` for that worker."""

    process: Popen[bytes]
    fleet: Remote[Fleet]
    methods: Remote[WorkerMethods]
    gather_totals: Callable[[], Awaitable[metrics.MetricValues]]
    heard_at: float
    is_answering: bool = False
    held: set[int] = field(default_factory=set)
    catching_up: set[int] = field(default_factory=set)
    samples: metrics.MetricValues = field(default_factory=dict)

    def heartbeat(self, samples: metrics.MetricValues | None) -> None:
        self.heard_at, self.samples = monotonic(), samples or self.samples

    async def load(self, load_id: int, spec: VersionSpec) -> Description:
        description = await self.fleet.call(Fleet.load, load_id, spec)
        self.held.add(load_id)
        return description

    async def totals(self) -> metrics.MetricValues:
        return await self.gather_totals()


class Supervisor:
    """Starts the workers, replaces those that end, and passes the controller's orders to all."""

    def __init__(
        self,
        settings: Settings,
        source: Source,
        listeners: list[socket.socket],
        grpc_address: str,
        worker_module: str,
    ) -> None:
        self.controller = Controller(settings, source, self)
        self._settings = settings
        self._listeners = listeners
        self._grpc_address = grpc_address
        self._shared_counts = memory_file()
        """Where the workers tell each other how many connections they have."""
        self._worker_module = worker_module
        self._workers: set[_Worker] = set()
        self._members: set[_Worker] = set()
        self._loaded: dict[int, VersionSpec] = {}
        self._loading: set[int] = set()
        self._views: dict[str, ModelView] = {}
        self._names: Mapping[str, str] | None = None
        self._paused: frozenset[str] = frozenset()
        self._registry = RegionRegistry(self._publish_regions)
        self._is_ready = False
        self._is_closing = False
        self._restarts = 0
        self._departed: metrics.MetricValues = {}
        self._joined = asyncio.Event()
        self._tasks = Tasks()

    async def start(self) -> None:
        for index in range(self._settings.workers):
            self._tasks.start(self._keep_a_worker(index))
        while len(self._members) < self._settings.workers:
            if self._restarts > 2 * self._settings.workers:
                raise ConfigError("the workers keep ending as they start; see the log above")
            await asyncio.sleep(_POLL_EVERY_S)
        await self.controller.start()

    async def close(self) -> None:
        self._is_closing = True
        if not self._settings.is_on_demand:  # There, the last requests may still need loads.
            await self.controller.close()
        for listener in self._listeners:
            listener.close()
        for worker in self._workers:
            worker.process.terminate()
        drain_s = self._settings.drain_delay_s + self._settings.shutdown_timeout_s
        deadline = monotonic() + drain_s + _EXIT_ALLOWANCE_S
        while self._workers and monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_EVERY_S)
        await self.controller.close()
        await self._tasks.cancel()
        self._shared_counts.close()

    async def load(self, load_id: int, spec: VersionSpec) -> Description:
        self._loading.add(load_id)
        description = None
        while load_id in self._loading:
            newcomers = self._newcomers()
            lacking = [x for x in self._members or newcomers if load_id not in x.held]
            if lacking:
                # If only some of them die, the load is not to blame.
                found = await _in_all(worker.load(load_id, spec) for worker in lacking)
                description = next(filter(None, found), description)
                if description is None:
                    raise LoadFailure(
                        f"{spec.location}: every worker died while loading it; "
                        'execution = "process" would contain that'
                    )
            elif description:
                self._loading.remove(load_id)
                self._loaded[load_id] = spec
                self._tasks.start(_in_all(self._catch_up(x, load_id) for x in newcomers))
                return description
            else:
                self._joined.clear()
                await self._joined.wait()
        raise LoadFailure("the load was given up")

    def _newcomers(self) -> set[_Worker]:
        """In on-demand mode, what these are loading to catch up may wait for a further load."""
        answering = {worker for worker in self._workers if worker.is_answering}
        return answering - self._members if self._settings.is_on_demand else set()

    def publish(self, name: str, view: ModelView) -> None:
        self._views[name] = view
        if not view.statuses:  # The model is forgotten.
            del self._views[name]
            self._departed = metrics.without_model(self._departed, name)
        for worker in self._workers:
            worker.fleet.notify(Fleet.publish, name, view)

    async def unload(self, load_id: int) -> None:
        self._loading.discard(load_id)
        self._loaded.pop(load_id, None)
        await _in_all(x.fleet.call(Fleet.unload, load_id) for x in self._workers)
        for worker in self._workers:
            worker.held.discard(load_id)

    async def settle(self, ready: bool) -> None:
        self._is_ready |= ready
        await _in_all(x.fleet.call(Fleet.settle, ready) for x in self._members)

    def offer(self, names: Mapping[str, str]) -> None:
        self._names = names
        for worker in self._workers:
            worker.fleet.notify(Fleet.offer, names)

    async def pause(self, names: frozenset[str]) -> dict[str, Use]:
        """A worker that is catching up counts too, as a loading model may call another."""
        self._paused = names
        calls = [x.fleet.call(Fleet.pause, names) for x in self._workers if x.is_answering]
        return combined(filter(None, await _in_all(calls)))

    async def totals(self) -> metrics.MetricValues:
        """A worker that is slow to report is counted as of its last heartbeat."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_REPORT_WAIT_S):
                await _in_all(x.methods.call(WorkerMethods.report) for x in self._members)
        total = metrics.add_up([self._departed, *(worker.samples for worker in self._workers)])
        total[metrics.RESTARTS, ("worker", "")] = [self._restarts]
        total[metrics.WORKERS, ()] = [len(self._members)]
        return total

    async def _publish_regions(self, regions: Mapping[str, Region]) -> None:
        await _in_all(x.methods.call(WorkerMethods.set_regions, regions) for x in self._members)

    async def _keep_a_worker(self, index: int) -> None:
        failures_in_a_row = 0
        while not self._is_closing:
            born = monotonic()
            try:
                ending = await self._run_a_worker(index)
            except OSError as error:
                ending = f"could not be started: {error}"
            if self._is_closing:
                return
            log.error("a worker %s; starting another", ending)
            self._restarts += 1
            failures_in_a_row = 1 if monotonic() - born > STEADY_AFTER_S else failures_in_a_row + 1
            await asyncio.sleep(backoff_s(failures_in_a_row))

    async def _run_a_worker(self, index: int) -> str:
        """Return how it ended."""
        descriptors = [listener.fileno() for listener in self._listeners]
        counts = self._shared_counts.fileno()
        process, connection = spawn(self._worker_module, counts, *descriptors)
        rpc = await RpcConnection.over(connection)
        config = WorkerConfig(self._settings, index, counts, descriptors, self._grpc_address)
        rpc.notify("configure", config)
        heard_at = monotonic() + _IMPORT_ALLOWANCE_S
        worker = _Worker(process, Remote(rpc), Remote(rpc), self.totals, heard_at)
        for name, view in self._views.items():
            worker.fleet.notify(Fleet.publish, name, view)
        if self._names is not None:
            worker.fleet.notify(Fleet.offer, self._names)
        self._workers.add(worker)
        tasks = Tasks()
        tasks.start(self._listen_to(worker, rpc))
        tasks.start(self._admit(worker))
        if self._is_closing:  # `close` came while this one was starting.
            process.terminate()
        try:
            return f"(pid {process.pid}) {await self._watch(worker)}"
        finally:
            kill(process)
            self._members.discard(worker)
            self._workers.discard(worker)
            last_counts = metrics.cumulative_only(worker.samples)
            self._departed = metrics.add_up([self._departed, last_counts])
            await tasks.cancel()
            await asyncio.to_thread(process.wait)

    async def _watch(self, worker: _Worker) -> str:
        """Return once the worker has ended, or must be."""
        allowance_s = max(self._settings.stuck_timeout_s, _SHORTEST_SILENCE_S)
        while (returncode := worker.process.poll()) is None:
            checked_at = monotonic()
            if (silence := checked_at - worker.heard_at) > allowance_s:
                return f"was silent for {silence:.0f} s, and was killed"
            await asyncio.sleep(_POLL_EVERY_S)
            # A pause of this process, or of the whole container, is not the worker's silence.
            if monotonic() - checked_at > _SHORTEST_SILENCE_S / 2:
                worker.heard_at = max(worker.heard_at, monotonic())
        return how_it_ended(returncode)

    async def _listen_to(self, worker: _Worker, rpc: RpcConnection) -> None:
        await rpc.serve(
            Methods[SupervisorMethods](worker),
            Methods[Control](self.controller),
            Methods[RegionControl](self._registry),
        )
        self._members.discard(worker)
        worker.is_answering = False
        worker.heard_at = monotonic() + _EXIT_ALLOWANCE_S  # It unloads its models in silence.

    async def _admit(self, worker: _Worker) -> None:
        with contextlib.suppress(ConnectionClosed):
            await worker.methods.call(WorkerMethods.report)
            worker.is_answering = True
            self._joined.set()
            if self._paused:
                worker.fleet.notify(Fleet.pause, self._paused)
            failures = 0
            while missing := self._loaded.keys() - worker.held:
                await asyncio.gather(*(self._catch_up(worker, load_id) for load_id in missing))
                # Only a failure earns a pause, or a run of rollouts would keep the worker out.
                if (missing & self._loaded.keys()) - worker.held:
                    failures += 1
                    await asyncio.sleep(backoff_s(failures + 1))
            self._members.add(worker)
            worker.fleet.notify(Fleet.settle, self._is_ready)
            worker.methods.notify(WorkerMethods.set_regions, self._registry.regions)
            worker.methods.notify(WorkerMethods.accept)
            self._joined.set()

    async def _catch_up(self, worker: _Worker, load_id: int) -> None:
        spec = self._loaded.get(load_id)
        if spec is None or load_id in worker.held or load_id in worker.catching_up:
            return
        worker.catching_up.add(load_id)
        try:
            if await asyncio.to_thread(fingerprint, spec.location) != spec.fingerprint:
                self._tasks.start(self.controller.refresh(spec.name))
                raise LoadFailure(f"{spec.location}: its files changed after it was loaded")
            if load_id in self._loaded:
                await worker.load(load_id, spec)
        except ConnectionClosed:
            raise
        except Fault as fault:
            failure = as_load_failure(fault, spec.location)
            await worker.fleet.call(Fleet.unload, load_id)
            if self._members:
                log.warning("a new worker waits, as it cannot load %r: %s", spec.name, failure)
            elif load_id in self._loaded:
                self.controller.reconciler.lose(spec, failure)
        finally:
            worker.catching_up.discard(load_id)


async def _in_all(calls: Iterable[Awaitable[T]]) -> list[T | None]:
    """The result of a call to each of several workers, or None for a worker that has died."""

    async def unless_gone(call: Awaitable[T]) -> T | None:
        with contextlib.suppress(ConnectionClosed):
            return await call
        return None

    return await asyncio.gather(*map(unless_gone, calls))
