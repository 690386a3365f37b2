"""`max_held_size` counts a request's body, what it decodes to, and its reply."""

import json
import socket
from http.client import HTTPResponse

import pytest

from tests.gates import Gate, metric, outputs, predict_later, wait_for_queue
from tests.http.fixtures import ECHO, PREDICT, ROWS, head
from tests.support import PATIENCE_S, Server, eventually, write_model

LIMIT = 1_000_000
ZEROS = """
class Zeros(Model):
    inputs = [TensorSpec("n", "INT64", [])]
    outputs = [TensorSpec("y", "UINT8", [-1])]

    def predict(self, inputs):
        return {"y": np.zeros(inputs["n"], np.uint8)}
"""
REGRESSOR = """
class Regressor(Model):
    inputs = [TensorSpec("inputs", "BYTES", [-1])]
    outputs = [TensorSpec("outputs", "FP32", [-1])]

    def predict(self, inputs):
        return {"outputs": [float(len(x) > 10_000) for x in inputs["inputs"]]}
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    gate = Gate(tmp_path_factory.mktemp("budget") / "models")
    gate.write()
    for name, source in (("echo", ECHO), ("zeros", ZEROS), ("regressor", REGRESSOR)):
        write_model(gate.repository, name, source)
    with Server(gate.folder, gate.repository, f"--max-held-size={LIMIT}") as server:
        yield server, gate


@pytest.fixture(autouse=True)
def nothing_stays_held(server):
    yield
    eventually(lambda: metric(server, "held_bytes") == 0, "the budget to be free")


def test_a_waiting_request_holds_its_arrays(site):
    server, gate = site
    with gate.held(server) as (held,):
        waiting = predict_later(server, "m", [1] * 50_000)  # 150 kB of JSON, and 400 kB of INT64
        wait_for_queue(server, "m", 1)
        assert 400_000 <= metric(server, "held_bytes") < 401_000
        refused = predict_later(server, "m", [1] * 80_000).reply()
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    held.reply()
    assert len(outputs(waiting.reply())["y"]) == 50_000


@pytest.mark.parametrize("count", [126_000, 300_000])  # On the fast path, and off it.
def test_a_request_that_could_never_fit_is_too_large(server, count):
    body = json.dumps({"inputs": {"x": [1] * count}}, separators=(",", ":"))
    reply = server.http.post("/v1/models/m:predict", content=body)
    assert reply.status_code == 413
    assert "max_held_size" in reply.json()["error"]


def test_a_context_is_charged_for_each_example(server):
    def regress(count):
        body = {"context": {"text": "x" * 10_000}, "examples": [{}] * count}
        return server.http.post("/v1/models/regressor:regress", json=body)

    assert regress(50).json() == {"results": [1.0] * 50}
    refused = regress(200)
    assert refused.status_code == 413
    assert "max_held_size" in refused.json()["error"]


def ask_and_do_not_read(server, size):
    entry = {"name": "n", "datatype": "INT64", "shape": [], "data": [size]}
    body = json.dumps({"inputs": [entry], "parameters": {"binary_data_output": True}}).encode()
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    connection.settimeout(PATIENCE_S)
    connection.connect(("127.0.0.1", server.port))
    connection.sendall(head("/v2/models/zeros/infer", {"Content-Length": len(body)}) + body)
    eventually(lambda: metric(server, "held_bytes") > size, "the reply to be charged")
    return connection


def test_a_reply_may_pass_the_limit_and_is_held_until_it_is_read(server):
    with ask_and_do_not_read(server, 30 * LIMIT) as connection, HTTPResponse(connection) as reply:
        reply.begin()
        assert reply.read().endswith(bytes(30 * LIMIT))


def test_a_reply_that_nobody_reads_gives_way(server):
    with ask_and_do_not_read(server, 30 * LIMIT) as connection:
        eventually(lambda: server.http.post(PREDICT, json=ROWS).status_code == 200)
        assert sum(map(len, iter(lambda: connection.recv(1 << 20), b""))) < 30 * LIMIT


COUNTS_CALLS = """
import gc
from tensorgate.api.call.call import Call

class Counts(Model):
    outputs = [TensorSpec("y", "INT64", [])]

    def load(self):
        gc.disable()

    def predict(self, inputs):
        return {"y": sum(type(x) is Call for x in gc.get_objects())}
"""


def test_an_ended_call_is_freed_without_the_garbage_collector(tmp_path):
    """Or its bytes would stay in memory after they have left the budget."""
    gate = Gate(tmp_path / "models")
    gate.write()
    write_model(gate.repository, "counts", COUNTS_CALLS)
    with Server(gate.folder, gate.repository) as server:

        def post(model, body):
            return server.http.post(f"/v1/models/{model}:predict", content=body)

        for size in (10, 5 << 20):
            assert post("m", b"[" + b" " * size).status_code == 400
            assert post("m", b'{"instances": [1]}' + b" " * size).status_code == 200
        eventually(
            lambda: post("counts", b'{"inputs": {}}').json() == {"outputs": 1},
            "only the counting call to be left",
        )
