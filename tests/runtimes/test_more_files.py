"""CatBoost, pickled boosters, dict pipelines and compressed files answer as their libraries do."""

import json
import pickle

import numpy as np
import pytest

from tests.runtimes.in_process import load_error, serving
from tests.runtimes.tables import (
    Shelf,
    assert_equals_its_library,
    grades,
    instances,
    people,
    post,
    predictions,
    refusal,
)

pytestmark = pytest.mark.heavy

CATBOOST = "labels binary matrix poisson text pickled pipeline last-step"
COMPRESSED = "model.joblib.gz a.joblib.bz2 a.joblib.xz a.pkl.gz model.z a.lzma"
NAMES = [
    *(f"catboost-{x}" for x in CATBOOST.split()),
    *COMPRESSED.split(),
    *("xgboost-booster", "xgboost-older", "lightgbm-booster"),
]
FITTED = [{"city": "a", "age": 30, "tags": ["x", "y"]}, {"city": "b", "age": 60}, {"vip": True}]
SENT = [*FITTED, {}, {"city": "new", "unseen": 3, "age": 2**40}, {"city": 7, "tags": []}]


def save_catboost(shelf):
    import catboost as cb
    import joblib
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import make_pipeline

    y, frame = grades(people()), people().fillna({"city": "none"})
    matrix = frame[["age", "net income"]].to_numpy()
    few = {"iterations": 4, "thread_count": 1, "verbose": 0, "allow_writing_files": False}
    mixed = few | {"cat_features": ["city", "floor"]}

    def save(name, model, rows, file="model.cbm"):
        path = shelf.file(name := f"catboost-{name}", file)
        model.save_model(str(path)) if file.endswith("cbm") else joblib.dump(model, path)
        shelf.expect_as(name, rows[:24], model)
        if isinstance(model, cb.CatBoostClassifier):
            margins = model.predict(rows[:24], prediction_type="RawFormulaVal")
            shelf.cases[name][1]["decision_function"] = margins

    model = cb.CatBoostClassifier(**mixed).fit(frame, np.array(["a", "b", "ö"])[y])
    save("labels", model, frame)
    save("pickled", model, frame, "churn.pkl")
    save("binary", cb.CatBoostClassifier(**mixed).fit(frame, y > 0), frame, "churn.cbm")
    save("matrix", cb.CatBoostRegressor(**few).fit(matrix, y), matrix)
    save("poisson", cb.CatBoostRegressor(**mixed, loss_function="Poisson").fit(frame, y), frame)
    notes = frame[["age"]].assign(note=[f"tea w{x} w{i % 5}" for i, x in enumerate(y)])
    save("text", cb.CatBoostClassifier(**few, text_features=["note"]).fit(notes, y), notes)
    alone = make_pipeline(cb.CatBoostClassifier(**mixed)).fit(frame, y > 0)
    save("pipeline", alone, frame, "model.joblib")
    some = make_column_transformer(
        ("passthrough", ["city", "floor", "age"]), verbose_feature_names_out=False
    )
    last = make_pipeline(some.set_output(transform="pandas"), cb.CatBoostRegressor(**mixed))
    save("last-step", last.fit(frame, y), frame, "model.joblib")


def save_boosters(shelf):
    import lightgbm as lgb
    import xgboost as xgb

    y, matrix = grades(people()) > 0, people()[["age", "net income"]].to_numpy()

    def save(name, model, predict):
        shelf.file(name, "model.pkl").write_bytes(pickle.dumps(model))
        shelf.expect(name, matrix[:24], predict=predict)

    booster = xgb.train({"objective": "binary:logistic", "nthread": 1}, xgb.DMatrix(matrix, y), 4)
    save("xgboost-booster", booster, booster.inplace_predict)
    model = xgb.XGBRegressor(n_estimators=4, n_jobs=1).fit(matrix, y)
    del model.feature_weights  # A pickle from before XGBoost 3 has no such parameter.
    save("xgboost-older", model, model.predict)
    booster = lgb.train({"objective": "binary", "verbose": -1}, lgb.Dataset(matrix, y), 4)
    save("lightgbm-booster", booster, booster.predict)


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    import joblib
    from sklearn.feature_extraction import DictVectorizer, FeatureHasher
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline

    shelf = Shelf(tmp_path_factory.mktemp("files"))
    save_catboost(shelf)
    save_boosters(shelf)
    rows = np.eye(3)
    for name in COMPRESSED.split():
        joblib.dump(ridge := Ridge().fit(rows, [1, 2, 4]), shelf.file(name, name))
        shelf.expect_as(name, rows, ridge)
    plain = [{key: x for key, x in row.items() if key != "tags"} for row in SENT]
    for name, step, rows in [
        ("dicts", DictVectorizer(), SENT),
        ("hashed", FeatureHasher(8), plain),
    ]:
        model = make_pipeline(step, Ridge()).fit(rows[:3], [1, 2, 4])
        joblib.dump(
            model, shelf.file(name, "model.joblib", 'execution = "process"' * (name == "hashed"))
        )
        shelf.expect_as(name, rows, model)
    joblib.dump(DictVectorizer().fit([{1: 2}]), shelf.file("numbered", "model.joblib"))
    return shelf


@pytest.fixture(scope="module")
def client(shelf):
    with shelf.served() as client:
        yield client


def infer(client, model, **columns):
    kinds = {str: "BYTES", int: "INT64", float: "FP64"}
    inputs = [
        {"name": name, "datatype": kinds[type(cells[0])], "shape": [len(cells)], "data": cells}
        for name, cells in columns.items()
    ]
    reply = post(client, f"/v2/models/{model}/infer", inputs=inputs).json()
    return reply.get("error") or reply["outputs"][0]["data"]


@pytest.mark.parametrize("name", NAMES)
def test_it_equals_its_library(client, shelf, name):
    assert_equals_its_library(client, shelf, name)


def test_catboosts_categories_are_strings_or_whole_numbers(client, shelf):
    metadata = client.get("/v2/models/catboost-labels").json()
    assert metadata["parameters"]["classes"] == ["a", "b", "ö"]
    assert [x["datatype"] for x in metadata["inputs"]] == ["FP64", "FP64", "BYTES", "BYTES", "FP64"]
    rows, expected = shelf.cases["catboost-poisson"]
    for kind in (str, float):
        got = predictions(
            client, "catboost-poisson", instances=instances(rows.astype({"floor": kind}))
        )
        assert got == pytest.approx(expected["predict"])
    (row,) = instances(rows[:1])
    for wrong in ({"city": None}, {"floor": 1.5}):
        error = refusal(client, "catboost-poisson", instances=[row, row | wrong])
        assert "at [1]: expected a string or a whole number" in error
    assert "a missing value in 'note'" in refusal(client, "catboost-text", instances=[[1, None]])


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("lightgbm-booster", "Column_"),
        ("xgboost-booster", "f"),
        ("xgboost-older", "f"),
        ("catboost-matrix", ""),
    ],
)
def test_a_boosters_own_column_names_go_by_name(client, shelf, name, prefix):
    rows, expected = shelf.cases[name]
    first, second, wanted = f"{prefix}0", f"{prefix}1", pytest.approx(expected["predict"])
    columns = {second: rows[:, 1].tolist(), first: rows[:, 0].tolist()}
    assert infer(client, name, **columns) == wanted
    assert predictions(client, name, instances=[{second: b, first: a} for a, b in rows]) == wanted
    frame = {"columns": [second.upper(), first], "data": rows[:, ::-1].tolist()}
    assert predictions(client, name, dataframe_split=frame) == wanted
    as_kserve = {key: dict(enumerate(cells)) for key, cells in columns.items()}
    assert predictions(client, name, inputs=[as_kserve]) == wanted
    assert f"missing input '{first}'" in refusal(client, name, instances=[{second: 1}])
    # Other names go by position, even if they look alike.
    assert infer(client, name, **{second: columns[first], f"{prefix}2": columns[second]}) == wanted


@pytest.mark.parametrize("name", ["dicts", "dicts-batched", "hashed"])
def test_objects_may_lack_keys_and_have_new_ones(client, shelf, name):
    rows, expected = shelf.cases[name.removesuffix("-batched")]
    wanted = expected["predict"]
    assert predictions(client, name, instances=rows) == pytest.approx(wanted)
    assert predictions(client, name, instances=rows * 900) == pytest.approx(np.tile(wanted, 900))
    assert infer(client, name, any_name=list(map(json.dumps, rows))) == pytest.approx(wanted)
    assert infer(client, name, age=[60], city=["b"]) == pytest.approx(wanted[1:2])
    reply = post(client, f"/v1/models/{name}:predict", inputs={"age": [60], "city": ["b"]})
    assert reply.json()["outputs"] == pytest.approx(wanted[1:2])


@pytest.mark.parametrize(
    ("rows", "error"),
    [
        ([{"age": None}], "a missing value in 'age'; to leave a value out, leave out its key"),
        ([{"age": {"years": 3}}], "the model refused the input"),
        ([{"age": 10**400}], "the model refused the input"),
        ([{"age": 1}, [1, 2]], "row [1]: expected an object, got a list of 2 items"),
        (["Bonn"], "at [0]: expected a JSON object"),
    ],
)
def test_what_is_no_row_of_a_dict_pipeline_is_a_400(client, rows, error):
    assert error in refusal(client, "dicts", instances=rows)


def test_a_dict_pipeline_never_answers_for_rows_that_it_cannot_read(client):
    assert "expected some of the columns 'age'" in infer(client, "dicts", x=[1.0], y=[2.0])
    assert "strings as keys" in load_error(client, "numbered")


def test_a_compressed_file_names_its_model_without_either_ending(shelf):
    with serving(shelf.folder / "a.pkl.gz/a.pkl.gz") as client:
        assert client.get("/v2/models/a/ready").status_code == 200
