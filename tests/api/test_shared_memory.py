"""System shared memory, through tritonclient's own utilities, over both transports."""

import contextlib
import json
import mmap
import os
import queue
import signal
import uuid
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
import tritonclient.utils.shared_memory as shm
from tritonclient.utils import InferenceServerException, serialize_byte_tensor

from tests.gates import HOLD, Gate, Pending, children_of, metric, outputs, tensor
from tests.runtimes.triton.folders import X_TO_Y, write_python
from tests.support import PATIENCE_S, Server, eventually, write_model

PAGE = mmap.PAGESIZE
ROUTE = "/v2/systemsharedmemory"
FLAGS = "--allow-shared-memory", "--grpc-port=0"
MIXED = """
class Mixed(Model):
    inputs = [TensorSpec("words", "BYTES", [-1]), TensorSpec("x", "INT64", [-1])]
    outputs = inputs

    def predict(self, inputs):
        inputs["x"] += 1
        return inputs
"""
STREAMING = """
class TritonPythonModel:
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        for value in read(requests[0], "x"):
            sender.send(respond(y=np.int64([value])))
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    models = tmp_path_factory.mktemp("shm") / "models"
    gate = Gate(models)
    gate.write(factor=2)
    write_model(models, "mixed", MIXED, config='execution = "process"')
    config = X_TO_Y.replace("FP32", "INT64") + "model_transaction_policy { decoupled: true }"
    write_python(models, "streaming", STREAMING, config)
    with Server(models.parent, models, *FLAGS, "--max-body-size=8MiB") as server:
        yield server, gate


@contextlib.contextmanager
def new_object(size):
    key = f"/tensorgate-test-{uuid.uuid4().hex}"
    handle = shm.create_shared_memory_region(key, key, size)
    try:
        yield key, handle
    finally:
        shm.destroy_shared_memory_region(handle)


def connect(server, library):
    address = server.grpc_address if library is tritonclient.grpc else f"127.0.0.1:{server.port}"
    return library.InferenceServerClient(address)


def register(server, name, key, byte_size, **more):
    body = {"key": key, "byte_size": byte_size, **more}
    return server.http.post(f"{ROUTE}/region/{name}/register", json=body)


@pytest.fixture
def file(server):
    """The object behind the region "r", which starts with the INT64 3."""
    path = Path(f"/dev/shm/tensorgate-test-{uuid.uuid4().hex}")
    path.write_bytes(np.int64(3).tobytes().ljust(PAGE, b"\0"))
    assert register(server, "r", f"/{path.name}", PAGE).status_code == 200
    yield path
    server.http.post(f"{ROUTE}/unregister")
    path.unlink(missing_ok=True)


def place(size=8, offset=0, region="r", **more):
    names = "shared_memory_region", "shared_memory_byte_size", "shared_memory_offset"
    return dict(zip(names, (region, size, offset), strict=True), **more)


def given(count=1, **where):
    return {"name": "x", "datatype": "INT64", "shape": [count], "parameters": place(**where)}


def wanted(name="y", offset=8, **where):
    return {"name": name, "parameters": place(offset=offset, **where)}


def written(file):
    return np.frombuffer(file.read_bytes(), np.int64)[1]


both = pytest.mark.parametrize("library", [tritonclient.http, tritonclient.grpc])


@both
@pytest.mark.parametrize("count", [2, 700_000])
def test_inputs_and_outputs(server, library, count):
    x, size = np.arange(count), 8 * count
    with new_object(PAGE + 2 * size) as (key, memory), connect(server, library) as client:
        shm.set_shared_memory_region(memory, [x], offset=PAGE)
        client.register_system_shared_memory("window", key, 2 * size, offset=PAGE)
        shared, words = library.InferInput("x", [count], "INT64"), np.array([b"a"], object)
        shared.set_shared_memory("window", size)
        inputs = [shared, library.InferInput("words", [1], "BYTES").set_data_from_numpy(words)]
        asked = [library.InferRequestedOutput(name) for name in ("x", "words")]
        asked[0].set_shared_memory("window", size, offset=size)
        result = client.infer("mixed", inputs, outputs=asked)
        client.unregister_system_shared_memory("window")
        assert result.as_numpy("words").tolist() == [b"a"]
        output = result.get_output("x")
        assert (output["shape"] if library is tritonclient.http else output.shape) == [count]
        after = shm.get_contents_as_numpy(memory, np.int64, [2, count], offset=PAGE).copy()
        np.testing.assert_array_equal(after, [x, x + 1])  # The model wrote only to its own copy.


@both
def test_strings(server, library):
    words = np.array([b"", b"a\0b", "é".encode()], object)
    packed = serialize_byte_tensor(words)
    with new_object(128) as (key, memory), connect(server, library) as client:
        shm.set_shared_memory_region(memory, [packed])
        client.register_system_shared_memory("text", key, 128)
        shared, asked = (
            library.InferInput("words", [3], "BYTES"),
            library.InferRequestedOutput("words"),
        )
        shared.set_shared_memory("text", len(packed.item()))
        asked.set_shared_memory("text", 64, offset=64)
        x = library.InferInput("x", [1], "INT64").set_data_from_numpy(np.int64([1]))
        client.infer("mixed", [shared, x], outputs=[asked])
        client.unregister_system_shared_memory()
        assert shm.get_contents_as_numpy(memory, np.object_, [3], 64).tolist() == words.tolist()


def test_a_stream_writes_an_output_once(server, file):
    file.write_bytes(np.int64([3, 4, 0]).tobytes())
    x, y = (
        tritonclient.grpc.InferInput("x", [2], "INT64"),
        tritonclient.grpc.InferRequestedOutput("y"),
    )
    x.set_shared_memory("r", 16)
    y.set_shared_memory("r", 8, offset=16)
    errors = queue.Queue()
    with connect(server, tritonclient.grpc) as client:
        client.start_stream(lambda result, error: errors.put(error))
        client.async_stream_infer("streaming", [x], outputs=[y])
        assert errors.get(timeout=PATIENCE_S) is None
        assert "second response" in str(errors.get(timeout=PATIENCE_S))
    assert file.read_bytes() == np.int64([3, 4, 3]).tobytes()


def test_both_transports_see_the_same_regions(server, file):
    row = {"name": "r", "key": f"/{file.name}", "offset": 0, "byte_size": PAGE}
    assert server.http.get(f"{ROUTE}/status").json() == [row]
    assert server.http.get(f"{ROUTE}/region/r/status").json() == [row]
    assert "system_shared_memory" in server.http.get("/v2").json()["extensions"]
    assert f"{ROUTE}/status" in server.http.get("/openapi.json").json()["paths"]
    with connect(server, tritonclient.grpc) as client:
        assert "system_shared_memory" in client.get_server_metadata().extensions
        region = client.get_system_shared_memory_status().regions["r"]
        assert {name: getattr(region, name) for name in row} == row
        for status, call in {
            "ALREADY_EXISTS": lambda: client.register_system_shared_memory("r", row["key"], 8),
            "INTERNAL": lambda: client.register_system_shared_memory("s", row["key"] + "x", 8),
            "INVALID_ARGUMENT": lambda: client.register_system_shared_memory("s", row["key"], 0),
            "NOT_FOUND": lambda: client.get_system_shared_memory_status("s"),
        }.items():
            with pytest.raises(InferenceServerException, match=status):
                call()
        client.unregister_system_shared_memory("unknown")
        client.unregister_system_shared_memory("r")
    assert server.http.get(f"{ROUTE}/region/r/status").status_code == 404
    assert file.exists()


def test_a_repeated_request_uses_its_regions_each_time(server, file):
    for value in (3, 4, 5):
        file.write_bytes(np.int64([value, 0]).tobytes())
        assert outputs(server.infer("m", inputs=[given()]))["y"] == [2 * value]
        reply = server.infer("m", inputs=[tensor("x", [value])], outputs=[wanted()])
        assert reply.json()["outputs"] == [{"name": "y", "datatype": "INT64", "shape": [1]}]
        assert written(file) == 2 * value


@pytest.mark.parametrize(
    ("inputs", "asked", "status", "text"),
    [
        ([given(region="other")], [], 404, "'other'"),
        ([given(offset=PAGE - 7)], [], 400, f"ends at byte {PAGE + 1}"),
        ([given(offset=-8)], [], 400, "0 or more"),
        ([given(size=None)], [], 400, "shared_memory_byte_size"),
        ([given(size=4)], [], 400, "takes 8 bytes, got 4"),
        ([given(), given()], [], 400, "twice"),
        ([given() | {"data": [1]}], [], 400, "both data"),
        ([given() | {"name": "extra"}], [], 400, "missing input"),
        ([given()], [wanted(size=7)], 500, "takes 8 bytes"),
        ([given()], [wanted(size=PAGE)], 400, "ends at byte"),
        ([given()], [wanted(classification=1)], 400, "classification"),
        ([given()], [wanted(binary_data=True)], 400, "binary_data"),
        ([given()], [{"name": "y"}, wanted()], 400, "twice"),
        ([given()], [wanted(), wanted("pid", offset=12)], 400, "overlap"),
    ],
)
def test_a_wrong_request_writes_nothing(server, file, inputs, asked, status, text):
    reply = server.infer("m", inputs=inputs, outputs=asked)
    assert (reply.status_code, written(file)) == (status, 0)
    assert text in reply.json()["error"]


def test_a_wrong_registration(server, file, tmp_path):
    for size, offset in ((0, 0), (PAGE + 1, 0), (8, 8), (8, PAGE), (8, -PAGE), (2**70, 0)):
        assert register(server, "s", file.name, size, offset=offset).status_code == 400
    (outside := tmp_path / "outside").write_bytes(bytes(8))
    for key in (f"../..{outside}", str(outside), "", "/", "a\0b", "\ud800", "/sem.lock"):
        body = b'{"key": %b, "byte_size": 8}' % json.dumps(key).encode()
        assert server.http.post(f"{ROUTE}/region/s/register", content=body).status_code == 400
    for make in (lambda: file.symlink_to(outside), lambda: os.mkfifo(file)):
        file.unlink()
        make()
        assert register(server, "s", file.name, 8).status_code == 500
    reply = server.http.post(f"{ROUTE}/unregister", headers={"origin": "http://page.example"})
    assert reply.status_code == 403
    assert [x["name"] for x in server.http.get(f"{ROUTE}/status").json()] == ["r"]


def test_inputs_are_held_to_the_size_limit(server, file):
    os.truncate(file, 2**33)  # It takes no memory until it is written.
    assert register(server, "huge", file.name, 2**33).status_code == 200
    reply = server.infer("m", inputs=[given(2**30, size=2**33, region="huge")])
    assert reply.status_code == 413
    assert "max_body_size" in reply.json()["error"]


def test_an_object_that_shrinks_or_goes(server, file):
    for change in (
        lambda: os.truncate(file, 4),
        file.unlink,
        lambda: file.write_bytes(bytes(PAGE)),
    ):
        change()
        assert server.infer("m", inputs=[given()]).status_code == 500
        assert server.infer("m", inputs=[tensor("x", [1])], outputs=[wanted()]).status_code == 500
    assert written(file) == 0


@contextlib.contextmanager
def held_call(site, **body):
    server, gate = site
    gate.forget()
    with gate.marker("hold"):
        body |= {"inputs": [tensor("x", [HOLD])], "outputs": [wanted()]}
        pending = Pending(server, "/v2/models/m/infer", body)
        eventually(gate.calls, "the call to begin")
        yield pending


def test_a_call_keeps_a_region_that_is_unregistered(site, server, file):
    with held_call(site) as pending:
        assert server.http.post(f"{ROUTE}/region/r/unregister").status_code == 200
    assert (pending.reply().status_code, written(file)) == (200, 2 * HOLD)


@pytest.mark.parametrize("timeout_us", [500_000, 0])
def test_a_call_that_has_ended_writes_nothing(site, server, file, timeout_us):
    with held_call(site, parameters={"timeout": timeout_us}) as pending:
        if timeout_us:
            assert pending.reply().status_code == 504
        else:
            pending.hang_up()
            eventually(lambda: metric(server, "requests_total", status="499"), "the hang-up")
    assert server.infer("m", inputs=[given()]).status_code == 200  # It runs after the other.
    assert written(file) == 0


def test_every_worker_has_the_regions(serve, repository):
    Gate(repository).write(factor=2)
    server = serve(repository, *FLAGS, "--workers=2")

    def ask_each_worker():
        """Connections that stay open are shared out among the workers."""
        seen = set()

        def has_seen_both():
            body = {"inputs": [given()]}
            for pending in [Pending(server, "/v2/models/m/infer", body) for _ in range(4)]:
                result = outputs(pending.reply())
                assert result["y"] == [6]
                seen.update(result["pid"])
            return len(seen) == 2

        eventually(has_seen_both, "both workers to answer")
        return seen

    with new_object(8) as (key, memory):
        shm.set_shared_memory_region(memory, [np.int64([3])])
        with connect(server, tritonclient.grpc) as client:
            client.register_system_shared_memory("r", key, 8)
        assert register(server, "r", key, 8).status_code == 400
        server.http.close()
        victim = ask_each_worker().pop()
        os.kill(victim, signal.SIGKILL)
        eventually(lambda: victim not in children_of(server.process.pid), "the worker to end")
        assert victim not in ask_each_worker()
        with connect(server, tritonclient.http) as client:
            client.unregister_system_shared_memory("r")
        calls = [Pending(server, "/v2/models/m/infer", {"inputs": [given()]}) for _ in range(8)]
        assert {call.reply().status_code for call in calls} == {404}


def test_it_is_off_without_its_flag(demo):
    assert "system_shared_memory" not in demo.http.get("/v2").json()["extensions"]
    shared = {"name": "measurements", "datatype": "FP32", "shape": [1, 4], "parameters": place(16)}
    for reply in (register(demo, "r", "/key", 8), demo.infer("iris", inputs=[shared])):
        assert reply.status_code == 400
        assert "--allow-shared-memory" in reply.json()["error"]
