"""The Model API: what a model is given, what it may return, and how its failures read."""

import json

import numpy as np
import pytest

from tests.runtimes.in_process import load_error, predict, serving
from tests.support import write_model

RETURNS = """
class Returns(Model):
    inputs = [TensorSpec("code", "BYTES", [])]
    outputs = [TensorSpec("y", "INT32", [-1]), TensorSpec("note", "BYTES", [], optional=True)]

    def predict(self, inputs):
        return eval(inputs["code"].item())

def fail(error):
    raise error
"""
FLAGS = """
class Flags(Model):
    inputs = [TensorSpec("a", "INT8", [-1]), TensorSpec("b", "FP64", [-1], optional=True)]
    outputs = [TensorSpec("y", "BOOL", [-1])]

    def predict(self, inputs):
        return {"y": [array.flags.carray for array in inputs.values()]}
"""
CONTEXT = """
class Tells(Model):
    async def load(self):
        self.outputs = [TensorSpec("y", "BYTES", []), TensorSpec("z", "BOOL", [])]

    async def predict(self, inputs, context=None):
        nested = await context.infer("flags", {"a": [1]})
        seen = [self.path.name, self.parameters, context.id, context.parameters, context.outputs]
        return {"y": repr([*seen, nested["y"].tolist()])}
"""
DEFAULT = """
class Base(Model):
    outputs = [TensorSpec("y", "FP32", [])]

class Leaf(Base):
    def predict(self, inputs, threshold=0.5):
        return {"y": threshold}
"""
HEAD = b"from tensorgate import *\nclass M(Model):\n"
OUTPUTS = b"    outputs = [TensorSpec('y', 'BYTES', [])]\n"
PREDICT = "    def predict(self, inputs): return {'y': 'é'}\n".encode()
GOOD = HEAD + OUTPUTS + PREDICT
BROKEN = {
    "syntax": (HEAD + b"    def predict(self:\n", ":3: SyntaxError"),
    "imports": (b"\nimport not_installed\n", ":2: ModuleNotFoundError: No module named"),
    "loads": (GOOD + b"    def load(self): 1 / 0\n", ":5: ZeroDivisionError: division by zero"),
    "exits": (b"raise SystemExit(3)\n", ":1: SystemExit: 3"),
    "fp8": (GOOD.replace(b"BYTES", b"FP8"), ":3: ValueError: tensor 'y': unsupported datatype"),
    "classless": (b"", ": expected one subclass of tensorgate.Model, found none"),
    "twins": (GOOD + b"class N(Model): pass\n", ": expected one subclass of tensorgate.Model"),
    "idle": (HEAD + OUTPUTS, ":2: M needs a predict(self, inputs)"),
    "silent": (HEAD + PREDICT, ":2: M.outputs is not set"),
    "tuples": (GOOD + b"    inputs = [('x', 'FP32')]\n", ":2: M.inputs must be a list"),
}
SAVED = {"windows": b"\xef\xbb\xbf" + GOOD.replace(b"\n", b"\r\n"), "plain": GOOD}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("python")
    write_model(folder, "returns", RETURNS)
    write_model(folder, "flags", FLAGS)
    write_model(folder, "default", DEFAULT)
    write_model(folder, "context", CONTEXT, version=3, config="parameters.scale = 2")
    for name, source in (SAVED | {name: case[0] for name, case in BROKEN.items()}).items():
        (write_model(folder, name, "") / "model.py").write_bytes(source)
    with serving(folder) as client:
        yield client


@pytest.mark.parametrize(
    ("code", "outputs"),
    [
        ("{'y': np.arange(4)[::2]}", {"y": [0, 2]}),
        ("{'y': (1, 2), 'note': 'é'}", {"y": [1, 2], "note": "é"}),
        ("{'y': [], 'note': b'\\xff'}", {"y": [], "note": {"b64": "/w=="}}),
    ],
)
def test_outputs_may_be_arrays_lists_or_scalars(client, code, outputs):
    assert predict(client, "returns", code).json() == {"outputs": outputs}


@pytest.mark.parametrize(
    ("code", "status", "text"),
    [
        ("{'y': [2**31]}", 500, "output 'y': 2147483648 does not fit INT32"),
        ("{'y': [1.5]}", 500, "output 'y': expected INT32, got float64"),
        ("{'y': [[1], [2, 3]]}", 500, "output 'y': "),
        ("{'y': [[1]]}", 500, "output 'y': declared with shape [-1], got [1, 1]"),
        ("{'y': [1], 'note': '\\ud800'}", 500, "output 'note': "),
        ("{}", 500, "output 'y' is declared but was not returned"),
        ("{'Y': [1]}", 500, "unknown output 'Y' (did you mean 'y'?)"),
        ("[1]", 500, "must return a dict with 'y', 'note', got list"),
        ("fail(KeyError('k'))", 500, "model 'returns' raised KeyError: 'k'"),
        ("fail(SystemExit(1))", 500, "SystemExit"),
        ("fail(InvalidInput('too dark'))", 400, "too dark"),
    ],
)
def test_failures(client, code, status, text):
    reply = predict(client, "returns", code)
    assert reply.status_code == status
    assert text in reply.json()["error"]
    assert "Traceback" not in reply.text


def test_inputs_are_aligned_and_writable_even_after_an_odd_number_of_bytes(client):
    entries = [
        {"name": name, "datatype": datatype, "shape": [1], "parameters": {"binary_data_size": size}}
        for name, datatype, size in [("a", "INT8", 1), ("b", "FP64", 8)]
    ]
    head = json.dumps({"inputs": entries}).encode()
    reply = client.post(
        "/v2/models/flags/infer",
        content=head + b"\1" + np.float64(2).tobytes(),
        headers={"Inference-Header-Content-Length": str(len(head))},
    )
    assert reply.json()["outputs"][0]["data"] == [True, True]


def test_an_optional_input_may_be_left_out(client):
    assert predict(client, "flags", [1]).json() == {"outputs": [True]}


def test_what_an_async_model_knows_of_its_call(client):
    parameters = {"k": [1], "priority": 1}
    body = {"id": "7", "inputs": [], "outputs": [{"name": "y"}], "parameters": parameters}
    (output,) = client.post("/v2/models/context/infer", json=body).json()["outputs"]
    assert output["data"] == [repr(["3", {"scale": 2}, "7", {"k": [1]}, ["y"], [True]])]


def test_a_second_argument_with_a_default_of_its_own_is_not_given_the_context(client):
    assert predict(client, "default", {}).json() == {"outputs": 0.5}


@pytest.mark.parametrize("name", SAVED)
def test_a_byte_order_mark_and_crlf_change_nothing(client, name):
    assert predict(client, name, {}).json() == {"outputs": "é"}


@pytest.mark.parametrize("name", BROKEN)
def test_a_load_error_gives_file_line_and_cause(client, name):
    assert f"{name}/1/model.py{BROKEN[name][1]}" in load_error(client, name)


RELAY = """
import asyncio

class Relay(Model):
    outputs = [TensorSpec("y", "FP32", [])]

    async def predict(self, inputs, context):
        calls = [context.infer(self.parameters["to"], {}) for _ in range(self.parameters["calls"])]
        return {"y": sum(outputs["y"] for outputs in await asyncio.gather(*calls))}
"""


def test_one_model_s_many_calls_leave_threads_for_the_models_it_calls(repository):
    write_model(repository, "leaf", DEFAULT)
    for name, to, calls in [("top", "middle", 50), ("middle", "leaf", 1)]:
        config = f'execution = "inline"\nparameters = {{ to = "{to}", calls = {calls} }}'
        write_model(repository, name, RELAY, config=config)
    with serving(repository, timeout_s=20) as client:
        assert predict(client, "top", {}).json() == {"outputs": 25}
