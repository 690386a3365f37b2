"""ONNX graphs are served with no config."""

import numpy as np
import pytest

from tensorgate.errors import Code, Origin
from tensorgate.tensors.datatypes import DATATYPES
from tests.runtimes.in_process import fault_of, load_error, predict, serving

onnxruntime = pytest.importorskip("onnxruntime")
onnx = pytest.importorskip("onnx")
helper, Types = onnx.helper, onnx.TensorProto


def tensor(name, shape, kind=Types.FLOAT):
    return helper.make_tensor_value_info(name, kind, shape)


def save(repository, name, operator, inputs, output, weights=None, **options):
    initializers = [] if weights is None else [onnx.numpy_helper.from_array(weights, "w")]
    node = helper.make_node(operator, [x.name for x in [*inputs, *initializers]], ["y"])
    graph = helper.make_graph([node], name, inputs, [output], initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    (repository / name).mkdir()
    onnx.save(model, repository / name / "model.onnx", **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")

    def identity(name, shape, kind=Types.FLOAT):
        save(folder, name, "Identity", [tensor("x", shape, kind)], tensor("y", shape, kind))

    for name, datatype in DATATYPES.items():
        kind = Types.BFLOAT16 if name == "BF16" else helper.np_dtype_to_tensor_dtype(datatype.dtype)
        identity(name, ["n"], kind)
    identity("scalar", [])
    identity("word", [], Types.STRING)
    identity("any", None)
    text, number = tensor("text", [1], Types.STRING), tensor("x", [1], Types.BFLOAT16)
    nodes = [helper.make_node("Identity", ["x"], ["y"])]
    graph = helper.make_graph(nodes, "g", [number, text], [tensor("y", [1], Types.BFLOAT16)])
    mixed = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])
    (folder / "mixed").mkdir()
    (folder / "mixed/model.onnx").write_bytes(mixed.SerializeToString())
    (folder / "cut").mkdir()
    (folder / "cut/model.onnx").write_bytes((folder / "any/model.onnx").read_bytes()[:30])

    x, y = tensor("x", None), tensor("y", None)
    save(folder, "sum", "Add", [tensor("a", ["n", 2]), tensor("b", ["n", None])], y)
    save(folder, "add", "Add", [x], y, np.ones(3, np.float32))
    save(folder, "reshape", "Reshape", [x], y, np.array([3, -1]))
    save(folder, "pad", "Pad", [x], y, np.array([0, 2**60]))
    in_a_file = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    save(folder, "external", "MatMul", [x], y, np.full((2, 1), 3, np.float32), **in_a_file)
    assert (folder / "external/weights.bin").stat().st_size == 8
    weights, indices = tensor("x", [3]), tensor("i", [None], Types.INT64)
    save(folder, "gather", "Gather", [weights, indices], y)
    return folder


@pytest.fixture(scope="module")
def client(folder):
    with serving(folder) as client:
        yield client


@pytest.mark.parametrize("name", DATATYPES)
def test_every_datatype(client, name):
    datatype = DATATYPES[name]
    values = {"bool": [True, False], "bytes": ["", "a\0b\0", "é😀"]}.get(datatype.kind)
    values = values or [datatype.lowest, datatype.highest]
    for data in (values, []):
        entry = {"name": "x", "datatype": name, "shape": [len(data)], "data": data}
        reply = client.post(f"/v2/models/{name}/infer", json={"inputs": [entry]})
        (output,) = reply.json()["outputs"]
        output["data"] = np.array(output["data"], datatype.dtype).tolist()
        assert output == {**entry, "name": "y"}


def test_symbolic_dimensions_take_any_size(client):
    assert client.get("/v2/models/sum").json()["inputs"] == [
        {"name": "a", "datatype": "FP32", "shape": [-1, 2]},
        {"name": "b", "datatype": "FP32", "shape": [-1, -1]},
    ]
    reply = predict(client, "sum", {"a": [[1, 2], [3, 4]], "b": [[10], [20]]})
    assert reply.json() == {"outputs": [[11, 12], [23, 24]]}


def test_a_scalar_is_not_an_unknown_rank(client):
    assert predict(client, "scalar", 1.5).json() == {"outputs": 1.5}
    assert predict(client, "word", "a\0").json() == {"outputs": "a\0"}
    assert "expected shape []" in predict(client, "scalar", [1.5]).json()["error"]
    for value in (1.5, [1.5], [[[1.5]]]):
        assert predict(client, "any", value).json() == {"outputs": value}


def test_weights_in_a_file_of_their_own(client):
    assert predict(client, "external", [[1, 2]]).json() == {"outputs": [[9]]}


@pytest.mark.parametrize(
    ("model", "inputs", "text"),
    [
        ("BYTES", ["a", {"b64": "/w=="}], "input 'x' at [1]: ONNX strings must be UTF-8"),
        ("word", {"b64": "/w=="}, "ONNX strings must be UTF-8"),
        ("sum", {"a": [[1, 2]] * 2, "b": [[1]] * 3}, "dimension 'n' is 3, but 2 in input 'a'"),
        ("gather", {"x": [1, 2, 3], "i": [7]}, "idx=7"),
        ("add", [1, 2], "the shapes sent were {'x': [2]}"),
        ("reshape", [1, 2], "cannot be reshaped"),
        ("external", [[1, 2, 3]], "mismatch"),
    ],
)
def test_input_that_the_graph_cannot_take_is_a_400(client, model, inputs, text):
    reply = predict(client, model, inputs)
    assert reply.status_code == 400
    assert text in reply.json()["error"]
    assert ".h:" not in reply.text


@pytest.mark.parametrize(
    ("model", "inputs", "origin"),
    [
        ("reshape", {"x": [1.0, 2.0]}, Origin.FRAMEWORK),
        ("gather", {"x": np.float32([1, 2, 3]), "i": [7]}, Origin.FRAMEWORK),
        ("BYTES", {"x": [b"\xff"]}, Origin.CALLER),
    ],
)
def test_only_a_proved_refusal_is_blamed_on_the_caller(folder, model, inputs, origin):
    fault = fault_of(folder / model, inputs)
    assert (fault.code, fault.origin) == (Code.INVALID_ARGUMENT, origin)


def test_any_other_failure_of_the_graph_is_a_500(client):
    assert predict(client, "pad", [1]).status_code == 500


@pytest.mark.heavy
@pytest.mark.parametrize("classes", [["höch", "low", "mid"], [-(2**40), -1, 300], [0, 1]])
def test_a_classifier_from_skl2onnx_gives_a_matrix_of_probabilities(repository, classes):
    from skl2onnx import to_onnx
    from sklearn.linear_model import LogisticRegression

    rows = np.random.default_rng(0).normal(size=(12, 2)).astype(np.float32)
    estimator = LogisticRegression().fit(rows, np.resize(classes, 12))
    graph = to_onnx(estimator, rows)
    assert "ZipMap" in [node.op_type for node in graph.graph.node]
    onnx.save(graph, repository / "tagger.onnx")
    with serving(repository / "tagger.onnx") as client:
        metadata = client.get("/v2/models/tagger").json()
        outputs = predict(client, "tagger", rows.tolist()).json()["outputs"]
        entry = {"name": "X", "datatype": "FP32", "shape": [12, 2], "data": rows.tolist()}
        best = {"name": "output_probability", "parameters": {"classification": 1}}
        reply = client.post("/v2/models/tagger/infer", json={"inputs": [entry], "outputs": [best]})
    assert metadata["parameters"] == {"classes": classes, "device": "cpu"}
    assert metadata["outputs"][1]["shape"] == [-1, len(classes)]
    assert outputs["output_label"] == estimator.predict(rows).tolist()
    assert outputs["output_probability"] == pytest.approx(estimator.predict_proba(rows), abs=1e-6)
    labels = [text.split(":")[2] for text in reply.json()["outputs"][0]["data"]]
    assert labels == list(map(str, outputs["output_label"]))


@pytest.mark.heavy
def test_a_pipeline_from_skl2onnx_takes_the_rows_of_its_dataframe(repository):
    import pandas as pd
    from skl2onnx import to_onnx
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    ages = np.array([0.1, np.nan, 2.3, 4.5], np.float32)
    frame = pd.DataFrame({"age": ages, "rooms": [1, 2, 2, 1], "city": ["Köln", "Bonn"] * 2})
    columns = (SimpleImputer(), ["age"]), (OneHotEncoder(), ["rooms"]), (OneHotEncoder(), ["city"])
    pipeline = make_pipeline(make_column_transformer(*columns), LogisticRegression())
    pipeline.fit(frame, [0, 0, 1, 1])
    onnx.save(to_onnx(pipeline, frame.astype({"city": object})), repository / "homes.onnx")
    rows = [{"city": "Köln", "age": 0.1, "rooms": 1}, {"city": "Bonn", "age": None, "rooms": 2}]
    as_the_graph_has_them = [
        {"name": name, "datatype": datatype, "shape": [1, 1], "data": [rows[0][name]]}
        for name, datatype in {"age": "FP32", "rooms": "INT64", "city": "BYTES"}.items()
    ]
    refusals = {
        "an encoder has not seen": {"city": "Ulm"},
        "'city' at [1]: the graph takes BYTES, which cannot hold a missing value": {"city": None},
        "'rooms' at [1]: the graph takes INT64, which cannot hold a missing value": {"rooms": None},
        "cannot hold 1.5": {"rooms": 1.5},
        "cannot hold 1e+300": {"age": 1e300},
    }
    with serving(repository / "homes.onnx") as client:
        path = "/v1/models/homes:predict"
        predictions = client.post(path, json={"instances": rows}).json()["predictions"]
        v2 = client.post("/v2/models/homes/infer", json={"inputs": as_the_graph_has_them}).json()
        for text, change in refusals.items():
            reply = client.post(path, json={"instances": [rows[0], rows[0] | change]})
            assert reply.status_code == 400
            assert text in reply.json()["error"]
        reply = client.post(path, json={"instances": [0.1, 1, "Köln"]})
        assert "put this one in a list of its own" in reply.json()["error"]
    expected = pipeline.predict_proba(frame[:2])
    assert [x["output_probability"] for x in predictions] == pytest.approx(expected, abs=1e-6)
    assert v2["outputs"][1]["data"] == pytest.approx(expected[0], abs=1e-6)


def test_load_errors(client):
    assert "cannot give a BF16 output beside 'text'" in load_error(client, "mixed")
    assert "cut/model.onnx: InvalidProtobuf" in load_error(client, "cut")
