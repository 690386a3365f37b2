"""Loads a tabular runtime with no server around it, and calls it."""

import types
import warnings

import numpy as np

from tensorgate.config.model_toml import ModelConfig
from tensorgate.contract import Request
from tensorgate.runtimes.base import ModelSource
from tensorgate.runtimes.format import Manifest
from tensorgate.runtimes.registry import runtime_for


def estimators():
    """Every estimator's class by name, and the two makers."""
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import make_pipeline
    from sklearn.utils import all_estimators

    makers = {"make_pipeline": make_pipeline, "make_column_transformer": make_column_transformer}
    return types.SimpleNamespace(**dict(all_estimators()), **makers)


def fitted(estimator, rows, y):
    with warnings.catch_warnings(action="ignore"):
        return estimator.fit(rows, y)


def runtime_of_file(file, threads=1, **config):
    source = ModelSource(
        "m", 1, file, file.parent, ModelConfig(**config), Manifest(), None, 0, threads, False
    )
    return runtime_for(file, None)(source)


def runtime_of(estimator, folder, **options):
    import joblib

    joblib.dump(estimator, folder / "model.joblib")
    return runtime_of_file(folder / "model.joblib", **options)


def answer(runtime, rows, *methods):
    """`rows` is a DataFrame or a matrix."""
    signature = runtime.description.signature()
    inputs = signature.bind({"features": rows} if isinstance(rows, np.ndarray) else rows)
    return runtime.run(Request(inputs, methods or tuple(signature.outputs)))
