"""The results, as Markdown."""

import os
import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median

from scripts.benchmark.footprint import Footprint
from scripts.benchmark.servers.tensorgate import Tensorgate
from scripts.benchmark.workloads import Workload
from scripts.benchmark.wrk import Timing

Turns = Mapping[str, Sequence[Timing]]
_ABSENT = "n/a"


def conditions(versions: Iterable[str], rounds: int, seconds: int) -> str:
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    machine = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    first = f"{machine}, Python {platform.python_version()}; --rounds {rounds} --seconds {seconds}"
    return "\n".join(f"- {line}" for line in (first, *versions))


def throughput(servers: Sequence[str], results: Mapping[Workload, Turns]) -> str:
    return _table(
        "Requests a second: the median round (slowest to fastest).",
        ["workload", "connections", *servers, "ratio to best peer"],
        [
            [
                workload.name,
                str(workload.connections),
                *(_rates(turns[name]) if name in turns else _ABSENT for name in servers),
                _ratio(turns),
            ]
            for workload, turns in results.items()
        ],
    )


def latency(servers: Sequence[str], results: Mapping[Workload, Turns]) -> str:
    return _table(
        "Latency in milliseconds: p50 / p99, each the median of the rounds.",
        ["workload", *servers],
        [
            [workload.name, *(_waits(turns[s]) if s in turns else _ABSENT for s in servers)]
            for workload, turns in results.items()
        ],
    )


def start_up(footprints: Mapping[str, Footprint]) -> str:
    return _table(
        "Start-up and idle memory: the median start.",
        ["server", "models", "ready (s)", "RSS (MB)", "PSS (MB)"],
        [
            [name, f.models, f"{f.ready_s:.2f}", f"{f.rss_mb:.0f}", f"{f.pss_mb:.0f}"]
            for name, f in footprints.items()
        ],
    )


def _rates(timings: Sequence[Timing]) -> str:
    rates = [timing.per_s for timing in timings]
    return f"{median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"


def _waits(timings: Sequence[Timing]) -> str:
    return f"{median(t.p50_ms for t in timings):.2f} / {median(t.p99_ms for t in timings):.2f}"


def _ratio(turns: Turns) -> str:
    rates = {name: median(timing.per_s for timing in timings) for name, timings in turns.items()}
    ours = rates.pop(Tensorgate.name, None)
    return f"{ours / max(rates.values()):.2f}x" if ours and rates else _ABSENT


def _table(caption: str, head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows)]
    return "\n".join([caption, "", *lines])
