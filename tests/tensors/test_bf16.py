"""What sets BF16 apart. The tests that run over every datatype cover the rest."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from tensorgate import TensorSpec
from tensorgate.contract import Signature
from tensorgate.errors import InvalidInput
from tensorgate.runtimes.triton.pb_utils.messages import Tensor
from tensorgate.tensors.conform import conform
from tensorgate.tensors.datatypes import BF16, DATATYPES
from tensorgate.tensors.json.reader import read_tensor
from tensorgate.tensors.table import Table
from tests.runtimes.triton.folders import X_TO_Y, write_python
from tests.support import Server, write_model

ECHO = """
class Echo(Model):
    inputs = [TensorSpec("x", "BF16", [-1, -1])]
    outputs = [TensorSpec("y", "BF16", [-1, -1])]

    def predict(self, inputs):
        return {"y": inputs["x"]}
"""
TRITON = """
class TritonPythonModel:
    def execute(self, requests):
        x = pb_utils.get_input_tensor_by_name(requests[0], "x")
        assert pb_utils.triton_to_numpy_type(x.triton_dtype()) == x.as_numpy().dtype
        y = pb_utils.Tensor.from_dlpack("y", x.to_dlpack())
        return [pb_utils.InferenceResponse([y], parameters={"pickled": True})]
"""
MODELS = ["thread", "process", "triton"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    models = tmp_path_factory.mktemp("bf16") / "models"
    for name in ("thread", "process"):
        write_model(models, name, ECHO, config=f'execution = "{name}"\nmax_batch_size = 8')
    write_python(models, "triton", TRITON, "max_batch_size: 8" + X_TO_Y.replace("FP32", "BF16"))
    with Server(models.parent, models) as server:
        yield (server,)


def entry(data):
    return {"name": "x", "datatype": "BF16", "shape": [1, len(data)], "data": data}


@pytest.mark.parametrize("model", MODELS)
def test_both_dialects(server, model):
    sent, expected = [1.5, 257, -(2**100)], [1.5, 256, -(2**100)]
    (output,) = server.infer(model, inputs=[entry(sent)]).json()["outputs"]
    assert (output["datatype"], np.float32(output["data"]).tolist()) == ("BF16", expected)
    rows = server.predict(model, instances=[sent]).json()["predictions"]
    assert np.float32(rows).tolist() == [expected]
    assert server.http.get(f"/v2/models/{model}").json()["inputs"][0]["datatype"] == "BF16"


@pytest.mark.parametrize("count", [1, 2000])
def test_a_value_that_does_not_fit_is_refused(server, count):
    reply = server.infer("thread", inputs=[entry([3.4e38] * count)])  # FP32 would hold it.
    assert reply.status_code == 400
    assert "BF16 holds" in reply.json()["error"]


def test_classification(server):
    wanted = [{"name": "y", "parameters": {"classification": 2}}]
    reply = server.infer("thread", inputs=[entry([-1, 0.5, 2.5])], outputs=wanted)
    assert reply.json()["outputs"][0]["data"] == ["2.500000:2", "0.500000:1"]


def test_every_value_rounds_once_to_the_nearest():
    bits = np.arange(0x7F80, dtype=np.uint16)
    exact = bits.view(BF16.dtype).astype(np.float64)
    halfway = (exact[:-1] + exact[1:]) / 2
    for values, expected in (
        (np.nextafter(halfway, 0), bits[:-1]),
        (halfway, bits[:-1] + bits[:-1] % 2),
        (np.nextafter(halfway, np.inf), bits[1:]),
    ):
        assert (read_tensor(values.tolist(), "x", BF16).view(np.uint16) == expected).all()
        assert (conform(-values, BF16).view(np.uint16) == expected + 0x8000).all()


def test_nothing_overflows_silently():
    limit = (2 - 2**-8) * 2**127
    assert read_tensor([np.nextafter(limit, 0).item()], "x", BF16).tolist() == [BF16.highest]
    for value in (limit, -1.79e308, 10**400, json.loads("1e999")):
        with pytest.raises(InvalidInput, match="BF16 holds"):
            read_tensor([value], "x", BF16)
    with pytest.raises(ValueError, match="does not fit BF16"):
        conform(np.float32([3.4e38]), BF16)
    with pytest.raises(ValueError, match="does not fit FP16"):
        conform(BF16.cast([1e6]), DATATYPES["FP16"])


def test_a_tabular_model_refuses_it():
    spec = TensorSpec("x", "FP64", [-1])
    signature = replace(Signature.of([spec], []), table=Table({"x": spec}))
    with pytest.raises(InvalidInput, match="takes no BF16; send FP32"):
        signature.accept("x", "BF16", [1])


def test_ml_dtypes_is_optional():
    program = """
import sys
sys.modules["ml_dtypes"] = None
import tensorgate.server.main, triton_python_backend_utils
tensorgate.TensorSpec("x", "BF16", [1])
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stderr.endswith("BF16 needs the ml_dtypes package: pip install ml_dtypes\n")


@pytest.mark.heavy
def test_a_triton_model_exchanges_it_with_pytorch():
    torch = pytest.importorskip("torch")
    tensor = Tensor("x", BF16.cast([1.5, -2]))
    for source in (tensor, tensor.to_dlpack()):
        doubled = torch.from_dlpack(source) * 2
        assert (doubled.dtype, doubled.tolist()) == (torch.bfloat16, [3, -4])
    for source in (doubled, torch.to_dlpack(doubled)):
        array = Tensor.from_dlpack("y", source).as_numpy()
        assert (array.dtype, array.tolist()) == (BF16.dtype, [3, -4])
