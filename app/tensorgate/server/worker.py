"""The main function of each process under `--workers N`."""

import asyncio
import socket
from collections.abc import Callable

from tensorgate.engine.engine import Service
from tensorgate.http.wire.acceptor import Board
from tensorgate.http.wire.server import Front
from tensorgate.ipc.rpc import Link
from tensorgate.ipc.spawn import adopt
from tensorgate.server.main import run_to_the_end, stop_on_signals, unless_stopped
from tensorgate.telemetry import logs
from tensorgate.telemetry.metrics import Samples
from tensorgate.util.aio import Tasks


def main(connection: socket.socket) -> None:
    run_to_the_end(lambda: _work(connection))


async def _work(connection: socket.socket) -> None:
    stop = stop_on_signals()
    link = await Link.over(connection)
    _, _, (settings, place, board_descriptor, descriptors) = await link.receive()
    listeners = list(map(adopt, descriptors))
    board = Board(board_descriptor, settings.workers, place)
    logs.configure(settings.log_level, settings.log_format)

    front = Front(settings)
    supervisor = SupervisorLink(link, front.service)
    front.service.open(supervisor, supervisor.totals)
    obeying = asyncio.create_task(supervisor.run(stop.set))
    try:
        if await unless_stopped(supervisor.may_accept.wait(), stop):
            async with front.serving(listeners, board):
                await stop.wait()
    finally:
        supervisor.report()
        obeying.cancel()
        await asyncio.wait([obeying])
        await front.service.close()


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
