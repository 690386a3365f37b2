"""MindSpore's service, through a client that protoc builds from the schema."""

import importlib
import subprocess
import sys

import numpy as np
import pytest

from tests.grpc.support import connect
from tests.grpc.test_tfserving import refusal
from tests.runtimes.transforms.pictures import encode, noise
from tests.support import ROOT, Server, write_model

DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64".split()  # noqa: SIM905
EVERY_TYPE = """
NAMES = "BOOL INT8 UINT8 INT16 UINT16 INT32 UINT32 INT64 UINT64 FP16 FP32 FP64".split()

class EveryType(Model):
    inputs = [TensorSpec(f"in_{name}", name, None) for name in NAMES]
    outputs = [TensorSpec(name, name, None) for name in reversed(NAMES)]

    def predict(self, inputs):
        return {name: inputs[f"in_{name}"].T for name in NAMES}
"""
BRIGHTEN = """
class Brighten(Model):
    inputs = [TensorSpec("x", "UINT8", [-1, -1, -1, 3]), TensorSpec("by", "INT32", [])]
    outputs = [TensorSpec("never", "FP32", [1], optional=True), TensorSpec("y", "INT32", None)]

    def predict(self, inputs):
        return {"y": inputs["x"].astype(np.int32) + inputs["by"]}
"""


@pytest.fixture(scope="module")
def schema(tmp_path_factory):
    folder = tmp_path_factory.mktemp("client")
    outputs = [f"--python_out={folder}", f"--grpc_python_out={folder}"]
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs, "mindspore.proto"]
    subprocess.run(protoc, cwd=ROOT / "schemas/grpc", check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return importlib.import_module("mindspore_pb2"), importlib.import_module(
            "mindspore_pb2_grpc"
        )


class Client:
    def __init__(self, schema, channel):
        self.request, self.stub = schema[0].PredictRequest, schema[1].MSServiceStub(channel)

    def predict(self, *tensors, images=()):
        data = [x if isinstance(x, dict) else as_tensor(x) for x in tensors]
        return [
            np.frombuffer(x.data, DTYPES[x.tensor_type - 1]).reshape(x.tensor_shape.dims)
            if x.tensor_type
            else None
            for x in self.stub.Predict(self.request(data=data, images=images)).result
        ]


def as_tensor(array):
    kind = f"MS_{array.dtype.name.upper()}"
    return {"tensor_shape": {"dims": array.shape}, "tensor_type": kind, "data": array.tobytes()}


@pytest.fixture(scope="module")
def client(schema, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mindspore")
    write_model(folder / "models", "types", EVERY_TYPE)
    write_model(folder / "models", "brighten", BRIGHTEN, config="[images.x]")
    server = Server(folder, folder / "models", "--grpc-port=0", "--mindspore-model=brighten")
    with server, connect(server.grpc_address) as channel:
        yield Client(schema, channel)


def test_the_only_model_takes_twelve_datatypes_by_position(schema, repository, serve):
    write_model(repository, "types", EVERY_TYPE)
    write_model(repository, "words", BRIGHTEN.replace('"FP32"', '"BYTES"'))
    server = serve(repository, "--grpc-port=0", "--model-control-mode=explicit", "--load-model=*")
    arrays = [np.arange(6).reshape(2, 3).astype(dtype) for dtype in DTYPES]
    with connect(server.grpc_address) as channel:
        client = Client(schema, channel)
        code, text = refusal(client.predict, *arrays)
        assert (code, "--mindspore-model" in text) == ("FAILED_PRECONDITION", True)

        server.http.post("/v2/repository/models/words/unload")
        for sent, came in zip(arrays, reversed(client.predict(*arrays)), strict=True):
            np.testing.assert_array_equal(came, sent.T, strict=True)
        assert client.predict(*(x[:0] for x in arrays))[0].shape == (3, 0)

        server.http.post("/v2/repository/models/words/load")
        server.http.post("/v2/repository/models/types/unload")
        code, text = refusal(client.predict, *arrays)
        assert (code, "output 'never' is BYTES" in text) == ("UNIMPLEMENTED", True)


def test_an_empty_request_and_test_get_empty_replies(client):
    assert client.predict() == []
    assert not client.stub.Test(client.request(data=[{}])).result


def test_images_go_to_their_input_and_tensors_to_the_others(client):
    pixels = np.stack([noise(4, 5, seed=seed) for seed in (1, 2)])
    absent, result = client.predict(np.int32(7), images=[{"images": map(encode, pixels)}])
    assert absent is None
    np.testing.assert_array_equal(result, pixels.astype(np.int32) + 7)
    np.testing.assert_array_equal(client.predict(pixels, np.int32(7))[1], result)


PIXELS, ONE = np.zeros((1, 1, 1, 3), np.uint8), np.int32(1)


@pytest.mark.parametrize(
    ("tensors", "images", "text"),
    [
        ([PIXELS], [], "missing input 'by'"),
        ([PIXELS, ONE, ONE], [], "expected at most 2 tensors, for 'x', 'by' in that order; got 3"),
        ([ONE, PIXELS], [], "input 'x': expected datatype UINT8, got INT32"),
        ([PIXELS, {"data": b"1"}], [], "input 'by': tensor_type must be from 1 to 12, got 0"),
        ([PIXELS, as_tensor(ONE) | {"data": b"1"}], [], "takes 4 bytes, got 1"),
        ([as_tensor(PIXELS) | {"tensor_shape": {"dims": [-1, -1, 1, 3]}}], [], "negative"),
        ([PIXELS], [{"input_index": 1}], "input 'by' takes INT32 values, not images"),
        ([ONE], [{"input_index": 2}], "input_index must be a position among 'x', 'by', got 2"),
        ([ONE], [{}, {}], "input 'x' is given twice"),
        ([ONE], [{"images": [b"no picture"]}], "input 'x'"),
    ],
)
def test_a_wrong_request_is_explained(client, tensors, images, text):
    code, came = refusal(client.predict, *tensors, images=images)
    assert code == "INVALID_ARGUMENT"
    assert text in came
