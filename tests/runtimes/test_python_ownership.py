"""A large output is copied unless the model has lost every way to reach its memory."""

import numpy as np
import pytest

from tensorgate import load
from tests.support import write_model

MODEL = """
import weakref

class Keeps(Model):
    inputs = [TensorSpec("code", "BYTES", []), TensorSpec("x", "FP64", [-1])]
    outputs = [TensorSpec("y", "FP64", None), TensorSpec("address", "UINT64", [])]

    {prefix}def predict(self, inputs):
        names = {{"self": self, "np": np, "weakref": weakref, "x": inputs["x"], "result": {{}}}}
        exec(b"y = x + 0;" + inputs["code"].item(), names)
        names["result"].update(y=names["y"], address=names["y"].ctypes.data)
        return names["result"]
"""
VALUES = np.arange(10_000.0)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ownership")
    write_model(folder, "plain", MODEL.format(prefix=""))
    write_model(folder, "async", MODEL.format(prefix="async "))
    with load(folder) as models:
        yield models


@pytest.mark.parametrize("model", ["plain", "async"])
@pytest.mark.parametrize(
    ("code", "is_copied"),
    [
        ("pass", False),
        ("y = y.reshape(100, 100)", False),
        ("y = x", True),
        ("self.kept = y", True),
        ("self.kept = result", True),
        ("self.kept = y[5:]", True),
        ("self.kept = y.data", True),
        ("self.kept = weakref.ref(y)", True),
        ("self.kept = y; y = y[:]", True),
        ("self.kept = y[5:]; y = y[:]", True),
        ("self.kept = weakref.ref(y); y = y[:]", True),
        ("self.kept = bytearray(y); y = np.frombuffer(self.kept)", True),
        ("y = np.tile(y, 2)[:10_000]", True),
        ("y.flags.writeable = False", True),
    ],
)
def test_an_output_is_copied_if_the_model_can_reach_it(models, model, code, is_copied):
    outputs = models.infer(model, {"code": code, "x": VALUES})
    assert np.array_equal(outputs["y"].ravel(), VALUES)
    assert (outputs["y"].ctypes.data != outputs["address"]) == is_copied
