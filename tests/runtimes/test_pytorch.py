"""Both PyTorch formats, against the modules called directly."""

import io
import shutil
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tensorgate.errors import Code, Origin, Reason
from tensorgate.tensors.datatypes import BY_DTYPE, DATATYPES
from tests.runtimes.in_process import fault_of, load_error, predict, serving
from tests.support import ROOT
from tests.test_docs import blocks

pytestmark = pytest.mark.heavy

X = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
IDS = np.array([[1, 2, 3], [9, 0, 4]])
NESTED = {
    "X": X[:3],
    "pair.left": np.int32([1, 2, 3]),
    "pair.right.0": np.int32([10, 20, 30]),
    "times": np.array(7),
    "mask": np.array([True, False] * 3),
}
DECLARED = """
[torchscript]
inputs = [{ name = "x", datatype = "int32", shape = [-1, 3] }]
outputs = [{ name = "best", datatype = "INT64", shape = [-1] }]
"""
DECLARED_LIST = """
[torchscript]
inputs = [{ name = "parts.0", datatype = "FP32" }, { name = "parts.1", datatype = "INT64" }]
"""


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


@pytest.fixture(scope="module")
def modules(torch):
    from tests.runtimes import torch_models as models

    torch.manual_seed(0)
    return {"mlp": models.mlp().eval(), "tokens": models.Tokens().eval()}


@pytest.fixture(scope="module")
def folder(torch, modules, tmp_path_factory):
    from tests.runtimes import torch_models as models

    folder = tmp_path_factory.mktemp("pytorch")
    mlp, tokens, x, ids = modules["mlp"], modules["tokens"], torch.tensor(X), torch.tensor(IDS)

    def path(name, file, config=None):
        (folder / name).mkdir()
        if config:
            (folder / name / "model.toml").write_text(config)
        return folder / name / file

    def export(name, module, *args, config=None, **options):
        program = torch.export.export(module, args, **options)
        torch.export.save(program, path(name, "model.pt2", config))

    def script(name, module, config=None):
        torch.jit.script(module).save(path(name, "model.pt", config))

    def trace(name, module, *args):
        traced = torch.jit.trace(module, args, strict=False, check_trace=False)
        traced.save(path(name, "model.pt"))

    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated.
        rows = torch.export.Dim("rows", max=8)
        batching = "max_batch_size = 64\nbatch_delay_ms = 20"
        export("exported", mlp, x, dynamic_shapes=[{0: rows}], config=batching)
        export("exported_tokens", tokens, ids)
        left, right, mask = (torch.tensor(NESTED[k]) for k in ("pair.left", "pair.right.0", "mask"))
        export(
            *("nested", models.Nested(), x[:3], {"left": left, "right": [right]}, 2),
            kwargs={"mask": mask, "negate": True},
            dynamic_shapes={
                "X": {0: rows},
                "pair": {"left": {0: rows}, "right": [{0: rows}]},
                "times": torch.export.Dim.DYNAMIC,
                "mask": {0: 2 * rows},
                "negate": None,
            },
        )
        export("exported_bf16", torch.nn.ReLU(), x.bfloat16())
        export("exported_complex", torch.nn.Tanh(), x.cfloat())
        export("exported_training", models.mlp(), x)

        trace("traced", mlp, x[:2])
        trace("traced_dict", models.Masked(), ids.int(), ids > 2)
        trace("traced_lstm", torch.nn.LSTM(4, 2, batch_first=True), x[None])
        trace("traced_tuple", models.TakesTuple(), (x, x))
        trace("traced_bf16", torch.nn.ReLU().eval(), x.bfloat16())
        trace("traced_training", models.mlp(), x)
        training = models.mlp()
        training.load_state_dict(mlp.state_dict())
        script("scripted", training)
        torch.jit.freeze(torch.jit.script(mlp)).save(path("frozen", "model.pt"))
        script("tokens", tokens)
        script("plain", models.Plain())
        script("mode", models.Mode())
        script("counter", models.Counter())
        script("undeclared", models.Best())
        script("declared", models.Best(), DECLARED)
        script("wrong_name", models.Best(), DECLARED.replace('"x"', '"X"'))
        script("wrong_output", models.Best(), DECLARED.replace("INT64", "FP32"))
        script("takes_dict", models.TakesDict())
        trace("traced_list", models.TakesList(), [x, ids], x)
        script("any_list", models.TakesList())
        script("declared_list", models.TakesList(), DECLARED_LIST)

    torch.save(mlp.state_dict(), path("weights", "model.pt"))
    torch.save(mlp, path("pickled", "model.pt"))
    torch.save(mlp, path("old_pickle", "model.pt"), _use_new_zipfile_serialization=False)
    program, traced = folder / "exported/model.pt2", folder / "traced/model.pt"
    shutil.copy(program, path("misnamed_program", "model.pt"))
    shutil.copy(traced, path("misnamed_script", "model.pt2"))
    shutil.copy(program, path("upper_case", "MODEL.PT2"))
    shutil.copy(traced, path("gpu", "model.pt", 'device = "cuda:99"'))
    path("cut", "model.pt2").write_bytes(program.read_bytes()[:999])
    return folder


@pytest.fixture(scope="module")
def client(folder):
    with serving(folder) as client:
        yield client


def infer(client, model, inputs):
    tensors = [
        {"name": name, "datatype": BY_DTYPE[x.dtype].name, "shape": x.shape, "data": x.tolist()}
        for name, x in inputs.items()
    ]
    return client.post(f"/v2/models/{model}/infer", json={"inputs": tensors})


def assert_both_dialects_give(expected, client, model, inputs):
    reply = infer(client, model, inputs)
    assert reply.status_code == 200, reply.text
    assert [x["name"] for x in reply.json()["outputs"]] == list(expected)
    columns = predict(client, model, {k: x.tolist() for k, x in inputs.items()}).json()["outputs"]
    for output, (name, array) in zip(reply.json()["outputs"], expected.items(), strict=True):
        dtype = DATATYPES[output["datatype"]].dtype
        from_v2 = np.array(output["data"], dtype).reshape(output["shape"])
        from_tf = np.array(columns[name] if len(expected) > 1 else columns, dtype)
        for came in (from_v2, from_tf):
            np.testing.assert_array_equal(came, array, strict=True)


@pytest.mark.parametrize("model", ["exported_bf16", "traced_bf16"])
def test_bf16(client, model):
    x = X.astype(DATATYPES["BF16"].dtype)
    assert_both_dialects_give({"output": x.clip(0).astype(x.dtype)}, client, model, {"input": x})


def direct(torch, module, array):
    with torch.no_grad():
        result = module(torch.tensor(array))
    if torch.is_tensor(result):
        return {"output": result.numpy()}
    return {f"output_{index}": tensor.numpy() for index, tensor in enumerate(result)}


def tensors(client, model):
    metadata = client.get(f"/v2/models/{model}").json()
    return [tuple(x.values()) for x in metadata["inputs"] + metadata["outputs"]]


@pytest.mark.parametrize("model", ["exported", "upper_case", "traced", "scripted", "frozen"])
@pytest.mark.parametrize("rows", [1, 5])
def test_a_network_needs_no_config(torch, modules, client, model, rows):
    expected = direct(torch, modules["mlp"], X[:rows])
    assert_both_dialects_give(expected, client, model, {"input": X[:rows]})


@pytest.mark.parametrize("model", ["exported", "traced", "scripted"])
def test_a_networks_metadata(client, model):
    assert tensors(client, model) == [("input", "FP32", [-1, 4]), ("output", "FP32", [-1, 3])]


@pytest.mark.parametrize("model", ["exported_tokens", "tokens"])
def test_integer_inputs_and_a_tuple_of_outputs(torch, modules, client, model):
    assert_both_dialects_give(direct(torch, modules["tokens"], IDS), client, model, {"ids": IDS})


def test_nested_arguments_keywords_and_scalars(client):
    expected = {
        "scaled": -X[:3] * 7,
        "more.0": np.int32([11, 22, 33]),
        "more.1": np.array(3),
        "more.2": np.array(3),
    }
    assert_both_dialects_give(expected, client, "nested", NESTED)
    assert [name for name, *_ in tensors(client, "nested")] == [*NESTED, *expected]


def test_a_trace_gives_its_datatypes(client):
    inputs = {"ids": np.int32([[5, 6, 7]]), "mask": np.array([[False, True, False]])}
    expected = {"kept": np.int32([[0, 6, 0]]), "count": np.array([1])}
    assert_both_dialects_give(expected, client, "traced_dict", inputs)


def test_an_outputs_open_sizes_are_those_that_follow_the_inputs(client):
    assert tensors(client, "tokens")[1:] == [
        ("output_0", "FP32", [-1, 3]),
        ("output_1", "INT64", [-1, -1]),
    ]
    assert tensors(client, "traced_lstm")[2] == ("output_1.0", "FP32", [1, -1, 2])


def test_optional_and_plain_arguments_and_a_named_tuple(client):
    assert predict(client, "plain", {"x": [1.5], "words": ["Köln"]}).json() == {
        "outputs": {"values": [3.0], "words": ["Köln!"]}
    }
    inputs = {"x": [1.5], "shift": 1, "words": [], "times": 4}
    assert predict(client, "plain", inputs).json() == {"outputs": {"values": [7.0], "words": []}}


def test_declared_tensors(client):
    assert_both_dialects_give({"best": np.array([2, 0])}, client, "declared", {"x": np.int32(IDS)})
    assert tensors(client, "declared") == [("x", "INT32", [-1, 3]), ("best", "INT64", [-1])]


def test_an_output_that_is_not_as_assumed_says_what_to_declare(client):
    reply = predict(client, "undeclared", [[1, 2]])
    assert reply.status_code == 500
    assert "'output' is INT64, not FP32; declare the model's tensors" in reply.json()["error"]


def test_no_gradients_are_kept(client):
    assert predict(client, "mode", [1]).json() == {"outputs": [1]}


def test_a_model_may_write_to_its_buffers(client):
    assert [predict(client, "counter", [2]).json()["outputs"] for _ in range(2)] == [[2], [4]]


def test_a_merged_batch_past_the_programs_range_is_split(torch, modules, client):
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda _: predict(client, "exported", X.tolist()), range(4))
    for reply in replies:
        expected = direct(torch, modules["mlp"], X)["output"]
        np.testing.assert_array_equal(np.float32(reply.json()["outputs"]), expected)


@pytest.mark.parametrize(
    ("model", "inputs", "text"),
    [
        ("exported", np.zeros((9, 4)), "<= 8; the shapes sent were {'input': [9, 4]}"),
        ("exported", np.zeros((1, 5)), "expected shape [-1, 4]"),
        ("nested", {**NESTED, "mask": np.ones(5, bool)}, "'mask': [5]"),
        ("exported_tokens", IDS + 1, "index out of range"),
        ("tokens", IDS + 1, "index out of range"),
        ("scripted", np.zeros((1, 5)), "cannot be multiplied (1x5 and 4x8)"),
        # PyTorch itself would answer this, as the trace has lost the layer's check.
        ("traced_lstm", np.zeros((1, 5, 6)), "got [1, 5, 6]; if the trace suits other sizes"),
        ("declared", IDS[:, :2], "expected shape [-1, 3]"),
        ("plain", {"x": [1], "words": [], "times": -1}, ": ValueError: times is negative"),
        ("plain", {"x": [1], "words": [], "times": [1]}, "'times': expected shape []"),
        ("plain", {"x": [1], "words": [{"b64": "/w=="}]}, "must be UTF-8"),
    ],
)
def test_a_callers_mistake_is_a_400(client, model, inputs, text):
    if isinstance(inputs, dict):
        reply = predict(client, model, {k: np.asarray(x).tolist() for k, x in inputs.items()})
    else:
        reply = predict(client, model, inputs.tolist())
    assert reply.status_code == 400
    assert text in reply.json()["error"]
    assert "forward" not in reply.text


@pytest.mark.parametrize(
    ("model", "inputs", "expected"),
    [
        ("tokens", {"ids": IDS + 1}, (Code.INVALID_ARGUMENT, Origin.FRAMEWORK, Reason.OTHER)),
        (
            "exported_tokens",
            {"ids": IDS + 1},
            (Code.INVALID_ARGUMENT, Origin.FRAMEWORK, Reason.OTHER),
        ),
        ("traced_lstm", {"input": [[[0.0]]]}, (Code.INVALID_ARGUMENT, Origin.CALLER, Reason.OTHER)),
        ("undeclared", {"x": X}, (Code.INTERNAL, Origin.MODEL, Reason.BROKE_CONTRACT)),
    ],
)
def test_a_fault_says_whose_it_is(folder, model, inputs, expected):
    fault = fault_of(folder / model, inputs)
    assert (fault.code, fault.origin, fault.reason) == expected


def test_the_models_own_error_is_a_500_without_its_source(client):
    reply = predict(client, "plain", {"x": [1], "words": [], "times": 13})
    assert reply.status_code == 500
    assert "unlucky" in reply.text
    assert "forward" not in reply.text


@pytest.mark.parametrize(
    ("model", "text"),
    [
        ("exported_complex", "tensor 'input' has the unsupported datatype torch.complex64"),
        ("weights", "without the model's code; build the model in Python"),
        ("pickled", "torch.export.save("),
        ("old_pickle", "torch.export.save("),
        ("misnamed_program", "name it model.pt2"),
        ("misnamed_script", "holds TorchScript; name it model.pt"),
        ("cut", "is it cut short"),
        ("gpu", "device is 'cuda:99', but PyTorch"),
        ("wrong_name", "unknown tensor 'X' (did you mean 'x'?)"),
        ("wrong_output", "output 'best' is INT64, not FP32"),
        ("takes_dict", "argument 'features' is a Dict[str, Tensor]"),
    ],
)
def test_a_failed_load_says_what_to_do(client, model, text):
    assert text in load_error(client, model)


@pytest.mark.parametrize(
    ("model", "warns"),
    [
        ("exported_training", True),
        ("traced_training", True),
        ("exported", False),
        ("traced", False),
    ],
)
def test_a_model_recorded_in_training_mode_gets_a_warning(folder, caplog, model, warns):
    with serving(folder / model):
        assert ("call model.eval() before" in caplog.text) == warns


class _Touches:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


@pytest.mark.parametrize("refuses", [False, True])
def test_refuse_pickles_stops_a_file_before_its_code_runs(torch, folder, repository, refuses):
    mark, pickled = repository.parent / "ran", io.BytesIO()
    torch.save(_Touches(mark), pickled)
    shutil.copytree(folder / "traced", repository / "script")
    shutil.copytree(ROOT / "app/tensorgate/demo/half_plus_two", repository / "other")
    (repository / "program").mkdir()
    with (
        zipfile.ZipFile(folder / "exported/model.pt2") as plain,
        zipfile.ZipFile(repository / "program/model.pt2", "w") as changed,
    ):
        for name in plain.namelist():
            changed.writestr(name, pickled.getvalue() if "sample_in" in name else plain.read(name))
    with (
        warnings.catch_warnings(action="ignore"),
        serving(repository, refuse_pickles=refuses) as client,
    ):
        assert mark.exists() != refuses
        for model in ("program", "script") if refuses else ():
            assert "refuse_pickles is set" in load_error(client, model)


def test_the_manuals_examples(tmp_path, monkeypatch):
    (export,), (declaration,) = (blocks("docs/pytorch.md", kind) for kind in ("python", "toml"))
    assert declaration.strip() == DECLARED.replace("int32", "INT32").strip()
    monkeypatch.chdir(tmp_path)
    exec(export, {})
    with serving(tmp_path / "model.pt2", model_name="m") as client:
        assert tensors(client, "m") == [("input", "FP32", [-1, 4]), ("output", "FP32", [-1, 3])]


def test_a_list_of_tensors_is_an_input_for_each_or_one_stack(client):
    def output(model, inputs):
        reply = predict(client, model, {name: array.tolist() for name, array in inputs.items()})
        return np.array(reply.json()["outputs"])

    inputs = client.get("/v2/models/traced_list").json()["inputs"]
    assert [tuple(x.values()) for x in inputs] == [
        ("parts.0", "FP32", [-1, 4]),
        ("parts.1", "INT64", [-1, 3]),
        ("scale", "FP32", [-1, 4]),
    ]
    for model in ("traced_list", "declared_list"):
        got = output(model, {"scale": X, "parts.1": IDS, "parts.0": -X})
        assert got == pytest.approx(-X * X + IDS.sum())
    assert output("traced_tuple", {"pair.0": X, "pair.1": X * 2}) == pytest.approx(X * 3)
    got = output("any_list", {"parts": X, "scale": X[1]})
    assert got == pytest.approx(X[0] * X[1] + X[-1].sum(), rel=1e-5)
    for parts in (1.0, []):
        assert predict(client, "any_list", {"parts": parts, "scale": 1}).status_code == 400
