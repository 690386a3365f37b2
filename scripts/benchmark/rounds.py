"""Servers take turns at a workload, so that a slow spell of the machine falls on all of them."""

import sys
from collections.abc import Sequence

from scripts.benchmark import wrk
from scripts.benchmark.errors import InvalidRun
from scripts.benchmark.process import ServerProcess
from scripts.benchmark.workloads import Workload

WARM_UP_S = 1


def take_turns(
    workload: Workload, servers: Sequence[ServerProcess], rounds: int, seconds: int
) -> dict[str, list[wrk.Timing]]:
    for server in servers:
        _turn(workload, server, WARM_UP_S)
    timings: dict[str, list[wrk.Timing]] = {server.name: [] for server in servers}
    for index in range(rounds):
        for place in range(len(servers)):
            server = servers[(index + place) % len(servers)]
            timing = _turn(workload, server, seconds)
            timings[server.name].append(timing)
            progress = f"{workload.name}, round {index + 1}: {server.name} {timing.per_s:,.0f}/s"
            print(progress, file=sys.stderr)
    return timings


def _turn(workload: Workload, server: ServerProcess, seconds: int) -> wrk.Timing:
    try:
        _check(workload, server)
        timing = wrk.run(server.port, workload, seconds)
        # This one also waits out the requests that wrk abandoned, before the next server's turn.
        _check(workload, server)
    except (InvalidRun, OSError) as error:
        raise InvalidRun(f"{server.name} on {workload.name}: {error}\n{server.log_tail}") from None
    return timing


def _check(workload: Workload, server: ServerProcess) -> None:
    workload.check(*server.request("POST", workload.path, *workload.request))
