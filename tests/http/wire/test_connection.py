"""Slow, stalled and odd clients, over real sockets."""

import contextlib
import json
import select
import ssl
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
import trustme

from tests.http.fixtures import ECHO, INFER, JSON_LENGTH, PREDICT, ROWS, connect, head, read_reply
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
        with contextlib.suppress(ConnectionError):
            connection.sendall(b"a: %b\r\n" % (b"b" * 1000) * 1000)
        assert b"headers are past" in connection.recv(1000)


@pytest.mark.parametrize("path", [PREDICT, "/v2/repository/index"])
def test_a_stalled_upload_is_a_408_and_starves_no_one(server, path):
    with connect(server) as connection:
        connection.sendall(head(path, {"Content-Length": 100}) + b"{")
        assert server.predict("echo", **ROWS).status_code == 200
        assert read_reply(connection)[0] == 408


def test_a_trickled_upload_is_a_408(server):
    with connect(server) as connection:
        connection.sendall(head(PREDICT, {"Content-Length": 100_000}))
        with contextlib.suppress(ConnectionError):
            while not select.select([connection], [], [], 0.1)[0]:
                connection.sendall(b" ")
        assert read_reply(connection)[0] == 408


def test_a_refused_body_cannot_be_sent_for_ever(server):
    with connect(server) as connection:
        connection.sendall(head(PREDICT, {"Content-Length": 10**12}))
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


def test_tls(serve, repository, tmp_path):
    write_model(repository, "echo", ECHO)
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    files = "--tls-cert-file", tmp_path / "cert.pem", "--tls-key-file", tmp_path / "key.pem"
    server = serve(repository, *files)
    context = ssl.create_default_context()
    authority.configure_trust(context)
    with httpx.Client(verify=context, timeout=PATIENCE_S, trust_env=False) as client:
        data = bytes(12 << 20)
        reply = client.post(server.url + INFER, content=data, headers={JSON_LENGTH: "0"})
        assert reply.content[int(reply.headers[JSON_LENGTH]) :] == data
        with pytest.raises(httpx.TransportError):
            client.get(f"http://127.0.0.1:{server.port}/v2")

    keyless = serve(repository, *files[:2], ready=False)
    assert keyless.process.wait(PATIENCE_S) == 1
    assert "cert.pem for TLS" in keyless.log


@pytest.mark.parametrize(
    ("host", "keys", "warnings"), [("0.0.0.0", "", 1), ("0.0.0.0", "k", 0), ("127.0.0.1", "", 0)]
)
def test_listening_beyond_loopback_without_keys_is_warned_of(tmp_path, host, keys, warnings):
    """The socket only claims to be bound to `host`, so nothing outside can reach it."""
    script = f"""
import socket
from tensorgate.cli.main import main
from tensorgate.server import main as server

class Claiming(socket.socket):
    def getsockname(self):
        return {host!r}, super().getsockname()[1]

async def stop_at_once(work, stop):
    await work

server._listen = lambda *_: Claiming(fileno=socket.create_server(("127.0.0.1", 0)).detach())
server.unless_stopped = stop_at_once
main(["serve", "--demo"])
"""
    command, env = [sys.executable, "-c", script], {"TENSORGATE_API_KEYS": keys}
    log = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stderr
    assert log.count("no API keys are set") == warnings
