"""What each protocol writes beside the tensors."""

import json
from dataclasses import replace

import numpy as np

from tensorgate.contract import Response
from tensorgate.protocols.kserve import infer
from tensorgate.protocols.kserve import metadata as v2_metadata
from tensorgate.protocols.kserve.request import RequestBuilder
from tensorgate.protocols.tfserving import metadata as tf_metadata
from tensorgate.protocols.tfserving import predict
from tests.protocols.calls import body, model

MODEL = model(("x", "FP32", [-1]), outputs=[("y", "FP32", None), ("100%", "BYTES", None)])


def test_v2_writes_the_parameters_of_a_response():
    entry = {"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}
    call = infer.decode(body({"inputs": [entry]}), MODEL)
    assert json.loads(call.reply(Response({}, "m", 1, {"k": 2})).json)["parameters"] == {"k": 2}
    assert "parameters" not in json.loads(call.reply(Response({}, "m", 1, {})).json)


def test_a_v2_request_can_be_built_without_json():
    def read(raw, name, datatype, shape, signature):
        return np.frombuffer(raw, datatype.dtype)

    builder = RequestBuilder(MODEL, {"id": "a"})
    builder.add_input("x", "FP32", [2], None, read, np.float32([1, 2]).tobytes())
    builder.add_output("y", {})
    request = builder.finish().request
    assert (request.id, request.inputs["x"].tolist(), request.outputs) == ("a", [1, 2], ("y",))


def test_rows_of_any_size_are_written_whole():
    y = np.arange(3 * 70_000, dtype=np.float32).reshape(3, -1)
    texts = ["", "é" * 500_000, "],["]
    outputs = {"y": y, "100%": np.array([text.encode() for text in texts], object)}
    reply = predict.decode(body({"instances": [1]}), MODEL).reply(Response(outputs, "m", 1))
    rows = [{"y": row, "100%": text} for row, text in zip(y.tolist(), texts, strict=True)]
    assert json.loads(reply.json) == {"predictions": rows}


def test_only_v2s_metadata_names_the_device():
    on_a_gpu = replace(MODEL, device="cuda:1")
    assert v2_metadata.model_metadata("m", [1], on_a_gpu)["parameters"] == {"device": "cuda:1"}
    assert list(tf_metadata.model_metadata("m", 1, on_a_gpu)["metadata"]) == ["signature_def"]
    assert "parameters" not in v2_metadata.model_metadata("m", [1], MODEL)
