"""The operations on models and on the server, other than inference. Results are never JSON."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from tensorgate.api.auth import Keys
from tensorgate.api.caller import Headers
from tensorgate.config.model_toml import ModelConfig
from tensorgate.contract import Address, Description
from tensorgate.engine.engine import Engine
from tensorgate.engine.routing import RoutingTable, StillLoading
from tensorgate.engine.statistics import by_version
from tensorgate.errors import DeadlineExceeded, Fault, Forbidden, Origin
from tensorgate.lifecycle.status import State, VersionStatus
from tensorgate.lifecycle.view import ModelView
from tensorgate.storage.url import parse_url
from tensorgate.telemetry.compat_metrics import triton_samples
from tensorgate.telemetry.metrics import QUEUE_DEPTH, MetricValues, Series, VersionStatistics
from tensorgate.util.aio import in_background
from tensorgate.util.text import quote

_NO_VIEW = ModelView()


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """The version that an address leads to."""

    name: str
    version: int
    description: Description
    config: ModelConfig
    versions: Sequence[int]
    """Every version that is serving; only this one, if the address gave its number."""


class ModelsApi:
    """Health, metadata, statistics, metrics, and loading and unloading."""

    def __init__(self, engine: Engine, keys: Keys) -> None:
        self.settings = engine.settings
        self._engine = engine
        self._keys = keys

    def why_not_live(self) -> str:
        """Empty if it is. With several workers a stuck one is replaced, and the server is fine."""
        is_stuck = self._engine.is_stuck and self.settings.workers == 1
        return "a model's thread is stuck, or its GPU is lost" if is_stuck else ""

    def why_not_ready(self) -> str:
        """Empty if it is."""
        if self._engine.is_ready:
            return ""
        if self._engine.is_draining:
            return "the server is shutting down"
        return f"the server is {'short of a model' if self.is_started else 'loading its models'}"

    @property
    def is_started(self) -> bool:
        """Whether every model that was found at the start has loaded or failed."""
        return self._engine.table.is_complete

    @property
    def views(self) -> Mapping[str, ModelView]:
        """Every model that has a state, whether or not it is serving."""
        return self._engine.table.views

    async def check_readiness(self, address: Address | None = None) -> None:
        """A probe calls this before `is_model_ready`, or with no address before `why_not_ready`."""
        await self._engine.check_readiness(address)

    def is_model_ready(self, address: Address) -> bool:
        return self._engine.is_model_ready(address)

    async def probe(self, address: Address) -> bool:
        """Whether a model takes requests, after its own check if it has one. It loads nothing."""
        await self.check_readiness(address)
        if not address.is_plain and self._engine.loads_on_demand(address.name):
            return any(x.state is State.SERVING for x in await self._preview(address))
        return self.is_model_ready(address)

    def is_known(self, name: str) -> bool:
        """Whether a model has this name or alias, whatever its state."""
        with contextlib.suppress(Fault):
            return self._engine.loads_on_demand(name) or bool(self._engine.table.view(name))
        return False

    def unloaded_names(self) -> list[str]:
        """In on-demand mode, the models that have no state, and load at their first request."""
        leases = self._engine.leases
        return sorted(set(leases.names.values()) - self.views.keys()) if leases else []

    def served_names(self, must_be_all: bool = False) -> list[str]:
        """The models that take requests. With `must_be_all`, raises while the server starts."""
        if must_be_all and not self.is_started:
            raise StillLoading
        if leases := self._engine.leases:
            return sorted({*leases.names.values(), *self._engine.table.served_names()})
        return self._engine.table.served_names()

    def names_that(
        self, fit: Callable[[Description], object], must_be_all: bool = False
    ) -> list[str]:
        """The models that fit. Those that cannot answer now count only with `must_be_all`.

        In on-demand mode, one that is not loaded counts as fitting, as only its load could tell.
        """

        def fits(address: Address) -> bool:
            if not self.views.get(address.name, _NO_VIEW).serving:
                return must_be_all or self._engine.loads_on_demand(address.name)
            is_counted = must_be_all or self.is_model_ready(address)
            return is_counted and bool(fit(self._engine.find(address).description))

        return [name for name in self.served_names(must_be_all) if fits(Address(name))]

    def served_name(self, name: str) -> str:
        """A model from the hub also goes by its full name there, which is OWNER/NAME."""
        path = self.settings.path
        if "/" in name and isinstance(path, str) and parse_url(path).container == name:
            return self.settings.model_name or name.rpartition("/")[2]
        return name

    async def load_and_describe(self, address: Address) -> ModelInfo:
        """In on-demand mode this waits for a load, as only a loaded model has a signature."""
        if leases := self._engine.leases:
            try:
                async with asyncio.timeout(self.settings.timeout_s):
                    await leases.load(address.name, is_nested=False)
            except TimeoutError:
                raise DeadlineExceeded(f"model {quote(address.name)} is not loaded yet") from None
        return self.describe(address)

    def describe(self, address: Address) -> ModelInfo:
        version = self._engine.find(address)
        spec, serving = version.spec, self._engine.table.view(address.name).serving
        numbers = list(serving) if address.is_plain else [spec.version]
        return ModelInfo(address.name, spec.version, version.description, spec.config, numbers)

    async def statuses(self, address: Address) -> list[VersionStatus]:
        """A model that would load on demand takes requests, so it shows what it would serve."""
        leases = self._engine.leases
        if leases and leases.own_name(address.name) not in self.views:
            return await self._preview(address)
        return self._engine.table.statuses(address)

    async def _preview(self, address: Address) -> list[VersionStatus]:
        assert self._engine.leases
        view = await self._engine.control.preview(self._engine.leases.own_name(address.name))
        table = RoutingTable({address.name: self._engine.shown(view)}, is_complete=True)
        return table.statuses(address)

    async def index(self) -> dict[str, Sequence[VersionStatus]]:
        """The state of each version, by model. A model that could be loaded has none."""
        loadable = self.unloaded_names() or await self._engine.control.loadable_models()
        known = {name: view.statuses for name, view in self.views.items()}
        return {**dict.fromkeys(loadable, ()), **known}

    async def warnings(self) -> dict[str, list[str]]:
        """Warnings about the files of each model. The repository's own have the empty name."""
        found = await self._engine.control.warnings()
        hidden = {name: ["see the server's log"] for name in found}
        return hidden if self.settings.hide_model_errors else found

    async def statistics(self, address: Address | None) -> list[VersionStatistics]:
        rows = by_version(await self._engine.totals(), self._engine.table)
        if address is None:
            return rows
        if self._engine.loads_on_demand(address.name):
            return []
        spec = self._engine.find(address).spec
        own = [row for row in rows if row.name == spec.name]
        return own if address.is_plain else [row for row in own if row.version == spec.version]

    async def metrics(self) -> MetricValues:
        """Totals over all workers."""
        totals = await self._engine.totals()
        if self.settings.triton_metrics:
            rows = by_version(totals, self._engine.table)
            # The idle models that our own series leave out are left out of these too.
            shown = [row for row in rows if (QUEUE_DEPTH, (row.name,)) in totals]
            totals |= triton_samples(shown, totals)
        return totals

    def export(self, series: Series, read: Callable[[], float]) -> None:
        """Add a transport's own number to the metrics."""
        self._engine.export(series, read)

    async def load(self, headers: Headers, name: str) -> None:
        self._keys.check_admin(headers)
        await self._load(self._engine.control.load_model(name), f"model {quote(name)}")

    async def replace_config(self, headers: Headers, make_text: Callable[[], str]) -> None:
        """A config may name any path on the server, and what is there may be code."""
        if not self._keys.has_admins and self.settings.model_control_mode != "explicit":
            raise Forbidden(
                "replacing the config is off; start the server with an admin key (admin_keys), "
                "or with --model-control-mode=explicit"
            )
        self._keys.check_admin(headers)
        text = await in_background(make_text)  # A long config takes seconds.
        await self._load(self._engine.control.replace_config(text), "a model of the config")

    async def _load(self, loading: Awaitable[None], subject: str) -> None:
        try:
            await loading
        except Fault as fault:
            if fault.origin is Origin.MODEL and self.settings.hide_model_errors:
                raise fault.reworded(f"{subject} did not load: see the server's log") from None
            raise

    async def unload(self, headers: Headers, name: str, with_steps: bool) -> None:
        """`with_steps` also unloads the models that were loaded only for this ensemble."""
        self._keys.check_admin(headers)
        await self._engine.control.unload_model(name, with_steps)
