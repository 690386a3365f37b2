"""Training data, a repository of fitted models, and the check that one equals its library."""

import json
import warnings

import numpy as np
import pytest

from tests.runtimes.in_process import serving

CITIES = ["Bonn", "Köln", "Ulm", "Zürich"]


def people(rows=120):
    """A frame with every usual kind of column, and gaps in two."""
    import pandas as pd

    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "age": random.integers(18, 80, rows),
            "net income": random.normal(50, 20, rows),
            "city": random.choice(CITIES, rows),
            "floor": random.choice([10, 20, 30], rows),
            "member": random.random(rows) > 0.5,
        }
    )
    frame.loc[1::7, "net income"] = np.nan
    frame.loc[2::9, "city"] = np.nan
    return frame


def grades(frame):
    """Three classes, which depend on every column."""
    score = frame["city"].map(dict(zip(CITIES, [0, 2, 1, 3], strict=True))).astype(float).fillna(1)
    score += (frame["age"] > 50) * 1 + frame["net income"].isna() + frame["member"]
    return ((score + (frame["floor"] == 20)).to_numpy(int) // 2).clip(0, 2)


class Shelf:
    """Saves models into a repository, and keeps each with the rows to try it on."""

    def __init__(self, folder):
        self.folder = folder
        self.cases = {}

    def file(self, name, file_name, config=""):
        """Each is there twice, the second time with batching."""
        (folder := self.folder / name).mkdir()
        (twin := self.folder / f"{name}-batched").mkdir()
        (twin / file_name).symlink_to(folder / file_name)
        (twin / "model.toml").write_text(f"max_batch_size = 64\n{config}", "utf-8")
        if config:
            (folder / "model.toml").write_text(config, "utf-8")
        return folder / file_name

    def expect(self, name, rows, **methods):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            expected = {key: _dense(call(rows)) for key, call in methods.items()}
        if "transform" in expected and expected["transform"].dtype.kind == "i":
            expected["transform"] = expected["transform"].astype(float)
        self.cases[name] = rows, expected

    def served(self):
        return serving(self.folder)

    def expect_as(self, name, rows, estimator):
        names = ("predict", "predict_proba", "decision_function", "transform")
        self.expect(
            name, rows, **{x: getattr(estimator, x) for x in names if hasattr(estimator, x)}
        )


def _dense(result):
    if isinstance(result, list):
        return np.stack(result, axis=1)
    return result.toarray() if hasattr(result, "toarray") else np.asarray(result)


def _cells(values):
    return [None if value != value else value for value in values.tolist()]


def instances(rows):
    """With the keys in reverse order, and null for each gap."""
    if not hasattr(rows, "columns"):
        return [_cells(row) for row in rows] if rows.ndim > 1 else _cells(rows)
    columns = {name: _cells(rows[name].astype(object)) for name in reversed(rows.columns)}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def tensors(rows):
    def tensor(name, array):
        cells = _cells(array.ravel())
        kind = type(next(cell for cell in cells if cell is not None))
        datatype = {str: "BYTES", bool: "BOOL", int: "INT64", float: "FP64"}[kind]
        return {"name": name, "datatype": datatype, "shape": list(array.shape), "data": cells}

    if hasattr(rows, "columns"):
        return [tensor(name, rows[name].to_numpy(object)) for name in rows.columns]
    if rows.dtype == object and rows.ndim == 2:
        return [tensor(f"x{index}", column) for index, column in enumerate(rows.T)]
    return [tensor("input-0", rows)]


def post(client, path, **body):
    return client.post(path, content=json.dumps(body))


def predictions(client, name, **body):
    reply = post(client, f"/v1/models/{name}:predict", **body)
    assert reply.status_code == 200, reply.text
    return reply.json()["predictions"]


def refusal(client, name, **body):
    reply = post(client, f"/v1/models/{name}:predict", **body)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]


def _assert_same(got, expected):
    got = np.array(got)
    assert got.shape == expected.shape
    if expected.dtype.kind == "f":
        # Only the order of a sum may differ, with the layout of the matrix.
        assert got.astype(expected.dtype) == pytest.approx(expected, rel=1e-12, nan_ok=True)
    else:
        assert json.dumps(got.tolist()) == json.dumps(expected.tolist())


def assert_equals_its_library(client, shelf, name):
    rows, expected = shelf.cases[name]
    default = next(iter(expected))
    for model in (name, f"{name}-batched"):
        status = client.get(f"/v1/models/{model}").json()["model_version_status"][0]
        assert not (error := status["status"]["error_message"]), error
        _assert_same(predictions(client, model, instances=instances(rows)), expected[default])
        for method, values in expected.items():
            got = predictions(client, model, instances=instances(rows), signature_name=method)
            _assert_same(got, values)
        for wanted in ([], list(expected)):
            outputs = [{"name": method} for method in wanted]
            reply = post(client, f"/v2/models/{model}/infer", inputs=tensors(rows), outputs=outputs)
            assert reply.status_code == 200, reply.text
            assert [x["name"] for x in reply.json()["outputs"]] == (wanted or [default])
            for output in reply.json()["outputs"]:
                _assert_same(np.reshape(output["data"], output["shape"]), expected[output["name"]])
