"""The express lane answers as the ordinary way does, and hands over whatever it has begun."""

import json
from http.client import HTTPResponse

import pytest

from tests.gates import RAISE, Gate, metric, outputs, predict_later, tensor, wait_for_queue
from tests.http.fixtures import (
    ECHO,
    INFER,
    JSON_LENGTH,
    PREDICT,
    ROWS,
    TENSORS,
    connect,
    head,
    read_reply,
)
from tests.support import Server, eventually, write_model

COUNT = """
class Count(Model):
    inputs = [TensorSpec("x", "INT64", [1])]
    outputs = [TensorSpec("y", "INT64", [-1])]

    def predict(self, inputs):
        return {"y": np.arange(inputs["x"][0])}
"""
ONE = b"\0\0\x80?"
BINARY = json.dumps(
    {
        "inputs": [
            {"name": "x", "datatype": "FP32", "shape": [1], "parameters": {"binary_data_size": 4}}
        ],
        "parameters": {"binary_data_output": True},
    }
).encode()


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    gate = Gate(tmp_path_factory.mktemp("express") / "models")
    gate.write()
    write_model(gate.repository, "echo", ECHO)
    write_model(gate.repository, "count", COUNT)
    return gate


@pytest.fixture(scope="module")
def server(gate):
    with Server(gate.folder, gate.repository, "--max-json-size=210000") as server:
        yield server


@pytest.mark.parametrize(
    ("status", "path", "body", "headers"),
    [
        (200, PREDICT, json.dumps(ROWS), {}),
        (200, INFER, json.dumps(TENSORS), {}),
        (200, INFER, BINARY + ONE, {JSON_LENGTH: len(BINARY)}),
        (200, INFER, ONE, {JSON_LENGTH: 0}),
        (400, INFER, ONE, {JSON_LENGTH: 5}),
        (400, PREDICT, "{", {}),
        (404, PREDICT.replace("echo", "other"), "{}", {}),
        (413, PREDICT, json.dumps(ROWS) + " " * 210_000, {}),
        (500, "/v1/models/m:predict", json.dumps({"inputs": {"x": [RAISE]}}), {}),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_the_lane_and_the_app_give_the_same(server, status, path, body, headers):
    body = body.encode() if isinstance(body, str) else body
    headers = {**headers, "Content-Length": len(body), "X-Request-ID": "r1"}

    def send(url):
        before = metric(server, "requests_total", status=status)
        with connect(server) as connection, HTTPResponse(connection) as reply:
            connection.sendall(head(url, headers) + body)
            reply.begin()
            content = reply.read()
        eventually(lambda: metric(server, "requests_total", status=status) == before + 1)
        assert reply.headers["date"]
        return reply.status, {x for x in reply.getheaders() if x[0] != "date"}, content

    direct = send(path)
    assert direct[0] == status
    assert send(path + "?") == direct  # The lane takes no query.
    assert metric(server, "held_bytes") == 0


def outlast_the_lane(server):
    """While the model is held. By this request's end, those before it have left the lane."""
    reply = server.infer("m", inputs=[tensor("x", [8])], parameters={"timeout": 400_000})
    assert reply.status_code == 504


def test_a_request_that_is_handed_over_runs_once(server, gate):
    gate.forget()
    with gate.held(server) as (held,):
        waiting = predict_later(server, "m", [7])
        wait_for_queue(server, "m", 1)
        outlast_the_lane(server)
        assert metric(server, "held_bytes") > 0
    assert outputs(held.reply())["y"] == [-1]
    assert outputs(waiting.reply())["y"] == [7]
    assert gate.calls() == [[-1], [7]]
    assert metric(server, "held_bytes") == 0


def test_a_hang_up_withdraws_a_request_whose_body_came_in_long_pieces(server, gate):
    gate.forget()
    body = json.dumps({"inputs": {"x": [7]}}).encode() + b" " * 200_000
    with gate.held(server) as (held,):
        with connect(server) as connection:
            connection.sendall(head("/v1/models/m:predict", {"Content-Length": len(body)}))
            connection.sendall(body[:100_000])
            metric(server, "held_bytes")  # By this reply, the server has read the first piece.
            connection.sendall(body[100_000:])
            wait_for_queue(server, "m", 1)
            outlast_the_lane(server)
        wait_for_queue(server, "m", 0)
    assert outputs(held.reply())["y"] == [-1]
    assert gate.calls() == [[-1]]


def test_a_reply_too_long_for_the_lane_arrives_whole(server):
    reply = server.predict("count", inputs=[200_000])
    assert len(reply.content) > 1 << 20
    assert reply.json() == {"outputs": list(range(200_000))}
    eventually(lambda: metric(server, "requests_total", model="count", status=200) == 1)
    assert metric(server, "held_bytes") == 0


def test_a_body_that_comes_late_is_still_taken(server, gate):
    body = json.dumps(ROWS).encode()
    with connect(server) as connection:
        connection.sendall(head(PREDICT, {"Content-Length": len(body)}) + body[:5])
        eventually(lambda: metric(server, "held_bytes") == 5, "the app to take the request over")
        connection.sendall(body[5:])
        assert read_reply(connection) == (200, {"predictions": [1.0]})


def test_keys_hold_in_the_lane(gate, serve):
    server = serve(gate.repository, env={"TENSORGATE_API_KEYS": "k"})
    for key, status in (("k", 200), ("other", 401), ("k", 200)):
        reply = server.http.post(PREDICT, json=ROWS, headers={"Authorization": f"Bearer {key}"})
        assert reply.status_code == status
