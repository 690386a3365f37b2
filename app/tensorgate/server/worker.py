"""The main function of each process under `--workers N`."""

import asyncio
import socket
from collections.abc import Mapping

from tensorgate.api.shared_memory import Region, RegionControl
from tensorgate.http.wire.acceptor import ConnectionCounts
from tensorgate.ipc.rpc import Methods, Remote, RpcConnection
from tensorgate.ipc.spawn import adopt
from tensorgate.lifecycle.controller import Control
from tensorgate.lifecycle.reconciler import Fleet
from tensorgate.server.main import prepare
from tensorgate.server.server import Server
from tensorgate.server.signals import run_to_the_end, stop_on_signals, unless_stopped
from tensorgate.server.supervisor import SupervisorMethods, WorkerConfig, WorkerMethods
from tensorgate.telemetry import logs
from tensorgate.telemetry.metrics import MetricValues
from tensorgate.util.aio import Tasks

_HEARTBEAT_EVERY_S = 0.5


def main(connection: socket.socket) -> None:
    run_to_the_end(lambda: _work(connection))


async def _work(connection: socket.socket) -> None:
    stop = stop_on_signals()
    rpc = await RpcConnection.over(connection)
    config: WorkerConfig = (await rpc.receive())[2][0]
    settings, listeners = config.settings, list(map(adopt, config.listener_descriptors))
    counts = ConnectionCounts(config.counts_descriptor, settings.workers, config.index)
    logs.configure(settings.log_level, settings.log_format)

    server, start_transports = prepare(settings, config.index)
    server.api.shared_memory.control = Remote[RegionControl](rpc).proxy
    worker = _Worker(rpc, server, stop)
    async with server.run_under(Remote[Control](rpc).proxy, worker.totals):
        obeying = asyncio.create_task(worker.obey())
        try:
            if await unless_stopped(worker.may_accept.wait(), stop):
                await start_transports(listeners, counts, config.grpc_address)
                await stop.wait()
                await server.drain()
        finally:
            await worker.report()
            obeying.cancel()
            await asyncio.wait([obeying])


class _Worker:
    """This process's end of its connection to the supervisor. It implements `WorkerMethods`."""

    def __init__(self, rpc: RpcConnection, server: Server, stop: asyncio.Event) -> None:
        """`stop` is set when this worker should drain and end, so that another replaces it."""
        self.may_accept = asyncio.Event()
        self._rpc = rpc
        self._supervisor = Remote[SupervisorMethods](rpc)
        self._engine = server.engine
        self._shared_memory = server.api.shared_memory
        self._stop = stop

    async def obey(self) -> None:
        tasks = Tasks()
        tasks.start(self._beat())
        try:
            await self._rpc.serve(Methods[WorkerMethods](self), Methods[Fleet](self._engine))
        finally:
            await tasks.cancel()
            self._stop.set()

    async def _beat(self) -> None:
        # From the event loop, because a side thread would answer for a loop that is blocked.
        while True:
            samples = self._engine.samples() if self._engine.has_news else None
            self._supervisor.notify(SupervisorMethods.heartbeat, samples)
            if self._engine.is_stuck:
                self._stop.set()
            await asyncio.sleep(_HEARTBEAT_EVERY_S)

    def accept(self) -> None:
        self.may_accept.set()

    async def report(self) -> None:
        self._supervisor.notify(SupervisorMethods.heartbeat, self._engine.samples())

    async def set_regions(self, regions: Mapping[str, Region]) -> None:
        await self._shared_memory.set_regions(regions)

    async def totals(self) -> MetricValues:
        return await self._supervisor.call(SupervisorMethods.totals)
