"""The main function of each process under `--workers N`."""

import asyncio
import socket

from tensorgate.http.wire.acceptor import Board
from tensorgate.ipc.rpc import Link
from tensorgate.ipc.spawn import adopt
from tensorgate.server.main import Front, run_to_the_end, stop_on_signals, unless_stopped
from tensorgate.server.worker_link import SupervisorLink
from tensorgate.telemetry import logs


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
