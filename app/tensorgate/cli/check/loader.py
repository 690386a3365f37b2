"""Stands between the controller and the engine, to know which load is running.

The engine runs the loads of one process one at a time, but does not say which has the turn. So they
take their turns here first, and the command is told of each. The event loop owns all of this.
"""

import asyncio
import contextlib
import logging
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping

from tensorgate.cli.check.messages import Step
from tensorgate.contract import Address, Description
from tensorgate.engine.engine import Engine
from tensorgate.errors import LoadFailure
from tensorgate.lifecycle.eviction import Use
from tensorgate.lifecycle.view import ModelView
from tensorgate.repository.wanted import VersionSpec


class Loader:
    """A `Fleet` that passes everything to the engine, and notes how each load went."""

    def __init__(
        self, engine: Engine, fatal_loads: dict[Address, str], announce: Callable[[Step], None]
    ) -> None:
        self.current: Address | None = None
        """The version that is loading in this process."""

        self.traces: dict[Address, str] = {}
        self.warnings: defaultdict[Address, list[str]] = defaultdict(list)
        self._engine = engine
        self._fatal_loads = fatal_loads
        self._announce = announce
        self._turn = asyncio.Lock()
        self._under_way: set[Address] = set()

    async def load(self, load_id: int, spec: VersionSpec) -> Description:
        address = Address(spec.name, spec.version)
        if address in self._fatal_loads:
            raise LoadFailure(self._fatal_loads[address])
        self._under_way.add(address)
        try:
            if spec.config.execution != "process":
                await self._take_turn(address)
            return await self._engine.load(load_id, spec)
        except LoadFailure as failure:
            self.traces[address] = failure.trace
            raise
        finally:
            self._under_way.discard(address)
            self._end_turn(address)

    def publish(self, name: str, view: ModelView) -> None:
        self._engine.publish(name, view)

    async def unload(self, load_id: int) -> None:
        await self._engine.unload(load_id)

    async def settle(self, ready: bool) -> None:
        await self._engine.settle(ready)

    def offer(self, names: Mapping[str, str]) -> None:
        self._engine.offer(names)

    async def pause(self, names: frozenset[str]) -> dict[str, Use]:
        return await self._engine.pause(names)

    @contextlib.asynccontextmanager
    async def paused(self, address: Address) -> AsyncIterator[None]:
        """Let other loads run while this one waits for a model that it calls."""
        self._end_turn(address)
        try:
            yield
        finally:
            await self._take_turn(address)

    async def _take_turn(self, address: Address) -> None:
        await self._turn.acquire()
        if address not in self._under_way:  # It failed while it was paused.
            self._turn.release()
            return
        self.current = address
        self._announce(Step(address, self._engine.settings.load_timeout_s))

    def _end_turn(self, address: Address) -> None:
        if self.current == address:
            self.current = None
            self._turn.release()

    def filter_log(self, record: logging.LogRecord) -> bool:
        """Keep a runtime's warning about a load for the report. Whether to log the record.

        The report has the models' faults already, so of the errors only our own are logged.
        """
        if record.levelno != logging.WARNING:
            return bool(record.exc_info)
        fields = getattr(record, "fields", {})
        address: Address | None
        if "model" in fields and "version" in fields:  # It comes from a model's own process.
            address = Address(fields["model"], fields["version"])
        elif record.thread == threading.main_thread().ident:  # Runtimes load on other threads.
            return False
        else:
            address = self.current
        if address is None or address not in self._under_way:
            return True
        self.warnings[address].append(record.getMessage())
        return False
