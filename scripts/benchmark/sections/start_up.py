"""Time to ready and idle memory, with no other server running."""

import time
from statistics import median

from scripts.benchmark import report
from scripts.benchmark.sections import Plan
from scripts.benchmark.servers import SERVERS
from scripts.benchmark.servers.base import Server
from scripts.benchmark.servers.tensorgate import Demo, Tensorgate
from scripts.benchmark.usage import ProcessTree

_MOST_STARTS = 3
_SETTLE_S = 0.5


def run(plan: Plan) -> str:
    kinds = [kind for name, kind in SERVERS.items() if name in plan.servers]
    servers = [kind(plan.peers) for kind in kinds + [Demo] * (Tensorgate in kinds)]
    starts = [
        [_start(server, plan) for server in servers] for _ in range(min(plan.rounds, _MOST_STARTS))
    ]
    rows = []
    for server, *samples in zip(servers, *starts, strict=True):
        ready_s, rss_mb, pss_mb = map(median, zip(*samples, strict=True))
        rows.append([server.name, f"{ready_s:.2f}", f"{rss_mb:.0f}", f"{pss_mb:.0f}"])
    return report.table(
        "Start-up",
        "Time to ready and idle memory with three models: the median start.",
        ["server", "ready (s)", "RSS (MB)", "PSS (MB)"],
        sorted(rows),
    )


def _start(server: Server, plan: Plan) -> tuple[float, float, float]:
    with server.start(plan.scratch) as process:
        time.sleep(_SETTLE_S)
        tree = ProcessTree(process.pid)
        return process.ready_s, tree.rss_mb(), tree.pss_mb()
