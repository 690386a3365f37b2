"""scikit-learn models are served with no config, and answer as they do when called directly."""

import pickle
import runpy
import sys
import types

import numpy as np
import pytest

import tensorgate
from tensorgate.errors import Code, Origin
from tests.runtimes.frameworks.instances import device_of
from tests.runtimes.in_process import fault_of, load_error, serving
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
from tests.test_docs import assert_curls_answer_as_shown, blocks

pytestmark = pytest.mark.heavy

OWN_STEPS = """
from sklearn.base import BaseEstimator, TransformerMixin

def weekday(frame):
    return frame.apply(lambda column: column.dt.day_of_week)

def initial(frame):
    return frame.apply(lambda column: column.str.len().fillna(0))

def tidy(texts):
    return [text.lower() for text in texts]

class Decades(BaseEstimator, TransformerMixin):
    def fit(self, frame, y=None):
        return self

    def transform(self, frame):
        return frame.assign(age=frame["age"] // 10)
"""
TEXTS = np.array(["Good tea", "bad TEA", "süßer Kuchen", "bad cake", "good good", "so bad"], object)
ROW = {"age": 31, "net income": 40.5, "city": "Köln", "floor": 20, "member": True}


@pytest.fixture(scope="module")
def sk():
    """Every estimator's class by name, and the two makers."""
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import make_pipeline
    from sklearn.utils import all_estimators

    makers = {"make_pipeline": make_pipeline, "make_column_transformer": make_column_transformer}
    return types.SimpleNamespace(**dict(all_estimators()), **makers)


def mixed_pipeline(sk, last, unknown="ignore"):
    """As in scikit-learn's "Column Transformer with Mixed Types"."""
    numbers = sk.make_pipeline(sk.SimpleImputer(strategy="median"), sk.StandardScaler())
    encoder = sk.OneHotEncoder(handle_unknown=unknown, sparse_output=False)
    words = sk.make_pipeline(sk.SimpleImputer(strategy="most_frequent"), encoder)
    parts = [(numbers, ["age", "net income"]), (words, ["city", "floor"])]
    return sk.make_pipeline(sk.make_column_transformer(*parts, remainder="passthrough"), last)


def stock_estimators(sk):
    frame = people()
    y = grades(frame)
    words = np.array(["low", "mid", "höch"])[y]
    matrix = np.random.default_rng(1).normal(size=(len(y), 3))
    numeric = frame[["age", "net income"]]
    tree, logistic = sk.DecisionTreeClassifier, sk.LogisticRegression
    categories = frame.astype({"city": "category"})
    gaps = frame[["member", "floor", "city"]].astype(object)
    gaps.loc[3, ["member", "floor"]] = np.nan
    some = sk.make_column_transformer((sk.TargetEncoder(), ["city"]), ("passthrough", ["age"]))
    by_place = sk.make_column_transformer((sk.OrdinalEncoder(), [1]), remainder="passthrough")
    notes = frame[["age"]].assign(note=np.resize(TEXTS, len(y)))
    with_text = sk.make_column_transformer((sk.TfidfVectorizer(), "note"), remainder="passthrough")
    voters = [(name, mixed_pipeline(sk, logistic())) for name in "ab"]
    search = sk.GridSearchCV(mixed_pipeline(sk, tree()), {"decisiontreeclassifier__max_depth": [3]})
    return {
        "matrix": (logistic(), matrix, y * 10 - 5),
        "booleans": (tree(), matrix, y > 0),
        "regressor": (sk.Ridge(), frame[["age", "floor", "member"]], y),
        "mixed": (mixed_pipeline(sk, logistic()), frame, words),
        "strict": (mixed_pipeline(sk, tree(), "error"), frame, words.astype(object)),
        "forest": (sk.RandomForestClassifier(3, n_jobs=-1), numeric, y),
        "histograms": (sk.HistGradientBoostingClassifier(max_iter=3), categories, words),
        "gaps": (sk.OneHotEncoder(), gaps, None),
        "dropping": (sk.make_pipeline(some, sk.Ridge()), frame, y + 0.5),
        "unnamed": (sk.make_pipeline(by_place, tree()), frame[["age", "city"]].to_numpy(object), y),
        "text": (sk.make_pipeline(sk.TfidfVectorizer(), logistic()), TEXTS, [1, 0, 1, 0, 1, 0]),
        "vectorizer": (sk.CountVectorizer(), TEXTS, None),
        "notes": (sk.make_pipeline(with_text, sk.Ridge()), notes, y),
        "targets": (tree(), matrix, np.column_stack([y > 0, y > 1]) * 1),
        "clusters": (sk.KMeans(3, n_init=1), matrix.astype(np.float32), None),
        "factors": (sk.NMF(2, tol=0.1, random_state=0), np.abs(matrix).astype(np.float32), None),
        "outliers": (sk.IsolationForest(n_estimators=3), matrix, None),
        "voting": (sk.VotingClassifier(voters, voting="soft", flatten_transform=True), frame, y),
        "search": (search.set_params(cv=2), frame, y),
        "calibrated": (sk.CalibratedClassifierCV(mixed_pipeline(sk, tree()), cv=2), frame, y),
        "neighbours": (sk.KNeighborsClassifier(), matrix, y),
    }


STOCK = """matrix booleans regressor mixed strict forest histograms gaps dropping unnamed text
vectorizer notes targets clusters factors outliers voting search calibrated neighbours"""
AS_SKOPS = ["mixed", "forest", "histograms", "text", "calibrated", "neighbours", "search"]
OWN = ["dates", "untyped", "tidied", "undeclared"]


@pytest.fixture(scope="module")
def shelf(sk, tmp_path_factory):
    import joblib
    import skops.io

    shelf = Shelf(tmp_path_factory.mktemp("sklearn"))
    for name, (estimator, rows, y) in stock_estimators(sk).items():
        joblib.dump(estimator.fit(rows, y), shelf.file(name, "model.joblib"))
        shelf.expect_as(name, rows[:12], estimator)
        if name in AS_SKOPS:
            skops.io.dump(estimator, shelf.file(f"{name}.skops", "model.skops"))
            shelf.cases[f"{name}.skops"] = shelf.cases[name]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "own_steps", own := types.ModuleType("own_steps"))
        exec(OWN_STEPS, vars(own))
        save_own_estimators(sk, shelf, own)
    return shelf


def save_own_estimators(sk, shelf, own):
    import joblib
    import pandas as pd

    frame = people(12)
    y = grades(frame)

    def save(name, step, rows, sent, config=""):
        estimator = sk.make_pipeline(*step, sk.Ridge()).fit(rows, y[: len(rows)])
        joblib.dump(estimator, shelf.file(name, "model.joblib", config))
        for folder in (name, f"{name}-batched"):
            (shelf.folder / folder / "own_steps.py").write_text(OWN_STEPS)
        shelf.expect(name, sent, predict=lambda _: estimator.predict(rows))

    days = pd.DataFrame({"day": pd.date_range("2024-02-27", periods=12)})
    config = '[parameters.columns]\nday = "datetime"'
    save("dates", [sk.FunctionTransformer(own.weekday)], days, days.astype(str), config)
    save("untyped", [sk.FunctionTransformer(own.initial)], frame[["city"]], frame[["city"]])
    save("tidied", [sk.FunctionTransformer(own.tidy), sk.TfidfVectorizer()], TEXTS, TEXTS)
    config = '[parameters.columns]\nage = "integer"\nfloor = "number"'
    save("undeclared", [own.Decades()], frame[["age", "floor"]], frame[["age", "floor"]], config)


@pytest.fixture(scope="module")
def client(shelf):
    with shelf.served() as client:
        yield client


@pytest.mark.parametrize("name", [*STOCK.split(), *OWN, *(f"{x}.skops" for x in AS_SKOPS)])
def test_it_equals_its_library(client, shelf, name):
    assert_equals_its_library(client, shelf, name)


def test_the_metadata(client):
    metadata = client.get("/v2/models/mixed").json()
    assert [tuple(x.values()) for x in metadata["inputs"] + metadata["outputs"]] == [
        ("age", "FP64", [-1]),
        ("net income", "FP64", [-1]),
        ("city", "BYTES", [-1]),
        ("floor", "INT64", [-1]),
        ("member", "FP64", [-1]),
        ("predict", "BYTES", [-1]),
        ("predict_proba", "FP64", [-1, 3]),
        ("decision_function", "FP64", [-1, 3]),
    ]
    assert metadata["parameters"]["classes"] == ["höch", "low", "mid"]
    metadata = client.get("/v1/models/matrix/metadata").json()["metadata"]
    assert metadata["classes"] == [-5, 5, 15]
    signatures = metadata["signature_def"]["signature_def"]
    assert {name: list(x["outputs"]) for name, x in signatures.items()} == {
        "serving_default": ["predict"],
        **{name: [name] for name in ("predict", "predict_proba", "decision_function")},
    }


def test_classification_names_each_rows_best_class(client, shelf):
    rows, expected = shelf.cases["matrix"]
    inputs = [{"name": "x", "datatype": "FP64", "shape": rows.shape, "data": rows.tolist()}]
    outputs = [{"name": "predict_proba", "parameters": {"classification": 1}}]
    reply = post(client, "/v2/models/matrix/infer", inputs=inputs, outputs=outputs).json()
    labels = [int(text.split(":")[2]) for text in reply["outputs"][0]["data"]]
    assert labels == expected["predict"].tolist()


def test_columns_that_the_model_drops_may_be_left_out(client, shelf):
    rows, expected = shelf.cases["dropping"]
    got = predictions(client, "dropping", instances=instances(rows[["city", "age"]]))
    assert got == pytest.approx(expected["predict"])


def test_an_unseen_category_is_the_encoders_business(client):
    assert predictions(client, "mixed", instances=[ROW | {"city": "Graz"}])
    error = refusal(client, "strict", instances=[ROW | {"city": "Graz"}])
    assert "unknown categories ['Graz']" in error
    assert error.endswith("an unseen category in 'city'")


@pytest.mark.parametrize(
    ("name", "rows", "error"),
    [
        ("mixed", [ROW | {"member": None}], "a missing value in 'member'"),
        ("mixed", [ROW | {"age": float("inf")}], "an infinite value in 'age'"),
        ("mixed", [ROW | {"city": {"b64": "/w=="}}], "'city' at [0]: expected UTF-8"),
        ("matrix", [[1, None, 3]], "contains NaN; a missing value in 'features'"),
        ("text", [None], "a missing value in 'text'"),
        ("dates", ["2024-01-02", "02/01/2024"], "'day' at [1]: expected an ISO 8601 date"),
        ("untyped", [{"city": 5}], "Can only use .str accessor"),
    ],
)
def test_what_the_model_refuses_is_a_400(client, name, rows, error):
    assert error in refusal(client, name, instances=rows)


def test_a_dataframe_goes_to_a_model_in_this_process(shelf):
    rows, expected = shelf.cases["mixed"]
    with tensorgate.load(shelf.folder / "mixed") as models:
        outputs = models.infer("mixed", rows.dropna())
    labels = expected["predict"][rows.notna().all(axis=1)]
    assert {k: [x.decode() for x in v] for k, v in outputs.items()} == {"predict": labels.tolist()}


def test_a_warm_up_may_send_strings_to_an_untyped_column(shelf, repository):
    for name in ("model.joblib", "own_steps.py"):
        (repository / name).symlink_to(shelf.folder / "untyped" / name)
    (repository / "model.toml").write_text('[[warmup]]\ninputs = { city = ["Ulm"] }')
    with serving(repository) as client:
        assert client.get("/v2/models/models/ready").status_code == 200


def test_a_sparse_result_is_not_made_dense_past_a_limit(sk, repository):
    (repository / "hash.pkl").write_bytes(pickle.dumps(sk.HashingVectorizer(n_features=1 << 20)))
    with serving(repository / "hash.pkl") as client:
        assert "send at most 32 rows" in refusal(client, "hash", instances=["tea"] * 33)


def test_methods_that_give_no_tensor_are_left_out(sk, repository):
    estimator = sk.DecisionTreeClassifier().fit([[0], [1], [2]], [[0, 0], [1, 1], [1, 2]])
    (repository / "model.pkl").write_bytes(pickle.dumps(estimator))
    with serving(repository) as client:
        assert predictions(client, "models", instances=[[2]]) == [[1, 2]]
        error = refusal(client, "models", instances=[[2]], signature_name="predict_proba")
        assert "a different number of classes for each target" in error


def load_errors(repository, shelf, files, **settings):
    """`files` maps a model's name to its files' contents by name."""
    (repository / "good").symlink_to(shelf.folder / "forest.skops")
    for name, contents in files.items():
        (repository / name).mkdir()
        for file_name, data in contents.items():
            (repository / name / file_name).write_bytes(data)
    with serving(repository, **settings) as client:
        assert client.get("/v2/models/good/ready").status_code == 200
        return [load_error(client, name) for name in files]


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_refuse_pickles_runs_no_code_from_a_file(sk, shelf, repository, tmp_path):
    import skops.io

    trap = pickle.dumps(Touches(tmp_path / "ran"))
    files = {end: {f"model.{end}": trap} for end in ("joblib", "pkl", "pickle")}
    files["skops"] = {
        "model.skops": skops.io.dumps(sk.FunctionTransformer(runpy.run_path)),
        "model.toml": b'parameters.trusted_types = ["runpy.run_path"]',
    }
    for error in load_errors(repository, shelf, files, refuse_pickles=True):
        assert "refuse_pickles is set" in error
    assert not (tmp_path / "ran").exists()


def test_skops_loads_feature_selectors_unlisted(sk, repository):
    import skops.io
    from sklearn import feature_selection

    scores = "chi2 f_classif f_regression r_regression mutual_info_classif mutual_info_regression"
    selectors = [(x, sk.SelectKBest(getattr(feature_selection, x), k=1)) for x in scores.split()]
    rows = np.random.default_rng(0).random((12, 2))
    union = sk.FeatureUnion(selectors).fit(rows, [0, 1] * 6)
    skops.io.dump(union, repository / "best.skops")
    with serving(repository / "best.skops") as client:
        assert predictions(client, "best", instances=[[1, 2]]) == union.transform([[1, 2]]).tolist()


def test_skops_loads_other_types_once_they_are_listed(sk, shelf, repository):
    import skops.io

    data = skops.io.dumps(sk.FunctionTransformer(np.fliplr).fit([[1, 2]]))
    (error,) = load_errors(repository, shelf, {"flip": {"model.skops": data}})
    (repository / "flip/model.toml").write_text("[parameters]\n" + error.partition("]: ")[2])
    with serving(repository / "flip") as client:
        assert predictions(client, "flip", instances=[[1, 2]]) == [[2, 1]]


def test_files_that_cannot_be_served_say_why(sk, shelf, repository):
    def joblib(thing, **others):
        data = thing if isinstance(thing, bytes) else pickle.dumps(thing)
        return {"model.joblib": data, **{f"model.{end}": text for end, text in others.items()}}

    named = (shelf.folder / "mixed/model.joblib").read_bytes()
    cases = {
        "not fitted": joblib(sk.Ridge()),
        "a dict, which has none of the methods": joblib({"model": 1}),
        "own_steps": joblib((shelf.folder / "dates/model.joblib").read_bytes()),
        "must move to a module": joblib(b"c__main__\nDecades\n."),
        "column 'cty' (did you mean 'city'?)": joblib(named, toml=b"parameters.columns.cty='text'"),
        "'city' must be 'number'": joblib(named, toml=b"parameters.columns.city = 'str'"),
        "(did you mean 'columns'?)": joblib(named, toml=b"parameters.column = {}"),
    }
    errors = load_errors(repository, shelf, {f"m{i}": x for i, x in enumerate(cases.values())})
    for expected, error in zip(cases, errors, strict=True):
        assert expected in error


def test_another_versions_file_is_served_with_a_warning(sk, repository, monkeypatch):
    estimator = sk.make_pipeline(sk.StandardScaler(), sk.Ridge()).fit([[0], [1]], [0, 1])
    with monkeypatch.context() as patch:
        patch.setattr("sklearn.base.__version__", "1.0.2")
        (repository / "old.pkl").write_bytes(pickle.dumps(estimator))
    del estimator[-1].intercept_
    (repository / "broken.pkl").write_bytes(pickle.dumps(estimator))

    with (
        pytest.warns(UserWarning, match=r"version 1\.0\.2"),
        serving(repository / "old.pkl") as client,
    ):
        assert predictions(client, "old", instances=[[0.5]]) == [0.5]
    with pytest.raises(ValueError, match=r"intercept_.*another version of scikit-learn"):
        tensorgate.load(repository / "broken.pkl")


def test_the_manuals_example(tmp_path, serve, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(*blocks("docs/tabular.md", "python"), {})
    # As one line, which is how the commands are found.
    commands = blocks("docs/tabular.md", "sh")[0].replace("\n  {", "{")
    assert_curls_answer_as_shown(serve("churn.joblib"), commands)


def test_the_librarys_refusal_is_not_blamed_on_the_caller(sk, repository):
    import joblib

    joblib.dump(sk.Ridge().fit([[0], [1]], [0, 1]), repository / "model.joblib")
    fault = fault_of(repository, {"features": np.array([[np.nan]])})
    assert (fault.code, fault.origin) == (Code.INVALID_ARGUMENT, Origin.FRAMEWORK)


def test_a_gpu_cannot_be_asked_for(sk, repository, caplog):
    import joblib

    joblib.dump(sk.Ridge().fit([[0], [1]], [0, 1]), repository / "model.joblib")
    (repository / "model.toml").write_text('device = "cuda"\ninstances = 2')
    assert device_of(repository) == "cpu"
    assert caplog.text.count("device is 'cuda', which has no effect") == 1
