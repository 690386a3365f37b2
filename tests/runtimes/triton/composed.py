"""Small Triton models that take and give one INT64 tensor, and a client for their streams."""

import contextlib
import http.client
import json
import textwrap
from pathlib import Path

from tests.support import PATIENCE_S, eventually

_PRELUDE = """\
import asyncio
import itertools
import json
import os
import threading
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL


def x_of(request, name="x"):
    return pb.get_input_tensor_by_name(request, name).as_numpy()


def y_of(response):
    return pb.get_output_tensor_by_name(response, "y").as_numpy()


def answer(y):
    return pb.InferenceResponse([pb.Tensor("y", np.array(y, np.int64, ndmin=1))])


def call(model, x, **more):
    inputs = [pb.Tensor("x", x)]
    return pb.InferenceRequest(
        model_name=model, inputs=inputs, requested_output_names=["y"], **more
    )


def options(request):
    return json.loads(request.parameters())


def wait_for(file):
    while not Path(file).exists():
        time.sleep(0.005)

"""

DECOUPLED = "model_transaction_policy { decoupled: true }"
DOUBLE = """
class TritonPythonModel:
    def execute(self, requests):
        return [answer(x_of(request) * 2) for request in requests]
"""
NATIVE_DOUBLE = """
class Double(Model):
    inputs = [TensorSpec("x", "INT64", [-1])]
    outputs = [TensorSpec("y", "INT64", [-1])]

    def predict(self, inputs):
        return {"y": inputs["x"] * 2}
"""
NATIVE_COUNT = """
class Count(Model):
    inputs = [TensorSpec("x", "INT64", [-1])]
    outputs = [TensorSpec("y", "INT64", [-1])]

    def predict(self, inputs):
        for number in range(inputs["x"][0]):
            yield {"y": [number]}
        if inputs["x"][0] == 1:
            raise RuntimeError("one is too few")
"""


def _write_config(repository, name, config, outputs):
    folder = Path(repository) / name
    (folder / "1").mkdir(parents=True, exist_ok=True)
    tensors = [("input", "x"), *(("output", output) for output in outputs)]
    lines = [f'{kind} {{ name: "{x}" data_type: TYPE_INT64 dims: -1 }}' for kind, x in tensors]
    (folder / "config.pbtxt").write_text("\n".join([*lines, config]))
    return folder


def write_python(repository, name, source, config="", toml=None):
    folder = _write_config(repository, name, f'backend: "python"\n{config}', "y")
    (folder / "1/model.py").write_text(_PRELUDE + textwrap.dedent(source))
    if toml:
        (folder / "model.toml").write_text(toml)


def write_ensemble(repository, name, *steps, outputs="y", version=-1):
    """A step is its model, the tensor that it takes and the one that it makes."""
    entries = "".join(
        f'step {{ model_name: "{model}" model_version: {version} '
        f'input_map {{ key: "x" value: "{takes}" }} output_map {{ key: "y" value: "{makes}" }} }}\n'
        for model, takes, makes in steps
    )
    config = f'platform: "ensemble"\nensemble_scheduling {{\n{entries}}}'
    _write_config(repository, name, config, outputs)


def write_onnx_double(repository, name):
    from onnx import TensorProto, helper, save

    x, y = (helper.make_tensor_value_info(n, TensorProto.INT64, [None]) for n in "xy")
    graph = helper.make_graph([helper.make_node("Add", ["x", "x"], ["y"])], name, [x], [y])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    (folder := Path(repository) / name / "1").mkdir(parents=True)
    save(model, folder / "model.onnx")


def generate(server, model, x, **parameters):
    return server.http.post(f"/v2/models/{model}/generate", json={"x": x, **parameters})


def y_from(server, model, x, **parameters):
    reply = generate(server, model, x, **parameters)
    assert reply.status_code == 200, reply.text
    return reply.json()["y"]


@contextlib.contextmanager
def events(server, model, x, **parameters):
    """Yields an iterator of each event's `y`, or its error. Leaving the block hangs up."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE_S)
    body = json.dumps({"x": x, **parameters}, default=str)
    with contextlib.closing(connection):
        connection.request("POST", f"/v2/models/{model}/generate_stream", body)
        with connection.getresponse() as reply:
            assert reply.status == 200, reply.read()
            assert reply.headers["content-type"].startswith("text/event-stream")
            found = (json.loads(line.removeprefix(b"data: ")) for line in reply if line.strip())
            yield (event.get("error") or event["y"] for event in found)


def streamed(server, model, x, **parameters):
    with events(server, model, x, **parameters) as stream:
        return list(stream)


def noted(file):
    """What a model writes to `file`, once it has."""
    return eventually(lambda: file.exists() and file.read_text(), f"a note in {file.name}")
