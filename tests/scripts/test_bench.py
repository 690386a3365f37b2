import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import islice
from xml.etree import ElementTree

import pytest

from scripts.benchmark import __main__ as command_line
from scripts.benchmark import chart, fitted, grpc_calls, h2load, report, rounds, wrk
from scripts.benchmark.errors import InvalidRun
from scripts.benchmark.rounds import Turn, UnderLoad
from scripts.benchmark.sections import (
    Plan,
    comparisons,
    embeddings,
    forms,
    grpc,
    memory,
    minilm,
    resnet,
    start_up,
    tabular,
)
from scripts.benchmark.servers.floor import Floor
from scripts.benchmark.servers.grpc_floor import GrpcFloor
from scripts.benchmark.servers.tabular import Ours
from scripts.benchmark.servers.tensorgate import AllModels, AsTriton
from scripts.benchmark.usage import ProcessTree
from scripts.benchmark.workloads import GRPC_WORKLOADS, WORKLOADS
from tests.support import ROOT

needs_wrk = pytest.mark.skipif(not shutil.which("wrk"), reason="wrk is not on PATH")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
SMALL = WORKLOADS["small"]


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("bench")
    with AllModels(scratch, serves_grpc=True).start(scratch) as server:
        yield server


def turns_at(*rates, p99_ms=2, cpu_us=100):
    return [Turn(rate, 1, p99_ms, cpu_us, 50) for rate in rates]


@pytest.mark.heavy
@needs_wrk
def test_a_chosen_part_runs_from_the_command_line():
    options = "--sections one-worker start-up --servers floor --workloads small --rounds=1"
    command = [sys.executable, "-m", "scripts.benchmark", *options.split()]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as bench:
        try:
            tables = bench.communicate(timeout=90)[0]
        finally:
            bench.terminate()  # Unlike a kill, this lets it stop its server.
    assert bench.returncode == 0
    rate, cost, start = re.findall(r"^\| floor .*", tables, re.MULTILINE)
    figures = re.findall(r"\d[\d,.]*", rate.replace("±0%", "") + cost + start)
    assert len(figures) == 7
    assert all(float(figure.replace(",", "")) > 0 for figure in figures)


def test_a_baseline_runs_on_its_own_interpreter_in_the_turn_after_ours(tmp_path):
    options = command_line.parse(["--baseline", "/other/python"])
    assert options.sections == ["baseline"]
    setups = Plan(1, 1, (), (), tmp_path, tmp_path, options.baseline).setups
    assert "tensorgate-2 baseline-2" in " ".join(setups)
    ours, theirs = (setups[x].prepare(tmp_path / x, 1, 2) for x in ("tensorgate-2", "baseline-2"))
    assert (ours[0], theirs[0], theirs[-1]) == (sys.executable, "/other/python", "--workers=2")


def test_every_workload_and_form_gets_the_right_reply(ours):
    twins = [replace(each, form=form) for each in forms.SUBJECTS.values() for form in forms.FORMS]
    for workload in (*WORKLOADS.values(), *twins):
        UnderLoad(ours, workload).check()


@pytest.mark.heavy
@pytest.mark.parametrize("kind", [Floor, AsTriton])
def test_the_other_servers_that_need_no_install(kind, tmp_path):
    with kind(tmp_path).start(tmp_path) as server:
        for workload in WORKLOADS.values():
            UnderLoad(server, workload).check()


@pytest.mark.parametrize("workload", forms.SUBJECTS.values(), ids=forms.SUBJECTS)
def test_the_forms_carry_the_same_text_in_the_same_nesting(workload):
    rows, twin, columns = (replace(workload, form=form).request[0] for form in forms.FORMS)
    data = twin.partition(b'"data":')[2].removesuffix(b"}]}")
    assert (rows, columns) == (b'{"instances":%b}' % data, b'{"inputs":%b}' % data)


@pytest.mark.parametrize("form", ["v2-flat", "v2-binary", "tf-rows", "tf-columns"])
def test_a_wrong_reply_invalidates_the_run(ours, form):
    workload = replace(SMALL, form=form, expected=SMALL.expected * 1.001)
    with pytest.raises(InvalidRun, match=f"tensorgate on small as {form}: wrong reply"):
        UnderLoad(ours, workload).warm_up()


def test_wrong_text_invalidates_the_run(ours):
    strings = WORKLOADS["strings"]
    with pytest.raises(InvalidRun, match="wrong reply"):
        UnderLoad(ours, replace(strings, expected=strings.expected[:, ::-1])).check()


def echoed(**changes):
    (tensor,) = json.loads(SMALL.request[0])["inputs"]
    return json.dumps({"outputs": [{**tensor, "name": "y", **changes}]}).encode()


@pytest.mark.parametrize("changes", [{"data": []}, {"shape": [4, 1]}, {"datatype": "FP64"}])
def test_a_misshapen_reply_invalidates_the_run(changes):
    SMALL.check(200, {}, echoed())
    with pytest.raises(InvalidRun):
        SMALL.check(200, {}, echoed(**changes))


@pytest.mark.heavy
@needs_wrk
def test_error_replies_during_timing_invalidate_the_run(ours):
    with pytest.raises(InvalidRun, match=r"errors during timing: .'status'"):
        wrk.run(ours.port, replace(SMALL, model="absent"), seconds=1)


def test_grpc_replies_are_checked(ours, tmp_path):
    with GrpcFloor(tmp_path).start(tmp_path) as floor:
        for workload in GRPC_WORKLOADS.values():
            grpc_calls.UnderGrpcLoad(ours, workload).check()
            grpc_calls.UnderGrpcLoad(floor, workload).check()
    with pytest.raises(InvalidRun, match="wrong reply"):
        grpc_calls.UnderGrpcLoad(ours, replace(SMALL, expected=SMALL.expected * 2)).check()


@pytest.mark.heavy
@pytest.mark.skipif(not shutil.which("h2load"), reason="h2load is not on PATH")
def test_failed_grpc_calls_during_timing_invalidate_the_run(ours):
    assert grpc_calls.UnderGrpcLoad(ours, SMALL).load(seconds=1).requests > 0
    url = f"http://127.0.0.1:{ours.grpc_port}/inference.GRPCInferenceService/ModelInfer"
    with pytest.raises(InvalidRun, match="calls failed during timing"):
        h2load.run(url, grpc_calls.request(replace(SMALL, model="absent")), 40, 2, seconds=1)


def test_a_grpc_column_takes_its_best_server():
    rates = {"tensorgate": 300, "mlserver": 100, "triton": 400, "triton-tuned": 600}
    summary = grpc.summary({"small": {name: turns_at(rate) for name, rate in rates.items()}})
    assert "| small | 300 (p99 2.0 ms) | 3.00x | **0.50x, slower** | not run |" in summary


def test_sentences_are_the_same_for_each_server_and_never_repeat():
    ours, theirs = (list(islice(embeddings.sentences("text-32"), 3000)) for _ in range(2))
    assert ours == theirs
    assert len(set(ours)) == len(ours)
    assert {len(text.split()) for text in ours} == set(range(4, 121))


@pytest.mark.parametrize("vectors", [[[0.101] * 384], [[0.1] * 383], []])
def test_servers_must_agree_on_a_vector(vectors):
    def reply(vectors):
        return json.dumps({"data": [{"embedding": vector} for vector in vectors]}).encode()

    known = {}
    embeddings.check(["a cat"], reply([[0.1] * 384]), known)
    with pytest.raises(InvalidRun):
        embeddings.check(["a cat"], reply(vectors), known)


_SPENDER = """
import sys, time
len(b"x" * 100_000_000)
while time.process_time() < 0.3: pass
print(flush=True)
sys.stdin.read()
"""
_PARENT = "import subprocess, sys; subprocess.run(sys.argv[1:], start_new_session=True)"


@needs_linux
def test_usage_covers_a_child_in_a_session_of_its_own():
    command = [sys.executable, "-c", _PARENT, sys.executable, "-c", _SPENDER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        tree = ProcessTree(parent.pid)
        assert tree.cpu_s() >= 0.28
        assert tree.pss_mb() <= tree.rss_mb() < 100 < tree.peak_mb()
        tree.reset_peak()
        assert tree.peak_mb() < 100


@pytest.mark.heavy
@needs_linux
def test_a_requests_memory_is_its_own_and_not_the_servers(tmp_path):
    workload = memory.resized(WORKLOADS["image-binary"], 1, 1_000_000)
    assert 3.5 < memory.growth(Plan(1, 1, (), (), tmp_path, tmp_path), workload) < 40


def test_the_order_of_turns_goes_there_and_back():
    taken = []

    class Named(str):
        def warm_up(self):
            taken.append(self.upper())

        def take_turn(self, seconds):
            taken.append(self)
            return turns_at(len(taken))[0]

    turns = rounds.take_turns("test", {name: Named(name) for name in "abc"}, rounds=3, seconds=1)
    assert "".join(taken) == "ABCabccbaabc"
    assert turns["a"] == turns_at(4, 9, 10)


def test_a_ratio_pairs_the_rounds_and_takes_the_hardest_peer():
    turns = {
        "tensorgate": turns_at(190, 600, 570, p99_ms=3),
        "triton": turns_at(100, 200, 300, p99_ms=6),  # The ratio of the medians would be 2.85.
        "mlserver": turns_at(10, 10, 5000, p99_ms=2),
        "triton-tuned": turns_at(200, 610, 580),
        "floor": turns_at(9000, 9000, 9000, p99_ms=1),
    }
    table = comparisons.ratios(
        comparisons.COMPARISONS["one-worker"], {"small": turns, "strings": turns}
    )
    untuned = "570 (p99 3.0 ms) | triton: 200 (p99 6.0 ms) | 1.90x"
    tuned = "triton-tuned: 580 (p99 2.0 ms) | **0.98x, slower**"
    assert table.splitlines()[-2:] == [
        f"| small | {untuned} | 1.6x, met | {tuned} |",
        f"| strings | {untuned} | **2x, missed** | {tuned} |",
    ]


def test_a_narrow_loss_does_not_look_like_a_tie():
    assert (report.lead(0.999), report.lead(1.15)) == ("**0.99x, slower**", "1.15x")


def test_mlserver_counts_at_its_best_in_each_cell():
    def cell(plain, batched):
        rates = {"tensorgate": 900, "mlserver": plain, "mlserver-batched": batched}
        return {name: turns_at(rate) for name, rate in rates.items()}

    summary = tabular.summary({"forest-1": cell(600, 100), "forest-32": cell(100, 600)})
    figures = "900 (p99 2.0 ms) | 600 (p99 2.0 ms) | 1.50x"
    assert f"| forest | 1 | {figures} | 1.2x, met |" in summary
    assert f"| forest | 32 | {figures} | **2x, missed** |" in summary


@pytest.mark.heavy
@needs_linux
@pytest.mark.parametrize("model", ["pipeline", "lightgbm"])
def test_every_row_is_checked_against_the_library(model, tmp_path):
    right = fitted.FITTERS[model](tmp_path)
    mixed_up = replace(right, predict=lambda rows: right.predict(rows)[::-1])
    with Ours(tmp_path).holding({model: right}).start(tmp_path) as server:
        tabular.checked(server, f"{model}-32", right).warm_up()
        with pytest.raises(InvalidRun, match=f"tensorgate on {model}-32: wrong reply"):
            tabular.checked(server, f"{model}-32", mixed_up).warm_up()


@pytest.mark.parametrize("wrong", [(["dog", "cat"], [0.6, 0.3]), (["cat", "dog"], [0.6, 0.31])])
def test_a_photos_classes_must_be_the_loops(wrong):
    outputs = [{"name": "labels", "data": ["cat", "dog"]}, {"name": "scores", "data": [0.6, 0.3]}]
    reply = json.dumps({"outputs": outputs}).encode()
    resnet.check(reply, (["cat", "dog"], [0.6, 0.3]))
    with pytest.raises(InvalidRun, match="wrong reply"):
        resnet.check(reply, wrong)


def test_start_up_is_compared_with_the_baseline():
    starts = {"tensorgate": [start_up.Start(0.5, 80, 60)], "baseline": [start_up.Start(1, 40, 60)]}
    cells = "0.50 (0.50x the baseline) | 80 (2.00x the baseline) | 60 (1.00x the baseline)"
    assert f"| tensorgate | {cells} |" in start_up.summary(starts)


def test_a_slower_form_costs_more():
    turns = {
        "v2-nested": turns_at(100),
        "tf-rows": turns_at(50, cpu_us=300),
        "tf-columns": turns_at(80),
    }
    assert forms.costs(turns)[-2:] == ["2.00x, 1.25x", "3.00x, 1.00x"]


def test_batching_is_compared_with_the_best_loop():
    rates = {
        "unbatched": 300,
        "unbatched-x2": 1,
        "batched-8-x2": 1,
        "batched-8": 400,
        "batched-16": 450,
    }
    rates |= {"loop-1": 390, "loop-8": 550, "loop-16": 600, "loop-32": 580}
    summary = minilm.summary({name: turns_at(rate) for name, rate in rates.items()})
    assert "`batched-16` against `unbatched`: 1.50x" in summary
    assert "`batched-16` against `loop-16`: 0.75x" in summary


@pytest.mark.parametrize("block", command_line.blocks_of(command_line.parse([]).sections))
def test_publishing_replaces_one_block_and_nothing_else(tmp_path, block):
    page = tmp_path / "benchmarks.md"
    shutil.copy(ROOT / "docs/benchmarks.md", page)
    marks = re.findall("<!--.*-->", page.read_text("utf-8"))
    before, after = report.around_results(page, block)
    report.rewrite(page, block, "older")
    report.rewrite(page, block, "newer")
    assert page.read_text("utf-8") == f"{before}newer{after}"
    assert re.findall("<!--.*-->", before + after) == marks


@needs_linux
def test_the_chart_draws_bars_to_scale():
    panels = {"small": [chart.Bar("Tensorgate", 4000), chart.Bar("Triton", 1000)]}
    picture = ElementTree.fromstring(chart.draw("Rates", panels))
    long, short = (float(bar.get("width")) for bar in picture.iterfind(".//{*}rect"))
    assert long == 4 * short
    labels = [label.text for label in picture.iterfind(".//{*}text")]
    assert labels[0] == f"Rates, on {report.machine()}"
    assert labels[-5:] == ["small", "Tensorgate", "4,000", "Triton", "1,000"]


def test_a_page_without_the_marks_is_left_alone(tmp_path):
    (page := tmp_path / "page.md").write_text("# Page")
    with pytest.raises(InvalidRun, match="must hold"):
        report.rewrite(page, "grpc", "results")
    assert page.read_text() == "# Page"


def test_part_of_a_run_is_not_published(capsys):
    with pytest.raises(SystemExit):
        command_line.parse(["--write-docs", "--workloads", "small"])
    assert "cannot go with --workloads" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        command_line.parse(["--write-docs", "--sections", "one-worker", "grpc"])
    assert "add the sections two-workers" in capsys.readouterr().err
