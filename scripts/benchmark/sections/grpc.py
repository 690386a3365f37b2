"""KServe v2 over gRPC: Tensorgate against MLServer, Triton and a bare server."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack

from scripts.benchmark import report
from scripts.benchmark.rounds import Turns, hardest, ratio
from scripts.benchmark.sections import Plan
from scripts.benchmark.sections.comparisons import Results
from scripts.benchmark.servers.grpc_floor import GrpcFloor
from scripts.benchmark.servers.mlserver import MLServer
from scripts.benchmark.servers.tensorgate import Tensorgate, TwoWorkers
from scripts.benchmark.servers.triton import Triton, Tuned, TwoInstances, TwoTuned
from scripts.benchmark.workloads import GRPC_WORKLOADS

SERVERS = (MLServer, GrpcFloor, Tensorgate, Tuned, Triton, TwoInstances, TwoWorkers, TwoTuned)
# For each of our setups, the columns of its table. The best server of a column counts.
_COLUMNS = {
    "tensorgate": {
        "MLServer": ("mlserver",),
        "Triton": ("triton", "triton-tuned"),
        "the floor": ("floor",),
    },
    "tensorgate-2": {"Triton with two instances": ("triton-2", "triton-2-tuned")},
}


def run(plan: Plan) -> str:
    from scripts.benchmark.grpc_calls import UnderGrpcLoad

    results = {}
    with ExitStack() as stack:
        running = [
            stack.enter_context(kind(plan.peers, serves_grpc=True).start(plan.scratch))
            for kind in SERVERS
            if kind.name in plan.servers
        ]
        for name, workload in GRPC_WORKLOADS.items():
            if name in plan.workloads:
                contestants = {server.name: UnderGrpcLoad(server, workload) for server in running}
                results[name] = plan.take_turns(f"gRPC {name}", contestants)
    return summary(results)


def summary(results: Results) -> str:
    tables = [
        report.table(
            f"gRPC: `{ours}`",
            "Calls a second, and their ratio to each other server's.",
            ["workload", "ours", *(f"over {label}" for label in columns)],
            [
                [workload, *_cells(turns, ours, columns)]
                for workload, turns in results.items()
                if ours in turns
            ],
        )
        for ours, columns in _COLUMNS.items()
    ]
    return "\n\n".join([*tables, report.every_server(results, "gRPC: every server")])


def _cells(turns: Turns, ours: str, columns: Mapping[str, Sequence[str]]) -> Iterator[str]:
    yield report.rate(turns[ours])
    for names in columns.values():
        best = hardest(turns, ours, names)
        yield report.lead(ratio(turns[ours], turns[best])) if best else "not run"
