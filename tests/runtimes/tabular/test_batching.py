"""A tabular model batches with no setting, but only where no answer can change."""

import asyncio
import functools
import logging
from dataclasses import replace

import numpy as np
import pytest

import tensorgate
from tensorgate.config.model_toml import ModelConfig
from tensorgate.contract import Address, Request
from tensorgate.engine.batching import Merger, merge_key
from tensorgate.errors import InvalidInput
from tensorgate.repository.wanted import VersionSpec
from tensorgate.runtimes.format import Manifest
from tensorgate.runtimes.manifests.pyfunc import MlflowRuntime
from tensorgate.runtimes.tabular.row_wise import merging_risk
from tests.runtimes.in_process import serving
from tests.runtimes.tables import grades, people
from tests.runtimes.tabular.loading import estimators, fitted, runtime_of, runtime_of_file
from tests.runtimes.test_sklearn import TEXTS, mixed_pipeline

pytestmark = pytest.mark.heavy

MATRIX = np.random.default_rng(0).uniform(0, 3, (60, 3))
LABELS = (MATRIX.sum(axis=1) > 4.5) * 1

BATCHED = """AdaBoostClassifier BaggingRegressor BernoulliNB CalibratedClassifierCV CategoricalNB
DecisionTreeClassifier EllipticEnvelope ExtraTreesRegressor FastICA GaussianNB
GaussianProcessClassifier GaussianProcessRegressor GradientBoostingClassifier
HistGradientBoostingClassifier HistGradientBoostingRegressor IsolationForest KBinsDiscretizer KMeans
KNeighborsClassifier KernelRidge LinearDiscriminantAnalysis LinearSVC LogisticRegression
MLPClassifier MultinomialNB Normalizer Nystroem PCA PLSRegression PoissonRegressor
PolynomialFeatures PowerTransformer QuantileTransformer RFE RandomForestClassifier SGDClassifier SVC
SelectKBest SplineTransformer TransformedTargetRegressor"""


@pytest.fixture(scope="module")
def sk():
    return estimators()


def is_batched(runtime):
    return runtime.description.batching.max_rows > 0


def centred(rows):
    return rows - rows.mean(axis=0)


def dot(one, other):
    return one @ other.T


@pytest.mark.parametrize("name", BATCHED.split())
def test_the_librarys_own_estimators_batch(sk, name, tmp_path, caplog):
    caplog.set_level(logging.INFO, "tensorgate")
    estimator = getattr(sk, name)(*[sk.Ridge()] * (name == "RFE"))
    if "n_estimators" in estimator.get_params():
        estimator.set_params(n_estimators=5)
    assert is_batched(runtime_of(fitted(estimator, MATRIX, LABELS), tmp_path)), caplog.text


def test_pipelines_of_tables_texts_and_dicts_batch(sk, tmp_path):
    frame, logistic, sides = people(), sk.LogisticRegression, [1, 0, 1, 0, 1, 0]
    search = sk.GridSearchCV(logistic(), {"C": [1]}, cv=2, scoring=None)
    rows = [{"city": text, "age": len(text)} for text in TEXTS]
    logs = sk.TransformedTargetRegressor(func=np.log1p, inverse_func=np.expm1)
    for estimator, x, y in [
        (mixed_pipeline(sk, search, "error"), frame, grades(frame)),
        (sk.make_pipeline(sk.TfidfVectorizer(), logistic()), TEXTS, sides),
        (sk.make_pipeline(sk.DictVectorizer(), logistic()), rows, sides),
        (sk.make_pipeline(sk.FunctionTransformer(np.log1p), logs), MATRIX, LABELS),
    ]:
        assert is_batched(runtime_of(fitted(estimator, x, y), tmp_path)), estimator


def test_boosters_and_forests_batch_whatever_the_scale_of_their_columns(sk, tmp_path):
    import catboost
    import lightgbm
    import xgboost

    times = MATRIX * 1e6 + 1.7e9
    cat = catboost.CatBoostClassifier(5, verbose=0, allow_writing_files=False, thread_count=1)
    for name, model in {
        "model.ubj": xgboost.XGBClassifier(n_estimators=5, n_jobs=1),
        "model.txt": lightgbm.LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1),
        "model.cbm": cat,
        "": sk.RandomForestClassifier(5, random_state=0),
    }.items():
        assert is_batched(runtime_of(model.fit(times, LABELS), tmp_path)), model
        if name:
            getattr(model, "booster_", model).save_model(str(tmp_path / name))
            assert is_batched(runtime_of_file(tmp_path / name)), name


def test_own_code_and_doubtful_steps_are_found_at_any_depth(sk):
    from sklearn.experimental import enable_iterative_imputer  # noqa: F401
    from sklearn.impute import IterativeImputer

    class Mine(sk.StandardScaler):
        pass

    def deep(step):
        inner = sk.make_pipeline(sk.make_column_transformer((step, [0, 1])), sk.GaussianNB())
        return sk.CalibratedClassifierCV(sk.BaggingClassifier(inner, 2), cv=2)

    patched = sk.Ridge()
    patched.predict = centred
    for estimator, reason in [
        (deep(Mine()), "Mine"),
        (deep(sk.FunctionTransformer(centred)), "'centred'"),
        (sk.FunctionTransformer(functools.partial(np.sort, axis=0)), "FunctionTransformer"),
        (sk.FunctionTransformer(np.fliplr), "'fliplr'"),
        (sk.FunctionTransformer(sk.StandardScaler().fit_transform), "fit_transform"),
        (sk.TransformedTargetRegressor(func=centred, inverse_func=centred), "'centred'"),
        (sk.SVC(kernel=dot), "'dot'"),
        (sk.KNeighborsClassifier(metric=dot, algorithm="ball_tree"), "'dot'"),
        (sk.KNeighborsClassifier(algorithm="brute"), "equally near"),
        (sk.DummyClassifier(strategy="uniform"), "random numbers"),
        (deep(sk.NMF(1)), "'NMF' is not known"),
        (deep(sk.KNNImputer()), "'KNNImputer' is not known"),
        (IterativeImputer(sample_posterior=True), "'IterativeImputer' is not known"),
        (patched, "'centred'"),
    ]:
        assert reason in merging_risk(fitted(estimator, MATRIX, LABELS)), estimator
    assert "split" in merging_risk(sk.CountVectorizer(analyzer=str.split).fit(TEXTS))


@pytest.mark.parametrize(
    "spoil",
    [
        centred,
        lambda x: np.sort(x, axis=0),
        lambda x: x + np.random.default_rng().normal(0, 1e-3, x.shape),
        lambda x: np.where(np.isnan(x), len(x), x),
        np.squeeze,
    ],
)
def test_a_listed_step_that_mixes_rows_fails_the_test_at_load(
    sk, spoil, tmp_path, monkeypatch, caplog
):
    caplog.set_level(logging.INFO, "tensorgate")
    scaler = sk.MaxAbsScaler().fit(MATRIX)
    assert is_batched(runtime_of(scaler, tmp_path))
    monkeypatch.setattr(sk.MaxAbsScaler, "transform", lambda _, x: spoil(x))
    assert not is_batched(runtime_of(scaler, tmp_path))
    assert "other answers together than alone" in caplog.text


def test_a_test_that_could_not_fail_does_not_turn_batching_on(sk, tmp_path, caplog):
    caplog.set_level(logging.INFO, "tensorgate")
    assert not is_batched(runtime_of(sk.DummyRegressor().fit(MATRIX, LABELS), tmp_path))
    assert "could not be tested" in caplog.text


def test_a_column_that_pandas_types_from_all_rows_turns_batching_off(sk, tmp_path):
    frame = people()
    model = fitted(mixed_pipeline(sk, sk.Ridge()), frame, grades(frame))
    assert not is_batched(runtime_of(model, tmp_path, parameters={"columns": {"city": "category"}}))


def test_the_logs_advice_works_and_zero_opts_out(sk, tmp_path, caplog):
    import joblib

    caplog.set_level(logging.INFO, "tensorgate")
    own = sk.make_pipeline(sk.FunctionTransformer(np.fliplr), sk.Ridge())
    cases = {
        "own": (own, "", 0),
        "advised": (own, "max_batch_size = 256", 256),
        "plain": (sk.Ridge(), "", 256),
        "out": (sk.Ridge(), "max_batch_size = 0", 0),
    }
    for name, (estimator, config, _) in cases.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.toml").write_text(config)
        joblib.dump(estimator.fit(MATRIX, LABELS), tmp_path / name / "model.joblib")
    with tensorgate.load(tmp_path) as models:
        for name, (_, _, rows) in cases.items():
            description = models._run(models._calls.describe("", Address(name), np.inf))
            assert description.batching.max_rows == rows
    (line,) = [x for x in caplog.messages if "one by one" in x]
    assert line.startswith("model 'own'")
    assert line.endswith("write max_batch_size = 256 in its model.toml")
    with serving(tmp_path) as client:
        plain, out = (client.get(f"/v2/models/{x}/config").json() for x in ("plain", "out"))
    assert plain["max_batch_size"] == 0
    assert (plain.keys(), plain["input"]) == (out.keys(), out["input"])


def test_opting_out_reloads_the_version(tmp_path):
    configs = ModelConfig(), ModelConfig(max_batch_size=0)
    assert len({VersionSpec("m", 1, tmp_path, "", config) for config in configs}) == 2


def test_odd_requests_get_what_they_get_alone(sk, tmp_path):
    frame = people().assign(unused=1.0)
    numbers = sk.make_pipeline(sk.SimpleImputer(), sk.StandardScaler())
    columns = sk.make_column_transformer(
        (numbers, ["net income"]), (sk.OneHotEncoder(), ["city", "floor"]), ("passthrough", ["age"])
    )
    model = fitted(sk.make_pipeline(columns, sk.LogisticRegression()), frame, grades(frame))
    runtime = runtime_of(model, tmp_path)
    description = runtime.description
    usual = {"age": [30], "net income": [40.5], "city": ["Ulm"], "floor": [20]}
    changes = [
        *({}, {"age": [70]}, {"age": [None]}, {"age": [2**53 + 1]}, {"net income": [None]}),
        *(
            {"net income": np.array([np.inf])},
            {"city": [None]},
            {"city": ["Rom"]},
            {"city": ["Bonn"]},
        ),
        *(
            {"floor": [None]},
            {"floor": [20.5]},
            {"floor": [40]},
            {"unused": ["x"]},
            {"member": [1]},
        ),
    ]
    groups = {}
    for change in changes:
        for outputs in (("predict",), ("predict_proba", "predict")):
            request = Request(description.signature().bind(usual | change), outputs)
            key = merge_key(request, description.signature(), description.batching)
            groups.setdefault(key, []).append(request)
    assert max(map(len, groups.values())) > 7

    async def run(request):
        try:
            return runtime.run(request)
        except InvalidInput as fault:
            return fault

    merger = Merger(description, runtime.checks_outputs)
    for requests in groups.values():
        for request, got in zip(requests, asyncio.run(merger.run(requests, run)), strict=True):
            alone = asyncio.run(run(request))
            if isinstance(alone, InvalidInput):
                assert str(got) == str(alone)
                continue
            assert list(got) == list(alone)
            for name, array in alone.items():
                assert (got[name].shape, got[name].dtype) == (array.shape, array.dtype)
                np.testing.assert_allclose(got[name], array, rtol=1e-9)


@pytest.mark.parametrize("params", [[], ["base_margin"]])
def test_an_mlflow_model_batches_unless_requests_may_pass_params(sk, params, tmp_path):
    source = runtime_of(sk.Ridge().fit(MATRIX, LABELS), tmp_path)._source
    config = {
        "asks": "",
        "folder": "",
        "columns": [],
        "types": {},
        "params": params,
        "has_code": False,
    }
    runtime = MlflowRuntime(replace(source, manifest=Manifest(config=config)))
    asyncio.run(runtime.start())
    assert is_batched(runtime) == (not params)
