"""Tensorgate against other servers. One set of turns serves all three match-ups."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from scripts.benchmark import report
from scripts.benchmark.rounds import Turns, UnderLoad, ratio, typical
from scripts.benchmark.sections import Plan
from scripts.benchmark.servers import SERVERS
from scripts.benchmark.workloads import WORKLOADS

Results = Mapping[str, Turns]
"""By workload."""


@dataclass(frozen=True)
class MatchUp:
    title: str
    ours: str
    peers: tuple[str, ...]
    targets: Mapping[str, float]
    p99_target: float | None = None
    beside: tuple[str, ...] = ()

    @property
    def servers(self) -> tuple[str, ...]:
        return (self.ours, *self.peers, *self.beside)


MATCH_UPS = {
    "one-worker": MatchUp(
        "One worker against the best peer",
        "tensorgate",
        ("triton", "triton-tuned", "mlserver", "kserve"),
        {
            "small-1": 1.3,
            "small": 2,
            "embed": 2,
            "image-json": 1.3,
            "image-binary": 1.2,
            "strings": 2.5,
        },
        p99_target=1,
        beside=("floor",),
    ),
    "two-workers": MatchUp(
        "Two workers against Triton with two instances",
        "tensorgate-2",
        ("triton-2", "triton-2-tuned"),
        {"small": 1.5, "embed": 2.5, "image-json": 1.1, "image-binary": 1.1, "strings": 2.5},
    ),
    "triton-repository": MatchUp(
        "The same Triton repository on both",
        "tensorgate-triton",
        ("triton",),
        dict.fromkeys(WORKLOADS, 1),
    ),
}


def measure(plan: Plan, match_ups: Iterable[MatchUp]) -> Results:
    wanted = {
        (workload, server)
        for match_up in match_ups
        for workload in match_up.targets
        for server in match_up.servers
        if workload in plan.workloads and server in plan.servers
    }
    names = {server for _, server in wanted}
    servers = [kind(plan.peers) for name, kind in SERVERS.items() if name in names]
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


def verdicts(match_up: MatchUp, results: Results) -> str:
    return report.table(
        match_up.title,
        f"`{match_up.ours}`: requests a second, and its p99 over the lowest of any peer here.",
        ["workload", "ours", "peer", "ratio", "p99 ratio"],
        _verdict_rows(match_up, results),
    )


def _verdict_rows(match_up: MatchUp, results: Results) -> Iterator[list[str]]:
    for workload, target in match_up.targets.items():
        turns = results.get(workload, {})
        ours = turns.get(match_up.ours)
        peers = [name for name in match_up.peers if name in turns]
        if ours and peers:
            lead, best = min((ratio(ours, turns[name]), name) for name in peers)
            p99 = max(ratio(ours, turns[name], "p99_ms") for name in peers)
            yield [
                workload,
                f"{typical(ours):,.0f}",
                f"{typical(turns[best]):,.0f} ({best})",
                report.at_least(lead, target),
                report.at_most(p99, match_up.p99_target) if match_up.p99_target else f"{p99:.2f}x",
            ]


def details(results: Results) -> str:
    return report.table(
        "Every server",
        "CPU time is for one request. It and peak memory cover all of a server's processes.",
        ["workload", "server", *report.TURN_COLUMNS, "peak RSS (MB)"],
        [
            [workload, name, *report.turn_cells(each), f"{max(t.peak_mb for t in each):.0f}"]
            for workload, turns in results.items()
            for name, each in sorted(turns.items(), key=lambda pair: -typical(pair[1]))
        ],
    )
