"""The gRPC port: opening it, TLS, several workers, and shutting down."""

import asyncio
import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import trustme

from tensorgate import create_app
from tensorgate.protocols.messages import message_class
from tests.gates import HOLD, Gate, children_of, metric
from tests.grpc.support import CHECK, call, connect, failure_of, infer, infer_later
from tests.support import PATIENCE_S, eventually

NO_GRPCIO = "import sys; sys.modules['grpc'] = None"
NO_DEFAULT = {"TENSORGATE_GRPC_PORT": ""}
TRITON = ("triton", "--http-port=0", "--allow-metrics=false")
SERVING, NOT_SERVING = 1, 2


@pytest.fixture
def gate(repository):
    (gate := Gate(repository)).write()
    return gate


def watch(channel):
    read = message_class("grpc.health.v1.HealthCheckResponse").FromString
    method = channel.unary_stream("/grpc.health.v1.Health/Watch", None, lambda x: read(x).status)
    return method(b"", PATIENCE_S)


def test_health_follows_readiness_and_shutdown_lets_calls_end(serve, gate):
    with gate.marker("hold-load"):
        server = serve(gate.repository, "--grpc-port=0", ready=False).wait_until_listening()
        channel = connect(server.grpc_address)
        grpc.channel_ready_future(channel).result(PATIENCE_S)
        statuses = watch(channel)
        assert next(statuses) == call(channel, CHECK).status == NOT_SERVING
        assert call(channel, CHECK, service="liveness").status == SERVING
    with channel:
        assert next(statuses) == call(channel, CHECK, service="ModelService").status == SERVING
        done = threading.Event()
        stream = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
        idle = stream(iter(done.wait, True))
        with gate.marker("hold"):
            held = infer_later(channel, [HOLD])
            eventually(gate.calls, "the call to begin")
            server.process.terminate()
            assert next(statuses) == NOT_SERVING
            for ended in (statuses, idle):
                assert failure_of(next, ended) == ("UNAVAILABLE", "the server is shutting down")
        done.set()
        assert held.result() == [HOLD]
        assert server.process.wait(PATIENCE_S) == 0


def test_a_call_that_outlasts_the_shutdown_is_told_to_try_again(serve, gate):
    server = serve(gate.repository, "--grpc-port=0", "--shutdown-timeout-s=0.1")
    with connect(server.grpc_address) as channel, gate.marker("hold"):
        held = infer_later(channel, [HOLD])
        eventually(gate.calls, "the call to begin")
        server.process.terminate()
        assert failure_of(held.result) == ("UNAVAILABLE", "the server is shutting down")


def test_no_call_is_cancelled_by_a_shutdown_under_load(serve, gate):
    server = serve(gate.repository, "--grpc-port=0")

    def last_error(address):
        with connect(address) as channel:
            while (reply := infer_later(channel, [1])).code() == grpc.StatusCode.OK:
                pass
        return reply.code().name

    with ThreadPoolExecutor(8) as threads:
        errors = threads.map(last_error, [server.grpc_address] * 8)
        eventually(lambda: len(gate.calls()) > 100, "the load")
        server.process.terminate()
        assert set(errors) == {"UNAVAILABLE"}  # They find the port closed.


def test_workers_share_the_port_through_a_rollout_and_a_replacement(serve, gate):
    server = serve(gate.repository, "--grpc-port=0", "--workers=2", "--poll-interval-s=0.05")

    def factor():
        with connect(server.grpc_address) as channel:
            return infer(channel, [1])[0]

    def answer_from(pids):
        return factor() and {event["pid"] for event in gate.events("call")} >= set(pids)

    first = children_of(server.process.pid)
    eventually(lambda: answer_from(first), "both workers to answer")
    gate.write(2)
    eventually(lambda: factor() == 2, "the new version")
    os.kill(first[0], signal.SIGKILL)
    server.wait_for_log("starting another")
    eventually(lambda: metric(server, "workers") == 2, "the new worker")
    eventually(lambda: answer_from(children_of(server.process.pid)), "the new worker to answer")

    port = server.grpc_address.rpartition(":")[2]
    second = serve("--demo", f"--grpc-port={port}", "--workers=2", ready=False)
    assert second.process.wait(PATIENCE_S) == 1
    assert f"port {port} for gRPC" in second.log


def test_a_default_port_that_is_taken_is_only_a_warning(serve, gate):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        setup = f"import tensorgate.cli.triton as x; x._GRPC_PORT = {taken.getsockname()[1]}"
        flag = f"--model-repository={gate.repository}"
        server = serve(flag, command=TRITON, setup=setup, env=NO_DEFAULT)
    assert "going on without that port" in server.log
    assert server.stop() == 0


def test_without_the_extra(serve, gate):
    server = serve("--demo", "--grpc-port=0", setup=NO_GRPCIO, ready=False)
    assert server.process.wait(PATIENCE_S) == 1
    assert "pip install '.[grpc]'" in server.log
    server = serve(f"--model-repository={gate.repository}", command=TRITON, setup=NO_GRPCIO)
    assert "gRPC is not served" in server.log


def test_with_no_port_neither_grpcio_nor_protobuf_is_needed(serve, gate):
    server = serve(gate.repository, setup=f"{NO_GRPCIO}; sys.modules['google.protobuf'] = None")
    assert server.predict("m", inputs={"x": [1]}).status_code == 200


def test_an_app_refuses_a_port():
    with pytest.raises(ValueError, match="cannot serve gRPC"):
        create_app(demo=True, grpc_port=0)


def test_a_burst_of_calls_is_not_cancelled(serve, gate):
    server = serve(gate.repository, "--grpc-port=0")

    async def burst():
        options = [("grpc.enable_http_proxy", 0)]
        async with grpc.aio.insecure_channel(server.grpc_address, options) as channel:
            check = channel.unary_unary(f"/{CHECK}")
            await check(b"")
            server.process.send_signal(signal.SIGSTOP)  # So that they all arrive together.
            try:
                calls = [check(b"", timeout=PATIENCE_S) for _ in range(2500)]
                await asyncio.sleep(0)
            finally:
                server.process.send_signal(signal.SIGCONT)
            return {(await each.code()).name for each in calls}

    assert asyncio.run(burst()) == {"OK"}


def test_max_connections(serve, gate):
    address = serve(gate.repository, "--grpc-port=0", "--max-connections=1").grpc_address
    with connect(address) as first, connect(address) as second:
        assert infer(first, [1]) == [1]
        assert failure_of(infer, second, [1])[0] == "UNAVAILABLE"


AUTHORITY = trustme.CA()
OURS = AUTHORITY.issue_cert("127.0.0.1", "localhost")
PEM = {
    "cert": OURS.cert_chain_pems[0].bytes().decode(),
    "key": OURS.private_key_pem.bytes().decode(),
    "ca": AUTHORITY.cert_pem.bytes().decode(),
}
SSL_CONFIG = """
server_cert: {cert} server_key: {key} custom_ca: {ca} client_verify: true
""".format(**{name: json.dumps(text) for name, text in PEM.items()})


def is_let_in(address, signer=None, uses_tls=True):
    pair = []
    if signer:
        issued = signer.issue_cert("client.test")
        pair = [issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes()]
    credentials = grpc.ssl_channel_credentials(PEM["ca"].encode(), *pair) if uses_tls else None
    with connect(address, credentials) as channel:
        return infer_later(channel, [1]).code() == grpc.StatusCode.OK


@pytest.mark.parametrize(
    ("line", "is_mutual"),
    [
        ("serve @models --http-port=0 --grpc-port=0 --tls-cert-file=@cert --tls-key-file=@key", 0),
        (
            "triton --model-repository=@models --allow-http=false --metrics-port=0 "
            "--grpc-use-ssl-mutual=1 --grpc-server-cert=@cert --grpc-server-key=@key "
            "--grpc-root-cert=@ca",
            1,
        ),
        ("tfserving --model_name=m --model_base_path=@models/m --ssl_config_file=@ssl", 1),
    ],
    ids=["serve", "triton", "tfserving"],
)
def test_tls(serve, gate, tmp_path, line, is_mutual):
    for name, text in (*PEM.items(), ("ssl", SSL_CONFIG)):
        (tmp_path / name).write_text(text)
    server = serve(command=line.replace("@", f"{tmp_path}/").split(), ready=False)
    server.wait_for_log("ready, serving")
    address = server.grpc_address
    assert is_let_in(address, AUTHORITY)
    assert not is_let_in(address, uses_tls=False)
    assert is_let_in(address) == is_let_in(address, trustme.CA()) == (not is_mutual)
    # grpcio 1.67 logs this as an error.
    assert "Handshake failed" not in server.log or grpc.__version__.startswith("1.67.")
    assert ("listening on" in server.log) == line.startswith("serve")
    assert server.stop() == 0


def test_a_wrong_certificate_ends_the_server(serve):
    server = serve("--demo", "--grpc-port=0", f"--grpc-tls-cert={__file__}", ready=False)
    assert server.process.wait(PATIENCE_S) == 1
    assert "check its TLS certificates and key" in server.log


def test_tf_servings_socket_and_channel_arguments(serve, gate, tmp_path):
    flags = (
        *("--model_name=m", f"--model_base_path={gate.repository}/m", "--port=0", "--workers=2"),
        f"--grpc_socket_path={tmp_path}/s",
        "--grpc_channel_arguments=grpc.max_receive_message_length=100,a=b",
    )
    server = serve(*flags, command=["tfserving"], ready=False)
    server.wait_for_log("ready, serving")
    with connect(f"unix:{tmp_path}/s") as channel:
        assert infer(channel, [3]) == [3]
        assert failure_of(infer, channel, [3] * 20)[0] == "RESOURCE_EXHAUSTED"
    assert "gRPC is on" not in server.log
