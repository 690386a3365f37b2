"""The main function of each process under `--workers N`."""

import asyncio
import socket
from collections.abc import Callable

from tensorgate.engine.engine import Engine
from tensorgate.http.wire.acceptor import ConnectionCounts
from tensorgate.ipc.rpc import RpcConnection
from tensorgate.ipc.spawn import adopt
from tensorgate.server.main import prepare
from tensorgate.server.signals import run_to_the_end, stop_on_signals, unless_stopped
from tensorgate.telemetry import logs
from tensorgate.telemetry.metrics import MetricValues
from tensorgate.util.aio import Tasks


def main(connection: socket.socket) -> None:
    run_to_the_end(lambda: _work(connection))


async def _work(connection: socket.socket) -> None:
    stop = stop_on_signals()
    rpc = await RpcConnection.over(connection)
    _, _, (settings, place, counts_descriptor, descriptors) = await rpc.receive()
    listeners = list(map(adopt, descriptors))
    counts = ConnectionCounts(counts_descriptor, settings.workers, place)
    logs.configure(settings.log_level, settings.log_format)

    server, http = prepare(settings)
    supervisor = SupervisorClient(rpc, server.engine)
    async with server.run_under(supervisor, supervisor.totals):
        obeying = asyncio.create_task(supervisor.run(stop.set))
        try:
            if await unless_stopped(supervisor.may_accept.wait(), stop):
                http.start(listeners, counts)
                server.transports.append(http)
                await stop.wait()
                await server.drain()
        finally:
            supervisor.report()
            obeying.cancel()
            await asyncio.wait([obeying])


_HEARTBEAT_EVERY_S = 0.5


class SupervisorClient:
    """The `Control` of a worker."""

    def __init__(self, rpc: RpcConnection, engine: Engine) -> None:
        self.may_accept = asyncio.Event()
        self._rpc = rpc
        self._engine = engine

    async def run(self, stop: Callable[[], None]) -> None:
        """`stop` is called when this worker should drain and end, so that another replaces it."""
        engine, tasks = self._engine, Tasks()
        tasks.start(self._beat(stop))
        try:
            await self._rpc.serve(
                {
                    "load": engine.load,
                    "publish": engine.publish,
                    "unload": engine.unload,
                    "settle": engine.settle,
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
            if self._engine.is_stuck:
                stop()
            await asyncio.sleep(_HEARTBEAT_EVERY_S)

    def report(self) -> None:
        self._rpc.notify("heartbeat", self._engine.samples())

    async def load_model(self, name: str) -> None:
        await self._rpc.call("load_model", name)

    async def unload_model(self, name: str, with_steps: bool) -> None:
        await self._rpc.call("unload_model", name, with_steps)

    async def refresh(self, name: str) -> None:
        await self._rpc.call("refresh", name)

    async def loadable_models(self) -> list[str]:
        return list(await self._rpc.call("loadable_models"))

    async def totals(self) -> MetricValues:
        return dict(await self._rpc.call("totals"))
