"""`tensorgate check` on models whose inputs are tables and photos."""

import json

import numpy as np
import pytest

from tests.cli.checking import Checked, run_curl
from tests.support import write_model

pytestmark = pytest.mark.heavy

BRIGHTNESS = """
class Brightness(Model):
    inputs = [TensorSpec("pixels", "FP32", [-1, 3, 8, 8])]
    outputs = [TensorSpec("mean", "FP32", [-1])]

    def predict(self, inputs):
        return {"mean": inputs["pixels"].mean(axis=(1, 2, 3))}
"""


def write_pipeline(folder):
    """Its encoder refuses any city but these, and its thresholds are far from 1."""
    import joblib
    import pandas as pd
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder
    from sklearn.tree import DecisionTreeClassifier

    table = pd.DataFrame({"city": ["Köln", "Bonn"] * 20, "age": np.arange(20.0, 60)})
    columns = make_column_transformer((OneHotEncoder(), ["city"]), remainder="passthrough")
    pipeline = make_pipeline(columns, DecisionTreeClassifier(random_state=0))
    folder.mkdir()
    joblib.dump(
        pipeline.fit(table, np.where(table.age > 40, "old", "young")), folder / "model.joblib"
    )
    (folder / "model.toml").write_text("max_batch_size = 8")


def test_a_pipeline_and_an_image_model_pass_and_their_commands_work(repository, tmp_path, serve):
    from PIL import Image

    write_pipeline(repository / "people")
    write_model(repository, "photos", BRIGHTNESS, config="[images.pixels]")
    Image.new("RGB", (30, 20), "white").save(tmp_path / "photo.jpg")
    checked = Checked(repository, "--strict")
    assert checked.levels("people") == ["ok request", "ok batching"]
    assert checked.levels("photos") == ["ok request", "ok request", "ok batching"]

    server = serve(repository)
    people, photos = (
        [run_curl(line, server, cwd=tmp_path) for line in checked.commands(name)]
        for name in ("people", "photos")
    )
    assert json.loads(people[1]) == {"predictions": ["young"]}
    assert json.loads(photos[2])["outputs"][0]["data"] == [1.0]
