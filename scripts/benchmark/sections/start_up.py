"""Time to ready and idle memory, with no other server running."""

import time
from collections.abc import Mapping, Sequence
from statistics import median
from typing import NamedTuple

from scripts.benchmark import report
from scripts.benchmark.sections import Plan
from scripts.benchmark.servers import BASELINES
from scripts.benchmark.servers.base import Server
from scripts.benchmark.usage import ProcessTree

_SETTLE_S = 0.5
# These start as the setups that they are made from.
_LEFT_OUT = ("tensorgate-logged", "triton-tuned", "triton-2-tuned")


class Start(NamedTuple):
    """The figures of one start."""

    ready_s: float
    rss_mb: float
    pss_mb: float


def run(plan: Plan) -> str:
    servers = [
        x for name, x in plan.setups.items() if name in plan.servers and name not in _LEFT_OUT
    ]
    starts: dict[str, list[Start]] = {server.name: [] for server in servers}
    for _ in range(plan.rounds):
        for server in servers:
            starts[server.name].append(_start(server, plan))
        servers.reverse()
    return summary(starts)


def summary(starts: Mapping[str, Sequence[Start]]) -> str:
    rows = []
    for name, each in sorted(starts.items()):
        ready_s, rss_mb, pss_mb = map(median, zip(*each, strict=True))
        cells = [f"{ready_s:.2f}", f"{rss_mb:.0f}", f"{pss_mb:.0f}"]
        if before := starts.get(BASELINES.get(name, "")):
            for index in range(len(cells)):
                change = median(x[index] / y[index] for x, y in zip(each, before, strict=True))
                cells[index] += f" ({change:.2f}x the baseline)"
        rows.append([name, *cells])
    return report.table(
        "Start-up",
        "Time to ready and idle memory with three models: the median start.",
        ["server", "ready (s)", "RSS (MB)", "PSS (MB)"],
        rows,
    )


def _start(server: Server, plan: Plan) -> Start:
    with server.start(plan.scratch) as process:
        time.sleep(_SETTLE_S)
        tree = ProcessTree(process.pid)
        return Start(process.ready_s, tree.rss_mb(), tree.pss_mb())
