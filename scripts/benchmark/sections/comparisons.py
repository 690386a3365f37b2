"""Tensorgate against other servers. One set of turns serves all the comparisons."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from scripts.benchmark import chart, report
from scripts.benchmark.rounds import Turn, Turns, UnderLoad, hardest, ratio, typical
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
    tuned_peers: tuple[str, ...] = ()
    """These have columns of their own, and no part in the targets."""
    targets: tuple[float, ...] = ()
    """For each workload, the ratio to reach."""

    @property
    def servers(self) -> tuple[str, ...]:
        return (self.ours, *self.peers, *self.tuned_peers, *self.beside)


_CONCURRENT = tuple(name for name, workload in WORKLOADS.items() if workload.connections > 1)
COMPARISONS = {
    "one-worker": Comparison(
        "One worker against the best peer",
        "tensorgate",
        ("triton", "mlserver", "kserve"),
        beside=("floor",),
        tuned_peers=("triton-tuned",),
        targets=(1.3, 1.6, 1.8, 1.3, 1.2, 2),
    ),
    "two-workers": Comparison(
        "Two workers against Triton with two instances",
        "tensorgate-2",
        ("triton-2", "triton-2-tuned"),
        _CONCURRENT,
    ),
    "triton-repository": Comparison(
        "The same Triton repository on both",
        "tensorgate-triton",
        ("triton",),
        targets=(0.8, 1, 1.3, 1.1, 1, 2),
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
_IN_THE_CHART = {
    "tensorgate": "Tensorgate",
    "tensorgate-triton": "Tensorgate, Triton mode",
    "triton": "Triton",
    "triton-tuned": "Triton, tuned",
    "mlserver": "MLServer",
    "kserve": "KServe",
    "tensorgate-2": "Tensorgate, 2 workers",
    "triton-2": "Triton, 2 instances",
    "triton-2-tuned": "Triton, tuned, 2 instances",
}


def run(plan: Plan, comparisons: Sequence[Comparison]) -> str:
    results = measure(plan, comparisons)
    title = "Requests a second to models that do almost nothing"
    tables = [
        *(ratios(comparison, results) for comparison in comparisons),
        report.every_server(results, "HTTP: every server"),
        report.costs(results, "HTTP: CPU time and memory"),
    ]
    picture = plan.publish_chart("benchmarks-http.svg", title, _panels(results))
    return picture + "\n\n".join(tables)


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
    head = ["workload", "ours", "best untuned peer" if comparison.tuned_peers else "peer", "ratio"]
    if comparison.targets:
        head.append("target")
    if comparison.tuned_peers:
        head += ["best peer, tuned or not", "ratio"]
    caption = f"Requests a second, with `{comparison.ours}` as ours."
    return report.table(comparison.title, caption, head, _ratio_rows(comparison, results))


def _ratio_rows(comparison: Comparison, results: Results) -> Iterator[list[str]]:
    for index, workload in enumerate(comparison.workloads):
        turns = results.get(workload, {})
        ours = turns.get(comparison.ours)
        if not ours or not (best := hardest(turns, comparison.ours, comparison.peers)):
            continue
        row = [workload, report.rate(ours), *_against(ours, turns, best)]
        if comparison.targets:
            row.append(report.verdict(ratio(ours, turns[best]), comparison.targets[index]))
        if comparison.tuned_peers:
            best = hardest(turns, comparison.ours, (best, *comparison.tuned_peers))
            row += _against(ours, turns, best)
        yield row


def _against(ours: Sequence[Turn], turns: Turns, peer: str) -> list[str]:
    return [f"{peer}: {report.rate(turns[peer])}", report.lead(ratio(ours, turns[peer]))]


def _panels(results: Results) -> chart.Panels:
    return {
        workload: [chart.Bar(y, typical(turns[x])) for x, y in _IN_THE_CHART.items() if x in turns]
        for workload, turns in results.items()
    }
