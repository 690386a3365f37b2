"""A refusal reaches a client that is still uploading: directly, under TLS and through nginx."""

import contextlib
import os
import shutil
import socket
import subprocess
import urllib.error
import urllib.request

import httpx
import pytest

from tests.http.fixtures import ECHO, INFER, JSON_LENGTH, PREDICT, connect, head, read_reply
from tests.http.tls import open_socket, tls_flags, trusting
from tests.support import PATIENCE_S, Server, eventually, write_model

BODY = bytes(12 << 20)  # More than the sockets hold, so a reset would fail the upload.
KEY = {"Authorization": "Bearer key"}
REFUSALS = {
    401: (PREDICT, {}),
    404: ("/nowhere", KEY),
    413: (PREDICT, KEY),
    415: (PREDICT, {**KEY, "Content-Encoding": "br"}),
}
NGINX = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    client_max_body_size 0;
    server {{
        listen unix:{socket};
        location / {{ proxy_pass {url}; }}
    }}
}}
"""


@pytest.fixture(scope="module", params=["http", "https"])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("refusals")
    write_model(folder / "models", "echo", ECHO)
    flags = tls_flags(folder) if request.param == "https" else ()
    flags += "--max-json-size=1MiB", "--max-held-size=16MiB", "--client-timeout-s=600"
    with Server(folder, folder / "models", *flags, env={"TENSORGATE_API_KEYS": "key"}) as server:
        yield server
    assert "Traceback" not in server.log


@pytest.mark.parametrize("status", REFUSALS)
@pytest.mark.parametrize(
    "more",
    [{}, {"Connection": "close"}, {"Expect": "100-continue"}],
    ids=["keep", "close", "expect"],
)
def test_a_client_that_reads_only_after_its_upload(server, status, more):
    path, headers = REFUSALS[status]
    with open_socket(server) as connection:
        connection.sendall(head(path, {**headers, **more, "Content-Length": len(BODY)}) + BODY)
        assert read_reply(connection)[0] == status


@pytest.mark.parametrize("wish", ["close", "keep-alive"])
def test_a_503_for_want_of_room(server, wish):
    """Two uploads do not fit. The first is a 408 instead, if the machine has made it slow."""
    start = head(INFER, {**KEY, JSON_LENGTH: 0, "Connection": wish, "Content-Length": 15 << 20})
    with open_socket(server) as first, open_socket(server) as second:
        for connection in (first, second):
            connection.sendall(start + bytes(14 << 20))
        for connection in (first, second):
            connection.sendall(bytes(1 << 20))
        assert {b"HTTP/1.1 408", b"HTTP/1.1 503"} & {first.recv(12), second.recv(12)}


@pytest.mark.parametrize(
    "start",
    [
        b"POST /a b c\r\n\r\n",
        head(PREDICT, {"Long": "a" * 100_000, "Content-Length": len(BODY)}),
        head(PREDICT, {**KEY, "Transfer-Encoding": "chunked"}) + b"not a size\r\n",
    ],
    ids=["request line", "long head", "chunk"],
)
def test_a_malformed_request_with_a_large_body(server, start):
    with open_socket(server) as connection:
        connection.sendall(start + BODY)
        assert read_reply(connection)[0] == 400


@pytest.mark.parametrize("status", REFUSALS)
def test_urllib(server, status):
    path, headers = REFUSALS[status]
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trusting())
    request = urllib.request.Request(server.url + path, BODY, headers)
    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.build_opener(*handlers).open(request, timeout=PATIENCE_S)
    with refusal.value as reply:
        assert reply.status == status


@pytest.fixture(scope="module")
def through_nginx(server, tmp_path_factory):
    if not (nginx := shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")):
        pytest.skip("needs nginx")
    folder = tmp_path_factory.mktemp("nginx")
    address = str(folder / "socket")
    (folder / "nginx.conf").write_text(NGINX.format(socket=address, url=server.url))

    def is_listening():
        assert process.poll() is None
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(address) == 0

    with subprocess.Popen([nginx, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            eventually(is_listening, "nginx")
            transport = httpx.HTTPTransport(uds=address)
            with httpx.Client(transport=transport, base_url="http://x", timeout=PATIENCE_S) as http:
                yield http
        finally:
            process.terminate()


@pytest.mark.parametrize("status", REFUSALS)
def test_nginx(through_nginx, status):
    path, headers = REFUSALS[status]
    for _ in range(3):
        reply = through_nginx.post(path, content=BODY, headers=headers)
        assert (reply.status_code, list(reply.json())) == (status, ["error"])


@pytest.mark.parametrize("is_tls", [False, True])
def test_clients_that_do_not_close_hold_up_no_shutdown(serve, tmp_path, is_tls):
    flags = tls_flags(tmp_path) if is_tls else ()
    server = serve("--demo", *flags, "--client-timeout-s=600", "--shutdown-timeout-s=600")
    with contextlib.ExitStack() as stack:
        stack.enter_context(connect(server))
        for wish, length in [("close", 10**12), ("keep-alive", 10**12), ("keep-alive", 0)]:
            connection = stack.enter_context(open_socket(server))
            connection.sendall(head("/nowhere", {"Connection": wish, "Content-Length": length}))
            assert read_reply(connection)[0] == 404
        assert server.stop() == 0
    assert "Traceback" not in server.log


def test_tls(serve, repository, tmp_path):
    write_model(repository, "echo", ECHO)
    flags = tls_flags(tmp_path)
    server = serve(repository, *flags, "--max-connections=2", "--client-timeout-s=600")
    with (
        connect(server),  # These never begin their handshakes, and must make room.
        connect(server),
        httpx.Client(verify=trusting(), timeout=PATIENCE_S, trust_env=False) as client,
    ):
        for wish in ("keep-alive", "close"):
            headers = {JSON_LENGTH: "0", "Connection": wish}
            reply = client.post(server.url + INFER, content=BODY, headers=headers)
            assert reply.content[int(reply.headers[JSON_LENGTH]) :] == BODY
        with pytest.raises(httpx.TransportError):
            client.get(f"http://127.0.0.1:{server.port}/v2")

    keyless = serve(repository, *flags[:2], ready=False)
    assert keyless.process.wait(PATIENCE_S) == 1
    assert "cert.pem for TLS" in keyless.log
