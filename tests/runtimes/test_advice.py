"""Follows the advice for a misnamed or undeclared model, and gets the library's answers."""

import pickle
import re
import shutil
import sys
import types

import numpy as np
import pytest

from tensorgate.errors import ConfigError
from tensorgate.repository.layout import why_no_model
from tests.runtimes import test_contract as savers
from tests.runtimes.in_process import serving
from tests.runtimes.tables import predictions, refusal

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

DAYS = ["2024-02-27", "2024-02-28", "2024-03-02"]
OWN_STEPS = """
def weekday(frame):
    return frame["signed up"].dt.weekday.to_frame()

class Weekday:
    def fit(self, frame, y=None):
        return self

    def transform(self, frame):
        return weekday(frame)
"""


def assert_serves(folder, expected, **settings):
    with serving(folder, **settings) as client:
        got = predictions(client, folder.name, instances=savers.ROWS.tolist())
        assert np.array(got) == pytest.approx(expected, rel=1e-5, abs=1e-6)


def failure(folder, **settings):
    with pytest.raises(ConfigError) as raised, serving(folder, **settings):
        pass
    return str(raised.value)


def pickled_booster(folder):
    from xgboost import Booster

    expected = savers.xgboost(folder)
    (file := folder / "model.ubj").write_bytes(pickle.dumps(Booster(model_file=file)))
    return expected


@pytest.mark.parametrize(
    ("save", "name"),
    [
        (savers.xgboost, "churn.model"),
        (savers.xgboost_json, "churn.model"),
        (savers.lightgbm, "churn.model"),
        (savers.catboost, "churn.model"),
        (savers.catboost, "model.bin"),
        (savers.joblib, "finalized_model"),
        (pickled_booster, "pima.pickle.dat"),
        (savers.torchscript, "net.pth"),
    ],
)
def test_renaming_a_file_that_no_format_takes(tmp_path, save, name):
    expected = save(tmp_path)
    file = next(tmp_path.iterdir()).rename(tmp_path / name)
    advice = why_no_model(tmp_path).partition("; ")[2]
    with pytest.raises(ConfigError, match=re.escape(advice)):
        serving(file)
    file.rename(tmp_path / re.search(r"name it (model\.\w+)", advice)[1])
    assert_serves(tmp_path, expected)


@pytest.mark.parametrize(
    ("save", "name"),
    [
        (pickled_booster, "model.bst"),
        (savers.torchscript, "model.pt2"),
        (savers.torch_export, "model.pt"),
    ],
)
def test_renaming_a_file_that_has_another_formats_name(tmp_path, save, name):
    expected = save(tmp_path)
    file = next(tmp_path.iterdir()).rename(tmp_path / name)
    error = failure(tmp_path)
    file.rename(tmp_path / re.search(r"name it (model\.\w+)", error)[1])
    assert_serves(tmp_path, expected)


def test_unpacking_an_archive_and_moving_its_files_up(tmp_path):
    (inner := tmp_path / "export").mkdir()
    expected = savers.joblib(inner)
    folder = tmp_path / "m"
    archive = shutil.make_archive(folder / "model", "gztar", tmp_path, "export")
    assert why_no_model(folder).endswith("unpack it into its folder")
    shutil.unpack_archive(archive, folder, filter="data")
    assert why_no_model(folder).endswith("move that folder's files up into this one")
    shutil.move(folder / "export/model.joblib", folder)
    assert_serves(folder, expected)


@pytest.mark.parametrize(
    ("pickled", "safe"), [(savers.joblib, savers.skops), (pickled_booster, savers.xgboost)]
)
def test_replacing_a_refused_pickle(tmp_path, pickled, safe):
    pickled(tmp_path)
    file = next(tmp_path.iterdir()).rename(tmp_path / "model.joblib")
    assert re.search(r"replace it .*skops.*save_model", failure(tmp_path, refuse_pickles=True))
    file.unlink()
    assert_serves(tmp_path, safe(tmp_path), refuse_pickles=True)


@pytest.fixture
def save_dated(tmp_path, monkeypatch):
    """Saves a pipeline that was fitted on a column of dates, and returns its answers."""
    import pandas as pd
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline

    def save(make_step):
        frame = pd.DataFrame({"signed up": pd.to_datetime(DAYS)})
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "dated_steps", own := types.ModuleType("dated_steps"))
            exec(OWN_STEPS, vars(own))
            model = make_pipeline(make_step(own), Ridge()).fit(frame, [1, 2, 4])
            (tmp_path / "model.joblib").write_bytes(pickle.dumps(model))
        (tmp_path / "dated_steps.py").write_text(OWN_STEPS)
        return model.predict(frame)

    return save


def test_declaring_a_column_of_dates(tmp_path, save_dated):
    from sklearn.preprocessing import FunctionTransformer

    expected = save_dated(lambda own: FunctionTransformer(own.weekday))
    with serving(tmp_path) as client:
        advice = refusal(client, tmp_path.name, instances=DAYS).partition("model.toml, under ")[2]
    (tmp_path / "model.toml").write_text(advice.replace(": ", "\n"))
    with serving(tmp_path) as client:
        assert predictions(client, tmp_path.name, instances=DAYS) == pytest.approx(expected)


def test_listing_the_columns_of_a_step_that_keeps_no_names(tmp_path, save_dated):
    expected = save_dated(lambda own: own.Weekday())
    kind = re.search(r"joined = (\S+),", failure(tmp_path))[1]
    (tmp_path / "model.toml").write_text(f'[parameters.columns]\n"signed up" = {kind}')
    with serving(tmp_path) as client:
        assert predictions(client, tmp_path.name, instances=DAYS) == pytest.approx(expected)


def test_sending_the_date_that_an_error_gives_as_an_example(tmp_path, save_dated):
    from sklearn.preprocessing import OneHotEncoder

    expected = save_dated(lambda _: OneHotEncoder())
    with serving(tmp_path) as client:
        error = refusal(client, tmp_path.name, instances=["27/02/2024"])
        example = re.search(r"such as (\S+);", error)[1]
        assert predictions(client, tmp_path.name, instances=[example]) == pytest.approx(
            expected[:1]
        )
