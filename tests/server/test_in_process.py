"""`tensorgate.load`: models in the test's own process."""

import os
import subprocess
import sys

import numpy as np
import pytest

import tensorgate
from tensorgate.errors import DeadlineExceeded, ModelFailure, NotFound, Unavailable
from tests.gates import HOLD, RAISE, REFUSE, Gate
from tests.runtimes.triton.composed import DOUBLE, NATIVE_COUNT, write_ensemble, write_python
from tests.support import PATIENCE_S, write_model

WHERE = """
class TritonPythonModel:
    def execute(self, requests):
        return [answer([os.getpid(), x.correlation_id(), x.flags()]) for x in requests]
"""
LEAVES_A_TASK = """
class TritonPythonModel:
    async def execute(self, requests):
        self.task = asyncio.create_task(asyncio.Event().wait())
        return [answer(y_of(await call("double", x_of(x)).async_exec())) for x in requests]
"""
PARAMETER_NAMES = """
class Names(Model):
    outputs = [TensorSpec("names", "BYTES", [-1])]

    def predict(self, inputs, context):
        return {"names": list(context.parameters)}
"""
SCRIPT = """
import gc, sys, threading
import tensorgate

with tensorgate.load(sys.argv[1]) as models:
    assert models.infer("restless", {"x": [1]})["y"] == 2
    unfinished = models.stream("flow", {"x": [10**12]})
    next(unfinished)
for thread in set(threading.enumerate()) - {threading.current_thread()}:
    thread.join()
del models, unfinished
gc.collect()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    gate = Gate(tmp_path_factory.mktemp("local") / "models", "gated")
    gate.write()
    folder = gate.repository
    write_model(folder, "names", PARAMETER_NAMES)
    write_model(folder, "count", NATIVE_COUNT)
    write_python(folder, "double", DOUBLE)
    write_python(folder, "restless", LEAVES_A_TASK)
    write_python(folder, "where", WHERE, "sequence_batching {}")
    write_ensemble(folder, "twice", ("double", "x", "a"), ("double", "a", "y"))
    write_ensemble(folder, "flow", ("count", "x", "a"), ("double", "a", "y"))
    return folder


@pytest.fixture(scope="module")
def models(folder):
    with tensorgate.load(folder) as models:
        yield models


def test_infer_takes_lists_and_gives_arrays(models):
    outputs = models.infer("gated", {"x": [1, 2]}, outputs=["y"], parameters={"add": 10})
    assert list(outputs) == ["y"]
    np.testing.assert_array_equal(outputs["y"], np.int64([11, 12]), strict=True)


def test_parameters_mean_what_they_do_over_http(models):
    given = {"priority": 1, "signature_name": "", "timeout": np.int64(10**9), "own": range(2)}
    assert models.infer("names", {}, parameters=given)["names"].tolist() == [b"own"]
    for wrong in ({"triton_x": 1}, {"timeout": -1}, {"signature_name": "other"}):
        with pytest.raises(tensorgate.InvalidInput, match=r"triton_x|timeout|other"):
            models.infer("names", {}, parameters=wrong)


def test_a_timeout_parameter_ends_the_wait(models, folder):
    (hold := folder.with_name("gate-gated") / "hold").touch()
    try:
        with pytest.raises(DeadlineExceeded):
            models.infer("gated", {"x": [HOLD]}, parameters={"timeout": 1000})
    finally:
        hold.unlink()


@pytest.mark.heavy
def test_a_table_may_be_a_data_frame_with_missing_text(repository):
    import joblib
    import pandas as pd
    from sklearn.compose import make_column_transformer
    from sklearn.linear_model import LinearRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    frame = pd.DataFrame({"city": ["Oslo", None, "Rome", "Oslo"], "age": [30, 40, 50, 65]})
    columns = make_column_transformer((OneHotEncoder(), ["city"]), remainder="passthrough")
    fitted = make_pipeline(columns, LinearRegression()).fit(frame, [1, 20, 300, 4000])
    joblib.dump(fitted, repository / "people.joblib")
    lists = {"age": [30, 40, 50, 65], "city": ["Oslo", None, "Rome", "Oslo"]}
    with tensorgate.load(repository / "people.joblib") as models:
        for inputs in (
            frame,
            frame[["age", "city"]],
            lists,
            {"rows": frame},
            frame.to_dict("records"),
        ):
            (answer,) = models.infer("people", inputs).values()
            np.testing.assert_allclose(answer, fitted.predict(frame))


def test_inputs_may_be_named_rows(models):
    assert models.infer("twice", [{"x": 1}, {"x": 2}])["y"].tolist() == [4, 8]
    for nameless in (np.int64([1, 2]), [1, 2], [{"x": 1}, {"z": 2}]):
        with pytest.raises(tensorgate.InvalidInput, match="expected inputs by name"):
            models.infer("twice", nameless)


def test_an_ensemble_of_triton_models(models):
    assert models.infer("twice", {"x": np.int64([1, 2])})["y"].tolist() == [4, 8]


def test_a_triton_model_runs_in_this_process_and_gets_its_sequence(models):
    parameters = {"sequence_id": 7, "sequence_start": True, "sequence_end": True}
    outputs = models.infer("where", {"x": [0]}, parameters=parameters)
    assert outputs["y"].tolist() == [os.getpid(), 7, 3]


def test_stream_yields_each_response(models):
    assert [outputs["y"].item() for outputs in models.stream("flow", {"x": [3]})] == [0, 2, 4]


def test_a_stream_that_is_dropped_frees_its_model(models):
    assert next(models.stream("count", {"x": [10**12]}))["y"] == 0
    assert len(list(models.stream("count", {"x": [2]}))) == 2


def test_a_stream_raises_its_failure(models):
    stream = models.stream("count", {"x": [1]})
    assert next(stream)["y"] == 0
    with pytest.raises(ModelFailure, match="one is too few"):
        next(stream)


@pytest.mark.parametrize(
    ("model", "inputs", "kind", "text"),
    [
        ("gated", {"x": [REFUSE]}, tensorgate.InvalidInput, "told to refuse"),
        ("gated", {"z": [1]}, tensorgate.InvalidInput, "'z'"),
        ("double", {"x": [[1]]}, tensorgate.InvalidInput, "'x'"),
        ("absent", {}, NotFound, "absent"),
    ],
)
def test_a_wrong_call_raises(models, model, inputs, kind, text):
    with pytest.raises(kind, match=text):
        models.infer(model, inputs)


def test_a_failure_shows_the_line_in_the_model(models):
    with pytest.raises(ModelFailure, match="told to raise") as caught:
        models.infer("gated", {"x": [RAISE]})
    assert "model.py" in caught.value.__notes__[0]


def test_one_model_loads_alone_and_unloads_at_close(repository):
    gate = Gate(repository)
    with tensorgate.load(gate.write().parent) as models:
        assert models.infer("m", {"x": [3]})["y"] == 3
    assert len(gate.events("unload")) == 1
    models.close()
    with pytest.raises(Unavailable, match="closed"):
        models.infer("m", {"x": [3]})


def test_a_model_that_does_not_load_raises(repository):
    write_ensemble(repository, "lacking", ("absent", "x", "y"))
    with pytest.raises(ValueError, match="step 'absent'"):
        tensorgate.load(repository)


def test_closing_leaves_no_thread_and_no_warning(folder):
    command = [sys.executable, "-W", "error", "-c", SCRIPT, folder]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert (ended.returncode, ended.stderr) == (0, "")
