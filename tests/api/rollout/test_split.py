"""The traffic split, and telling versions apart."""

import json
import re
import shutil
import subprocess
import sys
from collections import Counter

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.http as triton_http
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc.service_pb2 import ModelInferRequest

import tensorgate
from tensorgate.api.rollout.split import draw
from tests.api.rollout.support import KEYS, LABELS, POLL, canary_users, configure, version_for
from tests.gates import RAISE, SEGFAULT, Gate, metric, outputs, served, statuses, tensor, traffic
from tests.grpc.support import INFER
from tests.runtimes.triton.composed import generate, write_ensemble, write_python, y_from
from tests.runtimes.triton.test_sequences import DIGITS, END, PATIENT, START, THREAD
from tests.support import Server, eventually, write_model
from tests.test_docs import blocks

HALVES = LABELS + "traffic = { stable = 50, canary = 50 }"
CALLER = """
class Caller(Model):
    inputs = [TensorSpec("x", "INT64", None)]
    outputs = [TensorSpec("y", "INT64", None)]

    def predict(self, inputs, context):
        return {"y": context.infer("halves", inputs, version=context.parameters.get("of"))["y"]}
"""


def winner(shares, key):
    return min(shares, key=lambda version: draw("m", version, shares[version], key))


def test_keys_are_divided_by_share():
    shares = {1: 70, 2: 25, 3: 5, 4: 0}
    counts = Counter(winner(shares, b"%d" % number) for number in range(20_000))
    assert {x: count / 200 for x, count in counts.items()} == pytest.approx(
        {1: 70, 2: 25, 3: 5}, abs=1
    )


@given(st.binary(), st.lists(st.integers(0, 100), min_size=2, max_size=2).map(sorted))
def test_raising_a_share_only_moves_keys_towards_it(key, shares):
    before, after = (winner({1: (100 - x) * 0.7, 2: (100 - x) * 0.3, 3: x}, key) for x in shares)
    assert after in (before, 3)


def test_keys_keep_their_versions_from_release_to_release():
    assert [winner({1: 50, 2: 50}, b"%d" % number) for number in range(12)] == [
        2,
        1,
        1,
        2,
        2,
        2,
        1,
        2,
        1,
        2,
        2,
        1,
    ]


def two_versions(repository, name, config):
    gate = Gate(repository, name)
    gate.write(1)
    gate.write(2, config)
    return gate


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    repository = tmp_path_factory.mktemp("split") / "models"
    gates = {x: two_versions(repository, x, HALVES) for x in ("halves", "edited", "counted")}
    gates["price"] = Gate(repository, "price")
    gates["price"].write()
    write_model(repository, "caller", CALLER, config='execution = "process"')
    flags = POLL, "--workers=2", "--grpc-port=0", "--access-log", "--log-format=json"
    with Server(repository.parent, repository, *flags) as server:
        yield server, gates


def grpc_call(server, model, *metadata, version=""):
    request = ModelInferRequest(model_name=model, model_version=version)
    request.inputs.add(name="x", datatype="INT64", shape=[1]).contents.int64_contents.append(1)
    with grpc.insecure_channel(server.grpc_address) as channel:
        _, call = channel.unary_unary(INFER).with_call(
            request.SerializeToString(), metadata=metadata
        )
    return dict(call.trailing_metadata())


def test_requests_with_no_key_reach_both_versions(server):
    assert {version_for(server.http, "halves") for _ in range(60)} == {1, 2}


def test_a_key_keeps_its_version_in_every_worker_transport_and_nested_call(server):
    users = canary_users(server, "halves")
    assert 15 < len(users) < 45
    assert canary_users(server, "halves") == users  # The first worker still has `server.http`.
    for key in KEYS[:12]:
        version, headers = 2 if key in users else 1, {"X-Routing-Key": key}
        assert version_for(server.http, "halves", key) == version
        for model in ("halves", "caller"):
            body = {"inputs": [tensor("x", [1])]}
            reply = server.http.post(f"/v2/models/{model}/infer", json=body, headers=headers)
            assert outputs(reply)["y"] == [version]
        trailers = grpc_call(server, "halves", ("x-routing-key", key))
        assert trailers["x-model-version"] == str(version)


@pytest.mark.parametrize(("choice", "version"), [("stable", 1), ("canary", 2), ("1", 1), (2, 2)])
def test_a_caller_can_name_a_label_or_a_version(server, choice, version):
    for module, address in ((triton_http, server.url[7:]), (triton, server.grpc_address)):
        with module.InferenceServerClient(address) as client:
            x = module.InferInput("x", [1], "INT64").set_data_from_numpy(np.int64([1]))
            assert client.is_model_ready("halves", str(choice))
            options = {"as_json": True} if module is triton else {}
            metadata = client.get_model_metadata("halves", str(choice), **options)
            rows = client.get_inference_statistics("halves", str(choice), **options)["model_stats"]
            assert metadata["versions"] == [row["version"] for row in rows] == [str(version)]
            for _ in range(8):
                assert client.infer("halves", [x], str(choice)).as_numpy("y") == [version]
    for _ in range(8):
        reply = server.infer("caller", inputs=[tensor("x", [1])], parameters={"of": choice})
        assert outputs(reply)["y"] == [version]


def test_an_unknown_label_is_named_with_the_known_ones(server):
    reply = server.infer("halves/versions/Canary", inputs=[tensor("x", [1])])
    assert reply.status_code == 404
    assert "unknown label 'Canary' (did you mean 'canary'?)" in reply.json()["error"]
    assert "X-Model-Version" not in reply.headers


def test_editing_the_split_loads_nothing_and_a_bad_one_changes_nothing(site):
    server, gate = site[0], site[1]["edited"]
    gate.forget()
    with traffic(server, "edited"):
        half = canary_users(server, "edited")
        configure(gate, "traffic = { 2 = 80, 1 = 20 }")
        eventually(lambda: all(canary_users(server, "edited") > half for _ in range(3)))
        most = canary_users(server, "edited")
        configure(gate, "traffic = { 2 = 10, 1 = 80 }")
        fix = "add up to 90, not 100; for example, set '1' to 90"
        eventually(lambda: fix in statuses(server, "edited")[1][1])
        assert fix in server.log
        assert canary_users(server, "edited") == most
        configure(gate, "traffic = { 7 = 90, 2 = 10 }")
        server.wait_for_log("stays as it was: 80% to version 2, 20% to version 1")
        assert canary_users(server, "edited") == most
    assert gate.events("loading") == gate.events("unload") == []


def test_compare_sends_each_request_to_the_same_version_twice(server, tmp_path):
    body = {"inputs": [tensor("x", [1])], "outputs": [{"name": "y"}]}
    line = json.dumps({"path": "/v2/models/halves/infer", "body": body})
    (file := tmp_path / "requests.jsonl").write_text(f"{line}\n" * 20)
    urls = server.url, f"grpc://{server.grpc_address}"
    command = [sys.executable, "-m", "tensorgate", "compare", *urls, file]
    assert subprocess.run(command, timeout=60).returncode == 0


def test_versions_are_told_apart_in_failures_too(server):
    def send(version, x):
        path, headers = f"/v1/models/counted/versions/{version}:predict", {"X-Request-ID": f"t{x}"}
        return server.http.post(path, json={"inputs": {"x": [x]}}, headers=headers)

    replies = [send(1, 5), send(2, 6), send(2, RAISE)]
    assert [(x.status_code, x.headers["X-Model-Version"]) for x in replies] == [
        (200, "1"),
        (200, "2"),
        (500, "2"),
    ]
    line = json.loads(server.wait_for_log(r'\{.*"status": 500.*"request_id": "t-2".*')[0])
    assert (line["model"], line["version"]) == ("counted", 2)
    eventually(lambda: metric(server, "version_requests_total", model="counted") == 3)
    assert metric(server, "version_requests_total", model="counted", version=2, status=500) == 1
    assert metric(server, "version_request_seconds_count", model="counted", version=2) == 2
    assert 'requests_total{model="counted",protocol="tfserving",status="500"} 1' in (
        server.http.get("/metrics").text
    )


def test_timing_comes_to_a_caller_who_asks(server):
    body, path = {"inputs": {"x": [1]}}, "/v1/models/halves:predict"
    assert "Server-Timing" not in server.http.post(path, json=body).headers
    assert "server-timing" not in grpc_call(server, "halves")
    for header in (
        server.http.post(path, json=body, headers={"Server-Timing": "1"}).headers["Server-Timing"],
        grpc_call(server, "halves", ("server-timing", "1"))["server-timing"],
    ):
        times = {name: float(ms) for name, ms in re.findall(r"(\w+);dur=([\d.]+)", header)}
        assert list(times) == ["queue", "model", "codec", "total"]
        assert times.pop("total") == pytest.approx(sum(times.values()), abs=0.003)
        assert times["model"] > 0


def test_the_guide_fails_no_request(site):
    server, gate = site[0], site[1]["price"]
    pin, shadow, tenth, whole, back = blocks("docs/rollouts.md", "toml")

    def shown(index):
        command = blocks("docs/rollouts.md", "sh")[index]
        command = command.replace("localhost:8000", f"--noproxy '*' {server.url}")
        return subprocess.run(
            command, shell=True, capture_output=True, text=True, timeout=40
        ).stdout

    def wait_for_users(is_right):
        eventually(lambda: all(is_right(len(canary_users(server, "price"))) for _ in range(3)))

    with traffic(server, "price") as seen:
        configure(gate, pin)
        eventually(lambda: server.http.get("/v2/models/price/versions/stable/ready").is_success)
        gate.write(2)
        configure(gate, shadow)
        eventually(lambda: '{model="price",result="different",version="2"}' in shown(0))
        assert seen == {1}
        configure(gate, tenth)
        wait_for_users(lambda count: 0 < count < 15)
        assert {shown(1) for _ in range(4)} in ({"x-model-version: 1\n"}, {"x-model-version: 2\n"})
        configure(gate, whole)
        wait_for_users(lambda count: count == len(KEYS))
        configure(gate, back)
        wait_for_users(lambda count: count == 0)
        assert [x["factor"] for x in gate.events("loading")] == [1, 1, 2, 2]
        configure(gate, pin.replace("stable = 1 ", "stable = 2 "))
        eventually(lambda: served(server, "price") == [2])
    assert seen == {1, 2}


@pytest.fixture(scope="module")
def lone(tmp_path_factory):
    """One worker, as sequences need."""
    repository = tmp_path_factory.mktemp("lone") / "models"
    two_versions(repository, "broken", HALVES)
    (repository / "broken/2/model.py").write_text("raise RuntimeError('no weights')")
    crashing = two_versions(repository, "crashing", 'execution = "process"\n' + HALVES)
    two_slots = PATIENT + "instance_group { count: 2 kind: KIND_CPU }"
    write_python(repository, "digits", DIGITS, two_slots, THREAD + "\ntraffic = { 1 = 100, 2 = 0 }")
    shutil.copytree(repository / "digits/1", repository / "digits/2")
    write_ensemble(repository, "wrapped", ("digits", "x", "y"))
    with Server(repository.parent, repository, POLL) as server:
        yield server, crashing


def test_the_share_of_a_version_that_did_not_load_goes_to_the_others(lone):
    server, _ = lone
    assert canary_users(server, "broken") == set()
    server.wait_for_log("'broken': version 2 cannot answer, so its share goes to the others")
    assert server.log.count("'broken': version 2 cannot answer") == 1


def test_callers_leave_a_version_that_cannot_restart_and_come_back(lone):
    server, gate = lone
    users = canary_users(server, "crashing")
    with gate.marker("fail-load"):
        assert server.predict("crashing/versions/2", inputs={"x": [SEGFAULT]}).status_code == 500
        eventually(lambda: server.http.get("/v2/models/crashing/versions/2/ready").is_error)
        assert canary_users(server, "crashing") == set()
        assert server.http.get("/v2/models/crashing/ready").is_success
    eventually(lambda: server.http.get("/v2/models/crashing/versions/2/ready").is_success)
    assert canary_users(server, "crashing") == users


def test_a_sequence_stays_on_its_version(lone):
    server, gate = lone

    def version_of_a_new_one():
        return generate(server, "digits", 1, sequence_id=9, **START, **END).json()["model_version"]

    assert y_from(server, "digits", 1, sequence_id=7, **START)[0] == 1
    (gate.repository / "digits/model.toml").write_text(THREAD + "\ntraffic = { 1 = 0, 2 = 100 }")
    eventually(lambda: version_of_a_new_one() == "2")
    assert y_from(server, "wrapped", 2, sequence_id=7)[0] == 12
    reply = generate(server, "digits", 3, sequence_id=7, **END)
    assert (reply.json()["y"][0], reply.headers["X-Model-Version"]) == (123, "1")


def test_a_program_can_name_a_version_and_a_file_is_scored_by_one(repository):
    two_versions(repository, "m", LABELS + "traffic = { stable = 51, canary = 49 }")
    with tensorgate.load(repository) as models:
        assert {models.infer("m", {"x": [1]})["y"].item() for _ in range(60)} == {1, 2}
        assert {models.infer("m", {"x": [1]}, version="canary")["y"].item() for _ in KEYS} == {2}
    rows, scores = repository.with_name("rows.csv"), repository.with_name("scores.csv")
    rows.write_text("x\n" + "1\n" * 8000)
    command = [sys.executable, "-m", "tensorgate", "score", repository / "m", rows, scores]
    subprocess.run(command, check=True, timeout=60)
    assert {line.split(",")[0] for line in scores.read_text().split()} == {"y", "1"}
