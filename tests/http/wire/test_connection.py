"""Slow, stalled and odd clients, over real sockets."""

import contextlib
import json
import select
import sys
import time
from pathlib import Path

import pytest

from tests.http.fixtures import ECHO, PREDICT, ROWS, connect, head, read_reply
from tests.support import PATIENCE_S, Server, eventually, write_model

BODY = json.dumps(ROWS).encode()
ZEROS = """
class Zeros(Model):
    outputs = [TensorSpec("y", "UINT8", [-1])]

    def predict(self, inputs):
        return {"y": np.zeros(20 << 20, np.uint8)}
"""
ANSWER = 200, {"predictions": [1.0]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Only for the tests of its short timeouts."""
    folder = tmp_path_factory.mktemp("connection")
    write_model(folder / "models", "echo", ECHO, config="timeout_s = 40")
    write_model(folder / "models", "zeros", ZEROS, config="timeout_s = 40")
    with Server(folder, folder / "models", "--client-timeout-s=1", "--timeout-s=2") as server:
        yield server
    assert "Traceback" not in server.log


def send_until_closed(connection, data, pause_s):
    def is_closed():
        try:
            connection.sendall(data)
        except ConnectionError:
            return True
        time.sleep(pause_s)
        return False

    eventually(is_closed, "the server to close the connection")


@pytest.mark.parametrize("sent", [b"", b"POST /v2 HTTP/1.1\r\nHost"])
def test_a_silent_client_is_dropped_and_an_idle_one_is_kept(server, sent):
    with connect(server) as idle:
        idle.sendall(head(PREDICT, {"Content-Length": len(BODY)}) + BODY)
        assert read_reply(idle) == ANSWER
        with connect(server) as silent, contextlib.suppress(ConnectionResetError):
            silent.sendall(sent)
            assert silent.recv(1) == b""
        idle.sendall(head(PREDICT, {"Content-Length": len(BODY)}) + BODY)
        assert read_reply(idle) == ANSWER


def test_trickled_headers_are_cut_off(server):
    with connect(server) as connection:
        connection.sendall(b"GET /v2 HTTP/1.1\r\n")
        send_until_closed(connection, b"a: b\r\n", 0.05)


@pytest.mark.parametrize(
    "start",
    [b"GET /v2 HTTP/1.1\r\n", head(PREDICT, {"Transfer-Encoding": "chunked"}) + b"0\r\n"],
    ids=["headers", "trailers"],
)
def test_endless_headers_are_refused(demo, start):
    with connect(demo) as connection:
        connection.sendall(start)
        connection.sendall(b"a: %b\r\n" % (b"b" * 1000) * 10_000)
        assert b"headers are past" in connection.recv(1000)


@pytest.mark.parametrize("path", [PREDICT, "/v2/repository/index"])
def test_a_stalled_upload_is_a_408(server, path):
    with connect(server) as connection:
        connection.sendall(head(path, {"Content-Length": 100}) + b"{")
        assert read_reply(connection)[0] == 408


def test_a_stalled_upload_holds_up_no_one(demo):
    with connect(demo) as connection:
        connection.sendall(head("/v1/models/half_plus_two:predict", {"Content-Length": 100}) + b"{")
        assert demo.predict("half_plus_two", **ROWS).status_code == 200
        assert not select.select([connection], [], [], 0)[0]


def test_a_trickled_upload_is_a_408(server):
    with connect(server) as connection:
        connection.sendall(head(PREDICT, {"Content-Length": 100_000}))
        while not select.select([connection], [], [], 0.1)[0]:
            connection.sendall(b" ")
        assert read_reply(connection)[0] == 408


def test_a_408_reaches_a_client_that_then_sends_the_rest(server):
    with connect(server) as connection:
        connection.sendall(head(PREDICT, {"Content-Length": 1 << 20}))
        select.select([connection], [], [], PATIENCE_S)
        for _ in range(16):
            connection.sendall(bytes(1 << 16))
        assert read_reply(connection)[0] == 408


@pytest.mark.parametrize("wish", ["close", "keep-alive"])
def test_a_refused_body_cannot_be_sent_for_ever(server, wish):
    with connect(server) as connection:
        connection.sendall(head(PREDICT, {"Content-Length": 10**12, "Connection": wish}))
        assert read_reply(connection)[0] == 413
        send_until_closed(connection, bytes(1000), 0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("binary", [True, False])
def test_a_client_that_reads_no_reply_is_dropped(server, binary):
    body = json.dumps({"inputs": [], "parameters": {"binary_data_output": binary}}).encode()
    with connect(server) as connection:
        connection.sendall(head("/v2/models/zeros/infer", {"Content-Length": len(body)}) + body)
        assert connection.recv(12) == b"HTTP/1.1 200"
        # Reading would be progress, so ask the kernel about the server's end.
        established = f":{server.port:04X} 0100007F:{connection.getsockname()[1]:04X} 01 "
        eventually(lambda: established not in Path("/proc/net/tcp").read_text())


def test_a_chunked_body_and_an_offer_of_http_2_are_read_as_usual(demo):
    path = "/v1/models/half_plus_two:predict"
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AA"}
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in BODY) + b"0\r\n\r\n"
    with connect(demo) as connection:
        for request in (
            head(path, {**offer, "Content-Length": len(BODY)}) + BODY,
            head(path, {**offer, "Transfer-Encoding": "chunked"}) + chunks,
            head(path, {"Transfer-Encoding": "chunked"}) + chunks,
        ):
            connection.sendall(request)
            assert read_reply(connection) == (200, {"predictions": [2.5]})


@pytest.mark.parametrize(
    ("host", "keys", "warnings"), [("0.0.0.0", "", 1), ("0.0.0.0", "k", 0), ("127.0.0.1", "", 0)]
)
def test_listening_beyond_loopback_without_keys_is_warned_of(serve, host, keys, warnings):
    """The socket only claims to be bound to `host`, so nothing outside can reach it."""
    setup = f"""
        import socket
        real = socket.socket.getsockname
        socket.socket.getsockname = lambda self: (
            ({host!r}, real(self)[1]) if self.family == socket.AF_INET else real(self)
        )
    """
    server = serve("--demo", setup=setup, env={"TENSORGATE_API_KEYS": keys})
    assert server.log.count("no API keys are set") == warnings
