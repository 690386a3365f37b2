"""`tensorgate compare`, on a real server, and on stand-ins that spell replies their own way."""

import contextlib
import gzip
import json
import os
import pty
import re
import shutil
import socket
import struct
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis.extra import numpy as arrays

from tensorgate.cli.compare.answers import read_answer
from tensorgate.cli.compare.client import Reply
from tensorgate.cli.main import main
from tensorgate.tensors.comparison.tolerance import Tolerance
from tensorgate.tensors.comparison.values import Comparison
from tensorgate.tensors.datatypes import BY_DTYPE
from tests.cli.checking import tensorgate
from tests.support import PATIENCE_S, ROOT

INFER, PREDICT = "/v2/models/m/infer", "/v1/models/m:predict"
NAN, INF = float("nan"), float("inf")


class StandIn(BaseHTTPRequestHandler):
    """Under /old or /new, it answers with what the request's body gives for that side."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        side = self.path.split("/")[1]
        reply = json.loads(self.rfile.read(int(self.headers["content-length"])))[side]
        self.server.keys.append((side, self.headers["authorization"]))
        if reply.get("hangs"):
            self.rfile.read(1)
        if "body" not in reply:
            self.close_connection = True
            return
        body = reply["body"].encode("latin-1")
        self.send_response(reply.get("status", 200))
        for name, value in {"content-length": len(body), **reply.get("headers", {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def stand_in():
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.keys = []
        server.urls = [f"127.0.0.1:{server.server_port}/{side}/" for side in ("old", "new")]
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def compare(urls, lines, *flags, env=None):
    with tempfile.NamedTemporaryFile() as file:
        file.write(lines if type(lines) is bytes else "\n".join(map(json.dumps, lines)).encode())
        file.flush()
        return CliRunner().invoke(main, ["compare", *urls, file.name, *flags], None, env, False)


def report_of(*arguments, **options):
    result = compare(*arguments, "--json", **options)
    report = json.loads(result.stdout, parse_constant=pytest.fail)
    assert result.exit_code == ["same", "different", "inconclusive"].index(report["outcome"])
    return report


def pair(path, old, new):
    return {"path": path, "body": {"old": old, "new": new}}


def says(document, status=200):
    return {"body": json.dumps(document), "status": status}


def predicts(*predictions):
    return says({"predictions": predictions})


def tensor(data, datatype="FP32", shape=None, name="y"):
    return {"name": name, "datatype": datatype, "shape": shape or [len(data)], "data": data}


def infers(*outputs, **envelope):
    return says({"outputs": outputs, **envelope})


def in_binary(data, datatype, shape):
    size = {"binary_data_size": len(data)}
    entry = {"name": "y", "datatype": datatype, "shape": shape, "parameters": size}
    head = json.dumps({"outputs": [entry]})
    headers = {"inference-header-content-length": len(head)}
    return {"body": head + data.decode("latin-1"), "headers": headers}


def streams(*events):
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    return {"body": body, "headers": {"content-type": "text/event-stream"}}


def zipped(reply):
    body = gzip.compress(reply["body"].encode()).decode("latin-1")
    return {"body": body, "headers": {"content-encoding": "gzip", "connection": "close"}}


A, B = tensor([1.0], name="a"), tensor([2.0], name="b")
STREAM = "/v2/models/m/generate_stream"
SAME = {
    "output order": (INFER, infers(A, B), infers(B, A)),
    "envelope": (INFER, infers(A, model_version="1"), infers(A, model_version="2", id="x")),
    "nested": (INFER, infers(tensor([[1, 2]], shape=[1, 2])), infers(tensor([1, 2], shape=[1, 2]))),
    "width": (INFER, infers(tensor([0.1])), infers(tensor([0.10000000149011612]))),
    "binary": (INFER, infers(tensor([NAN])), in_binary(struct.pack("<f", NAN), "FP32", [1])),
    "bf16": (INFER, infers(tensor([1.0], "BF16")), in_binary(b"\x80\x3f", "BF16", [1])),
    "text": (INFER, infers(tensor(["é"], "BYTES")), in_binary(b"\2\0\0\0\xc3\xa9", "BYTES", [1])),
    "raw bytes": (PREDICT, {"body": '{"predictions": ["\xff"]}'}, predicts({"b64": "/w=="})),
    "non-finite": (PREDICT, predicts(NAN, INF, 0.0), predicts(NAN, INF, -0.0)),
    "key order": (PREDICT, predicts({"a": 1, "b": [2.0]}), predicts({"b": [2], "a": 1})),
    "compressed": (PREDICT, predicts(1.0), zipped(predicts(1.0))),
    "stream": (STREAM, streams({"y": 1, "model_version": "1"}), streams({"y": 1})),
}
DIFFERENT = {
    "status": (PREDICT, predicts(1), says({"error": "no"}, 400), "status", "status"),
    "two refusals": (PREDICT, says({}, 400), says({}, 404), "status", "status"),
    "hang-up": (PREDICT, predicts(1), {}, "status", "status"),
    "not JSON": (PREDICT, predicts(1), {"body": "<html>"}, "reply", "body"),
    "short data": (INFER, infers(A), infers(tensor([], shape=[1], name="a")), "reply", "body"),
    "lost output": (INFER, infers(A, B), infers(A), "outputs", "b"),
    "extra output": (INFER, infers(A), infers(A, B), "outputs", "b"),
    "datatype": (INFER, infers(tensor([1])), infers(tensor([1], "FP64")), "datatype", "y"),
    "shape": (INFER, infers(tensor([1])), infers(tensor([1], shape=[1, 1])), "shape", "y"),
    "nesting": (PREDICT, predicts([1], [2]), predicts(1, 2), "shape", "predictions"),
    "64 bits": (
        *(INFER, infers(tensor([2**64 - 1], "UINT64"))),
        *(in_binary(struct.pack("<Q", 2**64 - 2), "UINT64", [1]), "values", "y[0]"),
    ),
    "large ids": (PREDICT, predicts(2**53), predicts(2**53 + 1), "values", "predictions[0]"),
    "NaN": (PREDICT, predicts([0.0, 1.0]), predicts([0.0, NAN]), "values", "predictions[0][1]"),
    "NaN before": (PREDICT, predicts(NAN), predicts(1.0), "values", "predictions[0]"),
    "infinity": (PREDICT, predicts(INF), predicts(1e308), "values", "predictions[0]"),
    "null": (PREDICT, predicts(NAN), predicts(None), "values", "predictions[0]"),
    "bool": (PREDICT, predicts(True), predicts(1), "values", "predictions[0]"),
    "quoted": (PREDICT, predicts("1"), predicts(1), "values", "predictions[0]"),
    "text": (PREDICT, predicts({"a": "x"}), predicts({"a": "X"}), "values", "predictions[0].a"),
    "events": (STREAM, streams({"y": 1}, {"y": 2}), streams({"y": 1}), "shape", "events"),
}


@pytest.mark.parametrize("case", SAME)
def test_another_spelling_is_no_difference(stand_in, case):
    report = report_of(stand_in.urls, [pair(*SAME[case])] * 2, "--rtol=0", "--atol=0")
    assert (report["outcome"], report["results"], report["worst"]) == ("same", [], None)


@pytest.mark.parametrize("case", DIFFERENT)
def test_each_kind_of_difference_is_found(stand_in, case):
    *request, kind, where = DIFFERENT[case]
    report = report_of(stand_in.urls, [pair(*request), pair(*SAME["width"])])
    (result,) = report["results"]
    assert (report["outcome"], report["requests"]["same"], result["line"]) == ("different", 1, 1)
    assert [(x["kind"], x["where"]) for x in result["differences"]] == [(kind, where)]


@pytest.mark.parametrize(
    ("rtol", "atol", "outcome", "worst"),
    [
        (0.02, 0.002, "same", "predictions[1]"),
        (0.02, 0, "different", "predictions[1]"),
        (0, 0.002, "different", "predictions[0]"),
        (0, 1, "same", "predictions[0]"),
    ],
)
def test_the_two_tolerances(stand_in, rtol, atol, outcome, worst):
    lines = [pair(PREDICT, predicts(100.0, 0.0), predicts(100.5, 0.001))]
    report = report_of(stand_in.urls, lines, f"--rtol={rtol}", f"--atol={atol}")
    assert (report["outcome"], report["worst"]["where"]) == (outcome, worst)
    assert report["worst"]["within_tolerance"] == (outcome == "same")


def test_the_printed_report(stand_in):
    lines = [
        pair(INFER, infers(tensor([0.1, 2, 3])), infers(tensor([0.2, 2, 3.5]))),
        pair(INFER, infers(tensor([5.0])), infers(tensor([5.1]))),
        pair(PREDICT, says({"error": "bad"}, 400), says({"error": "\x1b[2J"}, 400)),
    ]
    result = compare(stand_in.urls, lines)
    assert result.exit_code == 1
    assert "  y[0]: old 0.1, new 0.2 (the worst of 2 values)\n" in result.output
    assert r"  status: old 400 (bad), new 400 (\x1b[2J)" in result.output
    assert "Worst case  line 1, y[0]: old 0.1, new 0.2; 0.1 apart, beyond" in result.output
    assert result.output.count(" ms, p95 ") == 2
    assert result.output.endswith("Different: 2 of 3 requests\n")
    assert "Replaying" not in result.output


@pytest.mark.parametrize(
    ("reply", "among_good_ones"),
    [
        (says({}, 404), "same"),
        (says({}, 401), "inconclusive"),
        (says({}, 500), "inconclusive"),
        (says({}, 302), "inconclusive"),
        ({"body": "<html>"}, "inconclusive"),
        (streams({"error": "no"}), "inconclusive"),
        ({}, "inconclusive"),
    ],
)
def test_failing_alike_proves_nothing(stand_in, reply, among_good_ones):
    lines = [pair(PREDICT, reply, reply)]
    assert report_of(stand_in.urls, lines)["outcome"] == "inconclusive"
    assert report_of(stand_in.urls, [*lines, pair(*SAME["width"])])["outcome"] == among_good_ones


def test_a_server_that_stays_silent_ends_the_run(stand_in):
    lines = [pair(PREDICT, predicts(1), {"hangs": True})] * 9
    report = report_of(stand_in.urls, lines, "--timeout-s=1")
    assert report["reason"].startswith("stopped after 3 of 9")
    assert report["results"][0]["differences"][0]["new"] == "no reply within 1 s"


def test_a_server_that_is_not_there(stand_in):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        urls = [stand_in.urls[0], f"127.0.0.1:{unheard.getsockname()[1]}"]
        report = report_of(urls, [pair(*SAME["width"])])
    assert report["outcome"] == "inconclusive"
    assert f"cannot reach the new server, http://{urls[1]}" in report["reason"]


def test_each_server_is_shown_only_its_own_key(stand_in):
    result = compare(stand_in.urls, [pair(*SAME["width"])], env={"TENSORGATE_NEW_KEY": "hush\n"})
    assert stand_in.keys[-2:] == [("old", None), ("new", "Bearer hush")]
    assert "hush" not in result.output


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"\n", "has no requests"),
        (b'{"path": "/"}\n{"path":\n"/"}', ":2: not JSON"),
        (b'{"instances": [1]}', ':1: expected a line such as {"path"'),
        (b'{"path": "/", "bdy": 1}', "did you mean 'body'"),
        (b'{"path": "http://localhost/x"}', '"path" must start with /'),
        (b'{"path": "/", "body_b64": "?"}', "must be a string of base64"),
        (b'{"path": "/", "headers": {"a": "b\\r\\nc: d"}}', "that HTTP forbids"),
        (b'{"path": "/", "method": "DELETE"}', '"method" must be'),
        ('{"path": "/"}'.encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_wrong_file_is_refused_before_anything_is_sent(stand_in, content, words):
    sent = len(stand_in.keys)
    result = compare(stand_in.urls, content)
    assert (result.exit_code, len(stand_in.keys)) == (2, sent)
    assert words in result.output


@pytest.mark.parametrize(
    "url",
    [
        *("ftp://127.0.0.1", "127.0.0.1:x", "http://me:hush@127.0.0.1", ""),
        *(f"http://127.0.0.1{route}" for route in (INFER, PREDICT)),
    ],
)
def test_a_wrong_url(stand_in, url):
    result = compare([stand_in.urls[0], url], [])
    assert result.exit_code == 2
    assert "NEW_URL" in result.output
    assert "hush" not in result.output


def test_a_file_as_windows_saves_it_against_a_real_server(demo):
    lines = [
        '{"path": "/v1/models/shout:predict", "body": {"instances": ["Köln\u2028"]}}',
        "",
        '{"path": "/v2/models/iris"}',
        '{"path": "/v2/health/ready"}',
        '{"path": "/v2/models/half_plus_two/generate_stream", "body": "{\\"x\\": 1}"}',
    ]
    report = report_of([demo.url] * 2, "\r\n".join(lines).encode("utf-8-sig"))
    assert (report["outcome"], report["requests"]["same"]) == ("same", 4)
    assert 0 < report["old"]["latency_ms"]["p50"] <= report["old"]["latency_ms"]["max"]


@pytest.mark.parametrize(
    ("path", "is_probe"),
    [
        ("/v2/health/live", True),
        ("/v2/models/m/ready", True),
        ("/v2/models/m/versions/1/ready", True),
        ("/v2/models/ready", False),
    ],
)
def test_a_probe_answers_by_its_status_alone(path, is_probe):
    bare, worded = (Reply(200, x, content_type="application/json") for x in (b"", b'{"a": 1}'))
    assert (read_answer(path, bare) == read_answer(path, worded)) == is_probe


def test_health_alone_is_no_proof_when_both_refuse_every_inference(demo):
    lines = [{"path": "/v2/health/ready"}, {"path": PREDICT, "body": {"instances": [1]}}]
    report = report_of([demo.url] * 2, lines)
    assert (report["outcome"], report["requests"]["same"]) == ("inconclusive", 1)


def test_the_manuals_file_and_a_planted_difference(demo, repository, serve):
    shutil.copytree(ROOT / "app/tensorgate/demo", repository, dirs_exist_ok=True)
    file = repository / "half_plus_two/model.py"
    file.write_text(file.read_text().replace("+ 2}", "+ 2.01}"))
    page = (ROOT / "docs/compare.md").read_text("utf-8")
    lines, shown = (re.search(f"```{x}\n(.*?)```", page, re.DOTALL)[1] for x in ("jsonl", "text"))
    assert compare([demo.url] * 2, lines.encode()).exit_code == 0
    result = compare([demo.url, serve(repository).url], lines.encode())
    assert re.sub(" p50 .*", "", result.output) == re.sub(" p50 .*", "", shown)


def test_a_terminal_gets_a_progress_bar_and_stdout_stays_json(stand_in):
    ours, theirs = pty.openpty()
    lines = json.dumps(pair(*SAME["width"]))
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, ours)
        with os.fdopen(theirs, "w") as terminal:
            arguments = ("compare", *stand_in.urls, "/dev/stdin", "--json")
            ended = tensorgate(*arguments, input=lines, stderr=terminal, timeout=PATIENCE_S)
        assert b"Replaying" in os.read(ours, 4096)
    assert json.loads(ended.stdout)["outcome"] == "same"


NUMBERS = arrays.integer_dtypes(endianness="<") | arrays.floating_dtypes(endianness="<")


@settings(max_examples=60)
@given(arrays.arrays(NUMBERS, arrays.array_shapes(max_side=3)))
def test_json_and_binary_agree_until_one_bit_changes(array):
    def answer(reply):
        length = reply.get("headers", {}).get("inference-header-content-length")
        return read_answer(INFER, Reply(200, reply["body"].encode("latin-1"), json_length=length))

    datatype, shape = BY_DTYPE[array.dtype].name, list(array.shape)
    changed = np.frombuffer(bytearray(array.tobytes()), array.dtype)
    changed.view(np.uint8)[0] ^= 1
    for other in (array.ravel(), changed):
        comparison = Comparison(Tolerance(0, 0))
        comparison.compare(
            answer(infers(tensor(array.tolist(), datatype, shape))),
            answer(in_binary(other.tobytes(), datatype, shape)),
        )
        with np.errstate(invalid="ignore"):
            are_equal = np.array_equal(array.ravel(), other, equal_nan=True)
        assert bool(comparison.differences) != are_equal
