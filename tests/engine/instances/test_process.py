"""Large tensors through a model's process, and an event loop that never waits for that process."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.gates import HOLD, Gate, factor, metric, outputs, predict_later, wait_for_queue
from tests.support import Server, eventually, write_model

PROCESS = 'execution = "process"\n'
JSON_LENGTH = "Inference-Header-Content-Length"
IN_SHARED_MEMORY, PAST_SHARED_MEMORY = 100_000, 2_200_000  # Elements of 8 bytes.

# It keeps every input, writes to it, and answers from one buffer. x[0, 1] picks a kept input.
CARELESS = """
kept, buffers = [], {}

def careless(x):
    kept.append(x)
    x += 1
    del kept[:-4]
    y = buffers.setdefault(x.shape, np.empty_like(x))
    y[...] = kept[-x.flat[1]]
    return y
"""
NATIVE = """
class Careless(Model):
    inputs = [TensorSpec("x", "INT64", [-1, -1])]
    outputs = [TensorSpec("y", "INT64", [-1, -1])]

    def predict(self, inputs):
        return {"y": careless(inputs["x"])}
"""
TRITON = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        y = careless(requests[0].inputs()[0].as_numpy())
        response = pb.InferenceResponse([pb.Tensor("y", y)])
        if y.flat[0] % 2:
            return [response]
        requests[0].get_response_sender().send(response, pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        y[...] = -1
"""
TRITON_CONFIG = """
backend: "python"
input { name: "x" data_type: TYPE_INT64 dims: [-1, -1] }
output { name: "y" data_type: TYPE_INT64 dims: [-1, -1] }
"""
# It refuses a merged call, so a batch's requests run one after the other before any is answered.
UNMERGED = """
class Unmerged(Model):
    inputs = [TensorSpec("x", "INT64", [-1, 1])]
    outputs = [TensorSpec("y", "INT64", [-1, 1])]
    buffer = np.zeros((1, 1), np.int64)

    def predict(self, inputs):
        self.buffer[...] = inputs["x"]
        return {"y": self.buffer}
"""
TEXT = """
class Text(Model):
    inputs = [TensorSpec("x", "BYTES", [-1])]
    outputs = [TensorSpec("y", "BYTES", [-1])]

    def predict(self, inputs):
        return {"y": inputs["x"][::-1]}
"""
# It stops its process after the first `x[0]` bytes of an answer of `x[1]` elements.
HALTING = """
import signal
import socket

class Halting(Model):
    inputs = [TensorSpec("x", "INT64", [2])]
    outputs = [TensorSpec("y", "INT64", [-1])]

    def predict(self, inputs):
        def send_a_part(connection, data):
            del socket.socket.send
            count = connection.send(data[: inputs["x"][0]])
            Path(self.parameters["note"]).write_text(str(os.getpid()))
            signal.raise_signal(signal.SIGSTOP)
            return count

        socket.socket.send = send_a_part
        return {"y": np.ones(inputs["x"][1], np.int64)}
"""
# It lets a held call go on, and then keeps the event loop for longer than that model's timeout.
BLOCKING = """
class Blocking(Model):
    inputs = outputs = [TensorSpec("y", "INT64", [1])]

    def predict(self, inputs):
        Path(self.parameters["hold"]).unlink()
        time.sleep(1.2)
        return inputs
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("process")
    models = folder / "models"
    write_model(models, "native", CARELESS + NATIVE, config=PROCESS)
    write_model(models, "triton", CARELESS + TRITON)
    (models / "triton/config.pbtxt").write_text(TRITON_CONFIG)
    batching = "max_batch_size = 2\nbatch_delay_ms = 20000"
    write_model(models, "unmerged", UNMERGED, config=PROCESS + batching)
    write_model(models, "text", TEXT, config=PROCESS)
    note = f'parameters = {{ note = "{folder / "halted"}" }}'
    write_model(models, "halting", HALTING, config=PROCESS + note)
    gate = Gate(models)
    gate.write(config=PROCESS)
    with Server(folder, models, "--model-control-mode=explicit", "--load-model=*") as server:
        yield server, gate, folder


def infer(server, model, x):
    size = {"binary_data_size": x.nbytes}
    tensor = {"name": "x", "datatype": "INT64", "shape": x.shape, "parameters": size}
    wanted = {"name": "y", "parameters": {"binary_data": True}}
    head = json.dumps({"inputs": [tensor], "outputs": [wanted]}).encode()
    reply = server.http.post(
        f"/v2/models/{model}/infer",
        content=head + x.tobytes(),
        headers={JSON_LENGTH: str(len(head))},
    )
    assert reply.status_code == 200, reply.text
    return np.frombuffer(reply.content, np.int64, offset=int(reply.headers[JSON_LENGTH]))


def filled(value, size, steps_back=0):
    x = np.full((1, size), value)
    x[0, 1] = steps_back
    return x


@pytest.mark.parametrize("model", ["native", "triton"])
@pytest.mark.parametrize("size", [10, IN_SHARED_MEMORY])
def test_a_model_may_keep_its_inputs_write_to_them_and_reuse_its_outputs(server, model, size):
    def last_value(value, steps_back=0):
        y = infer(server, model, filled(value, size, steps_back))
        assert y[2:].min() == y[2:].max()
        return y[-1]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(last_value, range(30))) == list(range(1, 31))
    assert [last_value(value) for value in (40, 50, 60)] == [41, 51, 61]
    assert [last_value(value, steps_back=3) for value in (70, 80, 90)] == [41, 51, 61]


def test_a_reused_output_is_copied_when_a_batch_takes_several_calls(server):
    pending = [predict_later(server, "unmerged", [[value]]) for value in (1, 2)]
    assert [outputs(request.reply())["y"] for request in pending] == [[[1]], [[2]]]


@pytest.mark.parametrize("count", [0, 3, 10_000, 40_000])
def test_strings_of_any_number_come_back_whole(server, count):
    strings = [f"string number {number} of many" for number in range(count)]
    assert outputs(predict_later(server, "text", strings).reply())["y"] == strings[::-1]


def test_a_stopped_child_with_a_full_pipe_holds_up_no_other_model(site):
    server, gate, _ = site
    pid = gate.events("loading")[-1]["pid"]
    x = np.arange(PAST_SHARED_MEMORY)
    os.kill(pid, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        try:
            large = pool.submit(infer, server, "m", x)
            eventually(lambda: metric(server, "held_bytes") > x.nbytes)
            small = predict_later(server, "m", [5])
            wait_for_queue(server, "m", 1)
            assert outputs(predict_later(server, "text", ["a"]).reply())["y"] == ["a"]
        finally:
            os.kill(pid, signal.SIGCONT)
        assert np.array_equal(large.result(), x)
    assert outputs(small.reply())["y"] == [5]


@pytest.mark.parametrize(("part", "size"), [(5, 10), (50, 10), (50, PAST_SHARED_MEMORY)])
@pytest.mark.parametrize("then", [signal.SIGCONT, signal.SIGKILL])
def test_half_an_answer_holds_up_no_other_model(site, part, size, then):
    server, _, folder = site
    note = folder / "halted"
    note.write_text("")
    pending = predict_later(server, "halting", [part, size])
    pid = int(eventually(note.read_text))
    eventually(lambda: "(stopped)" in Path(f"/proc/{pid}/status").read_text())
    assert factor(server) == 1
    os.kill(pid, then)
    if then == signal.SIGCONT:
        assert outputs(pending.reply())["y"] == [1] * size
    else:
        assert "killed by signal 9" in pending.reply().json()["error"]


def test_an_answer_that_waited_for_a_busy_event_loop_gets_no_child_killed(site):
    server, first, _ = site
    gate = Gate(first.repository, "hasty")
    gate.write(config=PROCESS + "timeout_s = 1")
    hold = gate.folder / "hold"
    config = f'execution = "inline"\nparameters = {{ hold = "{hold}" }}'
    write_model(gate.repository, "blocking", BLOCKING, config=config)
    for name in ("hasty", "blocking"):
        assert server.http.post(f"/v2/repository/models/{name}/load").status_code == 200
    hold.touch()
    held = predict_later(server, "hasty", [HOLD])
    eventually(gate.calls)
    assert server.predict("blocking", inputs=[1]).status_code == 200
    held.reply()
    assert factor(server, "hasty") == 1
    assert len(gate.events("loading")) == 1


def test_instances_keep_no_threads(site):
    server, first, _ = site
    tasks = Path(f"/proc/{server.process.pid}/task")
    before = len(list(tasks.iterdir()))
    Gate(first.repository, "several").write(config=PROCESS + "instances = 3")
    assert server.http.post("/v2/repository/models/several/load").status_code == 200
    eventually(lambda: len(list(tasks.iterdir())) <= before)
