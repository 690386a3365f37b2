"""Tensorgate against other servers. One set of turns serves all the comparisons."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from scripts.benchmark import report
from scripts.benchmark.rounds import Turns, UnderLoad, ratio, typical
from scripts.benchmark.sections import Plan
from scripts.benchmark.workloads import WORKLOADS

Results = Mapping[str, Turns]
"""By workload."""


@dataclass(frozen=True)
class Comparison:
    """One of our setups against the best of some others."""

    title: str
    ours: str
    peers: tuple[str, ...]
    workloads: tuple[str, ...] = tuple(WORKLOADS)
    beside: tuple[str, ...] = ()

    @property
    def servers(self) -> tuple[str, ...]:
        return (self.ours, *self.peers, *self.beside)


_CONCURRENT = tuple(name for name, workload in WORKLOADS.items() if workload.connections > 1)
COMPARISONS = {
    "one-worker": Comparison(
        "One worker against the best peer",
        "tensorgate",
        ("triton", "triton-tuned", "mlserver", "kserve"),
        beside=("floor",),
    ),
    "two-workers": Comparison(
        "Two workers against Triton with two instances",
        "tensorgate-2",
        ("triton-2", "triton-2-tuned"),
        _CONCURRENT,
    ),
    "triton-repository": Comparison(
        "The same Triton repository on both", "tensorgate-triton", ("triton",)
    ),
    "access-log": Comparison(
        "The access log on, against the defaults",
        "tensorgate-logged",
        ("tensorgate",),
        ("small-1", "small"),
    ),
}
AGAINST_BASELINE = {
    "baseline": Comparison("One worker against the baseline", "tensorgate", ("baseline",)),
    "baseline-two-workers": Comparison(
        "Two workers against the baseline", "tensorgate-2", ("baseline-2",), _CONCURRENT
    ),
    "baseline-triton": Comparison(
        "A Triton repository against the baseline", "tensorgate-triton", ("baseline-triton",)
    ),
}


def measure(plan: Plan, comparisons: Iterable[Comparison]) -> Results:
    wanted = {
        (workload, server)
        for comparison in comparisons
        for workload in comparison.workloads
        for server in comparison.servers
        if workload in plan.workloads and server in plan.servers
    }
    names = {server for _, server in wanted}
    servers = [server for name, server in plan.setups.items() if name in names]
    results = {}
    with ExitStack() as stack:
        running = {server: stack.enter_context(server.start(plan.scratch)) for server in servers}
        for name, workload in WORKLOADS.items():
            contestants = {
                server.name: UnderLoad(process, workload)
                for server, process in running.items()
                if (name, server.name) in wanted and server.can_serve(workload)
            }
            if contestants:
                results[name] = plan.take_turns(name, contestants)
    return results


def ratios(comparison: Comparison, results: Results) -> str:
    return report.table(
        comparison.title,
        f"`{comparison.ours}`: requests a second, and its p99 over the lowest of any peer here.",
        ["workload", "ours", "peer", "ratio", "p99 ratio"],
        _ratio_rows(comparison, results),
    )


def _ratio_rows(comparison: Comparison, results: Results) -> Iterator[list[str]]:
    for workload in comparison.workloads:
        turns = results.get(workload, {})
        ours = turns.get(comparison.ours)
        peers = [name for name in comparison.peers if name in turns]
        if ours and peers:
            lead, best = min((ratio(ours, turns[name]), name) for name in peers)
            p99 = max(ratio(ours, turns[name], "p99_ms") for name in peers)
            yield [
                workload,
                f"{typical(ours):,.0f}",
                f"{typical(turns[best]):,.0f} ({best})",
                f"{lead:.2f}x",
                f"{p99:.2f}x",
            ]


def details(results: Results, title: str = "Every server") -> str:
    return report.table(
        title,
        "CPU time is for one request. It and peak memory cover all of a server's processes.",
        ["workload", "server", *report.TURN_COLUMNS, "peak RSS (MB)"],
        [
            [workload, name, *report.turn_cells(each), f"{max(t.peak_mb for t in each):.0f}"]
            for workload, turns in results.items()
            for name, each in sorted(turns.items(), key=lambda pair: -typical(pair[1]))
        ],
    )
