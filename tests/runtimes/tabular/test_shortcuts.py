"""With its short cuts, a model answers and refuses exactly as it does through its library."""

import copy
import logging
import os
import warnings
from random import Random
from unittest import mock

import numpy as np
import pytest

from tensorgate.contract import Request
from tensorgate.errors import InvalidInput
from tests.runtimes.tables import CITIES, grades, people
from tests.runtimes.tabular.loading import answer, estimators, fitted, runtime_of, runtime_of_file
from tests.runtimes.test_sklearn import mixed_pipeline

pytestmark = pytest.mark.heavy

SEEDS = range(int(os.environ.get("SHORTCUT_SEEDS", "24")))
MATRIX = np.random.default_rng(0).normal(size=(200, 3))
LABELS = (MATRIX.sum(axis=1) > 0) * 1
ODD_NUMBERS = [np.nan, np.nan, np.inf, -np.inf, 1e39, 1e16, 0.0, -0.0, 20.5, 1e-320]


@pytest.fixture(scope="module")
def sk():
    import lightgbm
    import xgboost

    found = estimators()
    for library, prefix in ((xgboost, "XGB"), (lightgbm, "LGBM")):
        for kind in ("Classifier", "Regressor"):
            setattr(found, prefix + kind, getattr(library, prefix + kind))
    return found


def one_of(random, cls, **choices):
    return cls(**{name: random.choice(values) for name, values in choices.items()})


def random_scaler(sk, random):
    both = [True, True, False]
    return random.choice(
        [
            one_of(random, sk.StandardScaler, with_mean=both, with_std=both, copy=both),
            one_of(random, sk.RobustScaler, with_centering=both, with_scaling=both),
            one_of(random, sk.MinMaxScaler, clip=both, feature_range=[(0, 1), (-2, 5)]),
            sk.MaxAbsScaler(),
            "passthrough",
        ]
    )


def random_encoder(sk, random):
    rare = {"min_frequency": [None, None, 28], "max_categories": [None, None, 3]}
    if random.random() < 0.3:
        unknown = random.choice([{}, {"handle_unknown": "use_encoded_value", "unknown_value": -1}])
        choices = {name: [value] for name, value in unknown.items()}
        return one_of(random, sk.OrdinalEncoder, encoded_missing_value=[-2], **choices, **rare)
    return one_of(
        random,
        sk.OneHotEncoder,
        handle_unknown=["error", "ignore", "ignore", "infrequent_if_exist"],
        drop=[None, None, "first", "if_binary"],
        sparse_output=[True, False],
        dtype=[np.float64, np.float64, np.float32, int],
        **rare,
    )


def random_predictor(sk, random, classifies):
    def kind(prefix):
        return getattr(sk, prefix + ("Classifier" if classifies else "Regressor"))

    trees = {"n_estimators": [1, 5], "random_state": [0], "max_depth": [3, None]}
    linear = ["LogisticRegression", "LinearSVC", "RidgeClassifier", "LogisticRegressionCV"]
    linear = linear if classifies else ["Ridge", "LinearRegression", "BayesianRidge", "LinearSVR"]
    inner = one_of(random, kind("RandomForest"), **trees)
    return random.choice(
        [
            inner,
            one_of(random, kind("ExtraTrees"), **trees),
            one_of(random, kind("GradientBoosting"), init=[None, "zero"], **trees),
            one_of(random, kind("HistGradientBoosting"), max_iter=[1, 6], min_samples_leaf=[3]),
            one_of(random, kind("XGB"), missing=[np.nan, 0], n_jobs=[1], **trees),
            kind("LGBM")(n_estimators=5, n_jobs=1, verbose=-1, min_child_samples=3),
            getattr(sk, random.choice(linear))(),
            getattr(sk, random.choice(linear))(),
            kind("Voting")([("a", inner), ("b", getattr(sk, linear[0])())]),
            sk.CalibratedClassifierCV(inner, cv=2) if classifies else sk.GridSearchCV(inner, {}),
        ]
    )


def random_pipeline(sk, random, last):
    strategies = ["mean", "median", "most_frequent", "constant"]
    imputer = one_of(
        random, sk.SimpleImputer, strategy=strategies, add_indicator=[False] * 5 + [True]
    )
    filler = one_of(random, sk.SimpleImputer, strategy=strategies[2:])
    words = random.choice([["city"], ["city", "floor"], ["floor", "city", "member"]])
    parts = [
        (sk.make_pipeline(imputer, random_scaler(sk, random)), random.choice([[1], [1, 0]])),
        (sk.make_pipeline(*[filler] * (words == ["city"]), random_encoder(sk, random)), words),
    ]
    columns = sk.make_column_transformer(
        *parts,
        remainder=random.choice(["drop", "passthrough"]),
        sparse_threshold=random.choice([0, 0.3, 1]),
    )
    return sk.make_pipeline(columns, last)


def random_case(sk, random):
    """A fitted estimator and its rows. Options that the library refuses are drawn again."""
    while True:
        frame, classifies = people(), random.random() < 0.6
        if random.random() < 0.3:
            frame = frame.astype({"age": np.int8, "net income": np.float32})
        y = grades(frame)
        labels = [y, (y > 0) * 1, np.array(["low", "mid", "höch"])[y], y > 0]
        y = random.choice(labels) if classifies else y + frame["age"].to_numpy() / 9
        estimator, form = random_predictor(sk, random, classifies), random.random()
        if form < 0.6:
            estimator = random_pipeline(sk, random, estimator)
            estimator = estimator[0] if form < 0.15 else estimator
        else:
            frame = frame.drop(columns="city").fillna(random.choice([np.nan, 0]))
            frame = frame.to_numpy(frame["net income"].dtype) if random.random() < 0.5 else frame
            if form < 0.75:
                estimator = sk.make_pipeline(random_scaler(sk, random), estimator)
        try:
            fitted(estimator, frame, y)
            with warnings.catch_warnings(action="ignore"):
                getattr(estimator, "predict", None) or estimator.transform(frame)
        except (ValueError, TypeError):
            continue
        return estimator, frame


def random_rows(random, frame):
    chosen = random.choices(range(len(frame)), k=random.choice([1, 1, 2, 9]))
    is_odd = random.random() < 0.5
    if isinstance(frame, np.ndarray):
        rows = frame[chosen]
        if is_odd:
            rows[0, random.randrange(rows.shape[1])] = random.choice(ODD_NUMBERS)
        return {"features": rows}
    rows = {name: frame[name].iloc[chosen].to_numpy(copy=True) for name in frame}
    if is_odd:
        name = random.choice(list(rows))
        rows[name] = rows[name].astype(object if name == "city" else float)
        odd = [None, "Rom", "", "nan", *CITIES] if name == "city" else ODD_NUMBERS
        rows[name][0] = random.choice(odd)
    return rows


def outcome(runtime, inputs, methods):
    try:
        return runtime.run(Request(inputs, methods))
    except InvalidInput as fault:
        return str(fault)


def assert_same(got, expected, rounding=1e-9):
    if isinstance(expected, str) or isinstance(got, str):
        assert got == expected
        return
    assert list(got) == list(expected)
    for name, array in expected.items():
        if array.dtype.kind == "f":
            assert (got[name].shape, got[name].dtype) == (array.shape, array.dtype)
            np.testing.assert_allclose(got[name], array, rtol=rounding, atol=rounding / 1000)
        else:
            np.testing.assert_array_equal(got[name], array, strict=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", SEEDS)
def test_random_models_answer_and_refuse_as_their_library_does(sk, seed, tmp_path):
    random = Random(seed)
    estimator, frame = random_case(sk, random)
    runtime = runtime_of(estimator, tmp_path)
    (library := copy.copy(runtime)).shortcuts = None
    signature = runtime.description.signature()
    for _ in range(12):
        inputs = signature.bind(random_rows(random, frame))
        before = copy.deepcopy(inputs)
        methods = tuple(
            random.sample(list(signature.outputs), random.randint(1, len(signature.outputs)))
        )
        rounding = 1e-3 if any(x.dtype == np.float32 for x in inputs.values()) else 1e-9
        assert_same(outcome(runtime, inputs, methods), outcome(library, inputs, methods), rounding)
        np.testing.assert_equal(inputs, before)
    assert runtime.shortcuts, estimator
    assert runtime.description.batching.max_rows, estimator


def taken_by(runtime, rows, *methods):
    runtime.shortcuts.taken.clear()
    outputs = answer(runtime, rows, *methods)
    return outputs, dict(runtime.shortcuts.taken)


@pytest.mark.parametrize(
    "last",
    """LogisticRegression Ridge RandomForestClassifier ExtraTreesRegressor XGBClassifier
    GradientBoostingClassifier GradientBoostingRegressor
    LGBMClassifier HistGradientBoostingClassifier HistGradientBoostingRegressor""".split(),  # noqa: SIM905
)
def test_a_usual_pipeline_takes_every_short_cut_and_builds_no_frame(
    sk, last, tmp_path, monkeypatch
):
    import pandas as pd

    frame, step = people().drop(columns="member"), getattr(sk, last)()
    small = {"n_estimators": 5, "max_iter": 20, "n_jobs": 1}
    step.set_params(**{name: x for name, x in small.items() if name in step.get_params()})
    model = fitted(mixed_pipeline(sk, step), frame, grades(people()))
    runtime, rows = runtime_of(model, tmp_path), {name: frame[name][:9] for name in frame}
    with monkeypatch.context() as patch:
        patch.setattr(pd.DataFrame, "__init__", None)
        outputs, taken = taken_by(runtime, rows)
    assert taken.pop(last) == len(outputs)
    once = dict.fromkeys(["ColumnTransformer", "StandardScaler", "OneHotEncoder"], 1)
    assert taken == {**once, "Pipeline": 2, "SimpleImputer": 2}
    with warnings.catch_warnings(action="ignore"):
        assert_same(
            outputs, {name: _as_served(getattr(model, name)(frame[:9])) for name in outputs}
        )


def _as_served(result):
    return result.astype(np.int64) if result.dtype.kind == "i" else result


@pytest.mark.parametrize("name", ["RandomForestClassifier", "HistGradientBoostingClassifier"])
def test_trees_are_exact_at_their_splits_and_for_missing_values(sk, name, tmp_path):
    rows = np.where(MATRIX > 1.2, np.nan, MATRIX)
    size = {"n_estimators" if "Forest" in name else "max_iter": 12}
    model = getattr(sk, name)(random_state=0, **size).fit(rows, LABELS + (MATRIX[:, 0] > 1))
    first = model.estimators_[0].tree_ if "Forest" in name else None
    splits = first.threshold if first else model._predictors[0][0].nodes["num_threshold"]
    splits = splits[np.abs(splits) < 9]
    near = np.concatenate([splits, np.nextafter(splits, 9), np.nextafter(splits, -9), [np.nan]])
    tried = np.repeat(near[-250:, None], 3, axis=1)
    outputs, taken = taken_by(runtime_of(model, tmp_path), tried, "predict_proba")
    assert taken == {name: 1}
    np.testing.assert_array_equal(outputs["predict_proba"], model.predict_proba(tried))


def test_large_requests_and_doubtful_values_go_the_librarys_way(sk, tmp_path):
    model = sk.RandomForestRegressor(3).fit(MATRIX, LABELS)
    runtime = runtime_of(model, tmp_path)
    for rows in (np.tile(MATRIX, (2, 1)), np.array([[1e20, 0, 0]])):
        outputs, taken = taken_by(runtime, rows)
        assert taken == {}
        np.testing.assert_array_equal(outputs["predict"], model.predict(rows))
    with pytest.raises(InvalidInput, match="infinity"):
        answer(runtime, np.array([[np.inf, 0, 0]]))
    assert taken_by(runtime, MATRIX[:1])[1] == {"RandomForestRegressor": 1}


def test_steps_around_the_users_own_keep_their_short_cuts(sk, tmp_path):
    steps = sk.StandardScaler(), sk.FunctionTransformer(np.fliplr), sk.Ridge()
    model = sk.make_pipeline(*steps).fit(MATRIX, MATRIX[:, 0])
    outputs, taken = taken_by(runtime_of(model, tmp_path), MATRIX[:2])
    assert taken == {"StandardScaler": 1, "Ridge": 1}
    assert_same(outputs, {"predict": model.predict(MATRIX[:2])})


def test_no_rows_from_the_users_own_step_are_refused_as_by_the_library(sk, tmp_path):
    drops_gaps = sk.FunctionTransformer(lambda rows: rows[~np.isnan(rows).any(axis=1)])
    model = sk.make_pipeline(drops_gaps, sk.StandardScaler()).fit(MATRIX)
    with mock.patch("joblib.load", return_value=model):
        runtime = runtime_of(None, tmp_path)
    with pytest.raises(InvalidInput, match="0 sample"):
        answer(runtime, np.full((1, 3), np.nan))
    assert runtime.shortcuts


def test_a_step_that_writes_to_its_input_spoils_no_other_method(sk, tmp_path):
    steps = sk.MaxAbsScaler(copy=False), sk.LogisticRegression()
    model = sk.make_pipeline(*steps).fit(MATRIX.copy(), LABELS)
    runtime = runtime_of(model, tmp_path)
    for rows in (MATRIX[:2], np.tile(MATRIX, (2, 1))):
        got = answer(runtime, rows, "predict", "predict_proba")["predict_proba"]
        np.testing.assert_allclose(got, model.predict_proba(rows.copy()))


@pytest.mark.parametrize("change", ["values", "attribute", "raises"])
def test_another_release_of_the_library_loses_the_short_cut_and_no_answer(
    sk, change, tmp_path, monkeypatch
):
    def transform(self, rows):
        return (rows - getattr(self, "mean_", 0)) * 2

    transform.__qualname__ = "StandardScaler.transform"
    monkeypatch.setattr(sk.StandardScaler, "transform", transform)
    scaler = sk.StandardScaler().fit(MATRIX)
    if change == "attribute":
        del scaler.scale_
    elif change == "raises":
        scaler.scale_ = "moved"
    runtime = runtime_of(scaler, tmp_path)
    assert runtime.shortcuts is None
    assert_same(answer(runtime, MATRIX), {"transform": scaler.transform(MATRIX)})


def test_a_short_cut_that_raises_later_is_dropped(sk, tmp_path, monkeypatch, caplog):
    from tensorgate.runtimes.tabular.shortcuts.data import Reader

    caplog.set_level(logging.INFO, "tensorgate")
    runtime = runtime_of(model := sk.Ridge().fit(MATRIX, LABELS), tmp_path)
    monkeypatch.setattr(Reader, "numbers", None)
    assert_same(answer(runtime, MATRIX), {"predict": model.predict(MATRIX)})
    assert runtime.shortcuts is None
    assert "raised TypeError" in caplog.text


def test_a_small_call_uses_one_thread_and_a_large_one_all(sk, tmp_path):
    import threadpoolctl

    def openmp_threads():
        pools = threadpoolctl.threadpool_info()
        return {x["num_threads"] for x in pools if x["user_api"] == "openmp"}

    model = sk.XGBRegressor(n_estimators=2, n_jobs=1).fit(MATRIX, LABELS)
    model.save_model(tmp_path / "model.ubj")
    with threadpoolctl.threadpool_limits(1):
        bare = runtime_of_file(tmp_path / "model.ubj", threads=3)
        pickled = runtime_of(model, tmp_path, threads=3)
        for rows, threads in ((1, 1), (200, 3), (32, 1)):
            for runtime in (bare, pickled):
                assert_same(
                    answer(runtime, MATRIX[:rows]), {"predict": model.predict(MATRIX[:rows])}
                )
                assert runtime.threads == threads
            assert openmp_threads() == {threads}
            assert f'"nthread":"{threads}"' in pickled._estimator.get_booster().save_config()
