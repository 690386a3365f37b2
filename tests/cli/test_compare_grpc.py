"""`tensorgate compare` with a gRPC address on one side or both."""

import base64
import gzip
import json
import socket
import struct

import pytest
import trustme

from tensorgate.cli.compare import grpc_client
from tensorgate.cli.compare.answers import read_answer
from tensorgate.protocols.messages import message_class
from tensorgate.tensors.comparison.values import Tensor
from tests.cli.test_compare import compare, report_of, tensor
from tests.support import Server, write_model

ECHO = """
    class Echo(Model):
        inputs = [TensorSpec("x", "FP16", [-1]), TensorSpec("text", "BYTES", [-1])]
        outputs = [TensorSpec("x", "FP16", [-1]), TensorSpec("text", "BYTES", [-1])]

        def predict(self, inputs):
            return inputs
"""
COUNTER = """
    class Counter(Model):
        inputs = outputs = [TensorSpec("x", "INT64", [-1])]
        calls = 0

        def predict(self, inputs):
            self.calls += 1
            return {"x": inputs["x"] + self.calls}
"""
PATH = "/v2/models/echo/infer"
TEXT = tensor(["Köln", {"b64": "/wA="}], "BYTES", name="text")
BODY = {"id": "a", "inputs": [tensor([0.1, 2], "FP16", name="x"), TEXT]}
KEYS = {"TENSORGATE_OLD_KEY": "a-key-for-the-test", "TENSORGATE_NEW_KEY": "a-key-for-the-test"}


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    write_model(folder / "models", "echo", ECHO)
    write_model(folder / "models", "counter", COUNTER)
    env = {"TENSORGATE_API_KEYS": KEYS["TENSORGATE_OLD_KEY"]}
    with Server(folder, folder / "models", "--grpc-port=0", env=env) as server:
        yield server.url, f"grpc://{server.grpc_address}"


def test_each_form_of_request_gets_the_answer_that_it_gets_over_http(urls):
    x = {"name": "x", "datatype": "FP16", "shape": [2], "parameters": {"binary_data_size": 4}}
    head = json.dumps({"inputs": [x, TEXT], "parameters": {"binary_data_output": True}}).encode()
    packed = base64.b64encode(gzip.compress(head + struct.pack("<2e", 1.5, -3))).decode()
    headers = {"Content-Encoding": "gzip", "Inference-Header-Content-Length": len(head)}
    best = [{"name": "x", "parameters": {"classification": 1}}]
    lines = [
        {"path": PATH, "body": BODY, "headers": {"X-Request-Id": "one"}},
        {"path": "/v2/models/echo/versions/1/infer", "body": {**BODY, "outputs": best}},
        {"path": PATH, "body_b64": packed, "headers": headers},
        {"path": PATH, "body": {"inputs": [TEXT]}},
        {"path": "/v2/models/echo/versions/2/infer", "body": BODY},
    ]
    counts = report_of(urls, lines, env=KEYS)["requests"]
    assert (counts["same"], counts["refused"], counts["different"]) == (3, 2, 0)


def test_a_difference_is_found(urls):
    line = {
        "path": "/v2/models/counter/infer",
        "body": {"inputs": [tensor([7], "INT64", name="x")]},
    }
    result = compare([urls[1], urls[1]], [line], env=KEYS)
    assert result.exit_code == 1
    assert "old 8, new 9" in result.stdout


def test_a_missing_key_is_named(urls):
    result = compare([urls[1], urls[1]], [{"path": PATH, "body": BODY}])
    assert result.exit_code == 2
    assert "401 (its key goes in TENSORGATE_NEW_KEY)" in result.stdout


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ({"path": "/v1/models/echo:predict", "body": {}}, "it is not a POST to /v2/models/NAME"),
        ({"path": PATH, "body": "{"}, "does not start with a JSON object"),
        ({"path": PATH, "body": [1]}, "its body is not a v2 request"),
        ({"path": PATH, "body": {"inputs": [tensor([1.5], "INT8")]}}, "input 'y'"),
        ({"path": PATH, "body": {**BODY, "parameters": {"a": []}}}, "parameter 'a' is a list"),
        ({"path": PATH, "body": BODY, "headers": {"a!": "b"}}, "gRPC forbids"),
    ],
)
def test_lines_that_grpc_cannot_carry_stop_the_run_before_it_starts(urls, line, reason):
    result = compare(urls, [{"path": PATH, "body": BODY}, line, line])
    assert (result.exit_code, result.output[:6]) == (2, "Error:")
    assert reason in result.output
    if result.stderr_bytes is not None:  # Click 8.1 mixes the two streams.
        assert (result.stdout, result.stderr) == ("", result.output)
    assert result.output.endswith("remove these lines: 2, 3\n")


def test_a_server_that_is_down_is_no_difference(urls):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        down = f"grpc://127.0.0.1:{unused.getsockname()[1]}"
        report = report_of([down, urls[1]], [{"path": PATH, "body": BODY}])
    assert report["outcome"] == "inconclusive"
    assert "cannot reach the old server" in report["reason"]


def test_tls_trusts_the_authority_in_ssl_cert_file(tmp_path):
    authority, pair, trusted = trustme.CA(), tmp_path / "pair.pem", tmp_path / "authority.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pair)
    authority.cert_pem.write_to_path(trusted)
    write_model(tmp_path / "models", "echo", ECHO)
    flags = ("--grpc-port=0", f"--grpc-tls-cert={pair}", f"--grpc-tls-key={pair}")
    with Server(tmp_path, tmp_path / "models", *flags) as server:
        run = [server.url, f"grpcs://{server.grpc_address}"], [{"path": PATH, "body": BODY}]
        assert report_of(*run, env={"SSL_CERT_FILE": str(trusted)})["outcome"] == "same"
        assert "cannot reach the new server" in report_of(*run)["reason"]


def test_a_typed_reply_is_read():
    output = {"name": "y", "datatype": "BYTES", "shape": [1]}
    outputs = [{**output, "contents": {"bytes_contents": [b"\xff"]}}]
    data = message_class("inference.ModelInferResponse")(outputs=outputs).SerializeToString()
    assert read_answer(PATH, grpc_client._reply(data, 0)) == {"y": Tensor((1,), [b"\xff"], "BYTES")}
