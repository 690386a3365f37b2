"""The console's files and private documents, with no browser."""

import json
import os
import re

import pytest
from fastapi.testclient import TestClient

from tensorgate import create_app
from tests.http.console.models import DOUBLE, MARKUP, write_models
from tests.support import ROOT, write_model

STATIC = ROOT / "app/tensorgate/http/console/static"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    app = create_app(write_models(tmp_path_factory.mktemp("models")), api_keys="k")
    with TestClient(app, headers={"Authorization": "Bearer k"}) as client:
        yield client


def described(client, name, **query):
    return client.get("/ui/api/model", params={"name": name, **query}).json()


def models_in_state(client):
    return {model["name"]: model for model in client.get("/ui/api/state").json()["models"]}


def test_the_files_are_open_and_the_data_is_not(client):
    no_key = {"Authorization": ""}
    files = [
        f"/ui/static/{x.relative_to(STATIC)}" for x in STATIC.rglob("*.*") if x.stem != "index"
    ]
    for path in ["/ui", "/ui/", *files]:
        reply = client.get(path, headers=no_key)
        assert reply.status_code == 200, path
        assert reply.headers["content-security-policy"].startswith("default-src 'none'; ")
        assert "unsafe" not in reply.headers["content-security-policy"]
        assert set(re.findall(r"https?://[\w.]+", reply.text)) <= {"http://www.w3.org"}
    for path in ("/ui/api/state", "/ui/api/model?name=double", "/ui/static/%2e%2e/api/state"):
        assert client.get(path, headers=no_key).status_code == 401
    assert client.get("/ui/api/state").headers["cache-control"] == "no-store"


@pytest.mark.parametrize("name", ["nothing.js", "index.html", "..%2F__init__.py", "%2e%2e", "%00"])
def test_no_other_file_is_served(client, name):
    assert client.get(f"/ui/static/{name}").status_code == 404


def test_the_routes_are_not_in_the_api_s_description(client):
    assert [x for x in client.get("/openapi.json").json()["paths"] if x.startswith("/ui")] == []


@pytest.mark.parametrize("name", ["exact", "digest", "count", "stream", "colour", "double", MARKUP])
def test_every_example_runs(client, name):
    examples = described(client, name)["examples"]
    assert list(examples) == (["v2"] if name == "stream" else ["v2", "tfserving"])
    for example in examples.values():
        reply = client.post(example["path"], content=example["body"])
        assert reply.status_code == 200, reply.text
        assert len(example["body"]) < 400


def test_a_warm_up_request_is_the_example(client):
    body = described(client, "exact")["examples"]["tfserving"]["body"]
    assert json.loads(body) == {"inputs": {"id": [7], "x": [0.5]}}


def test_a_huge_input_gets_no_example(client):
    example = described(client, "huge")["examples"]["v2"]
    assert example == {"path": "/v2/models/huge/infer", "body": None}


@pytest.mark.parametrize(
    "query", ["", "name=nobody", "name=broken", "name=double&version=3", "name=double&version=x"]
)
def test_what_is_not_served_is_not_described(client, query):
    assert client.get(f"/ui/api/model?{query}").status_code == 404


def test_a_signature_that_has_gone_gives_way_to_the_default(client):
    assert described(client, "double", signature="gone")["signature"] == "serving_default"


def test_totals_are_by_model_and_for_the_server(repository):
    for name in ("busy", "idle"):
        write_model(repository, name, DOUBLE)
    with TestClient(create_app(repository)) as client:
        for name, rows in [("busy", [1, 2, 3]), ("busy", [1]), ("busy", ["x"]), ("nobody", [1])]:
            client.post(f"/v1/models/{name}:predict", json={"instances": rows})
        whole = client.get("/ui/api/state").json()["traffic"]
        busy, idle = (model["traffic"] for model in models_in_state(client).values())
    assert [busy[x] for x in ("requests", "failures", "calls", "rows")] == [3, 1, 2, 4]
    assert sum(count for name, count in busy.items() if name.isdigit()) == 3
    assert idle == {}
    assert (whole["requests"], whole["failures"]) == (4, 2)


def test_hidden_errors_stay_hidden(repository):
    write_model(repository, "double", DOUBLE)
    write_model(repository, "double", "raise RuntimeError('a secret')", version=2**63 - 1)
    with TestClient(create_app(repository, hide_model_errors=True)) as client:
        versions = models_in_state(client)["double"]["versions"]
    assert [(x["version"], x["state"], x["reason"]) for x in versions] == [
        ("9223372036854775807", "failed", "see the server's log"),
        ("1", "serving", ""),
    ]


@pytest.mark.parametrize("hides", [False, True])
def test_warnings_name_files_unless_errors_are_hidden(repository, hides):
    folder = write_model(repository, "double", DOUBLE).parent
    (folder / "v4").mkdir()
    (folder / "1/model.toml").touch()
    (repository / os.fsdecode(b"not text \xff")).mkdir()
    with TestClient(create_app(repository, hide_model_errors=hides)) as client:
        reply = client.get("/ui/api/state")
        own = client.get("/ui/api/state?model=double").json()["warnings"]["first"]
    found = reply.json()["warnings"]["first"]
    assert [x["model"] for x in found] == ["", "double", "double"][: 2 if hides else 3]
    assert own == found[1:]
    assert (str(repository) in reply.text) != hides
    assert ("see the server's log" in reply.text) == hides


def test_a_manifest_s_warnings_are_among_them(repository):
    write_model(repository, "double", DOUBLE)
    folder = write_model(repository, "old", "class TritonPythonModel: pass").parent
    (folder / "config.pbtxt").write_text(
        'backend: "python" instance_group [{kind: KIND_CPU gpus: [0]}]\n'
        'input [{name: "x" data_type: TYPE_FP32 dims: [1]}]\n'
        'output [{name: "y" data_type: TYPE_FP32 dims: [1]}]'
    )
    with TestClient(create_app(repository)) as client:
        found = client.get("/ui/api/state").json()["warnings"]["first"]
    assert [(x["model"], "gpus has no effect" in x["text"]) for x in found] == [("old", True)]


@pytest.mark.heavy
def test_a_pipeline_has_an_example_for_each_method_and_shows_its_classes(repository):
    import joblib
    import pandas as pd
    from sklearn.compose import make_column_transformer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    columns = make_column_transformer((OneHotEncoder(), ["city"]), remainder="passthrough")
    rows = pd.DataFrame({"age": [31, 58], "city": ["Köln", "Oslo"]})
    pipeline = make_pipeline(columns, LogisticRegression()).fit(rows, ["stays", "leaves"])
    (repository / "churn").mkdir()
    joblib.dump(pipeline, repository / "churn/model.joblib")
    with TestClient(create_app(repository)) as client:
        model = described(client, "churn")
        for signature in model["signatures"]:
            for example in described(client, "churn", signature=signature)["examples"].values():
                assert client.post(example["path"], content=example["body"]).status_code == 200
    scores = next(x for x in model["outputs"] if x["name"] == "predict_proba")
    assert (scores["note"], scores["classes"]["first"]) == ("on request", ['"leaves"', '"stays"'])
    assert ("predict_proba" in model["signatures"], model["file_inputs"]) == (True, [])
