"""Decides what is wanted: at start, by polling, and on request. One runs in the whole server."""

import asyncio
import logging
import time
from typing import Protocol, runtime_checkable

from tensorgate.config.settings import Settings
from tensorgate.errors import Code, ConfigError, Fault, InvalidInput, NotFound, Origin, Unavailable
from tensorgate.lifecycle.reconciler import Fleet, Reconciler
from tensorgate.repository.scan import Source
from tensorgate.repository.wanted import Wanted
from tensorgate.util.aio import Tasks, in_background
from tensorgate.util.text import quote, unknown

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
        """Scan, and load the model as its files are now. Only in explicit mode."""

    async def unload_model(self, name: str, with_steps: bool) -> None:
        """Drain and unload. `with_steps` also unloads what was loaded only for this ensemble."""

    async def replace_config(self, text: str) -> None:
        """Give a `Configurable` source another config, and serve exactly the models of that."""

    async def refresh(self, name: str) -> None:
        """Scan, and load the model again if its files have changed. Works in every mode."""

    async def loadable_models(self) -> list[str]:
        """The repository's models in explicit mode, and none in the other modes."""


class Controller:
    """Scans the source and tells the reconciler what is wanted. It implements `Control`.

    Call `start` once, and `close` last, on the event loop. Only the scans run on other threads.
    """

    def __init__(self, settings: Settings, source: Source, fleet: Fleet) -> None:
        self.reconciler = Reconciler(fleet, settings.load_retries, settings.load_retry_interval_s)
        self._settings = settings
        self._source = source
        self._fleet = fleet
        self._chosen: set[str] = set()
        self._only_as_steps: set[str] = set()
        self._scanning = asyncio.Lock()  # Keeps an older scan from overriding a newer one.
        self._scan_timeout_s: float | None = None  # The first scan shows how long one takes.
        self._tasks = Tasks()

    async def start(self) -> None:
        """Return once every model found has loaded or failed; ConfigError ends the server."""
        try:
            found = await self._scan()
        except Unavailable as error:
            raise ConfigError(str(error)) from None
        for name in self._first_choice(found):
            self._ask_for(name, found)
        if not found:
            log.warning("no models were found")
        if self._settings.model_control_mode == "poll":
            self._tasks.start(self._poll(found))
        await self.reconciler.settled()
        failures = self.reconciler.failures()
        must_end = self._settings.exit_on_error
        if failures and (not self.reconciler.served() if must_end is None else must_end):
            raise ConfigError("models failed to load:" + "".join(f"\n  {x}" for x in failures))
        await self._fleet.settle(ready=True)

    def _first_choice(self, found: dict[str, Wanted]) -> list[str]:
        asked = self._settings.load_model
        if self._settings.model_control_mode != "explicit" or "*" in asked:
            return list(found)
        for name in set(asked) - found.keys():
            raise ConfigError(f"--load-model: {unknown('model', name, found, 'the repository')}")
        return asked

    def _ask_for(self, name: str, found: dict[str, Wanted]) -> None:
        """Want a model, and with an ensemble the models that it is made of."""
        self._only_as_steps.discard(name)
        needed = [name]
        for model in needed:  # It grows; each name enters once, so a cycle ends.
            needed += sorted(found[model].steps & found.keys() - set(needed))
        self._only_as_steps.update(set(needed[1:]) - self._chosen)
        for model in needed:
            self._want(model, found[model], retry=True)

    def _want(self, name: str, wanted: Wanted | None, retry: bool = False) -> None:
        if wanted is None:
            self._chosen.discard(name)
            self._only_as_steps.discard(name)
        else:
            self._chosen.add(name)
        self.reconciler.want(name, wanted or Wanted(), retry)

    async def _scan(self) -> dict[str, Wanted]:
        try:
            async with self._scanning:
                return await self._scan_in_time()
        except (OSError, ConfigError, Fault) as error:
            raise Unavailable(f"cannot read the repository: {error}") from None
        except Exception as error:  # Polling must outlive whatever a file provokes.
            raise Unavailable(f"cannot read the repository: {error!r}") from None

    async def _scan_in_time(self) -> dict[str, Wanted]:
        """A stalled scan keeps its thread, so each timeout doubles the next."""
        started, timeout_s = time.monotonic(), self._scan_timeout_s
        try:
            async with asyncio.timeout(timeout_s) as timeout:
                found = await in_background(self._source.scan)
        except TimeoutError:
            if not (timeout_s and timeout.expired()):
                raise
            self._scan_timeout_s = 2 * timeout_s
            raise OSError(f"a scan did not end within {timeout_s:.0f} s") from None
        self._scan_timeout_s = max(_SHORTEST_SCAN_TIMEOUT_S, 4 * (time.monotonic() - started))
        return found

    async def _poll(self, previous: dict[str, Wanted]) -> None:
        last_error = ""
        while True:
            await asyncio.sleep(self._settings.poll_interval_s)
            try:
                found = await self._scan()
            except Unavailable as error:
                if str(error) != last_error:
                    log.error("%s; what is serving stays", error)
                last_error = str(error)
                continue
            last_error = ""
            for name in sorted(self._chosen | found.keys()):
                # Files that differ from the last scan may still be arriving.
                if found.get(name) == previous.get(name):
                    self._want(name, found.get(name))
            previous = found

    def _require_explicit_mode(self) -> None:
        if self._settings.model_control_mode != "explicit":
            raise Unavailable("loading and unloading on request need --model-control-mode=explicit")

    async def load_model(self, name: str) -> None:
        self._require_explicit_mode()
        # The name is only ever a key into the scan, never part of a path.
        found = await self._scan()
        if name not in found:
            raise NotFound(unknown("model", name, found, "the repository"))
        self._ask_for(name, found)
        await self._loaded(name)

    async def _loaded(self, name: str) -> None:
        await self._settled(name)
        failures = self.reconciler.failures(name)
        if failures or name not in self.reconciler.served():
            problem = self.reconciler.wanted(name).problem
            reason = failures[-1] if failures else problem or _NO_VERSION
            raise InvalidInput(f"model {quote(name)} did not load: {reason}", origin=Origin.MODEL)

    async def unload_model(self, name: str, with_steps: bool) -> None:
        self._require_explicit_mode()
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
        found, served = await self._scan(), self.reconciler.served()
        dropped = self._chosen - found.keys()
        changed = [x for x in found if x not in served or found[x] != self.reconciler.wanted(x)]
        for name in (*dropped, *changed):
            self._want(name, found.get(name), retry=True)
        for name in (*dropped, *changed):
            await self._settled(name, unloaded=name in dropped)
        for name in changed:
            await self._loaded(name)

    async def refresh(self, name: str) -> None:
        try:
            found = await self._scan()
        except Unavailable as error:
            log.error("%s", error)
            return
        if name in self._chosen:
            self._want(name, found.get(name))
            await self._settled(name)

    async def _settled(self, name: str, unloaded: bool = False) -> None:
        await self.reconciler.settled(name, unloaded)
        await self._fleet.settle(ready=False)

    async def loadable_models(self) -> list[str]:
        return list(await self._scan()) if self._settings.model_control_mode == "explicit" else []

    async def close(self) -> None:
        await self._tasks.cancel()
        await self.reconciler.close()
