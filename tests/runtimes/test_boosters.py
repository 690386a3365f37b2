"""XGBoost and LightGBM models answer as the object that saved them does."""

import codecs
import json
import tomllib

import numpy as np
import pytest

from tensorgate.runtimes.tabular.releases import OLDEST
from tests.runtimes.in_process import load_error, serving
from tests.runtimes.tables import (
    Shelf,
    assert_equals_its_library,
    grades,
    instances,
    people,
    predictions,
    refusal,
)
from tests.support import ROOT

pytestmark = pytest.mark.heavy

XGBOOST = """classifier binary softmax labels regressor stopped linear dart booster all-rounds json
windows-json pickled pipeline listed"""
LIGHTGBM = """multiclass binary regressor matrix stopped ordered codes declared windows-txt bst
pickled pickled-matrix"""
LONG_WORDS = ["Köln", "Überlingen-Süßmühle", "Zü", "Öd"]


def table():
    frame = people().astype({"city": "category", "floor": "category"})
    return frame, grades(frame), frame[["age", "net income"]].to_numpy()


def save_xgboost(shelf):
    import joblib
    import pandas as pd
    import xgboost as xgb
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import make_pipeline

    frame, y, matrix = table()
    few = {"n_estimators": 4, "n_jobs": 1, "enable_categorical": True}

    def save(name, model, rows, file="model.ubj", config=""):
        model.save_model(path := shelf.file(f"xgboost-{name}", file, config))
        methods = {"predict": model.predict}
        if isinstance(model, xgb.XGBClassifier):
            methods["predict_proba"] = model.predict_proba
            methods["decision_function"] = lambda x: model.predict(x, output_margin=True)
        elif isinstance(model, xgb.Booster):
            methods["predict"] = lambda x: model.predict(xgb.DMatrix(x, enable_categorical=True))
        shelf.expect(f"xgboost-{name}", rows[:24], **methods)
        return path

    save("classifier", model := xgb.XGBClassifier(**few).fit(frame, y), frame)
    save("json", model, frame, "model.json")
    path = save("windows-json", model, frame, "churn.json")
    text = json.dumps(json.loads(path.read_bytes()), indent=2).replace("\n", "\r\n")
    path.write_bytes(codecs.BOM_UTF8 + text.encode())
    joblib.dump(model, shelf.file("xgboost-pickled", "model.joblib"))
    shelf.expect_as("xgboost-pickled", frame[:24], model)
    some = make_column_transformer(("passthrough", ["city", "age"])).set_output(transform="pandas")
    pipeline = make_pipeline(some, xgb.XGBClassifier(**few)).fit(frame, y)
    joblib.dump(pipeline, shelf.file("xgboost-pipeline", "model.joblib"))
    shelf.expect_as("xgboost-pipeline", frame[:24], pipeline)

    save("binary", xgb.XGBClassifier(**few).fit(matrix, y > 0), matrix)
    save("softmax", xgb.XGBClassifier(**few, objective="multi:softmax").fit(matrix, y), matrix)
    save("labels", xgb.XGBClassifier(**few).fit(matrix, np.c_[y > 0, y > 1]), matrix)
    save("regressor", xgb.XGBRegressor(**few).fit(frame, np.c_[y, -y]), frame)
    save("linear", xgb.XGBRegressor(n_estimators=4, booster="gblinear").fit(matrix, y), matrix)
    save("dart", xgb.XGBRegressor(**few, booster="dart").fit(frame, y), frame)
    model = xgb.XGBRegressor(n_jobs=1, early_stopping_rounds=3)
    model.fit(matrix, y, eval_set=[(matrix, 2 - y)], verbose=False)
    assert model.best_iteration + 1 < model.get_booster().num_boosted_rounds()
    save("stopped", model, matrix)
    save("all-rounds", model.get_booster(), matrix)
    data = xgb.DMatrix(frame, y > 0, enable_categorical=True)
    save("booster", xgb.train({"objective": "binary:logistic", "nthread": 1}, data, 4), frame)

    words = pd.DataFrame({"town": pd.Categorical(LONG_WORDS * 9, LONG_WORDS)})
    model = xgb.XGBRegressor(**few).fit(words, [1, 2, 3, 4] * 9)
    save("listed", model, words, config=f"parameters.columns.town = {LONG_WORDS}")
    save("unlisted", model, words)


def save_lightgbm(shelf):
    import joblib
    import lightgbm as lgb
    import pandas as pd

    frame, y, matrix = table()
    few = {"n_estimators": 4, "n_jobs": 1, "verbose": -1, "min_child_samples": 3}
    few |= {"min_data_per_group": 3}

    def save(name, model, rows, file="model.txt", config=""):
        booster = getattr(model, "booster_", model)
        booster.save_model(path := shelf.file(f"lightgbm-{name}", file, config))
        methods = {"predict": booster.predict}
        if isinstance(model, lgb.LGBMClassifier):
            methods["predict_proba"] = model.predict_proba
            methods["decision_function"] = lambda x: model.predict(x, raw_score=True)
        shelf.expect(f"lightgbm-{name}", rows[:24], **methods)
        return path

    save("multiclass", model := lgb.LGBMClassifier(**few).fit(frame, y), frame)
    save("bst", model, frame, "model.bst")
    path = save("windows-txt", model, frame, "churn.txt")
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    shelf.file("lightgbm-cut", "model.txt").write_bytes(path.read_bytes()[:900])
    model = lgb.LGBMClassifier(**few).fit(frame, np.array(["a", "b", "c"])[y])
    joblib.dump(model, shelf.file("lightgbm-pickled", "model.joblib"))
    shelf.expect_as("lightgbm-pickled", frame[:24], model)

    save("binary", lgb.LGBMClassifier(**few).fit(frame, y > 0), frame)
    save("regressor", lgb.LGBMRegressor(**few).fit(frame, y), frame)
    save("matrix", model := lgb.LGBMRegressor(**few).fit(matrix, y), matrix)
    joblib.dump(model, shelf.file("lightgbm-pickled-matrix", "model.joblib"))
    shelf.expect_as("lightgbm-pickled-matrix", matrix[:24], model)
    options = {"early_stopping_round": 3, "num_threads": 1, "verbose": -1}
    data, unlike = lgb.Dataset(matrix, y), lgb.Dataset(matrix, 2 - y)
    booster = lgb.train(options, data, valid_sets=[unlike], keep_training_booster=True)
    assert booster.best_iteration < booster.current_iteration()
    save("stopped", booster, matrix)
    plain = frame.astype({"floor": int})
    model = lgb.LGBMRegressor(**few).fit(plain, y, categorical_feature=["city", "floor"])
    save("codes", model, plain)

    ordered = frame.assign(age=pd.cut(frame["age"], 3, labels=["young", "middle", "old"]))
    plain = ordered.drop(columns="member")
    save("ordered", lgb.LGBMRegressor(**few).fit(plain, y), plain)
    ordered = ordered[["member", "age"]]
    save("ambiguous", model := lgb.LGBMRegressor(**few).fit(ordered, y), ordered)
    save("declared", model, ordered, config='parameters.columns.age = "category"')


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    shelf = Shelf(tmp_path_factory.mktemp("boosters"))
    save_xgboost(shelf)
    save_lightgbm(shelf)
    shelf.file("old", "model.bst").write_bytes(b"binf\0\0\0?")
    shelf.file("web", "model.json").write_text('{"modelTopology": {}}')
    return shelf


@pytest.fixture(scope="module")
def client(shelf):
    with shelf.served() as client:
        yield client


@pytest.mark.parametrize(
    "name", [f"xgboost-{x}" for x in XGBOOST.split()] + [f"lightgbm-{x}" for x in LIGHTGBM.split()]
)
def test_it_equals_its_library(client, shelf, name):
    assert_equals_its_library(client, shelf, name)


@pytest.mark.parametrize("name", ["xgboost-json", "xgboost-pipeline", "lightgbm-pickled"])
def test_a_row_alone_gets_the_answer_that_it_gets_among_others(client, shelf, name):
    rows, expected = shelf.cases[name]
    for row, scores in zip(instances(rows), expected["predict_proba"], strict=True):
        (got,) = predictions(client, name, instances=[row], signature_name="predict_proba")
        assert got == pytest.approx(scores)


def test_the_inputs_and_classes(client):
    for name, income in [("xgboost-json", "net income"), ("lightgbm-multiclass", "net_income")]:
        metadata = client.get(f"/v2/models/{name}").json()
        assert metadata["parameters"]["classes"] == [0, 1, 2]
        assert {x["name"]: x["datatype"] for x in metadata["inputs"]} == {
            "age": "FP64",
            income: "FP64",
            "city": "BYTES",
            "floor": "INT64",
            "member": "FP64",
        }


def test_an_unseen_category_is_refused_by_xgboost_and_missing_to_lightgbm(client, shelf):
    (row,) = instances(shelf.cases["xgboost-json"][0][:1])
    error = refusal(client, "xgboost-json", instances=[row, row | {"city": "Graz"}])
    assert error.startswith("input 'city' at [1]: got the unseen category 'Graz'; expected null or")
    rows = [row | {"city": city} for city in ("Graz", None, "Zürich")]
    unseen, missing, seen = predictions(client, "lightgbm-regressor", instances=rows)
    assert unseen == missing != seen


def test_names_that_xgboost_lost_are_refused_with_the_fix(client, shelf):
    expected = shelf.cases["xgboost-unlisted"][1]["predict"]
    assert predictions(client, "xgboost-unlisted", instances=["Köln"]) == pytest.approx(
        expected[:1]
    )
    assert "parameters.columns" in refusal(client, "xgboost-unlisted", instances=["Öd"])


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("lightgbm-ambiguous", "among 'member', 'age', name each under [parameters.columns]"),
        ("lightgbm-cut", "is cut short"),
        ("old", "the old binary format"),
        ("web", "is not a model as xgboost's save_model() writes it"),
    ],
)
def test_files_that_cannot_be_served_say_why(client, name, error):
    assert error in load_error(client, name)


def test_releases_that_give_wrong_rows_are_refused(shelf, repository, monkeypatch):
    import joblib
    import lightgbm
    import xgboost
    from sklearn.ensemble import VotingRegressor
    from sklearn.linear_model import Ridge

    _, y, matrix = table()
    voting = VotingRegressor([("a", lightgbm.LGBMRegressor(n_estimators=1, verbose=-1))])
    for name, model in {"lightgbm-voting": voting, "ridge": Ridge()}.items():
        (repository / name).mkdir()
        joblib.dump(model.fit(matrix[:, :1], y), repository / name / "model.joblib")
    saved = ["lightgbm-binary", "xgboost-json", "xgboost-pipeline"]
    for name in saved:
        (repository / name).symlink_to(shelf.folder / name)
    monkeypatch.setattr(lightgbm, "__version__", "4.4.0")
    monkeypatch.setattr(xgboost, "__version__", "3.1.0")
    with serving(repository) as client:
        for name in [*saved, "lightgbm-voting"]:
            oldest = OLDEST[name.partition("-")[0]]
            assert f">={oldest}', and restart the server" in load_error(client, name)
        assert client.get("/v2/models/ridge/ready").status_code == 200


def test_the_extras_install_no_release_that_is_refused():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for library, oldest in OLDEST.items():
        bounds = [x for x in project["optional-dependencies"][library] if x.startswith(library)]
        assert {x.partition(">=")[2].partition(";")[0] for x in bounds} == {oldest}
