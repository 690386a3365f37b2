"""The child process of `check`. It loads all the models as `serve` does, and then tries each."""

import asyncio
import faulthandler
import gc
import os
import socket
from collections.abc import Callable

from tensorgate.cli.check import layout
from tensorgate.cli.check.host import Host
from tensorgate.cli.check.messages import Finished, Heartbeat, Scanned, Task
from tensorgate.cli.check.report import Finding, VersionReport
from tensorgate.cli.check.trial import Trial
from tensorgate.contract import Address
from tensorgate.ipc.pipe import TensorPipe
from tensorgate.repository.wanted import Wanted
from tensorgate.server.signals import run_to_the_end, stop_on_signals, unless_stopped
from tensorgate.telemetry import logs

_HEARTBEAT_EVERY_S = 0.25


def main(connection: socket.socket) -> None:
    faulthandler.enable()
    pipe = TensorPipe(connection)
    task: Task = pipe.receive()
    found, findings = layout.scan(task.settings)
    pipe.send(Scanned(findings))
    logs.configure(task.settings.log_level, task.settings.log_format)
    gc.freeze()
    run_to_the_end(lambda: _run(task, found, pipe.send))
    logs.flush()
    os._exit(0)  # Threads that a model left running must not delay the command.


async def _run(task: Task, found: dict[str, Wanted], send: Callable[[object], None]) -> None:
    stop = stop_on_signals()
    host = Host(task, found, send)

    async def beat() -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_EVERY_S)
            send(Heartbeat())

    async def check_all() -> None:
        await host.load_all()
        for name, wanted in found.items():
            for report in await _begin_reports(host, name, wanted):
                if (address := Address(name, report.version)) in task.reported:
                    continue
                if host.is_unfit:
                    send(Finished(is_complete=False, is_unfit=True))
                    return
                if version := host.serving(address):
                    await Trial(host, version, task.tolerance, report).run()
                send(report)
        send(Finished(is_complete=True, is_unfit=host.is_unfit))

    async with host.running():
        beating = asyncio.create_task(beat())
        try:
            await unless_stopped(check_all(), stop)
        finally:
            beating.cancel()


async def _begin_reports(host: Host, name: str, wanted: Wanted) -> list[VersionReport]:
    """One for each version that `serve` would try, newest first, with how its load went."""
    if wanted.problem:
        return [VersionReport(name, None, findings=[Finding("fault", "load", wanted.problem)])]
    reports = []
    for status in reversed(await host.statuses(name)):
        reports.append(report := VersionReport(name, status.version))
        address = Address(name, status.version)
        if status.reason:
            trace = host.loader.traces.get(address, "")
            report.findings.append(Finding("fault", "load", status.reason, trace))
            warnings = dict.fromkeys(host.loader.warnings.pop(address, ()))
            report.findings += [Finding("warning", "load", text) for text in warnings]
    if not reports:
        message = "it has no version to serve; put its file in a folder named 1"
        reports.append(VersionReport(name, None, findings=[Finding("fault", "layout", message)]))
    reports[0].findings[:0] = [Finding("fault", "layout", note) for note in wanted.notes]
    return reports
