"""What a server with many small models costs at rest, when few of them get traffic."""

import json
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from scripts.benchmark import report
from scripts.benchmark.errors import InvalidRun
from scripts.benchmark.process import ServerProcess
from scripts.benchmark.sections import Plan
from scripts.benchmark.servers.tensorgate import Tensorgate
from scripts.benchmark.usage import ProcessTree

_USED = 50
_EVICTIONS = 200
_SETTLE_S = 5
_REST_S = 20
_ON_DEMAND = ("--model-control-mode=on-demand", f"--max-loaded-models={_USED}")
_SOURCE = """\
from tensorgate import Model, TensorSpec


class Add(Model):
    inputs = [TensorSpec("x", "INT64", [-1])]
    outputs = [TensorSpec("y", "INT64", [-1])]

    def predict(self, inputs):
        return {"y": inputs["x"] + %d}
"""


class Case(NamedTuple):
    """How many models are on disk, how many are called once each, and the server's flags."""

    title: str
    on_disk: int
    called: int
    flags: tuple[str, ...] = ()


_CASES = (
    Case("on demand", _USED, _USED, _ON_DEMAND),
    Case("on demand", 5000, _USED, _ON_DEMAND),
    Case("on demand", 5000, _USED + _EVICTIONS, _ON_DEMAND),
    Case("on demand, 2 workers", 5000, _USED, (*_ON_DEMAND, "--workers=2")),
    Case("poll", 200, 1),
    Case("poll", 1000, 1),
)


class _Serving(Tensorgate):
    def __init__(self, peers: Path, case: Case) -> None:
        super().__init__(peers)
        self._case = case

    def prepare(self, repository: Path, port: int, grpc_port: int) -> list[str]:
        for number in range(self._case.on_disk):
            (folder := repository / f"m{number}" / "1").mkdir(parents=True)
            (folder / "model.py").write_text(_SOURCE % number, "utf-8")
        return self.command(port, "serve", str(repository), *self._case.flags)

    def is_ready(self, process: ServerProcess) -> bool:
        return process.answers("/v2/health/ready")


def run(plan: Plan) -> str:
    return report.table(
        "Many models",
        f"Small Python models, each called at most once, and then {_REST_S} s with no requests. "
        f"On demand, `--max-loaded-models` is {_USED}. Each row is one start.",
        [
            *("mode", "on disk", "called", "ready (s)", "median first request (ms)"),
            *("CPU at rest", "threads", "RSS (MB)", "lines of metrics"),
        ],
        [_measure(plan, case) for case in _CASES],
    )


def _measure(plan: Plan, case: Case) -> list[str]:
    with _Serving(plan.peers, case).start(plan.scratch) as server, server.blamed(case.title):
        first_s = median(_call(server, number) for number in range(case.called))
        time.sleep(_SETTLE_S)
        tree = ProcessTree(server.pid)
        before_s = tree.cpu_s()
        time.sleep(_REST_S)
        share = (tree.cpu_s() - before_s) / _REST_S
        figures = [f"{server.ready_s:.1f}", f"{first_s * 1000:.1f}", f"{share:.1%}"]
        figures += [str(tree.threads()), f"{tree.rss_mb():.0f}"]
        lines = server.request("GET", "/metrics")[2].count(b"\n")
    return [case.title, f"{case.on_disk:,}", str(case.called), *figures, f"{lines:,}"]


def _call(server: ServerProcess, number: int) -> float:
    started = time.perf_counter()
    status, _, body = server.request("POST", f"/v1/models/m{number}:predict", b'{"instances":[0]}')
    if status != 200 or json.loads(body) != {"predictions": [number]}:
        raise InvalidRun(f"model m{number} answered {status}: {body[:200]!r}")
    return time.perf_counter() - started
