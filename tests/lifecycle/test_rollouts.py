import io
import shutil

import numpy as np
import pytest

from tests.gates import (
    RAISE,
    Gate,
    factor,
    outputs,
    predict_later,
    served,
    statuses,
    traffic,
    wait_for_queue,
)
from tests.support import Server, eventually, write_model

POLL = "--poll-interval-s=0.05"
WEIGHTED = """
class Weighted(Model):
    inputs = [TensorSpec("x", "INT64", [-1])]
    outputs = [TensorSpec("y", "INT64", [-1])]

    def load(self):
        self.weights = np.load(self.path / "weights.npy")

    def predict(self, inputs):
        return {"y": inputs["x"] * self.weights[-1]}
"""
HEAVY = """
import sys
import weakref

import helper

WEIGHTS = np.ones(1000)
weakref.finalize(WEIGHTS, Path({freed!r}).touch)

class Heavy(Model):
    inputs = [TensorSpec("x", "INT64", [-1])]
    outputs = [TensorSpec("y", "INT64", [-1])]

    def load(self):
        assert {loads}

    def predict(self, inputs):
        assert inputs["x"][0] > 0
        names = [name for name in list(sys.modules) if not name.startswith("numpy.")]
        return {{"y": [sum(name.endswith(".helper") for name in names)]}}
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rollouts")
    (folder / "models").mkdir()
    with Server(folder, folder / "models", POLL) as server:
        yield server, folder / "models"


@pytest.fixture
def gate(site, tmp_path):
    gate = Gate(site[1], tmp_path.name)
    yield gate
    shutil.rmtree(site[1] / gate.name, ignore_errors=True)
    eventually(lambda: not served(site[0], gate.name))


def configure(gate, text):
    (gate.repository / gate.name).mkdir(exist_ok=True)
    (gate.repository / gate.name / "model.toml").write_text(text)


def serving(server, gate, *versions):
    eventually(lambda: served(server, gate.name) == list(versions), f"versions {versions}")


def wait_for_reason(server, gate, version, text):
    """The reason must show in both status routes and in the log."""
    eventually(lambda: text in statuses(server, gate.name).get(version, ("", ""))[1], text)
    reply = server.http.get(f"/v1/models/{gate.name}/versions/{version}").json()
    assert text in reply["model_version_status"][0]["status"]["error_message"]
    assert any(gate.name in line and text in line for line in server.log.splitlines())


@pytest.mark.parametrize("execution", ["thread", "inline", "process"])
def test_versions_come_change_and_go_under_load(server, gate, execution):
    configure(gate, f'execution = "{execution}"')
    gate.write(1)
    serving(server, gate, 1)
    with traffic(server, gate.name) as seen:
        second = gate.write(2)
        eventually(lambda: 2 in seen)
        gate.write(2, factor=20)
        eventually(lambda: 20 in seen)
        shutil.rmtree(second)
        serving(server, gate, 1)
    assert seen == {1, 2, 20}
    shutil.rmtree(gate.repository / gate.name)
    eventually(lambda: len(gate.events("unload")) == len(gate.events("loading")))
    assert predict_later(server, gate.name, [1]).reply().status_code == 404


def test_a_version_takes_no_traffic_while_it_loads(server, gate):
    gate.write(1)
    serving(server, gate, 1)
    with gate.marker("hold-load"):
        gate.write(2)
        eventually(lambda: statuses(server, gate.name).get(2) == ("LOADING", ""))
        assert factor(server, gate.name) == 1
        assert predict_later(server, f"{gate.name}/versions/2", [1]).reply().status_code == 503
    serving(server, gate, 2)


def test_a_replaced_version_answers_what_it_had_accepted_and_then_unloads(server, gate):
    gate.write(1)
    serving(server, gate, 1)
    with gate.held(server) as (running,):
        queued = predict_later(server, gate.name, [5])
        wait_for_queue(server, gate.name, 1)
        gate.write(2)
        serving(server, gate, 2)
        assert factor(server, gate.name) == 2
        assert statuses(server, gate.name)[1][0] == "UNLOADING"
        assert not gate.events("unload")
    assert [outputs(x.reply())["y"] for x in (running, queued)] == [[-1], [5]]
    eventually(lambda: statuses(server, gate.name)[1] == ("UNAVAILABLE", "unloaded"))
    assert [event["factor"] for event in gate.events("unload")] == [1]


def test_policies_and_labels_change_without_reloading(server, gate):
    configure(gate, 'versions = "all"\nlabels = { stable = 1 }')
    for version in (1, 2, 3):
        gate.write(version)
    serving(server, gate, 1, 2, 3)
    assert [factor(server, gate.name + x) for x in ("", "/versions/2")] == [3, 2]
    with traffic(server, f"{gate.name}/labels/stable", [predict_later]) as seen:
        configure(gate, "versions = { latest = 2 }\nlabels = { stable = 2 }")
        serving(server, gate, 2, 3)
        eventually(lambda: seen == {1, 2})
    configure(gate, "versions = [2, 9]")
    serving(server, gate, 2)
    wait_for_reason(server, gate, 9, "has no folder")
    assert len(gate.events("loading")) == 3


def test_warm_up_must_pass_before_traffic(server, gate):
    configure(gate, "[[warmup]]\ninputs = { x = [7] }\n[[warmup]]\nzeros = { x = [2] }")
    gate.write(1)
    serving(server, gate, 1)
    assert gate.calls() == [[7], [0, 0]]
    with traffic(server, gate.name):
        configure(gate, f"[[warmup]]\ninputs = {{ x = [{RAISE}] }}")
        wait_for_reason(server, gate, 1, "warm-up request 1")
    assert served(server, gate.name) == [1]


def test_a_half_copied_version_leaves_the_old_one_serving_until_it_is_whole(server, gate):
    gate.write(1)
    serving(server, gate, 1)
    with traffic(server, gate.name) as seen:
        (gate.repository / gate.name / "2").mkdir()
        wait_for_reason(server, gate, 2, "has no model file; it")
        weights = write_model(gate.repository, gate.name, WEIGHTED, 2) / "weights.npy"
        wait_for_reason(server, gate, 2, "FileNotFoundError")
        np.save(whole := io.BytesIO(), np.full(100, 2))
        weights.write_bytes(whole.getvalue()[:300])
        wait_for_reason(server, gate, 2, "ValueError")
        assert seen == {1}
        weights.write_bytes(whole.getvalue())
        eventually(lambda: 2 in seen)
    assert statuses(server, gate.name)[2] == ("READY", "")


def test_files_broken_in_place_and_a_broken_config_replace_nothing(server, gate):
    folder = gate.write(1)
    serving(server, gate, 1)
    with traffic(server, gate.name) as seen:
        (folder / "model.py").write_text("def (")
        wait_for_reason(server, gate, 1, "model.py:1: SyntaxError")
        (folder / "model.py").write_text("raise RuntimeError('odd \\udcff text')")
        wait_for_reason(server, gate, 1, "RuntimeError: odd")
        configure(gate, "instanses = 2")
        wait_for_reason(server, gate, 1, "instanses")
        gate.write(1, "instances = 2\n[parameters]\nmissing = nan", factor=5)
        eventually(lambda: 5 in seen)
    eventually(lambda: statuses(server, gate.name) == {1: ("READY", "")})


def test_a_kubernetes_volume_is_followed_through_its_swaps(server, gate, tmp_path):
    """The kubelet writes a new hidden folder, renames `..data` onto it, and deletes the old."""
    staged = Gate(tmp_path / "staged")
    volume = gate.repository / gate.name
    volume.mkdir()

    def publish(number):
        staged.write(factor=number).rename(volume / f"..{number}")
        (volume / "..data_tmp").symlink_to(f"..{number}")
        (volume / "..data_tmp").replace(volume / "..data")
        shutil.rmtree(volume / f"..{number - 1}", ignore_errors=True)

    publish(1)
    (volume / "model.py").symlink_to("..data/model.py")
    serving(server, gate, 1)
    with traffic(server, gate.name) as seen:
        for number in (2, 3):
            publish(number)
            eventually(lambda number=number: number in seen)


@pytest.mark.parametrize("execution", ["thread", "inline"])
def test_unloading_frees_the_model_and_its_modules(server, gate, tmp_path, execution):
    def write(version, loads=True):
        source = HEAVY.format(freed=str(tmp_path / f"freed-{version}"), loads=loads)
        staged = write_model(tmp_path, "staged", source, version)
        (staged / "helper.py").touch()
        staged.rename(gate.repository / gate.name / str(version))

    configure(gate, f'execution = "{execution}"')
    write(1)
    serving(server, gate, 1)
    assert predict_later(server, gate.name, [0]).reply().status_code == 500
    write(2, loads=False)
    wait_for_reason(server, gate, 2, "AssertionError")
    eventually((tmp_path / "freed-2").exists)
    write(3)
    eventually(lambda: statuses(server, gate.name)[1] == ("UNAVAILABLE", "unloaded"))
    eventually((tmp_path / "freed-1").exists)
    assert outputs(predict_later(server, gate.name, [1]).reply())["y"] == [1]


def test_a_repository_that_vanishes_keeps_serving_and_is_followed_again(serve, tmp_path):
    first, second = Gate(tmp_path / "a/models"), Gate(tmp_path / "b/models")
    first.write(factor=1)
    second.write(factor=2)
    (link := tmp_path / "current").symlink_to(first.repository)
    server = serve(link, POLL)
    with traffic(server) as seen:
        link.unlink()
        server.wait_for_log("cannot read the repository")
        assert served(server) == [1]
        link.symlink_to(second.repository)
        eventually(lambda: 2 in seen)
