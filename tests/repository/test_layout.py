import gzip
from urllib.parse import quote

import pytest
from fastapi.testclient import TestClient

import tensorgate
from tensorgate import create_app
from tensorgate.errors import ConfigError
from tensorgate.repository.layout import is_one_model, model_file, overlooked, why_no_model
from tensorgate.runtimes.registry import FILE_NAMES, format_of
from tests.support import ROOT

HEADS = {
    "": b"",
    "xgboost": b'{"learner":{"attributes":{}',
    "lightgbm": b"tree\nversion=v4\n",
    "windows": b"\xef\xbb\xbftree\r\nversion=v4\r\n",
    "estimator": b"\x80\x04\x8c\x1esklearn.linear_model._logistic",
}
HEADS["packed"] = gzip.compress(HEADS["estimator"])
HEADS["packed_data"] = gzip.compress(b"\x80\x04\x8c\x05numpy")


def make(folder, files):
    """`name=kind` is a file that starts as those of that kind do."""
    for name, _, kind in (file.partition("=") for file in files.split()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(HEADS[kind])
    return folder


def test_the_order_of_precedence(tmp_path):
    order = "model.py model.onnx saved_model.pb model.joblib model.skops model.ubj "
    order += "model.json=xgboost model.txt=lightgbm model.pt2 model.pt model.cbm model.keras"
    make(tmp_path, order)
    picked = []
    while file := model_file(tmp_path):
        picked.append(file.name)
        file.unlink()
    assert picked == [name.partition("=")[0] for name in order.split()] == FILE_NAMES


@pytest.mark.parametrize(
    ("files", "picked", "library"),
    [
        ("iris.joblib labels.txt config.json requirements.txt train.py", "iris.joblib", "sklearn"),
        ("Iris.PKL=estimator vocabulary.pkl", "Iris.PKL", "sklearn"),
        ("model.pkl", "model.pkl", "sklearn"),
        ("final.sav=estimator survey.sav", "final.sav", "sklearn"),
        ("model.bst", "model.bst", "xgboost"),
        ("model.bst=lightgbm", "model.bst", "lightgbm"),
        ("churn.json=xgboost model-settings.json", "churn.json", "xgboost"),
        ("churn.txt=windows README.txt", "churn.txt", "lightgbm"),
        ("model.txt model.json model.pt", "model.pt", "torch"),
        ("model.json x.pt2", "x.pt2", "torch"),
        ("net.onnx net.pt scaler.joblib", "net.onnx", "onnxruntime"),
        ("model.joblib other.joblib", "model.joblib", "sklearn"),
        ("model.json", "model.json", "xgboost"),
        ("net.onnx model.keras", "net.onnx", "onnxruntime"),
        ("a.joblib model.cbm model.joblib.gz", "a.joblib", "sklearn"),
        ("model.pkl inner.keras", "model.pkl", "sklearn"),
        ("model.json model.txt churn.cbm", "churn.cbm", "catboost"),
        ("best.keras model.keras", "model.keras", "keras"),
        ("a.pkl.gz=packed data.pkl.gz=packed_data rows.csv.gz", "a.pkl.gz", "sklearn"),
    ],
)
def test_a_lone_model_may_have_any_name(tmp_path, files, picked, library):
    file = model_file(make(tmp_path, files))
    assert (file.name, format_of(file).library) == (picked, library)


@pytest.mark.parametrize(
    "stray", ["labels.txt config.json README.txt data.pkl", "model.txt", "model.json", "x.joblib"]
)
def test_stray_files_leave_a_repository_what_it_is(tmp_path, stray):
    assert not is_one_model(make(tmp_path, f"a/1/model.py b/model.onnx {stray}"))


@pytest.mark.parametrize("file", ["churn.joblib", "model.keras"])
def test_checkpoints_do_not_make_a_model_a_repository(tmp_path, file):
    assert is_one_model(make(tmp_path, f"{file} checkpoints/best.keras"))


@pytest.mark.parametrize("name", [".", "..", "caf\udce9"])
def test_a_name_that_no_url_can_reach_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match=r"no URL can name the model|valid string"):
        create_app(make(tmp_path, "model.py"), model_name=name)


@pytest.mark.parametrize("name", ["stats", "a:predict", "a b?#%", "..."])
def test_a_name_that_a_url_can_reach_is_served(name, caplog):
    with TestClient(create_app(ROOT / "app/tensorgate/demo/shout", model_name=name)) as client:
        assert client.get(f"/v2/models/{quote(name)}/ready").status_code == 200
    assert ("not this model's metadata" in caplog.text) == (name == "stats")


def test_stray_files_are_no_model(tmp_path):
    assert model_file(make(tmp_path, "labels.txt config.json data.pkl graph.pb a.py")) is None


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ("", "it is empty; the layout is"),
        ("v1/model.py", "it holds 'v1'; name that version's folder 1"),
        ("2.0/model.onnx", "it holds '2.0'; name that version's folder 2"),
        ("src/model.py", "the model in 'src' is one level too deep"),
        ("scaler.py", "it holds 'scaler.py'; name it model.py"),
        ("a.keras b.keras", "keep one, or name it model.keras"),
        ("a.joblib.gz b.joblib.gz", "keep one, or name it model.joblib.gz"),
        ("weights.pth", "name it model.pt; otherwise load the weights from a model.py"),
        ("churn.bz2", "if joblib wrote that, name it model.joblib"),
        ("data.pkl", "if that is an estimator, name it model.joblib"),
        ("a.joblib b.pt", "it holds 'a.joblib', 'b.pt'; keep one, or name it model.joblib"),
        ("notes.txt", "it holds 'notes.txt'; the layout is"),
    ],
)
def test_a_folder_with_no_model_is_explained(tmp_path, files, reason):
    assert reason in why_no_model(make(tmp_path, files))


def test_an_mlserver_class_is_told_to_get_its_settings(tmp_path):
    (tmp_path / "models.py").write_text("import numpy\nfrom mlserver import MLModel\n")
    assert 'write {"implementation": "models.CLASS"}' in why_no_model(tmp_path)


def test_a_saved_model_outside_tritons_folder_is_told_where_to_go(tmp_path):
    make(tmp_path, "m/1/saved_model.pb")
    (tmp_path / "m/config.pbtxt").write_text('platform: "tensorflow_savedmodel"')
    with pytest.raises(ConfigError, match=r"move those into .*/m/1/model\.savedmodel"):
        tensorgate.load(tmp_path)


@pytest.mark.parametrize(
    ("files", "notes"),
    [
        ("1/model.py model.toml labels.txt warmup/x", []),
        ("model.py model.toml", []),
        ("1/model.py V2/model.py", ["V2 is ignored; name that version's folder 2"]),
        (
            "model.py 2/model.py",
            ["model.py is ignored, as there are version folders; move it into one"],
        ),
        (
            "1/model.py 1/model.toml",
            ["1/model.toml is ignored; move it up, beside the version folders"],
        ),
    ],
)
def test_files_that_have_no_effect_are_named(tmp_path, files, notes):
    assert [x.removeprefix(f"{tmp_path}/") for x in overlooked(make(tmp_path, files))] == notes


def test_the_server_logs_them(repository, caplog):
    with TestClient(create_app(make(repository, "m/v1/model.py n/model.toml n/v3/model.py"))):
        pass
    assert "m, which holds no model: it holds 'v1'" in caplog.text
    assert "v3 is ignored; name that version's folder 3" in caplog.text
