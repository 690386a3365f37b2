"""Decides what is wanted: at start, by polling, and on request. One runs in the whole server."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Protocol, TypeVar, runtime_checkable

from tensorgate.config.settings import Settings
from tensorgate.errors import Code, ConfigError, Fault, InvalidInput, NotFound, Origin, Unavailable
from tensorgate.lifecycle.on_demand import OnDemand
from tensorgate.lifecycle.reconciler import Fleet, Reconciler
from tensorgate.lifecycle.view import ModelView, when_loaded
from tensorgate.repository.catalog import Catalog, Source
from tensorgate.repository.wanted import Wanted
from tensorgate.telemetry.metrics import MetricValues
from tensorgate.util.aio import Tasks, in_background
from tensorgate.util.text import quote, unknown

T = TypeVar("T")

log = logging.getLogger("tensorgate")

_SHORTEST_SCAN_TIMEOUT_S = 60.0
_NO_VERSION = "it has no version to serve, or was unloaded"


@runtime_checkable
class Configurable(Protocol):
    """A source whose models come from a config that a caller may replace."""

    def replace_config(self, text: str) -> None:
        """Runs on a thread. Raises ConfigError, and then changes nothing."""


class Control(Protocol):
    """What a worker may ask of the controller, in its own process or in the supervisor.

    Call it on the worker's event loop, in any order; calls may overlap. A call that changes a
    model returns once the change is in force in every worker.
    """

    async def load_model(self, name: str) -> None:
        """Scan, and load the model as its files are now. In explicit or on-demand mode."""

    async def unload_model(self, name: str, with_steps: bool) -> None:
        """Drain and unload. `with_steps` also unloads what was loaded only for this ensemble."""

    async def replace_config(self, text: str) -> None:
        """Give a `Configurable` source another config, and serve exactly the models of that."""

    async def refresh(self, name: str) -> None:
        """Scan, and load the model again if its files have changed. Works in every mode."""

    async def loadable_models(self) -> list[str]:
        """The repository's models in explicit mode, and none in the other modes."""

    async def warnings(self) -> dict[str, list[str]]:
        """What the last scan found fault with, by model. The name "" is the repository's own."""

    async def demand(self, name: str) -> bool:
        """In on-demand mode: load a model that calls are waiting for, or raise why it fails.

        False means that it is not loaded, and that the worker must ask again if they still wait.
        """

    async def preview(self, name: str) -> ModelView:
        """In on-demand mode: what a model would serve once loaded. This loads nothing."""

    async def controller_metrics(self) -> MetricValues:
        """The controller's own metrics."""


class Controller:
    """Scans the source and tells the reconciler what is wanted. It implements `Control`.

    Call `start` once, and `close` last, on the event loop. Only the scans run on other threads.
    """

    def __init__(self, settings: Settings, source: Source, fleet: Fleet) -> None:
        self.reconciler = Reconciler(fleet, settings.load_retries, settings.load_retry_interval_s)
        self._settings = settings
        self._source = source
        self._fleet = fleet
        self._catalog = Catalog(source)
        self._on_demand = OnDemand(settings, self.reconciler, fleet, self._read)
        self._chosen: dict[str, Wanted] = {}
        self._only_as_steps: set[str] = set()
        self._scanning = asyncio.Lock()  # Keeps an older scan from overriding a newer one.
        self._scan_timeout_s: float | None = None  # The first scan shows how long one takes.
        self._poll_error = ""
        self._tasks = Tasks()

    async def start(self) -> None:
        """Return once every model found has loaded or failed; ConfigError ends the server."""
        try:
            await self._scan(())
            names = self._first_choice(self._catalog.models)
            found = await self._in_turn(lambda: self._catalog.read(names))
        except Unavailable as error:
            raise ConfigError(str(error)) from None
        if not self._catalog.models:
            log.warning("no models were found")
        if self._settings.model_control_mode in ("poll", "on-demand"):
            self._tasks.start(self._poll(found))
        if self._settings.is_on_demand:
            failures = await self._on_demand.start(names)
        else:
            for name in names:
                self._ask_for(name, found)
            await self.reconciler.settled()
            failures = self.reconciler.failures()
        must_end = self._settings.exit_on_error
        if failures and (not self.reconciler.served() if must_end is None else must_end):
            raise ConfigError("models failed to load:" + "".join(f"\n  {x}" for x in failures))
        await self._fleet.settle(ready=True)

    def _first_choice(self, listed: Collection[str]) -> list[str]:
        asked = self._settings.load_model
        if self._settings.model_control_mode in ("poll", "none") or "*" in asked:
            return list(listed)
        for name in set(asked).difference(listed):
            raise ConfigError(f"--load-model: {unknown('model', name, listed, 'the repository')}")
        return asked

    def _ask_for(self, name: str, found: dict[str, Wanted]) -> None:
        """Want a model, and with an ensemble the models that it is made of."""
        self._only_as_steps.discard(name)
        needed = [name]
        for model in needed:  # It grows; each name enters once, so a cycle ends.
            needed += sorted(found[model].steps & found.keys() - set(needed))
        self._only_as_steps.update(needed[1:] - self._chosen.keys())
        for model in needed:
            self._want(model, found[model], retry=True)

    def _want(self, name: str, wanted: Wanted | None, retry: bool = False) -> None:
        if wanted is None:
            self._chosen.pop(name, None)
            self._only_as_steps.discard(name)
        else:
            self._chosen[name] = wanted
        self.reconciler.want(name, wanted or Wanted(), retry)

    async def _scan(self, names: Collection[str] | None = None) -> dict[str, Wanted]:
        """List the models again, and read these, or all."""

        def scan() -> dict[str, Wanted]:
            self._catalog.list_models()
            return self._catalog.read(self._catalog.models if names is None else names)

        return await self._in_turn(scan)

    async def _read(self, name: str) -> Wanted:
        """Read one model of the last listing."""
        return self._require(name, await self._in_turn(lambda: self._catalog.read([name])))

    def _require(self, name: str, found: dict[str, Wanted]) -> Wanted:
        if name not in found:
            raise NotFound(unknown("model", name, self._catalog.models, "the repository"))
        return found[name]

    async def _in_turn(self, scan: Callable[[], T]) -> T:
        try:
            async with self._scanning:
                found = await self._in_time(scan)
                if self._settings.is_on_demand:
                    self._on_demand.offer(self._catalog.models)
                return found
        except (OSError, ConfigError, Fault) as error:
            raise Unavailable(f"cannot read the repository: {error}") from None
        except Exception as error:  # Polling must outlive whatever a file provokes.
            raise Unavailable(f"cannot read the repository: {error!r}") from None

    async def _in_time(self, scan: Callable[[], T]) -> T:
        """A stalled scan keeps its thread, so each timeout doubles the next."""
        started, timeout_s = time.monotonic(), self._scan_timeout_s
        try:
            async with asyncio.timeout(timeout_s) as timeout:
                found = await in_background(scan)
        except TimeoutError:
            if not (timeout_s and timeout.expired()):
                raise
            self._scan_timeout_s = 2 * timeout_s
            raise OSError(f"a scan did not end within {timeout_s:.0f} s") from None
        # It never shrinks, as reading one model says nothing about listing them all.
        seconds = time.monotonic() - started
        self._scan_timeout_s = max(timeout_s or _SHORTEST_SCAN_TIMEOUT_S, 4 * seconds)
        return found

    async def _poll(self, previous: dict[str, Wanted]) -> None:
        while True:
            await asyncio.sleep(self._settings.poll_interval_s)
            names = self._on_demand.followed() if self._settings.is_on_demand else None
            try:
                found = await self._in_turn(partial(self._catalog.poll, names))
            except Unavailable as error:
                if str(error) != self._poll_error:
                    log.error("%s; what is serving stays", error)
                self._poll_error = str(error)
                continue
            self._poll_error = ""
            if names is None:  # Most are the very objects that are wanted already.
                names = {name for name, x in found.items() if x is not self._chosen.get(name)}
                names |= self._chosen.keys() - found.keys()
            for name in sorted(names):
                # Files that differ from the last scan may still be arriving.
                if found.get(name) == previous.get(name):
                    self._follow(name, found.get(name))
            previous = found

    def _follow(self, name: str, wanted: Wanted | None) -> None:
        if self._settings.is_on_demand:
            self._on_demand.follow(name, wanted)
        else:
            self._want(name, wanted)

    def _require_load_api(self) -> None:
        if self._settings.model_control_mode in ("poll", "none"):
            raise Unavailable(
                "loading and unloading on request need --model-control-mode=explicit or on-demand"
            )

    async def load_model(self, name: str) -> None:
        self._require_load_api()
        found = await self._scan([name])
        wanted = self._require(name, found)
        if not self._settings.is_on_demand:
            self._ask_for(name, found)
            await self._loaded(name)
            return
        reason = await self._on_demand.load(name, wanted)
        await self._settled(name)
        # That it serves is not checked, as it may have been evicted already.
        if reasons := [reason] if reason else self.reconciler.failures(name):
            raise _did_not_load(name, reasons[-1])

    async def _loaded(self, name: str) -> None:
        await self._settled(name)
        failures = self.reconciler.failures(name)
        if failures or name not in self.reconciler.served():
            problem = self.reconciler.wanted(name).problem
            raise _did_not_load(name, failures[-1] if failures else problem or _NO_VERSION)

    async def unload_model(self, name: str, with_steps: bool) -> None:
        self._require_load_api()
        if self._settings.is_on_demand:
            await self._on_demand.unload(name)
            return
        steps = self.reconciler.wanted(name).steps if with_steps else set()
        self._want(name, None)
        await self._settled(name, unloaded=True)
        for step in sorted(steps & self._only_as_steps):
            if not any(step in self.reconciler.wanted(other).steps for other in self._chosen):
                await self.unload_model(step, with_steps)

    async def replace_config(self, text: str) -> None:
        if not isinstance(self._source, Configurable):
            raise InvalidInput(
                "this server's models come from a repository, so there is no config to replace; "
                "start it with tensorgate tfserving",
                code=Code.FAILED_PRECONDITION,
            )
        # A caller who leaves must not leave the new config half applied.
        await asyncio.shield(self._replace_config(self._source, text))

    async def _replace_config(self, source: Configurable, text: str) -> None:
        try:
            async with self._scanning:
                await in_background(lambda: source.replace_config(text))
        except ConfigError as error:
            raise InvalidInput(str(error)) from None
        if self._settings.is_on_demand:
            await self._refresh(self._on_demand.followed())
            return
        found, served = await self._scan(), self.reconciler.served()
        dropped = self._chosen.keys() - found.keys()
        changed = [x for x in found if x not in served or found[x] != self.reconciler.wanted(x)]
        for name in (*dropped, *changed):
            self._want(name, found.get(name), retry=True)
        for name in (*dropped, *changed):
            await self._settled(name, unloaded=name in dropped)
        for name in changed:
            await self._loaded(name)

    async def refresh(self, name: str) -> None:
        try:
            await self._refresh([name])
        except Unavailable as error:
            log.error("%s", error)

    async def _refresh(self, names: Collection[str]) -> None:
        found = await self._scan(names)
        for name in names:
            if name in self._chosen or self._settings.is_on_demand:
                self._follow(name, found.get(name))
        for name in names:
            await self._settled(name)

    async def _settled(self, name: str, unloaded: bool = False) -> None:
        await self.reconciler.settled(name, unloaded)
        await self._fleet.settle(ready=False)

    async def loadable_models(self) -> list[str]:
        if self._settings.model_control_mode != "explicit":
            return []
        await self._scan(())
        return list(self._catalog.models)

    async def warnings(self) -> dict[str, list[str]]:
        found = {"": [*filter(None, [self._poll_error]), *self._source.warnings()]}
        for name in (*self._chosen, *self._on_demand.followed()):
            found[name] = self.reconciler.warnings(name)
        return {name: list(dict.fromkeys(texts)) for name, texts in found.items() if texts}

    async def demand(self, name: str) -> bool:
        return await self._on_demand.demand(name)

    async def preview(self, name: str) -> ModelView:
        return when_loaded(await self._read(name))

    async def controller_metrics(self) -> MetricValues:
        return self._on_demand.samples()

    async def close(self) -> None:
        await self._tasks.cancel()
        await self._on_demand.close()
        await self.reconciler.close()


def _did_not_load(name: str, reason: str) -> Fault:
    return InvalidInput(f"model {quote(name)} did not load: {reason}", origin=Origin.MODEL)
