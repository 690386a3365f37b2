"""The prediction log: what its lines hold, who can read them, and what a bad disk does."""

import asyncio
import contextlib
import fcntl
import json
import math
import resource
import shutil
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import duckdb
import httpx
import numpy as np
import pytest
from fastapi.testclient import TestClient

from tensorgate import create_app
from tensorgate.api.caller import Caller, Endpoint
from tensorgate.api.capture import predictions, recorder
from tensorgate.api.capture.files import LogFolder
from tensorgate.cli.compare.request_file import read_requests
from tensorgate.contract import Address, Description, Request, verbatim
from tensorgate.tensors.binary import write_binary
from tensorgate.tensors.datatypes import BF16, DATATYPES, object_array
from tests.cli.checking import tensorgate
from tests.gates import HOLD, RAISE, Gate, infer_later, metric, tensor
from tests.grpc import support as rpc
from tests.http.text_models import write_text_models
from tests.support import Server, eventually, write_model

KEY = {"Authorization": "Bearer hush"}
SHOUT = "/v1/models/shout:predict"
AWKWARD = {
    "BOOL": np.array([[True], [False]]),
    "INT64": np.array([-(2**63), 2**53 + 1]),
    "UINT64": np.array([2**64 - 1], np.uint64),
    "FP16": np.array([0.1, 65504, 6e-8, -np.inf], np.float16),
    "FP32": np.array([0.1, np.nan, np.inf, -0.0, 1e-45, 7.0385307e-26], np.float32),
    "FP64": np.array([[0.1 + 0.2, -1.7976931348623157e308]]),
    "INT8": np.empty((0, 3), np.int8),
    "INT32": np.array(7, np.int32),
    "BYTES": object_array(['Köln\n"\0\u2028'.encode(), b"\xff\xfe", b""]),
}
SPOILER = """
class Spoiler(Model):
    inputs = outputs = [TensorSpec(x, x, None, optional=True) for x in {names}]

    def predict(self, inputs):
        answer = {{name: array.copy() for name, array in inputs.items()}}
        for array in inputs.values():
            array[...] = b"spoilt" if array.dtype == object else 1
        return answer
"""
COUNTER = """
class Counter(Model):
    inputs = [TensorSpec("X", "FP32", [1])]
    outputs = [TensorSpec("y", "FP32", [1])]

    def predict(self, inputs):
        buffer = inputs["X"]
        while buffer[0] < 3:
            buffer += 1
            yield {"y": buffer}
        if buffer[0] > 3:
            raise InvalidInput("too high")
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predictions")
    repository = write_text_models(folder / "models")
    gate = Gate(repository)
    for version in (1, 2):
        gate.write(version, "labels = { old = 1 }")
    write_model(repository, "spoiler", SPOILER.format(names=list(DATATYPES)))
    write_model(repository, "counter", COUNTER)
    flags = "--grpc-port=0", "--grpc-forward-headers=.", "--allow-shared-memory"
    env = {"TENSORGATE_API_KEYS": "hush"}
    with Server(folder, repository, f"--log-predictions={folder}/log", *flags, env=env) as server:
        server.http.headers.update(KEY)
        yield server, SimpleNamespace(gate=gate, folder=folder / "log")


@pytest.fixture
def logged(site):
    """Send a request, and return its line."""
    server, log = site

    def send(path, headers=(), **body):
        reply = server.http.post(path, headers=dict(headers), **body)
        return line_of(log.folder, reply.headers["X-Request-ID"])

    return send


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "log"


def files(folder):
    return sorted(folder.glob("predictions-*.jsonl"))


def lines(folder):
    return [json.loads(x) for file in files(folder) for x in file.read_bytes().split(b"\n")[:-1]]


def line_of(folder, request_id):
    (line,) = eventually(lambda: [x for x in lines(folder) if x["request_id"] == request_id])
    return line


def in_binary(arrays):
    parts = [bytes(write_binary(array)) for array in arrays.values()]
    inputs = [
        {"name": x, "datatype": x, "shape": y.shape, "parameters": {"binary_data_size": len(z)}}
        for (x, y), z in zip(arrays.items(), parts, strict=True)
    ]
    head = json.dumps({"inputs": inputs}).encode()
    headers = {"Inference-Header-Content-Length": str(len(head))}
    return {"headers": headers, "content": b"".join([head, *parts])}


def query(folder, columns="*"):
    config = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with duckdb.connect(config=config) as database:
        source = f"read_json_auto('{folder}/*.jsonl')"
        return database.sql(f"select {columns} from {source}").fetchall()


def shout(client, text):
    assert client.post(SHOUT, json={"instances": [text]}).status_code == 200


def texts(folder):
    return [line["inputs"][0][2][0] for line in lines(folder)]


def compare(old, new, path):
    env = {"TENSORGATE_OLD_KEY": "hush", "TENSORGATE_NEW_KEY": "hush"}
    return tensorgate("compare", old, new, path, "--json", env=env)


def test_a_line(logged):
    body = {"id": "mine", "inputs": [tensor("x", [3])], "outputs": [{"name": "y"}]}
    body["parameters"] = {"add": 1}
    line = logged("/v2/models/m/infer?key=hush", {"X-Request-ID": "r1"}, json=body)
    assert line.pop("time").endswith("Z")
    assert line.pop("ms") > 0
    assert line == {
        "request_id": "r1",
        "id": "mine",
        "model": "m",
        "version": 2,
        "requested_version": "",
        "protocol": "v2",
        "verb": "infer",
        "streams": False,
        "status": 200,
        "error": "",
        "parameters": '{"add": 1}',
        "inputs": [["x", "INT64[1]", [3]]],
        "outputs": [["y", "INT64[1]", [7]]],
    }


@pytest.mark.parametrize("extra", [{}, {"UINT32": np.arange(1 << 20, dtype=np.uint32)}])
def test_values_are_exact_though_the_model_overwrites_them(logged, extra, site):
    sent = AWKWARD | {"BF16": BF16.cast([0.1, np.nan, 3e38])} | extra
    line = logged("/v2/models/spoiler/infer", **in_binary(sent))
    for tensors in (line["inputs"], line["outputs"]):
        assert {name for name, _, _ in tensors} == sent.keys()
        for name, kind, values in tensors:
            assert kind == f"{name}{list(sent[name].shape)}"
            if name == "BYTES":
                assert values == ['Köln\n"\0\u2028', {"b64": "//4="}, ""]
            else:
                assert np.array(values, sent[name].dtype).tobytes() == sent[name].tobytes()
    if extra:
        shutil.rmtree(site[1].folder)  # The other tests need not read it, and the log must go on.


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/models/m/labels/old:predict", {"json": {"instances": [4, 5]}}),
        ("/v1/models/m/versions/1:predict", {"json": {"inputs": {"x": [4, 5]}}}),
        ("/v2/models/m/versions/1/generate", {"json": {"x": [4, 5]}}),
        (
            "/v2/models/m/versions/1/infer",
            {"content": "x\n4\n5\n", "headers": {"Content-Type": "text/csv"}},
        ),
    ],
)
def test_every_form_of_a_request_leaves_the_same_tensors(logged, path, body):
    line = logged(path, **body)
    assert (line["version"], line["requested_version"]) == (1, "old" if "old" in path else "1")
    assert line["inputs"] == [["x", "INT64[2]", [4, 5]]]
    assert line["outputs"][0] == ["y", "INT64[2]", [4, 5]]


def test_openai_calls_and_streams(logged):
    line = logged("/v1/embeddings", json={"input": "a"})
    assert (line["protocol"], line["inputs"][0][2], line["status"]) == ("openai", ["a"], 200)
    line = logged("/v1/completions", json={"model": "talker", "prompt": "a b", "stream": True})
    assert line["streams"]
    assert line["inputs"] == [["prompt", "BYTES[1]", ["a b"]]]
    line = logged("/v2/models/counter/generate_stream", json={"X": 0})
    assert line["inputs"] == [["X", "FP32[1]", [0]]]
    assert line["outputs"] == [["y", "FP32[1]", [x]] for x in (1, 2, 3)]
    line = logged("/v2/models/counter/generate_stream", json={"X": 0.5})
    assert (line["status"], len(line["outputs"])) == (400, 3)


def test_grpc_calls_leave_no_forwarded_header(site):
    server, log = site
    metadata = [("authorization", "Bearer hush"), ("x-token", "hush"), ("x-request-id", "g1")]
    with rpc.connect(server.grpc_address) as channel:
        assert rpc.infer(channel, [4], metadata=metadata) == [8]
    line = line_of(log.folder, "g1")
    assert (line["protocol"], line["parameters"]) == ("v2-grpc", "{}")
    assert (line["inputs"][0][2], line["outputs"][0][2]) == ([4], [8])


def test_tensors_in_shared_memory(server, logged):
    file = Path(f"/dev/shm/tensorgate-test-{uuid.uuid4().hex}")
    file.write_bytes(np.int64(3).tobytes())
    region = "/v2/systemsharedmemory/region/r"
    server.http.post(f"{region}/register", json={"key": f"/{file.name}", "byte_size": 8})
    there = {"parameters": {"shared_memory_region": "r", "shared_memory_byte_size": 8}}
    body = {"inputs": [tensor("x", None, [1]) | there], "outputs": [{"name": "y"} | there]}
    try:
        line = logged("/v2/models/m/infer", json=body)
    finally:
        file.unlink()
    assert (line["inputs"][0][2], line["outputs"][0][2]) == ([3], [6])


def test_failures(site, logged):
    server, log = site
    stranger = {"Authorization": "Bearer hush2", "X-Request-ID": "stranger"}
    assert server.http.post("/v1/models/m:predict", headers=stranger).status_code == 401
    for path, body, status, version, inputs, words in [
        ("/v1/models/m:predict", f'{{"inputs": [{RAISE}]}}', 500, 2, [[RAISE]], "told to raise"),
        ("/v1/models/m:predict", '{"inputs": ["a"]}', 400, 2, [], "input 'x'"),
        ("/v1/models/m:predict", b"\xff", 400, 2, [], ""),
        ("/v1/models/absent:predict", "{}", 404, None, [], "absent"),
        ("/v1/embeddings", '{"input": "a", "model": "\\ud800"}', 400, None, [], ""),
    ]:
        line = logged(path, content=body)
        assert (line["status"], line["version"], line["outputs"]) == (status, version, [])
        assert [values for _, _, values in line["inputs"]] == inputs
        assert words in line["error"] != ""
    assert "stranger" not in {line["request_id"] for line in lines(log.folder)}
    assert all(b"hush" not in file.read_bytes() for file in files(log.folder))
    assert {x.stat().st_mode & 0o777 for x in files(log.folder)} == {0o600}
    assert log.folder.stat().st_mode & 0o777 == 0o700


@pytest.fixture
def mixed(site, logged, folder):
    """A copy of a log in which other models and failures come only after a long run of one."""
    sent = [
        logged("/v1/models/m:predict", json={"inputs": [2**53 + 1]}),
        logged("/v2/models/spoiler/infer", **in_binary(AWKWARD)),
        logged("/v2/models/counter/generate_stream", json={"X": 1}),
        logged("/v1/completions", json={"model": "talker", "prompt": "a", "seed": 2**63 - 1}),
        logged("/v1/models/m:predict", content="{"),
        logged("/v1/models/absent:predict", content="{}"),
    ]
    raw = b"".join(x.read_bytes() for x in files(site[1].folder)).split(b"\n")[:-1]
    by_id = {json.loads(x)["request_id"]: x + b"\n" for x in raw}
    folder.mkdir()
    return [by_id[line["request_id"]] for line in sent]


def test_duckdb_reads_what_its_sample_of_the_lines_did_not_show(mixed, folder):
    (folder / "a.jsonl").write_bytes(b"".join([mixed[0] * 25_000, *mixed[1:]]))
    rows = query(folder, "model, version, status, error, inputs")[-6:]
    assert [row[:3] for row in rows] == [
        *(("m", 2, 200), ("spoiler", 1, 200), ("counter", 1, 200), ("talker", 1, 200)),
        *(("m", 2, 400), ("absent", None, 404)),
    ]
    assert "absent" in rows[-1][3]
    for row, line in zip(rows, mixed, strict=True):
        read = [list(map(json.loads, tensor)) for tensor in row[4]]
        assert repr(read) == repr(json.loads(line)["inputs"])


@pytest.mark.heavy
def test_pandas_reads_it(mixed, folder):
    import pandas as pd

    (folder / "a.jsonl").write_bytes(b"".join(mixed))
    assert len(pd.read_json(folder / "a.jsonl", lines=True)) == 6
    frame = pd.read_json(folder / "a.jsonl", lines=True, precise_float=True)
    assert frame.status.tolist() == [200, 200, 200, 200, 400, 404]
    values = {name: values for name, _, values in frame.inputs[1]}
    for name in ("INT64", "UINT64", "FP64"):
        assert values[name] == AWKWARD[name].tolist()
    assert values["FP32"][1:3] == [None, math.inf]


def test_compare_replays_a_folder_that_is_being_written(server, mixed, folder):
    (folder / "a.jsonl").write_bytes(b"".join(mixed[:2]))
    (folder / "b.jsonl").write_bytes(b"".join(mixed[2:]) + mixed[1][:-40])
    done = compare(server.url, server.url, folder)
    assert "Skipping 2 logged requests with no inputs" in done.stderr
    counts = json.loads(done.stdout)["requests"]
    assert (counts["total"], counts["same"], done.returncode) == (4, 4, 0)
    done = compare(server.url, f"grpc://{server.grpc_address}", folder / "a.jsonl")
    assert json.loads(done.stdout)["requests"]["same"] == 2


def test_logged_calls_that_grpc_cannot_carry_are_left_out_and_counted(server, mixed, folder):
    url = f"grpc://{server.grpc_address}"
    with_a_list = json.dumps(json.loads(mixed[0]) | {"parameters": '{"a": []}'}).encode()
    (folder / "a.jsonl").write_bytes(mixed[0])
    (folder / "b.jsonl").write_bytes(mixed[2] * 2 + with_a_list)
    routes = "(2 to /v2/models/counter/generate_stream, 1 to /v2/models/m/infer)"
    done = compare(url, url, folder)
    assert done.returncode == 0
    assert done.stderr.count(routes) == 1
    reason = "no difference in 1 request; 3 more could not be sent over gRPC"
    assert json.loads(done.stdout)["reason"] == reason
    done = compare(server.url, url, folder / "b.jsonl")
    assert (done.returncode, done.stdout) == (2, "")
    assert "nothing to send over gRPC" in done.stderr
    assert routes in done.stderr


def test_a_replayed_request_leaves_the_same_line(logged, mixed, folder):
    body = {"id": "a", "inputs": [tensor("x", [3])], "outputs": [{"name": "y"}]}
    first = logged("/v2/models/m/versions/1/infer", json=body | {"parameters": {"add": 5}})
    sent = [*mixed[:4], json.dumps(first).encode()]
    (folder / "a.jsonl").write_bytes(b"".join(sent))
    for request, line in zip(read_requests(folder), map(json.loads, sent), strict=True):
        again = logged(request.path, request.headers, content=request.body)
        for key in ("id", "model", "version", "parameters", "inputs"):
            assert repr(again[key]) == repr(line[key])
        assert line["streams"] or repr(again["outputs"]) == repr(line["outputs"])


@pytest.mark.parametrize(
    ("protocol", "body", "path"),
    [
        ("v2", b'{"a": 1}', "/v2/models/m/versions/old/infer"),
        ("tfserving", b'{"a": 1}', "/v1/models/m/labels/old:predict"),
        ("mlflow", b"PAR1\xffPAR1", "/invocations"),
    ],
)
def test_a_body_that_its_model_reads_is_replayed_as_it_came(folder, protocol, body, path):
    log = recorder.Recorder(LogFolder("", folder, 1 << 20, None), 1)
    line = predictions.Prediction(log, Endpoint(None, protocol), Caller({}, None, "http", "", ""))
    line.add_request(Request(verbatim(body), ()), Address("m", None, "old"), Description("", {}))
    line.save("m", 1, None, 0)
    asyncio.run(log.flush())
    assert [(x.path, x.body) for x in read_requests(folder)] == [(path, body)]


@pytest.mark.heavy
def test_a_tables_missing_cells(repository, folder):
    import joblib
    import pandas as pd
    from sklearn.dummy import DummyRegressor

    rows = pd.DataFrame({"city": ["Köln", None], "size": [None, 2.5]})
    joblib.dump(DummyRegressor().fit(rows, [1, 2]), repository / "flat.joblib")
    app = create_app(repository / "flat.joblib", log_predictions=folder)
    with TestClient(app) as client:
        body = {"instances": [{"city": "Köln", "size": None}, {"city": None, "size": 2.5}]}
        assert client.post("/v1/models/flat:predict", json=body).status_code == 200
    (request,) = read_requests(folder)
    with TestClient(app) as client:
        assert client.post(request.path, content=request.body).status_code == 200
    assert [repr(line["inputs"]) for line in lines(folder)] == 2 * [
        "[['city', 'BYTES[2]', ['Köln', None]], ['size', 'FP64[2]', [nan, 2.5]]]"
    ]


def test_workers_share_the_bound_with_an_earlier_run_and_delete_only_logs(serve, folder):
    folder.mkdir()
    earlier = folder / "predictions-000007-20200101T000000Z.jsonl"
    earlier.write_text("{}\n" * 100_000)
    others = [folder / x for x in ("notes.jsonl", "predictions-old.jsonl", f"{earlier.name}.gz")]
    for other in others:
        other.write_text("{}\n" * 200_000)
    flags = "--demo", "--workers=2", "--record-max-size=400KB"
    server = serve(*flags, f"--log-predictions={folder}")

    def send(number):
        with httpx.Client(base_url=server.url, trust_env=False, verify=False) as client:
            shout(client, f"{number:02}" * 2000)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(send, range(80)))
    eventually(lambda: metric(server, "prediction_log_written_total") == 80)
    shout(server.http, "last")
    assert server.stop() == 0
    for other in others:
        other.unlink()
    assert not earlier.exists()
    assert 350_000 < sum(x.stat().st_size for x in files(folder)) <= 400_000
    assert max(x.stat().st_size for x in files(folder)) <= 25_000
    *kept, last = texts(folder)
    assert last == "last"
    assert len(set(kept)) == len(kept) == query(folder, "count(*)")[0][0] - 1


def test_half_a_line_from_a_killed_server_is_removed(folder):
    log = LogFolder("", folder, 1 << 30, None)
    log.append(b"1\n")
    with files(folder)[0].open("ab") as file:
        file.write(b"2" * 3_000_000)
    log.append(b"3\n")
    assert lines(folder) == [1, 3]


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_full_disk_drops_lines_until_there_is_room(serve, folder):
    server = serve("--demo", f"--log-predictions={folder}", "--record-max-size=10MB")

    def send(text, result, count):
        shout(server.http, text)
        eventually(lambda: metric(server, f"prediction_log_{result}_total") == count)

    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (50_000, -1))
    send("a" * 20_000, "written", 1)
    send("b" * 20_000, "dropped", 1)
    assert files(folder)[0].read_bytes().endswith(b"\n")
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (-1, -1))
    send("c" * 6_000_000, "dropped", 2)  # Larger than the whole folder may be.
    send("d", "written", 2)
    assert texts(folder) == ["a" * 20_000, "d"]
    assert server.log.count("are being dropped: File too large") == 1


@contextlib.contextmanager
def hung(folder):
    """No write ends meanwhile."""
    with (folder / ".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def test_a_slow_disk_holds_up_no_request_and_bounds_the_memory(folder, monkeypatch):
    monkeypatch.setattr(recorder, "_MOST_WAITING_BYTES", 100_000)
    with TestClient(create_app(demo=True, log_predictions=folder)) as client, hung(folder):
        for _ in range(20):
            shout(client, "a" * 10_000)
        text = client.get("/metrics").text.partition("\ntensorgate_prediction_log_dropped_total")[2]
    assert 4 <= len(lines(folder)) == 20 - float(text.split()[0]) < 10


def test_a_stream_that_is_too_long_is_dropped(site, folder, monkeypatch):
    monkeypatch.setattr(predictions, "_MOST_STREAMED_BYTES", 1)
    with TestClient(create_app(site[1].gate.repository / "counter", log_predictions=folder)) as app:
        for start in (0, 2):
            assert "3.0" in app.post("/v2/models/counter/generate_stream", json={"X": start}).text
    assert [line["inputs"][0][2] for line in lines(folder)] == [[2]]


def test_a_hung_disk_does_not_stop_the_shutdown(serve, folder):
    setup = "from tensorgate.api.capture import recorder; recorder._LONGEST_FLUSH_S = 0.1"
    server = serve("--demo", f"--log-predictions={folder}", setup=setup)
    with hung(folder):
        shout(server.http, "a")
        assert server.stop() == 0
    assert "1 line did not reach" in server.log


def test_a_request_that_the_shutdown_cuts_short_has_its_line(serve, repository, folder):
    gate = Gate(repository)
    gate.write()
    server = serve(repository, f"--log-predictions={folder}", "--shutdown-timeout-s=0.1")
    with gate.marker("hold"):
        pending = infer_later(server, "m", [HOLD])
        eventually(gate.calls)
        server.process.terminate()
        assert pending.reply().status_code == 503
    server.stop()
    assert [(x["status"], x["inputs"][0][2]) for x in lines(folder)] == [(503, [HOLD])]


def test_each_flag_has_its_own_fraction(folder, tmp_path):
    file = tmp_path / "requests.jsonl"
    given = {"log_predictions": folder, "log_predictions_fraction": 0.25, "record_requests": file}
    with TestClient(create_app(demo=True, **given)) as client:
        for _ in range(200):
            shout(client, "a")
    assert 10 < len(lines(folder)) < 100
    assert len(read_requests(file)) == 200


@pytest.mark.parametrize(
    ("name", "others", "words"),
    [
        ("file", {}, "log_predictions: cannot write"),
        ("models/log", {}, "among the models"),
        ("log", {"record_fraction": 0.5}, "set log_predictions_fraction"),
    ],
)
def test_what_is_refused_at_start(tmp_path, repository, name, others, words):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=words):
        create_app(repository, log_predictions=tmp_path / name, **others)
