"""Which manifests let their bare file be served."""

import json
import os

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import tensorgate
from tensorgate.repository.scan import read_model
from tensorgate.runtimes.manifests.yaml_subset import parse
from tests.repository.test_scan import lay_out, scan
from tests.runtimes.triton.test_onnx import write_graph
from tests.support import write_model

SKLEARN = "mlserver_sklearn.SKLearnModel"
CUSTOM = '{"implementation": "runtime.Mine"}'
ECHO = """
class Echo(Model):
    inputs = outputs = [TensorSpec("x", "INT64", [-1])]

    def predict(self, inputs):
        return inputs
"""


def mlmodel(flavor="sklearn", params=None, options=None, **pyfunc):
    """As MLflow writes it."""
    pyfunc = {"loader_module": f"mlflow.{flavor}", "env": {"conda": "conda.yaml"}, **pyfunc}
    params = params and json.dumps([{"name": k, "default": v} for k, v in params.items()])
    flavors = {"python_function": pyfunc, flavor: {"code": None, **(options or {})}}
    extras = {"metadata": {"a": [1, {"b": "x\ny"}]}, "signature": {"params": params}}
    return yaml.safe_dump({"flavors": flavors, **extras}, width=30)


def settings(implementation=SKLEARN, **parameters):
    return json.dumps({"name": "m", "implementation": implementation, "parameters": parameters})


def refusals(root, files, manifest, text, path=""):
    """For each version, what the manifest asks for that its bare file does not give."""
    lay_out(root, *files.split(), manifest)
    (root / manifest).write_bytes(text if isinstance(text, bytes) else text.encode())
    found = [spec.manifest for wanted in scan(root / path).values() for spec in wanted.specs]
    return [x.refusal or x.config.get("asks") or x.config.get("method", "") for x in found]


@pytest.mark.parametrize(
    ("files", "text", "asked"),
    [
        ("model.pkl", mlmodel(model_path="model.pkl", predict_fn="predict"), ""),
        ("model.skops", mlmodel(model_path="model.skops", params={"k": 1}), ""),
        ("model.pkl", "\ufeff# Mine\n" + mlmodel().replace("\n", "\r\n"), ""),
        ("model.pkl", "flavors:\n  sklearn:\n    pickled_model: 'model.pkl' # no pyfunc", ""),
        ("model.pkl code/unheard_of.py", mlmodel(code="code"), ""),
        ("model.pkl code/numpy.py numpy.py", mlmodel(code="code"), ""),
        ("model.ubj", mlmodel("xgboost", {"output_margin": False}, data="model.ubj"), ""),
        ("model.pkl", mlmodel("lightgbm", data="model.pkl"), ""),
        ("model.onnx", mlmodel("onnx", options={"providers": ["a"]}, data="model.onnx"), ""),
        ("data/model.pt2", mlmodel("pytorch", data="data"), ""),
        ("1/model.pkl", mlmodel(model_path="model.pkl"), ""),
        ("model.pkl", mlmodel(predict_fn="predict_proba"), "the method 'predict_proba'"),
        ("1/model.pkl", mlmodel(predict_fn="score"), "the method 'score'"),
        ("model.pkl", mlmodel(loader_module="mine"), "the loader module 'mine'"),
        ("artifacts/a.joblib", mlmodel("pyfunc.model"), "the loader module 'mlflow.pyfunc.model'"),
        ("model.pkl", "flavors:\n  spark: {}", "the flavors 'spark'"),
        ("model.pkl model.onnx", mlmodel(model_path="model.pkl"), "the model in 'model.pkl'"),
        ("model.pkl code/numpy.py", mlmodel(code="code"), "its own code/numpy.py"),
        ("model.ubj", mlmodel("xgboost", {"output_margin": True}), "the params 'output_margin'"),
        ("model.ubj", mlmodel("xgboost", options={"model_class": "a.B"}), "the class 'a.B'"),
        ("data/model.pt2", mlmodel("pytorch", {"scale": 2}, data="data"), "the params 'scale'"),
    ],
)
def test_mlflow(repository, files, text, asked):
    [refusal] = refusals(repository, files, "MLmodel", text)
    assert asked in refusal if asked else refusal == ""


@pytest.mark.parametrize(
    ("files", "text", "asked"),
    [
        ("model.joblib", "{}", ""),
        ("model.joblib", "\ufeff" + settings(uri="./model.joblib", version="v0.1.0"), ""),
        ("model.joblib", settings("mlserver_sklearn.sklearn.SKLearnModel", uri="."), ""),
        ("iris.joblib", settings(uri="/not/mounted/iris.joblib", content_type="pd"), ""),
        ("model.joblib", settings(uri="/not/mounted", extra={"predict_fn": "predict"}), ""),
        ("1/model.joblib", settings(uri="model.joblib"), ""),
        ("weights/model.joblib", settings(uri="weights"), ""),
        ("model.bst", settings("mlserver_xgboost.XGBoostModel"), ""),
        ("model.joblib", CUSTOM, "the class 'runtime.Mine'"),
        ("1/model.joblib", CUSTOM, "the class 'runtime.Mine'"),
        ("weights/model.joblib", CUSTOM, "the class 'runtime.Mine'"),
        ("w/model.joblib", settings("a.B", uri="/not/mounted/w/model.joblib"), "the class 'a.B'"),
        ("model.joblib", settings("mine.SKLearnModel"), "the class 'mine.SKLearnModel'"),
        ("model.joblib b.joblib", settings(uri="b.joblib"), ""),
        ("model.joblib b/model.joblib", settings(uri="b/"), ""),
        ("2/model.joblib", settings(uri="1/model.joblib"), "the model in '1/model.joblib'"),
        ("model.joblib model.onnx", settings(), ""),
        ("model.onnx", settings(), f"a model for {SKLEARN}"),
        ("model.joblib", settings(extra={"predict_fn": "transform"}), "transform"),
        ("model.joblib", settings(content_type="base64"), "the content type base64"),
    ],
)
def test_mlserver(repository, files, text, asked):
    [refusal] = refusals(repository, files, "model-settings.json", text)
    assert asked in refusal if asked else refusal == ""


@pytest.mark.parametrize("name", ["MLMODEL", "Model-Settings.JSON"])
@pytest.mark.parametrize(
    "text", ["", "[]", "{", b"\xff\xfe", "[" * 9999, '{"parameters": 1}', "flavors: {a: b}"]
)
def test_a_malformed_manifest_fails_its_model(repository, name, text):
    [refusal] = refusals(repository, "m/model.joblib", f"m/{name}", text)
    assert f"{name} cannot be read" in refusal


@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.symlink_to(path.name)])
def test_a_manifest_that_is_no_file_fails_its_model(repository, make):
    lay_out(repository, "m/model.joblib")
    make(repository / "m/MLmodel")
    assert "not a regular file" in scan(repository)["m"].specs[0].manifest.refusal


@pytest.mark.parametrize("path", ["data", "data/model", "data/model/saved_model.pb"])
def test_a_manifest_above_the_path_counts(repository, path):
    [refusal] = refusals(repository, "data/model/saved_model.pb", "MLmodel", mlmodel("x"), path)
    assert "the loader module" in refusal


@pytest.mark.parametrize(
    ("files", "manifest", "text", "path"),
    [
        ("a/1/model.onnx b/1/model.onnx", "model-settings.json", CUSTOM, ""),
        ("a/model.onnx", "model-settings.json", "{", ""),
        ("a/1/model.onnx", "MLmodel", mlmodel("x"), ""),
        ("a.joblib b.joblib", "model-settings.json", settings(uri="b.joblib"), "a.joblib"),
    ],
)
def test_a_manifest_for_something_else_does_not(repository, files, manifest, text, path):
    assert set(refusals(repository, files, manifest, text, path)) == {""}


def test_only_a_model_py_of_ours_comes_before_the_manifest(repository):
    refusals(repository, "m/1/model.joblib", "m/1/model-settings.json", CUSTOM)
    model = repository / "m/1/model.py"
    model.write_text("from mlserver import MLModel")
    assert "the class" in scan(repository)["m"].specs[0].manifest.config["asks"]
    write_model(repository, "m", ECHO)
    with tensorgate.load(repository) as models:
        assert models.infer("m", {"x": [3]})["x"].tolist() == [3]


def test_a_folder_with_only_a_manifest_is_a_model(repository):
    assert refusals(repository, "m/artifacts/a.joblib", "m/MLmodel", mlmodel("x")) == [
        "the loader module 'mlflow.x'"
    ]


OTHER = st.recursive(st.text() | st.none(), lambda x: st.lists(x) | st.dictionaries(st.text(), x))
ASCII = st.text(st.characters(min_codepoint=32, max_codepoint=126), min_size=1)


@given(ASCII, OTHER, st.integers(10, 80))
def test_a_scalar_is_read_as_it_was_written_among_any_other_yaml(text, other, width):
    document = {"a": other, "b": {"c": other, "key": text, "z": other}, "z": other}
    assert parse(yaml.safe_dump(document, width=width))["b"].mapping()["key"].text() == text


def test_a_triton_environment_that_is_missing_gets_a_warning(repository):
    config = 'parameters { key: "EXECUTION_ENV_PATH" value { string_value: "/not/mounted" } }'
    refusals(repository, "m/1/model.py", "m/config.pbtxt", config)
    [spec] = scan(repository)["m"].specs
    assert not spec.config.python
    assert "EXECUTION_ENV_PATH '/not/mounted' does not exist" in spec.manifest.warnings[0]


def test_under_triton_a_bare_onnx_file_keeps_tritons_rules(repository):
    refusals(repository, "m/1/model.onnx", "m/1/MLmodel", mlmodel("onnx", data="model.onnx"))
    [spec] = read_model("m", repository / "m", peer="triton").specs
    assert spec.manifest.config["backend"] == "onnxruntime"


@pytest.mark.parametrize(
    ("path", "folder", "name", "alias"),
    [
        ("", "1", "iris", "folder"),
        ("folder", "1", "iris", "folder"),
        ("folder", "data", "folder", "data"),
    ],
)
def test_a_renamed_model_still_answers_to_its_folders_name(
    repository, serve, path, folder, name, alias
):
    write_graph(repository, "folder", [2])
    (repository / "folder/1").rename(repository / "folder" / folder)
    if folder == "data":
        (repository / "folder/MLmodel").write_text(mlmodel("onnx", data="data/model.onnx"))
    else:
        (repository / "folder/model-settings.json").write_text('{"name": "iris"}')
    server = serve(repository / path)
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [2], "data": [1, 2]}]}
    for each in (name, alias):
        reply = server.http.post(f"/v2/models/{each}/infer", json=body).json()
        assert (reply["model_name"], reply["outputs"][0]["data"]) == (each, [-1, -2])
        assert server.http.get(f"/v2/models/{each}").json()["name"] == each
        for route in ("/v1/models/{}", "/v2/models/{}/ready", "/v2/models/{}/stats"):
            assert server.http.get(route.format(each)).status_code == 200
    assert server.http.get("/v1/models").json()["models"] == [name]
    assert f'model="{alias}"' not in server.http.get("/metrics").text
    assert server.http.post("/v2/models/other/infer", json=body).status_code == 404
