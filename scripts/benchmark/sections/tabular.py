"""One-row requests to four fitted models: our defaults against MLServer at its best."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np

from scripts.benchmark import chart, report
from scripts.benchmark.callers import send_all
from scripts.benchmark.errors import InvalidRun
from scripts.benchmark.fitted import FITTERS, LIBRARIES, Fitted
from scripts.benchmark.process import ServerProcess
from scripts.benchmark.rounds import (
    Contestant,
    Loop,
    Turn,
    Turns,
    UnderLoad,
    hardest,
    ratio,
    typical,
)
from scripts.benchmark.sections import Plan
from scripts.benchmark.servers.tabular import Batched, BatchedOneThread, OneThread, Ours, Plain
from scripts.benchmark.workloads import Workload

SERVERS = (Plain, OneThread, Ours, BatchedOneThread, Batched)
_PEERS = [kind.name for kind in SERVERS if kind is not Ours]
_BATCHING = (Batched.name, BatchedOneThread.name)  # They only make a lone caller wait.
_TARGETS = {1: 1.2, 32: 2}  # By the number of callers.
_LIBRARY, _LIBRARY_ROWS = "library", 32
WORKLOADS = {f"{model}-{callers}": (model, callers) for model in FITTERS for callers in _TARGETS}


class OneRow(Workload):
    """A prediction may have the shape [1] or [1, 1], and any datatype that holds its value."""

    def _read_output(self, headers: Mapping[str, str], body: bytes) -> np.ndarray:
        (output,) = json.loads(body)["outputs"]
        return np.array(output["data"], np.float64)


@dataclass(frozen=True)
class Checked(UnderLoad):
    """Its warm-up sends all of `rows`, so that answers mixed up in a batch would show."""

    rows: list[OneRow]

    def warm_up(self) -> None:
        self._send_rows()

    def one_reply_each_s(self) -> float:
        # A lone request says little of a server that waits to fill its batches.
        count = self.workload.connections
        return count / self._send_rows(count).per_s

    def _send_rows(self, count: int | None = None) -> Turn:
        rows = self.rows[:count]
        bodies = [row.request[0] for row in rows]
        with self.server.blamed(self.workload.name):
            turn, replies = send_all(
                self.server, self.workload.path, bodies, self.workload.connections
            )
            for row, reply in zip(rows, replies, strict=True):
                row.check(200, {}, reply)
        return turn


def checked(server: ServerProcess, name: str, fitted: Fitted) -> Checked:
    model, callers = WORKLOADS[name]
    answers = fitted.predict(fitted.rows)
    rows = [
        OneRow(name, model, callers, fitted.inputs(index), answers[index : index + 1])
        for index in range(len(answers))
    ]
    return Checked(server, rows[0], rows)


def run(plan: Plan) -> str:
    servers = [kind(plan.peers) for kind in SERVERS if kind.name in plan.servers]
    if len({server.versions_of(LIBRARIES) for server in servers}) > 1:
        raise InvalidRun(f"the servers need the same versions of {', '.join(LIBRARIES)}")
    chosen = {name: pair for name, pair in WORKLOADS.items() if name in plan.workloads}
    fitted, results = {}, {}
    for model, _ in chosen.values():
        if model not in fitted:
            (folder := plan.scratch / model).mkdir()
            fitted[model] = FITTERS[model](folder)
    with ExitStack() as stack:
        running = [stack.enter_context(x.holding(fitted).start(plan.scratch)) for x in servers]
        for name, (model, callers) in chosen.items():
            contestants: dict[str, Contestant] = {
                server.name: checked(server, name, fitted[model])
                for server in running
                if callers > 1 or server.name not in _BATCHING
            }
            if callers > 1:
                call = partial(fitted[model].predict, fitted[model].rows[:_LIBRARY_ROWS])
                contestants[_LIBRARY] = Loop(call, _LIBRARY_ROWS)
            results[name] = plan.take_turns(name, contestants)
    picture = plan.publish_chart("benchmarks.svg", "One-row requests a second", _panels(results))
    return picture + summary(results)


def summary(results: Mapping[str, Turns]) -> str:
    rows = []
    for name, turns in results.items():
        if Ours.name in turns and (best := hardest(turns, Ours.name, _PEERS)):
            model, callers = WORKLOADS[name]
            lead = ratio(turns[Ours.name], turns[best])
            rates = [report.rate(turns[Ours.name]), report.rate(turns[best])]
            verdict = [report.lead(lead), report.verdict(lead, _TARGETS[callers])]
            library = report.rate(turns[_LIBRARY]) if _LIBRARY in turns else ""
            rows.append([model, str(callers), *rates, *verdict, library])
    main = report.table(
        "Tabular models against MLServer",
        "One-row requests a second. The last column is rows a second with no server.",
        [
            *("model", "callers", "ours, default settings", "MLServer at its best"),
            *("ratio", "target", f"the library on {_LIBRARY_ROWS} rows"),
        ],
        rows,
    )
    return f"{main}\n\n{report.every_server(results, 'Tabular models: every setup')}"


def _panels(results: Mapping[str, Turns]) -> dict[str, list[chart.Bar]]:
    panels = {}
    for name, turns in results.items():
        model, callers = WORKLOADS[name]
        labels = {Ours.name: "Tensorgate, defaults", Plain.name: "MLServer, no batching"}
        bars = [chart.Bar(label, typical(turns[x])) for x, label in labels.items() if x in turns]
        if Ours.name in turns and (best := hardest(turns, Ours.name, _PEERS)):
            bars.append(chart.Bar("MLServer at its best", typical(turns[best])))
        panels[f"{model}, {callers} caller{'s' * (callers > 1)}"] = bars
    return panels
