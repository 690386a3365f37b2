"""A `.keras` file answers as Keras does, and the advice for one that cannot be served works."""

import numpy as np
import pytest

from tensorgate.repository.layout import why_no_model
from tests.runtimes.in_process import load_error, predict, serving

# Keras warns of a dict whose keys are not its tensors' names, and of the HDF5 format.
pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

X = np.random.default_rng(0).normal(size=(3, 2)).astype(np.float32)
IDS = np.int32([[1, 2], [0, 4], [3, 3]])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The repository, and each model in it by name."""
    import keras
    from keras import Input, Model, Sequential, layers

    x, ids = Input([2], name="x"), Input([None], dtype="int32", name="ids")
    mean = layers.GlobalAveragePooling1D(name="mean")(layers.Embedding(5, 2)(ids))
    total = layers.Add(name="total")([layers.Dropout(0.5)(x), mean])
    words = layers.TextVectorization(vocabulary=["tea", "köln"])
    models = {
        "lists": Model([x, ids], [total, mean]),
        "dicts": Model({"z": x, "a": ids}, {"sum": total, "average": mean}),
        "text": Sequential([Input([], dtype="string"), words]),
        "lambda": Sequential([Input([2]), layers.Lambda(lambda x: x * 2)]),
        "old": Sequential([Input([2]), layers.Dense(1)]),
        "built_by_a_call": Sequential([layers.Dense(1)]),
    }
    models["built_by_a_call"](X)
    folder = tmp_path_factory.mktemp("keras")
    for name, model in models.items():
        (folder / name).mkdir()
        model.save(folder / name / ("net.h5" if name == "old" else "net.keras"))
    assert 'load_model(FILE, compile=False).save("model.keras")' in why_no_model(folder / "old")
    keras.saving.load_model(folder / "old/net.h5", compile=False).save(folder / "old/model.keras")
    (folder / "dicts/model.toml").write_text('device = "cpu"')
    return folder, models


@pytest.fixture(scope="module")
def client(saved):
    with serving(saved[0]) as client:
        yield client


def test_inputs_and_outputs_go_by_their_keys_or_their_layers(client, saved):
    total, mean = saved[1]["lists"].predict_on_batch([X, IDS])
    for model, inputs, expected in [
        ("lists", {"ids": IDS, "x": X}, {"total": total, "mean": mean}),
        ("dicts", {"a": IDS, "z": X}, {"sum": total, "average": mean}),
    ]:
        got = predict(client, model, {name: x.tolist() for name, x in inputs.items()}).json()
        assert {name: np.array(x) for name, x in got["outputs"].items()} == {
            name: pytest.approx(x) for name, x in expected.items()
        }
    assert client.get("/v2/models/lists").json()["platform"] == "keras_tensorflow"


def test_the_size_of_the_first_batch_binds_no_caller(client, saved):
    got = predict(client, "built_by_a_call", X[:1].tolist()).json()["outputs"]
    assert np.array(got) == pytest.approx(saved[1]["built_by_a_call"].predict_on_batch(X[:1]))


def test_text(client):
    assert predict(client, "text", ["Tea köln", "new"]).json() == {"outputs": [[2, 3], [1, 0]]}


@pytest.mark.parametrize(
    ("ids", "error"), [([[9]], "9 is not in [0, 5)"), ([[1], [2]], "equally many rows")]
)
def test_what_the_model_cannot_take_is_a_400(client, ids, error):
    reply = predict(client, "lists", {"x": [[1, 2]], "ids": ids})
    assert (reply.status_code, error in reply.text, ".py" in reply.text) == (400, True, False), (
        reply.text
    )


def test_an_hdf5_file_is_served_once_converted_as_advised(client, saved):
    got = predict(client, "old", X.tolist()).json()["outputs"]
    assert np.array(got) == pytest.approx(saved[1]["old"].predict_on_batch(X))


def test_a_lambda_is_not_run_and_is_served_once_exported_as_advised(client, saved):
    assert "model.export(FOLDER), and serve FOLDER" in load_error(client, "lambda")
    saved[1]["lambda"].export(folder := saved[0] / "lambda", verbose=False)
    with serving(folder) as client:
        assert predict(client, "lambda", [[1, 2]]).json() == {"outputs": [[2, 4]]}
