"""A worker's side of `--workers N`: it does as the supervisor says, and asks it for the rest."""

import asyncio
from collections.abc import Callable

from tensorgate.engine.engine import Service
from tensorgate.ipc.rpc import Link
from tensorgate.telemetry.metrics import Samples
from tensorgate.util.aio import Tasks

_HEARTBEAT_EVERY_S = 0.5


class SupervisorLink:
    """The `Control` of a worker."""

    def __init__(self, link: Link, service: Service) -> None:
        self.may_accept = asyncio.Event()
        self._link = link
        self._service = service

    async def run(self, stop: Callable[[], None]) -> None:
        """`stop` is called when this worker should drain and end, so that another replaces it."""
        service, tasks = self._service, Tasks()
        tasks.start(self._beat(stop))
        try:
            await self._link.serve(
                {
                    "load": service.load,
                    "publish": service.publish,
                    "unload": service.unload,
                    "settle": service.settle,
                    "accept": self.may_accept.set,
                    "report": self.report,
                }
            )
        finally:
            await tasks.cancel()
            stop()

    async def _beat(self, stop: Callable[[], None]) -> None:
        # From the event loop, because a side thread would answer for a loop that is wedged.
        while True:
            self.report()
            if self._service.is_stuck:
                stop()
            await asyncio.sleep(_HEARTBEAT_EVERY_S)

    def report(self) -> None:
        self._link.notify("heartbeat", self._service.samples())

    async def load_model(self, name: str) -> None:
        await self._link.call("load_model", name)

    async def unload_model(self, name: str, with_steps: bool) -> None:
        await self._link.call("unload_model", name, with_steps)

    async def refresh(self, name: str) -> None:
        await self._link.call("refresh", name)

    async def loadable_models(self) -> list[str]:
        return list(await self._link.call("loadable_models"))

    async def totals(self) -> Samples:
        return dict(await self._link.call("totals"))
