"""MLflow's folders answer as MLflow does, in every dialect."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tensorgate
from tensorgate.errors import ConfigError
from tests.support import Server

pytestmark = pytest.mark.heavy

# In a process of its own, as MLflow changes the module path. It prints MLflow's own answers.
SAVE = """
import json, os, pathlib
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
import mlflow.pyfunc, mlflow.sklearn, numpy as np, pandas as pd
from mlflow.models import ModelSignature, infer_signature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from sklearn.linear_model import LogisticRegression

pathlib.Path("pricing.py").write_text("RATE = 3")

class Priced(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        import pricing
        x = model_input
        price = x.iloc[:, 0].fillna(-1) * pricing.RATE * params["scale"] + x["day"].dt.day
        return pd.DataFrame({"price": price, "label": x["name"].fillna("none").str.upper()})

class Doubles(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        return model_input * 2

columns = [ColSpec("float", "size"), ColSpec("string", "name"), ColSpec("datetime", "day")]
outputs = Schema([ColSpec("double", "price"), ColSpec("string", "label")])
signature = ModelSignature(Schema(columns), outputs, ParamSchema([ParamSpec("scale", "long", 2)]))
none = {"pip_requirements": []}
save = mlflow.pyfunc.save_model
save("models/priced", python_model=Priced(), signature=signature, code_paths=["pricing.py"], **none)
save("models/unsigned", python_model=Doubles(), **none)
rows = np.array([[0.0, 5], [1, 4], [4, 1], [5, 0]])
frame = pd.DataFrame(rows, columns=["b", "a"])
fitted = LogisticRegression().fit(rows, [0, 0, 1, 1])
options = {"signature": infer_signature(frame), "serialization_format": "cloudpickle", **none}
mlflow.sklearn.save_model(fitted, "models/matrix", **options)
mlflow.sklearn.save_model(fitted, "models/proba", pyfunc_predict_fn="predict_proba", **options)
load = mlflow.pyfunc.load_model
print(json.dumps({x: load(f"models/{x}").predict(frame).tolist() for x in ("matrix", "proba")}))
"""
ROWS = [[0, 5], [1, 4], [4, 1], [5, 0]]
RECORDS = [
    {"day": "2024-01-05", "name": "a", "size": 1.5},
    {"day": "2024-01-06", "name": None, "size": None},
]
PRICES = [{"price": 14, "label": "A"}, {"price": 0, "label": "NONE"}]
WITHOUT_MLFLOW = "import sys; sys.modules['mlflow'] = None"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("mlflow")
    saved = subprocess.run([sys.executable, "-c", SAVE], cwd=root, check=True, stdout=-1)
    (root / "pricing.py").unlink()
    for name in ("unsigned", "proba"):
        (root / "models" / name / "model.toml").write_text(
            'execution = "thread"\nmax_batch_size = 8'
        )
    with Server(root, root / "models") as server:
        yield server, root / "models", json.loads(saved.stdout.splitlines()[-1])


def test_a_pyfunc_gets_its_code_columns_and_nulls(server):
    assert server.predict("priced", instances=RECORDS).json() == {"predictions": PRICES}


def test_params_in_a_predict_body_are_refused(server):
    reply = server.predict("priced", instances=RECORDS, params={"scale": 10})
    assert (reply.status_code, "of a v2 request" in reply.text) == (400, True)


def test_params_and_a_chosen_output_in_v2(server):
    cells = {"name": ("BYTES", "a"), "day": ("BYTES", "2024-01-05"), "size": ("FP32", 1)}
    inputs = [{"name": x, "datatype": t, "shape": [1], "data": [y]} for x, (t, y) in cells.items()]
    options = {"inputs": inputs, "outputs": [{"name": "price"}]}
    reply = server.infer("priced", parameters={"scale": 10}, **options)
    assert [x["data"] for x in reply.json()["outputs"]] == [[35]]
    assert server.infer("priced", parameters={"scale": "x"}, **options).status_code == 400


def test_a_model_with_no_signature_takes_a_matrix_or_columns(server):
    assert server.predict("unsigned", instances=[[1, 2]]).json() == {"predictions": [[2, 4]]}
    reply = server.predict("unsigned", instances=[{"a": 1, "b": "x"}])
    assert reply.json() == {"predictions": [{"a": 2, "b": "xx"}]}
    reply = server.predict("unsigned", instances=[{"x": [1, 2]}, {"x": [3, 4]}])
    assert reply.json() == {"predictions": [[2, 4], [6, 8]]}


@pytest.mark.parametrize("name", ["matrix", "proba"])
def test_columns_go_by_the_signatures_names(site, name):
    server, _, expected = site
    for rows in (ROWS, [{"a": a, "b": b} for b, a in ROWS], [{"features": x} for x in ROWS]):
        assert server.predict(name, instances=rows).json() == {"predictions": expected[name]}


def test_an_undeclared_output_can_be_asked_for(server):
    inputs = [{"name": x, "datatype": "INT64", "shape": [1], "data": [3]} for x in "ab"]
    reply = server.infer("unsigned", inputs=inputs, outputs=[{"name": "b"}])
    assert [(x["name"], x["data"]) for x in reply.json()["outputs"]] == [("b", [6])]
    refused = server.infer("unsigned", inputs=inputs, outputs=[{"name": "c"}])
    assert refused.json()["error"] == "unknown output 'c'; the model has 'a', 'b'"


def test_invocations_and_ping(site, serve):
    import pandas as pd

    server = serve(site[1] / "priced")
    assert server.http.get("/ping").status_code == 200
    split = {"columns": list(RECORDS[0]), "data": [list(RECORDS[0].values())]}
    for body in ({"dataframe_split": split}, {"dataframe_records": RECORDS[:1]}):
        assert server.http.post("/invocations", json=body).json() == {"predictions": PRICES[:1]}
    reply = server.http.post(
        "/invocations", json={"dataframe_split": split, "params": {"scale": 0}}
    )
    assert reply.json()["predictions"][0]["price"] == 5
    marked = json.dumps({"dataframe_split": split}, indent=1).encode("utf-8-sig")
    assert server.http.post("/invocations", content=marked).json() == {"predictions": PRICES[:1]}
    csv = {"content": "day,name,size\n2024-01-05,a,1.5\n", "headers": {"content-type": "text/csv"}}
    assert server.http.post("/invocations", **csv).json() == {"predictions": PRICES[:1]}
    parquet = pd.DataFrame(RECORDS[:1]).astype({"size": "f4", "day": "M8[ns]"}).to_parquet()
    headers = {"content-type": "application/vnd.apache.parquet"}
    reply = server.http.post("/invocations", content=parquet, headers=headers)
    assert reply.json() == {"predictions": PRICES[:1]}
    refused = server.http.post("/invocations", content=parquet)
    assert (refused.status_code, headers["content-type"] in refused.text) == (400, True)
    large = pd.DataFrame({"name": pd.Categorical(["x" * 100_000] * 3000)}).to_parquet()
    refused = server.http.post("/invocations", content=large, headers=headers)
    assert (refused.status_code, "limit of 256 MiB" in refused.text) == (400, True)
    refused = server.http.post("/invocations", json={"dataframe_records": [{"size": 1}]})
    assert (refused.status_code, "missing inputs" in refused.text) == (400, True)


@pytest.mark.parametrize(
    ("flags", "setup", "cause"),
    [([], WITHOUT_MLFLOW, "pip install '.[mlflow]'"), (["--refuse-pickles"], "", "refuse_pickles")],
)
def test_what_needs_mlflow_is_refused_when_it_cannot_run(
    site, serve, tmp_path, flags, setup, cause
):
    for name in ("matrix", "proba"):
        shutil.copytree(site[1] / name, tmp_path / "models" / name)
    server = serve(tmp_path / "models", "--no-exit-on-error", *flags, setup=setup, ready=False)
    server.wait_for_log(r"asks for the method 'predict_proba'")
    assert cause in server.log
    if not flags:
        rows = [{"a": a, "b": b} for b, a in ROWS]
        reply = server.wait_until_ready().predict("matrix", instances=rows)
        assert reply.json() == {"predictions": site[2]["matrix"]}


def test_invocations_answers_for_a_model_that_is_not_mlflows(serve):
    server = serve(Path(tensorgate.__file__).with_name("demo") / "half_plus_two")
    assert server.http.post("/invocations", json={"inputs": [2]}).json() == {"predictions": [3]}


def test_a_bare_file_keeps_its_other_outputs(site):
    server, _, expected = site
    reply = server.predict("matrix", instances=ROWS, signature_name="predict_proba")
    assert reply.json() == {"predictions": expected["proba"]}


def test_a_file_by_its_own_path_names_the_folder_to_serve(site):
    with pytest.raises(ConfigError, match=f"serve {site[1] / 'proba'}, or"):
        tensorgate.load(site[1] / "proba/model.pkl")


SAVE_FLOATS = """
import json, os
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
import mlflow.pyfunc, mlflow.sklearn, numpy as np, pandas as pd
from mlflow.models import infer_signature
from sklearn.linear_model import Ridge

answers = {}
for kind in ("float32", "float64"):
    frame = pd.DataFrame({"a": np.float32([0.1, 0.7, 2.3]), "b": np.float32([1, 0, 1])})
    frame = frame.astype(kind)
    matrix, mixed = frame.to_numpy(), frame.astype({"b": bool})
    forms = {"frame": (frame, frame), "named": (matrix, frame), "tensor": (matrix, matrix)}
    for form, (rows, signed) in (forms | {"mixed": (mixed, mixed)}).items():
        path, model = f"models/{form}-{kind}", Ridge().fit(rows, [1, 5, 2])
        options = {"signature": infer_signature(signed), "pip_requirements": []}
        mlflow.sklearn.save_model(model, path, serialization_format="cloudpickle", **options)
        answers[f"{form}-{kind}"] = mlflow.pyfunc.load_model(path).predict(signed).tolist()
print(json.dumps(answers))
"""


def test_the_signature_chooses_a_bare_files_float_type(serve, tmp_path):
    import numpy as np

    saved = subprocess.run([sys.executable, "-c", SAVE_FLOATS], cwd=tmp_path, check=True, stdout=-1)
    server = serve(tmp_path / "models")
    rows = np.float32([[0.1, 1], [0.7, 0], [2.3, 1]]).tolist()
    for name, expected in json.loads(saved.stdout.splitlines()[-1]).items():
        for datatype in ("FP32", "FP64"):
            inputs = [{"name": "x", "datatype": datatype, "shape": [3, 2], "data": rows}]
            got = np.array(server.infer(name, inputs=inputs).json()["outputs"][0]["data"])
            assert (got == got.astype("f")).all() == name.endswith("32"), (name, datatype)
            np.testing.assert_allclose(got, expected, 1e-6 if name.endswith("32") else 1e-12)
