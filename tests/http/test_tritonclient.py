"""NVIDIA's own client, against a real server."""

import numpy as np
import pytest
from tritonclient import http as triton
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from tensorgate.tensors.datatypes import DATATYPES
from tests.protocols.calls import exactly
from tests.support import Server, write_model

NAME = "every type"
# An older client takes BF16 only as float32, which it rounds by itself.
HAS_BF16 = triton_to_np_dtype("BF16") == DATATYPES["BF16"].dtype
TYPES = [name for name in DATATYPES if HAS_BF16 or name != "BF16"]
MODEL = f"""
class Echo(Model):
    inputs = outputs = [TensorSpec(name, name, [-1, -1], True) for name in {list(DATATYPES)}]

    def predict(self, inputs):
        return inputs
"""


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tritonclient")
    write_model(folder / "models", NAME, MODEL, version=3)
    arguments = folder / "models", "--model-control-mode=explicit", "--load-model=*"
    with (
        Server(folder, *arguments) as server,
        triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client,
    ):
        yield client


def sample(name, binary):
    datatype = DATATYPES[name]
    values = {
        "bool": [True, False],
        "integer": [datatype.lowest, datatype.highest, 1],
        "float": [datatype.lowest, datatype.highest, 0.1, -0.0, 1e-7, np.nan, np.inf, -np.inf],
        "bytes": [b"", b"a\0b\0", "é".encode(), b"\xff\xfe" if binary else b'"\\'],
    }[datatype.kind]
    return np.array([values], datatype.dtype)


def tensor(name, array, binary=True):
    made = triton.InferInput(name, list(array.shape), name)
    made.set_data_from_numpy(array, binary)
    return made


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [True, False])
@pytest.mark.parametrize("name", TYPES)
def test_every_datatype(client, name, binary_in, binary_out):
    if name == "BF16":  # The client refuses it in JSON.
        binary_in = binary_out = True
    array = sample(name, binary_in and binary_out)
    wanted = [triton.InferRequestedOutput(name, binary_out)]
    echoed = client.infer(NAME, [tensor(name, array, binary_in)], outputs=wanted).as_numpy(name)
    if name == "BYTES" and not binary_out:
        echoed = np.array([[text.encode() for text in echoed[0]]], object)
    assert exactly(echoed) == exactly(array)


@pytest.mark.parametrize("coding", [None, "gzip", "deflate"])
def test_all_datatypes_at_once_with_compression(client, coding):
    arrays = {name: sample(name, binary=True) for name in TYPES}
    arrays["FP32"] = np.tile(np.arange(1000, dtype=np.float32), (3000, 1))
    empty = "INT16" if HAS_BF16 else "FP64"  # The older client reads any empty tensor as FP64.
    arrays[empty] = np.empty((0, 2), DATATYPES[empty].dtype)
    result = client.infer(
        NAME,
        [tensor(name, array, binary=name != "INT32") for name, array in arrays.items()],
        model_version="3",
        request_id="r1",
        request_compression_algorithm=coding,
        response_compression_algorithm=coding,
    )
    assert result.get_response()["id"] == "r1"
    for name, array in arrays.items():
        assert exactly(result.as_numpy(name)) == exactly(array)


def test_health_metadata_and_the_repository(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.get_model_metadata(NAME)["versions"] == ["3"]
    assert not client.is_model_ready(NAME, "2")
    client.unload_model(NAME)
    assert not client.is_model_ready(NAME)
    client.load_model(NAME)
    assert client.is_model_ready(NAME, "3")
    assert client.get_model_repository_index() == [{"name": NAME, "version": "3", "state": "READY"}]


def test_an_error_s_text_reaches_the_caller(client):
    with pytest.raises(InferenceServerException, match=r"\[400\].*add the batch dimension"):
        client.infer(NAME, [tensor("FP32", np.zeros(2, np.float32))])
