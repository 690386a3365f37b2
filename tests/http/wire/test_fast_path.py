"""The fast path answers as the ASGI path does, and hands over whatever it has begun."""

import itertools
import json
from http.client import HTTPResponse
from importlib.metadata import version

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
    total,
)
from tests.support import Server, eventually, write_model

COUNT = """
class Count(Model):
    inputs = [TensorSpec("x", "INT64", [1])]
    outputs = [TensorSpec("y", "INT64", [-1])]

    def predict(self, inputs):
        return {"y": np.arange(inputs["x"][0])}
"""
GO = "Go-http-client/1.1"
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
    gate = Gate(tmp_path_factory.mktemp("fast") / "models")
    gate.write()
    write_model(gate.repository, "echo", ECHO, config="labels = { stable = 1 }")
    write_model(gate.repository, "count", COUNT)
    return gate


@pytest.fixture(scope="module")
def server(gate):
    """Every feature that looks at each request is on."""
    flags = ["--max-json-size=210000", "--access-log", "--log-format=json", "--tracing"]
    flags += ["--cors-origins=https://app.example", f"--record-requests={gate.folder}/recorded"]
    env = {"OTEL_TRACES_EXPORTER": "none"}
    with Server(gate.folder, gate.repository, *flags, env=env) as server:
        yield server


def answered_fast(server):
    return metric(server, "fast_path_requests_total")


def repeat_until_fast(server, send):
    """On a busy machine a request may last long enough to be handed over, but not every time."""
    before = answered_fast(server)

    def was_fast():
        result = send()
        return result if answered_fast(server) == before + 1 else None

    return eventually(was_fast, "a request to stay on the fast path")


@pytest.mark.parametrize(
    ("status", "path", "body", "headers"),
    [
        (200, PREDICT, json.dumps(ROWS), {}),
        (200, PREDICT, json.dumps(ROWS) + " " * 100_000, {"Accept-Encoding": "gzip"}),
        (200, "/v1/models/echo/labels/stable:Predict", json.dumps(ROWS), {}),
        (200, "/v2/models/echo/versions/1/generate", '{"x": 1}', {}),
        (200, INFER, json.dumps(TENSORS), {}),
        (200, INFER, json.dumps(TENSORS), {"Accept-Encoding": "gzip", "User-Agent": GO}),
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
def test_the_fast_path_and_the_app_give_the_same(server, status, path, body, headers):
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
        # Starlette 0 may leave out "vary" where the request has no Origin.
        skipped = ("date", "vary") if version("starlette").startswith("0.") else ("date",)
        return reply.status, {x for x in reply.getheaders() if x[0] not in skipped}, content

    direct = repeat_until_fast(server, lambda: send(path)) if status == 200 else send(path)
    assert direct[0] == status
    before = answered_fast(server)
    assert send(path + "?") == direct  # The fast path takes no query.
    assert answered_fast(server) == before
    assert metric(server, "held_bytes") == 0


def test_the_fast_path_logs_and_records(server, gate):
    ids = (f"fast-{number}" for number in itertools.count())

    def send():
        headers = {"X-Request-ID": next(ids)}
        server.http.post(PREDICT, json={**ROWS, "note": headers["X-Request-ID"]}, headers=headers)
        return headers["X-Request-ID"]

    identity = repeat_until_fast(server, send)
    entry = json.loads(server.wait_for_log(rf'.*"{identity}".*')[0])
    assert (entry["path"], entry["status"], entry["client"]) == (PREDICT, 200, "127.0.0.1")
    eventually(lambda: (gate.folder / "recorded").read_text().count(f'{identity}\\"') == 1)


def test_a_deadline_holds_on_the_fast_path(server, gate):
    with gate.held(server) as (held,):
        reply = server.infer("m", inputs=[tensor("x", [8])], parameters={"timeout": 1000})
        assert (reply.status_code, metric(server, "queue_depth", model="m")) == (504, 0)
    held.reply()


def outlast_the_fast_path(server):
    """While the model is held. By this request's end, those before it have been handed over."""
    reply = server.infer("m", inputs=[tensor("x", [8])], parameters={"timeout": 400_000})
    assert reply.status_code == 504


def test_a_request_that_is_handed_over_runs_once(server, gate):
    gate.forget()
    before = answered_fast(server)
    with gate.held(server) as (held,):
        waiting = predict_later(server, "m", [7])
        wait_for_queue(server, "m", 1)
        outlast_the_fast_path(server)
        assert metric(server, "held_bytes") > 0
    assert outputs(held.reply())["y"] == [-1]
    assert outputs(waiting.reply())["y"] == [7]
    assert gate.calls() == [[-1], [7]]
    assert answered_fast(server) == before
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
            outlast_the_fast_path(server)
        wait_for_queue(server, "m", 0)
    assert outputs(held.reply())["y"] == [-1]
    assert gate.calls() == [[-1]]


def test_a_reply_too_long_for_the_fast_path_arrives_whole(server):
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


def test_keys_hold_on_the_fast_path(gate, serve):
    server = serve(gate.repository, env={"TENSORGATE_API_KEYS": "k"})

    def counted():
        return total(server.http, "tensorgate_fast_path_requests_total")

    server.http.headers["Authorization"] = "Bearer k"
    eventually(lambda: server.http.post(PREDICT, json=ROWS).is_success and counted())
    before = counted()
    refused = server.http.post(PREDICT, json=ROWS, headers={"Authorization": "Bearer other"})
    assert (refused.status_code, counted()) == (401, before)
