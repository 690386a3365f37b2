"""A model gets numbers in the type that they came in, as one bit can change a tree's answer."""

from random import Random

import numpy as np
import pytest

from tensorgate.errors import InvalidInput, LoadFailure
from tests.runtimes.in_process import serving
from tests.runtimes.tabular.loading import answer, estimators, fitted, runtime_of, runtime_of_file

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

# Few distinct values, so that many rows lie exactly on a split.
ROWS = (np.random.default_rng(0).integers(0, 30, (240, 4)) / 10).astype(np.float32)
LABELS = np.random.default_rng(1).integers(0, 2, len(ROWS))
DECLARED = {"columns": {"features": "float32"}}


@pytest.fixture(scope="module")
def sk():
    return estimators()


def scaled_trees(sk, scaler="StandardScaler"):
    import xgboost

    return sk.make_pipeline(getattr(sk, scaler)(), xgboost.XGBClassifier(n_estimators=20, n_jobs=1))


@pytest.mark.parametrize("scaler", ["StandardScaler", "RobustScaler", "MinMaxScaler"])
@pytest.mark.parametrize("fitted_on", ["f", "d"])
def test_each_float_type_gets_the_librarys_answer_for_it(sk, scaler, fitted_on, tmp_path):
    model = scaled_trees(sk, scaler).fit(ROWS.astype(fitted_on), LABELS)
    runtime = runtime_of(model, tmp_path)
    for rows in (ROWS, ROWS.astype(float)):
        for copies, short_cuts in ((1, 1), (2, 0)):
            runtime.shortcuts.taken.clear()
            got = answer(runtime, tiled := np.tile(rows, (copies, 1)), "predict_proba")
            np.testing.assert_array_equal(got["predict_proba"], model.predict_proba(tiled))
            assert runtime.shortcuts.taken[scaler] == short_cuts


def test_the_types_differ_enough_to_show_and_a_served_model_keeps_them_apart(sk, repository):
    import joblib

    model = scaled_trees(sk).fit(ROWS, LABELS)
    assert (model.predict(ROWS) != model.predict(ROWS.astype(float))).any()
    (repository / "m").mkdir()
    joblib.dump(model, repository / "m" / "model.joblib")
    with serving(repository) as client:
        for datatype, rows in (("FP32", ROWS), ("FP64", ROWS.astype(float))) * 2:
            tensor = {"name": "x", "datatype": datatype, "shape": rows.shape, "data": rows.tolist()}
            reply = client.post("/v2/models/m/infer", json={"inputs": [tensor]})
            assert reply.json()["outputs"][0]["data"] == model.predict(rows).tolist()


@pytest.mark.parametrize("seed", range(8))
def test_a_frame_of_narrow_types_is_transformed_bit_for_bit(sk, seed, tmp_path):
    import pandas as pd

    random = Random(seed)
    others = random.choices(["f4", "f8", "i1", "u2", "i4", "f2", "bool"], k=3)
    frame = pd.DataFrame(ROWS * 3, columns=list("abcd"))
    frame = frame.astype(dict(zip("bcd", others, strict=True)))
    frame.loc[::9, "a"] = np.nan
    steps = [
        (sk.make_pipeline(sk.SimpleImputer(), sk.StandardScaler()), ["a", "b"]),
        (sk.MinMaxScaler(), ["c"]),
        (sk.RobustScaler(), ["a", "c", "d"]),
    ]
    model = sk.make_column_transformer(*steps).fit(frame)
    got = answer(runtime_of(model, tmp_path), frame)["transform"]
    np.testing.assert_array_equal(got, model.transform(frame))


def test_a_declared_matrix_is_rounded_as_it_was_for_training(sk, tmp_path):
    model = scaled_trees(sk).fit(ROWS, LABELS)
    runtime = runtime_of(model, tmp_path, parameters=DECLARED)
    as_json = ROWS.astype(float).round(1)
    np.testing.assert_array_equal(answer(runtime, as_json)["predict"], model.predict(ROWS))
    with pytest.raises(InvalidInput, match=r"input 'features': 1e\+39 does not fit FP32"):
        answer(runtime, np.full((1, 4), 1e39))


def test_declared_columns_are_rounded(sk, tmp_path):
    import pandas as pd

    frame = pd.DataFrame(ROWS, columns=list("abcd"))
    model = scaled_trees(sk).fit(frame, LABELS)
    runtime = runtime_of(model, tmp_path, parameters={"columns": dict.fromkeys(frame, "float32")})
    got = answer(runtime, frame.astype(float).round(1))["predict"]
    np.testing.assert_array_equal(got, model.predict(frame))


def test_a_matrix_has_no_columns_to_declare(sk, tmp_path):
    model = sk.Ridge().fit(ROWS, LABELS)
    for columns in ({"features": "text"}, {"x0": "float32"}):
        with pytest.raises(LoadFailure, match='as a whole, with features = "float32"'):
            runtime_of(model, tmp_path, parameters={"columns": columns})


def test_float32_categories_are_found_from_plain_json(sk, tmp_path):
    import pandas as pd

    frame = pd.DataFrame(ROWS[:, :2], columns=["a", "b"])
    for rows in (frame, ROWS):
        model = sk.OneHotEncoder(handle_unknown="ignore", sparse_output=False).fit(rows)
        got = answer(runtime_of(model, tmp_path), rows.astype(float).round(1))["transform"]
        np.testing.assert_array_equal(got, model.transform(rows))


@pytest.mark.parametrize("fitted_on", ["f", "d"])
def test_a_model_that_takes_one_float_type_gets_that_one(sk, fitted_on, tmp_path):
    model = fitted(sk.KMeans(3, random_state=0), ROWS.astype(fitted_on), None)
    runtime = runtime_of(model, tmp_path)
    for rows in (ROWS, ROWS.astype(float)):
        got = answer(runtime, rows, "predict")["predict"]
        np.testing.assert_array_equal(got, model.predict(rows.astype(fitted_on)))


def test_lightgbm_rounds_whole_numbers_as_it_did_in_training(sk, tmp_path):
    import lightgbm
    import pandas as pd

    random = np.random.default_rng(0)
    stamps = 2**27 + 32 * random.integers(0, 40, (240, 1))
    near = stamps + random.integers(-20, 20, stamps.shape)
    trees = lightgbm.LGBMRegressor(n_estimators=5, n_jobs=1, verbose=-1, min_child_samples=2)
    passing = sk.make_column_transformer(("passthrough", ["at"]))
    model = sk.make_pipeline(passing, trees).fit(pd.DataFrame(stamps, columns=["at"]), ROWS[:, 0])
    assert (trees.predict(near) != trees.predict(near.astype(float))).any()
    runtime = runtime_of(model, tmp_path, parameters={"columns": {"at": "integer"}})
    got = answer(runtime, pd.DataFrame(near, columns=["at"]))["predict"]
    np.testing.assert_array_equal(got, trees.predict(near))

    trees.booster_.save_model(tmp_path / "model.txt")
    runtime = runtime_of_file(tmp_path / "model.txt", parameters=DECLARED)
    np.testing.assert_array_equal(answer(runtime, near)["predict"], trees.predict(near))


def test_float64_is_given_to_a_model_that_needs_it_and_refuses_a_row_of_ones(sk, tmp_path):
    rows = ROWS.astype(float)
    rows[:, 0] = 2 + LABELS
    encoder = (sk.OrdinalEncoder(dtype=np.int8), [0])
    for model in (
        sk.make_pipeline(sk.make_column_transformer(encoder, ("passthrough", [1])), sk.KMeans(3)),
        sk.make_column_transformer(encoder, (sk.NMF(2), [1, 2, 3])),
    ):
        runtime, narrow = runtime_of(fitted(model, rows, None), tmp_path), rows.astype("f")
        np.testing.assert_equal(answer(runtime, narrow), answer(runtime, narrow.astype(float)))


def test_a_model_that_needs_float32_gets_it_for_narrower_columns_too(sk, tmp_path):
    import pandas as pd

    frame = pd.DataFrame({"a": ROWS[:, 0], "b": LABELS.astype("f")})
    scalers = sk.make_column_transformer((sk.StandardScaler(), ["a"]), (sk.MinMaxScaler(), ["b"]))
    model = fitted(sk.make_pipeline(scalers, sk.KMeans(3)), frame, None)
    got = answer(runtime_of(model, tmp_path), frame.astype({"b": "i1"}), "predict")["predict"]
    np.testing.assert_array_equal(got, model.predict(frame))


def test_rounding_changes_no_outputs_datatype(sk, tmp_path):
    encoder = sk.OneHotEncoder(handle_unknown="ignore", dtype=np.float32, sparse_output=False)
    model = sk.make_column_transformer((encoder, [0]), (sk.StandardScaler(), [1])).fit(ROWS)
    got = answer(runtime_of(model, tmp_path), ROWS)["transform"]
    np.testing.assert_array_equal(got, model.transform(ROWS).astype(float), strict=True)


def test_a_declaration_serves_an_inner_step_that_needs_float32(sk, tmp_path):
    model = fitted(sk.make_column_transformer((sk.NMF(2), [1, 2, 3])), ROWS, None)
    got = answer(runtime_of(model, tmp_path, parameters=DECLARED), ROWS.astype(float))["transform"]
    np.testing.assert_allclose(got, model.transform(ROWS), atol=1e-4)


@pytest.mark.parametrize("has_names", [True, False])
def test_parquet_keeps_its_types(sk, has_names, repository):
    import joblib
    import pandas as pd

    frame = pd.DataFrame({"a": ROWS[:, 0], "b": ROWS[:, 1], "c": LABELS})
    model = sk.StandardScaler().fit(frame if has_names else frame.to_numpy())
    (repository / "m").mkdir()
    joblib.dump(model, repository / "m" / "model.joblib")
    headers = {"content-type": "application/vnd.apache.parquet", "accept": "application/json"}
    with serving(repository) as client:
        for types in ("f f f", "f f i1", "f f bool", "f d f", "f f i8", "i1 u2 bool"):
            rows = frame.astype(dict(zip("abc", types.split(), strict=True)))
            reply = client.post("/v1/models/m:predict", content=rows.to_parquet(), headers=headers)
            assert reply.json()["predictions"] == model.transform(rows).tolist(), types
