"""Past each limit a request is refused, by a server that has too little memory to take it."""

import gzip
import json
import resource
import struct
import sys
from pathlib import Path

import pytest

from tests.http.fixtures import (
    ECHO,
    INFER,
    JSON_LENGTH,
    PREDICT,
    RAISES,
    ROWS,
    connect,
    head,
    read_reply,
    total,
)
from tests.support import Server, eventually, write_model

HEADROOM = 380 << 20  # The default body limit fits, and a 400 MB body does not.


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("caps the memory of a running process")
    folder = tmp_path_factory.mktemp("limits")
    write_model(folder / "models", "echo", ECHO)
    write_model(folder / "models", "text", RAISES)
    with Server(folder, folder / "models") as server:
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        cap = int(status.partition("VmData:")[2].split()[0]) * 1024 + HEADROOM
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (cap, cap))
        yield server
        assert server.predict("echo", **ROWS).status_code == 200
        assert total(server.http, "tensorgate_held_bytes") == 0
    assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("size", "headers", "setting"),
    [
        ((64 << 20) + 1, {}, "max_json_size"),
        (100 << 20, {JSON_LENGTH: 65 << 20}, "max_json_size"),
        ((256 << 20) + 1, {JSON_LENGTH: 2}, "max_body_size"),
    ],
)
def test_a_length_past_the_limit_is_refused_before_the_body_is_sent(capped, size, headers, setting):
    with connect(capped) as connection:
        connection.sendall(head(INFER, {"Content-Length": size, **headers}))
        status, reply = read_reply(connection)
    assert status == 413
    assert setting in reply["error"]
    assert "binary tensors" in reply["error"]
    assert "body's JSON" not in reply["error"]  # It may be CSV or Parquet.


@pytest.mark.parametrize(
    ("headers", "setting"), [({}, "max_json_size"), ({JSON_LENGTH: "2"}, "max_body_size")]
)
def test_400_mb_sent_gzipped(capped, headers, setting):
    body = gzip.compress(bytes(10**7)) * 40
    reply = capped.http.post(INFER, content=body, headers={"Content-Encoding": "gzip", **headers})
    assert reply.status_code == 413
    assert setting in reply.json()["error"]


def test_a_body_with_no_stated_length(capped):
    reply = capped.http.post(PREDICT, content=(b" " * 2**20 for _ in range(70)))
    assert reply.status_code == 413


@pytest.mark.parametrize("path", [PREDICT, INFER, "/v1/models/echo:classify"])
@pytest.mark.parametrize(("opening", "closing"), [(b"[", b"]"), (b'{"a":', b"}")])
def test_200_000_nested_brackets(capped, path, opening, closing):
    body = b'{"inputs":%b1%b}' % (opening * 200_000, closing * 200_000)
    reply = capped.http.post(path, content=body)
    assert reply.status_code == 400
    assert "nested deeper" in reply.json()["error"]


@pytest.mark.parametrize("size", [2**31 - 1, 2**31, 2**62, 2**64 + 1])
@pytest.mark.parametrize(("model", "datatype"), [("echo", "FP32"), ("text", "BYTES")])
def test_a_shape_allocates_nothing(capped, model, datatype, size):
    entry = {"name": "x", "datatype": datatype, "shape": [size]}
    assert capped.infer(model, inputs=[{**entry, "data": []}]).status_code == 400
    text = json.dumps({"inputs": [{**entry, "parameters": {"binary_data_size": 4}}]}).encode()
    body, headers = text + struct.pack("<I", 2**32 - 1), {JSON_LENGTH: str(len(text))}
    reply = capped.http.post(f"/v2/models/{model}/infer", content=body, headers=headers)
    assert reply.status_code == 400


def test_the_repository_routes_take_small_bodies_only(capped):
    assert capped.http.post("/v2/repository/index", content=b" " * 100_000).status_code == 413


GATED = """
class Gated(Model):
    outputs = [TensorSpec("y", "BOOL", [])]

    def predict(self, inputs):
        (self.path / "entered").touch()
        while not (self.path / "open").exists():
            time.sleep(0.01)
        return {"y": True}
"""


def test_held_bytes_are_bounded(serve, repository):
    write_model(repository, "echo", ECHO)
    gate = write_model(repository, "gated", GATED)
    flags = "--max-held-size=1000", "--model-control-mode=none", "--client-timeout-s=100"
    server = serve(repository, *flags)

    def predict(size):
        return server.http.post(PREDICT, content=json.dumps(ROWS).ljust(size))

    def wait_until_holding(size):
        eventually(lambda: total(server.http, "tensorgate_held_bytes") == size)

    with connect(server) as running:
        body = b'{"inputs":{}}'.ljust(600)
        running.sendall(head("/v1/models/gated:predict", {"Content-Length": 600}) + body)
        eventually((gate / "entered").exists)
        refused = predict(401)
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert "max_held_size" in refused.json()["error"]
        assert predict(400).status_code == 200
        (gate / "open").touch()
        assert read_reply(running)[0] == 200
    assert [predict(size).status_code for size in (1000, 1001)] == [200, 413]

    with connect(server) as leaving:
        leaving.sendall(head(PREDICT, {"Content-Length": 1000}) + bytes(500))
        wait_until_holding(500)
    wait_until_holding(0)

    with connect(server) as slow:  # It gives way to a newcomer, once it has proved slow.
        slow.sendall(head(PREDICT, {"Content-Length": 1000}) + bytes(999))
        wait_until_holding(999)
        eventually(lambda: predict(100).status_code == 200)
        assert read_reply(slow)[0] == 408
    wait_until_holding(0)
