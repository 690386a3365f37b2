"""Copies for a shadow version: what they compare, and that no caller notices them."""

import json
import subprocess
import sys

import pytest

from tests.api.rollout.support import POLL, configure, version_for, wait_for_copies
from tests.gates import (
    HOLD_AGAIN,
    RAISE,
    REFUSE,
    Gate,
    metric,
    outputs,
    predict_later,
    tensor,
    wait_for_queue,
)
from tests.runtimes.triton.composed import generate, write_python
from tests.runtimes.triton.test_sequences import DIGITS, PATIENT, START, THREAD
from tests.support import Server, eventually, write_model

SHADOW = "shadow = 2\n"
MOST_UNDER_WAY = 64
FLOATS = """
class Floats(Model):
    inputs = [TensorSpec("x", "FP64", [-1])]
    outputs = [TensorSpec("y", "FP64", [-1])]

    def predict(self, inputs, context):
        error = context.parameters.pop("error", 0)
        inputs["x"] += 1  # The shadow must get what the caller sent.
        if self.path.name == "2":
            assert error >= 0, "the shadow broke"
            return {"y": inputs["x"] * (1 + error)}
        return {"y": inputs["x"]}
"""
COUNTS = """
class Counts(Model):
    inputs = [TensorSpec("x", "INT64", [2])]
    outputs = [TensorSpec("y", "INT64", [1])]

    def predict(self, inputs):
        for number in range(inputs["x"][int(self.path.name) - 1]):
            yield {"y": [number]}
"""
WIDER = """
class Wider(Model):
    inputs = [TensorSpec("x", "INT64", [-1])]

    def load(self):
        self.outputs = [TensorSpec(x, "INT64", [-1]) for x in "yz"[: int(self.path.name)]]

    def predict(self, inputs):
        inputs["x"] += 1
        return {spec.name: inputs["x"] for spec in self.outputs}
"""
HELD = """
class Held(Model):
    inputs = [TensorSpec("x", "INT64", None)]
    outputs = [TensorSpec("y", "INT64", None)]

    def predict(self, inputs):
        while self.path.name == "2" and (self.path.parents[2] / "hold-shadow").exists():
            time.sleep(0.005)
        return {"y": inputs["x"].ravel()[:1]}
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    repository = tmp_path_factory.mktemp("shadow") / "models"
    sources = {
        "floats": FLOATS,
        "counts": COUNTS,
        "wider": WIDER,
        "held": HELD,
        "large": HELD,
        "stuck": HELD,
    }
    for name, source in sources.items():
        for version in (1, 2):
            write_model(repository, name, source, version, SHADOW)
    (repository / "stuck/model.toml").write_text(SHADOW + "timeout_s = 0.5")
    gates = {name: Gate(repository, name) for name in ("same", "busy", "demoted", "unloadable")}
    for gate in gates.values():
        gate.write(1)
        gate.write(2, SHADOW, factor=2 if gate.name == "demoted" else 1)
    configure(gates["demoted"], "")
    (repository / "unloadable/2/model.py").write_text("raise RuntimeError('no weights')")
    write_python(repository, "digits", DIGITS, PATIENT, SHADOW + THREAD)
    (repository / "digits/2").symlink_to("1")
    flags = POLL, "--max-held-size=8MiB", "--stuck-timeout-s=0.1", "--max-body-size=4MiB"
    with Server(repository.parent, repository, *flags) as server:
        yield server, gates


@pytest.fixture
def shadow_is_held(site):
    (marker := site[1]["same"].repository.with_name("hold-shadow")).touch()
    yield marker
    marker.unlink(missing_ok=True)


def test_answers_are_compared_by_compares_rules(server):
    def send(error, size=1):
        x = {"name": "x", "datatype": "FP64", "shape": [size], "data": [1] * size}
        reply = server.infer("floats", inputs=[x], parameters={"error": error}, id="a")
        assert (outputs(reply)["y"], reply.headers["X-Model-Version"]) == ([2] * size, "1")
        return reply.headers["X-Request-ID"]

    send(0), send(0.00005), send(0, size=20_000)
    wait_for_copies(server, "floats", same=3)
    differing, _, failing = send(0.0002), send(0.0002, size=20_000), send(-1)
    wait_for_copies(server, "floats", same=3, different=2, failed=1)
    server.wait_for_log(f"version 2, differs in output 'y' request_id=\"{differing}\"")
    server.wait_for_log(f'version 2, failed: .*the shadow broke.* request_id="{failing}"')
    for role in ("served", "shadow"):
        assert metric(server, "shadow_model_seconds_count", model="floats", role=role) == 5
    assert metric(server, "requests_total", model="floats") == 6
    assert metric(server, "model_seconds_count", model="floats") == 6


def test_the_shadow_reads_the_request_by_its_own_signature(server):
    x = {"name": "x", "datatype": "INT64", "shape": [1], "parameters": {"binary_data_size": 8}}
    head = json.dumps({"inputs": [x], "outputs": [{"name": "y"}]}).encode()
    headers = {"Inference-Header-Content-Length": str(len(head))}
    reply = server.http.post("/v2/models/wider/infer", content=head + bytes(8), headers=headers)
    assert outputs(reply) == {"y": [1]}
    wait_for_copies(server, "wider", same=1)
    assert server.predict("wider", instances=[1]).json() == {"predictions": [2]}
    wait_for_copies(server, "wider", same=1, different=1)
    server.wait_for_log("version 1 takes 'x' INT64 and gives 'y'; version 2 .* gives 'y', 'z'")


@pytest.mark.heavy
def test_a_shadow_with_its_columns_in_another_order_differs_for_rows_by_position(repository, serve):
    import joblib
    import pandas as pd
    from sklearn.linear_model import LinearRegression

    frame = pd.DataFrame({"a": [0.0, 1.0, 0.0], "b": [0.0, 0.0, 1.0]})
    for version, columns in ((1, ["a", "b"]), (2, ["b", "a"])):
        (folder := repository / "m" / str(version)).mkdir(parents=True)
        joblib.dump(LinearRegression().fit(frame[columns], frame.a), folder / "model.joblib")
    (repository / "m/model.toml").write_text(SHADOW)
    server = serve(repository)
    server.predict("m", instances=[{"a": 1, "b": 9}])
    wait_for_copies(server, "m", same=1)
    server.predict("m", instances=[[1, 9]])
    wait_for_copies(server, "m", same=1, different=1)
    assert "a request may fit one of its versions and not another" in server.log


def test_check_blames_only_the_version_that_does_not_load(repository):
    write_model(repository, "m", "raise RuntimeError('no weights')", 1)
    write_model(repository, "m", FLOATS, 2, SHADOW)
    command = [sys.executable, "-m", "tensorgate", "check", repository]
    report = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    assert "no weights" in report
    assert "/versions/2" in report
    assert "1 fault" in report


def test_only_plain_requests_that_the_model_judged_are_copied(server):
    assert server.predict("same/versions/1", inputs={"x": [1]}).status_code == 200
    assert server.predict("same/versions/2", inputs={"x": [1]}).headers["X-Model-Version"] == "2"
    assert server.predict("same", inputs={"unknown": [1]}).status_code == 400
    assert server.predict("same", inputs={"x": [REFUSE]}).status_code == 400
    assert server.predict("same", inputs={"x": [RAISE]}).status_code == 500
    wait_for_copies(server, "same", same=1, failed=1)


def test_a_stream_is_compared_response_by_response(server):
    for counts in ([3, 3], [0, 0], [3, 2], [2, 10**9]):
        reply = server.http.post("/v2/models/counts/generate_stream", json={"x": counts})
        assert (reply.text.count("data: "), reply.headers["X-Model-Version"]) == (counts[0], "1")
    wait_for_copies(server, "counts", same=2, different=2)


def test_a_slow_shadow_delays_nobody_and_its_copies_are_dropped(server, shadow_is_held):
    for _ in range(MOST_UNDER_WAY + 5):
        assert version_for(server.http, "held") == 1
    wait_for_copies(server, "held", dropped=5)
    assert metric(server, "queue_depth", model="held") == 0
    shadow_is_held.unlink()
    wait_for_copies(server, "held", dropped=5, same=MOST_UNDER_WAY)


def test_copies_hold_a_bounded_number_of_bytes_of_their_own(server, shadow_is_held):
    def send():
        assert server.infer("large", inputs=[tensor("x", [1] * 50_000)]).status_code == 200

    for _ in range(30):  # 400 KB each, so together past the callers' budget.
        send()
    shadow_is_held.unlink()
    wait_for_copies(server, "large", same=2, dropped=28)
    send()
    wait_for_copies(server, "large", same=3, dropped=28)


def test_a_stuck_shadow_leaves_the_server_live_and_ready(server, shadow_is_held):
    version_for(server.http, "stuck")
    eventually(lambda: server.http.get("/v2/models/stuck/versions/2/ready").is_error)
    for path in ("health/live", "health/ready", "models/stuck/ready"):
        assert server.http.get(f"/v2/{path}").status_code == 200
    assert version_for(server.http, "stuck") == 1
    wait_for_copies(server, "stuck", failed=1, dropped=1)


def test_copies_are_dropped_while_callers_wait(site):
    server, gate = site[0], site[1]["busy"]
    with gate.marker("hold-again"):
        with gate.held(server) as (first,):
            waited = predict_later(server, "busy", [5])
            wait_for_queue(server, "busy", 1)
            blocking = predict_later(server, "busy", [HOLD_AGAIN])
            wait_for_queue(server, "busy", 2)
            last = predict_later(server, "busy", [6])
            for _ in range(30):  # Each scrape takes time, so that `waited` waits for over 10 ms.
                wait_for_queue(server, "busy", 3)
        assert [x.reply().status_code for x in (first, waited)] == [200, 200]
        assert metric(server, "shadow_requests_total", model="busy", result="dropped") >= 1
    assert [x.reply().status_code for x in (blocking, last)] == [200, 200]


def test_a_shadow_that_did_not_load_is_counted_as_dropped(server):
    assert version_for(server.http, "unloadable") == 1
    wait_for_copies(server, "unloadable", dropped=1)


def test_sequences_are_not_copied(server):
    assert generate(server, "digits", 1, sequence_id=1, **START).json()["model_version"] == "1"
    wait_for_copies(server, "digits", dropped=1)
    server.wait_for_log("'digits' runs sequences, which no shadow gets")


def test_the_serving_version_answers_until_another_can(site):
    server, gate = site[0], site[1]["demoted"]
    gate.forget()
    with gate.marker("hold-load"):
        configure(gate, SHADOW)
        eventually(lambda: gate.events("loading"))
        assert version_for(server.http, "demoted") == 2
    eventually(lambda: version_for(server.http, "demoted") == 1)
    wait_for_copies(server, "demoted", different=1)
