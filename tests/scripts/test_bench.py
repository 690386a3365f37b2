import json
import re
import shutil
import subprocess
import sys

import pytest

from scripts.benchmark import report, wrk
from scripts.benchmark.errors import InvalidRun
from scripts.benchmark.workloads import WORKLOADS
from tests.support import ROOT

needs_wrk = pytest.mark.skipif(not shutil.which("wrk"), reason="wrk is not on PATH")
SMALL = WORKLOADS["small"]


@pytest.mark.heavy
@needs_wrk
def test_every_workload_runs_against_tensorgate():
    options = ["--servers", "tensorgate", "--rounds=1", "--seconds=1"]
    command = [sys.executable, "-m", "scripts.benchmark", *options]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as bench:
        try:
            tables = bench.communicate(timeout=90)[0]
        finally:
            bench.terminate()  # Unlike a kill, this lets it stop its server.
    assert bench.returncode == 0
    for name, workload in WORKLOADS.items():
        assert re.search(rf"^\| {name} \| {workload.connections} \| [1-9]", tables, re.MULTILINE)
    assert "| tensorgate | half_plus_two, iris, shout |" in tables


@pytest.mark.heavy
@needs_wrk
def test_error_replies_during_timing_invalidate_the_run(demo):
    with pytest.raises(InvalidRun, match=r"errors during timing: .'status'"):
        wrk.run(demo.port, SMALL, seconds=1)  # The demo has no model "echo".


def echoed(**changes):
    (tensor,) = json.loads(SMALL.request[0])["inputs"]
    return json.dumps({"outputs": [{**tensor, "name": "y", **changes}]}).encode()


@pytest.mark.parametrize(
    "changes", [{"data": [0, 0, 0, 0]}, {"data": []}, {"shape": [4, 1]}, {"datatype": "FP64"}]
)
def test_a_wrong_reply_invalidates_the_run(changes):
    SMALL.check(200, {}, echoed())
    with pytest.raises(InvalidRun):
        SMALL.check(200, {}, echoed(**changes))


def test_the_ratio_is_of_medians_and_to_the_best_peer():
    rates = {"tensorgate": [10, 300, 900], "slow": [100, 100, 5000], "fast": [200, 200, 200]}
    turns = {name: [wrk.Timing(rate, 1, 2) for rate in each] for name, each in rates.items()}
    assert report.throughput([*rates, "unable"], {SMALL: turns}).endswith(
        "| 300 (10 to 900) | 100 (100 to 5,000) | 200 (200 to 200) | n/a | 1.50x |"
    )
