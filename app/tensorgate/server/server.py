"""The one way to start and stop: for the command, workers, `create_app`, Ray and `load`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Protocol

from tensorgate.api.api import Api
from tensorgate.engine.engine import Engine, Totals
from tensorgate.errors import Unavailable
from tensorgate.lifecycle.controller import Control, Controller
from tensorgate.repository.catalog import Source


class Transport(Protocol):
    """A listener that has been started. At shutdown it gets `stop_accepting`, then `drained`."""

    def stop_accepting(self) -> None:
        """Take no new request. Those in flight go on."""

    async def drained(self) -> None:
        """Return once every request has ended. The wait may be cancelled and begun again."""


class Server:
    """One process's models, API and transports. It may be run again after it has stopped."""

    def __init__(self, engine: Engine) -> None:
        self.settings = engine.settings
        self.engine = engine
        self.api = Api(engine)
        self.transports: list[Transport] = []
        """Add each one as it starts."""

    @contextlib.asynccontextmanager
    async def run(self, source: Source) -> AsyncIterator[Controller]:
        """Run with a controller of its own, which has loaded nothing until it is started."""
        controller = Controller(self.settings, source, self.engine)
        async with self.run_under(controller):
            try:
                yield controller
            finally:
                await self.drain()
                await controller.close()

    @contextlib.asynccontextmanager
    async def run_under(
        self, control: Control, totals: Totals | None = None
    ) -> AsyncIterator[None]:
        """Run under a controller that may be in another process. At the end, drain and unload."""
        self.engine.open(control, self.api.nested_calls, totals)
        try:
            yield
        finally:
            await self.drain()
            await self.api.inference.shadows.cancel()
            await self.engine.close()
            await self.api.inference.close()

    async def drain(self) -> None:
        """Turn unready, stop accepting, and give the requests in flight their time to end."""
        engine, transports, self.transports = self.engine, self.transports, []
        was_ready, engine.is_draining = engine.is_ready, True
        if not transports:
            return
        if was_ready and not engine.is_stuck:
            await asyncio.sleep(self.settings.drain_delay_s)
        for transport in transports:
            transport.stop_accepting()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.settings.shutdown_timeout_s):
                await _all_drained(transports)
        self.api.inference.in_flight.interrupt_all(Unavailable("the server is shutting down"))
        await _all_drained(transports)


async def _all_drained(transports: list[Transport]) -> None:
    for transport in transports:
        await transport.drained()
