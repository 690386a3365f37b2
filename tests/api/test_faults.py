"""A runtime's guess that the caller is at fault is logged, and `hide_model_errors` hides it."""

import logging

import pytest
from fastapi.testclient import TestClient
from onnx import TensorProto, helper

from tensorgate import create_app
from tests.runtimes.triton.composed import write_python
from tests.support import write_model

CALLS_THE_GRAPH = """
class Caller(Model):
    inputs = [TensorSpec("x", "INT64", [-1])]
    outputs = [TensorSpec("y", "INT64", [-1])]

    def predict(self, inputs, context):
        if inputs["x"][0] == 0:
            raise InvalidInput("zero is not allowed")
        return context.infer("graph", inputs)
"""
PASSES_THE_TEXT_ON = """
class TritonPythonModel:
    def execute(self, requests):
        text = call("graph", x_of(requests[0])).exec().error().message()
        error = pb.TritonError(text, pb.TritonError.INVALID_ARG)
        return [pb.InferenceResponse([], error)]
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The graph fails on every input but one of 777 elements."""
    folder = tmp_path_factory.mktemp("faults")
    x, y = (helper.make_tensor_value_info(name, TensorProto.INT64, ["n"]) for name in "xy")
    size = helper.make_tensor("size", TensorProto.INT64, [1], [777])
    graph = helper.make_graph([helper.make_node("Reshape", ["x", "size"], ["y"])], "g", [x], [y])
    graph.initializer.append(size)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    (folder / "graph").mkdir()
    (folder / "graph/model.onnx").write_bytes(model.SerializeToString())
    write_model(folder, "caller", CALLS_THE_GRAPH)
    write_python(folder, "relay", PASSES_THE_TEXT_ON)
    return folder


@pytest.mark.parametrize("hides", [False, True])
def test_the_text_is_logged_and_may_be_hidden(models, caplog, hides):
    with TestClient(create_app(models, hide_model_errors=hides)) as client:
        for name in ("graph", "caller", "relay"):
            reply = client.post(f"/v1/models/{name}:predict", json={"instances": [1, 2]})
            assert (reply.status_code, "777" in reply.text) == (400, not hides)
        own = client.post("/v1/models/caller:predict", json={"instances": [0]})
        assert own.json() == {"error": "zero is not allowed"}
    assert "777" in caplog.text
    assert "zero is not allowed" not in caplog.text


def test_callers_cannot_flood_the_log(models, caplog):
    with TestClient(create_app(models / "graph")) as client:
        for _ in range(50):
            assert client.post("/v1/models:predict", json={"instances": [1]}).status_code == 400
    assert 1 <= sum(record.levelno == logging.WARNING for record in caplog.records) <= 10
