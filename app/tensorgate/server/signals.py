"""How a process is told to stop, and how it ends."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable

import uvloop

from tensorgate.ipc.forks import isolate_forks
from tensorgate.runtimes.event_loops import run_until_done
from tensorgate.telemetry import logs

_EXIT_GRACE_S = 5.0


def stop_on_signals() -> asyncio.Event:
    """Call this once the listening sockets are open, and before any model loads."""
    stop = asyncio.Event()

    def on_interrupt() -> None:
        if stop.is_set():  # A second Ctrl-C means now.
            os._exit(128 + signal.SIGINT)
        stop.set()

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(signal.SIGINT, on_interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        loop.add_signal_handler(signal.SIGHUP, stop.set)
    isolate_forks(has_listeners=True)
    return stop


def run_to_the_end(work: Callable[[], Awaitable[None]]) -> None:
    async def main() -> None:
        try:
            await work()
        except BaseException:
            _end_soon(1)
            raise
        _end_soon(0)

    del sys.argv[1:]  # A model that parses the command line must not find ours.
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        asyncio.set_event_loop(loop := runner.get_loop())
        run_until_done(loop.create_task(main()))


def _end_soon(status: int) -> None:
    """Threads that a model left running must not keep the process from ending."""

    def end() -> None:
        logs.flush()
        os._exit(status)

    timer = threading.Timer(_EXIT_GRACE_S, end)
    timer.daemon = True
    timer.start()


async def unless_stopped(work: Awaitable[object], stop: asyncio.Event) -> bool:
    """Whether `work` finished before `stop` was set; if not, it is cancelled."""
    working, stopping = asyncio.ensure_future(work), asyncio.ensure_future(stop.wait())
    done, pending = await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    if working in done:
        working.result()
    return not stop.is_set()
