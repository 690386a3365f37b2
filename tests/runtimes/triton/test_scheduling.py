"""Priorities, queue timeouts, a model's own readiness, unread streams, and what steps pass on."""

import pytest

from tests.gates import Pending, wait_for_queue
from tests.runtimes.triton.composed import DECOUPLED, generate, write_python, y_from
from tests.runtimes.triton.folders import triton_server
from tests.support import eventually

# Answers with the number of its call. `is_ready` does what a file says.
TURNS = """
class TritonPythonModel:
    turns = itertools.count()

    def execute(self, requests):
        (request,) = requests
        if gate := options(request).get("gate"):
            Path(gate + ".begun").touch()
            wait_for(gate)
        return [answer(next(self.turns))]

    def is_ready(self):
        state = Path(pb.get_model_dir()).parents[2] / "state"
        return eval(state.read_text()) if state.exists() else True
"""
QUEUES = """dynamic_batching {
    priority_levels: 4 default_priority_level: 2
    priority_queue_policy { key: 1 value { max_queue_size: 1 } }
    priority_queue_policy { key: 4 value { default_timeout_microseconds: 1000 } }
}"""
COUNTS = """
class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        sender = request.get_response_sender()
        with open(options(request).get("journal", os.devnull), "ab", 0) as journal:
            for number in range(x_of(request)[0]):
                journal.write(b".")
                sender.send(answer(np.full(options(request).get("width", 1), number)))
        sender.send(flags=FINAL)
"""
READS = """
class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        given = options(request)
        first = call("counts", x_of(request), parameters=given).exec(decoupled=True)
        if "gate" in given:
            wait_for(given["gate"])
        second = list(call("counts", np.int64([2])).exec(decoupled=True))
        *rest, last = first
        if last.has_error():
            return [last]
        return [answer([len(rest) + 1, len(second)])]
"""
NOTES = """
class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        dtype = np.int32 if options(request) else np.int64
        y = pb.Tensor("y", (x_of(request) + len(request.inputs())).astype(dtype))
        return [pb.InferenceResponse([y], parameters={"tokens": 3})]
"""
HINT = '{ name: "hint" data_type: TYPE_INT64 dims: -1 %s }'
CHAIN = """platform: "ensemble"
input { name: "x" data_type: TYPE_INT64 dims: -1 }
output { name: "y" data_type: TYPE_INT64 dims: -1 }
ensemble_scheduling {
  step { model_name: "notes" model_version: -1 input_map { key: "x" value: "x" }
         output_map { key: "y" value: "a" } output_map { key: "hint" value: "h" } }
  step { model_name: "notes" model_version: -1 input_map { key: "x" value: "a" }
         input_map { key: "hint" value: "h" } output_map { key: "y" value: "y" } }
}"""
THREAD = 'execution = "thread"'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("scheduling")


@pytest.fixture(scope="module")
def server(folder):
    models = folder / "models"
    write_python(models, "turns", TURNS, QUEUES)
    write_python(models, "async", TURNS.replace("def is_ready", "async def is_ready"), toml=THREAD)
    write_python(models, "counts", COUNTS, DECOUPLED, THREAD)
    write_python(models, "reads", READS, toml=THREAD)
    write_python(models, "batched", NOTES, "max_batch_size: 8", THREAD)
    write_python(
        models, "notes", NOTES, f"input {HINT % 'optional: true'} output {HINT % ''}", THREAD
    )
    (models / "chain/1").mkdir(parents=True)
    (models / "chain/config.pbtxt").write_text(CHAIN)
    with triton_server(models, "--max-held-size=64MiB") as server:
        yield server


def infer_later(server, model, shape=(1,), **parameters):
    inputs = [{"name": "x", "datatype": "INT64", "shape": shape, "data": [1]}]
    return Pending(
        server, f"/v2/models/{model}/infer", {"inputs": inputs, "parameters": parameters}
    )


def turn_of(pending):
    return pending.reply().json()["outputs"][0]["data"][0]


def hold(server, gate):
    pending = infer_later(server, "turns", gate=str(gate))
    eventually(gate.with_suffix(".begun").exists, "the call to begin")
    return pending


def test_priorities_and_their_limits(server, tmp_path):
    held, waiting = hold(server, tmp_path / "gate"), []
    for priority in (3, 0, 99, 1):
        waiting.append(infer_later(server, "turns", priority=priority))
        wait_for_queue(server, "turns", len(waiting))
    for priority, status, words in [
        (1, 503, "max_queue_size"),
        (4, 503, "default_timeout_microseconds"),
        ("high", 400, "from 1 to 4"),
    ]:
        reply = infer_later(server, "turns", priority=priority).reply()
        assert (reply.status_code, words in reply.text) == (status, True)
    (tmp_path / "gate").touch()
    first = turn_of(held)
    assert [turn_of(x) - first for x in waiting] == [4, 2, 3, 1]


@pytest.mark.parametrize("state", ["False", "1 / 0", "'yes'"])
def test_is_ready_decides_readiness(server, folder, state):
    def statuses():
        paths = ("models/turns", "models/async", "health")
        return [server.http.get(f"/v2/{path}/ready").status_code == 200 for path in paths]

    (folder / "state").write_text(state)
    assert statuses() == [False] * 3
    assert generate(server, "turns", 1).status_code == 200
    (folder / "state").unlink()
    assert statuses() == [True] * 3


def test_is_ready_does_not_wait_for_a_call(server, tmp_path):
    held = hold(server, tmp_path / "gate")
    assert server.http.get("/v2/models/turns/ready").status_code == 200
    (tmp_path / "gate").touch()
    assert held.reply().status_code == 200


def test_an_unread_stream_holds_its_model_back_until_the_reader_needs_that_model(server, tmp_path):
    (journal := tmp_path / "journal").touch()
    body = {"x": 400, "journal": str(journal), "gate": str(tmp_path / "gate")}
    pending = Pending(server, "/v2/models/reads/generate", body)
    eventually(lambda: journal.stat().st_size >= 256, "the stream to fill")
    for _ in range(20):
        server.http.get("/v2/health/live")
    assert journal.stat().st_size == 256
    (tmp_path / "gate").touch()
    assert pending.reply().json()["y"] == [400, 2]


def test_a_stream_that_is_never_read_fails_at_the_limit(server):
    assert "max_held_size" in generate(server, "reads", 100, width=1 << 17).text
    assert y_from(server, "reads", 3) == [3, 2]


def test_a_step_may_leave_out_an_optional_tensor_and_its_parameters_reach_the_caller(server):
    reply = infer_later(server, "chain").reply().json()
    assert (reply["outputs"][0]["data"], reply["parameters"]) == ([3], {"tokens": 3})


def test_an_output_of_another_datatype_gets_one_warning(server):
    for _ in range(2):
        reply = infer_later(server, "notes", narrow=True).reply().json()
        assert reply["outputs"][0]["datatype"] == "INT32"
    server.wait_for_log("is INT32, but its config says INT64")
    assert server.log.count("but its config says") == 1


def test_a_shape_that_misses_by_the_batch_dimension_names_max_batch_size(server):
    assert "max_batch_size is 8" in infer_later(server, "batched").reply().text
    assert "max_batch_size is 0" in infer_later(server, "notes", (1, 1)).reply().text
