"""Serves an XGBoost model. `predict` is that of the object which saved the file."""

import codecs
import json
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import xgboost
from scipy.special import softmax

from tensorgate.errors import LoadFailure
from tensorgate.runtimes.base import ModelSource
from tensorgate.runtimes.registry import RESAVE_XGBOOST
from tensorgate.runtimes.tabular.base import Method, Predictor, TabularRuntime, both_classes
from tensorgate.runtimes.tabular.columns import (
    Categories,
    Column,
    categorical,
    numbers_like,
    read_declared,
)
from tensorgate.runtimes.tabular.inputs import Inputs
from tensorgate.runtimes.tabular.releases import check_release
from tensorgate.tensors.datatypes import Array

_LOST = "\ufffd"


class XGBoostRuntime(TabularRuntime):
    """A file that XGBoost's `save_model` wrote."""

    platform = "xgboost"

    def _load(self, source: ModelSource) -> None:
        check_release("xgboost", source.file)
        booster = open_booster(source)
        wrapper = json.loads(booster.attr("scikit_learn") or "{}").get("_estimator_type")
        self._use(predictor_of(booster, source, wrapper))


def predictor_of(booster: Any, source: ModelSource, wrapper: str | None = None) -> Predictor:
    """`wrapper` is the kind of scikit-learn estimator that saved it, if one did."""
    booster.set_param({"nthread": source.threads})
    found = columns_of(booster)
    names = booster.feature_names
    if not names and any(column.categories for column in found):
        names = [f"f{index}" for index in range(len(found))]
    columns = dict(zip(names, found, strict=True)) if names else {}
    declared = read_declared(source.config.parameters)
    inputs = Inputs(columns, declared, len(found), column_prefix="f", in_matrix=found)

    learner = json.loads(booster.save_config())["learner"]
    is_linear = learner["gradient_booster"]["name"] == "gblinear"
    # After early stopping the wrappers use the best iteration, and a Booster uses them all.
    best = booster.attr("best_iteration") if wrapper and not is_linear else None
    iterations = (0, int(best) + 1 if best else 0)

    def predict(as_margin: bool, matrix: Array) -> Any:
        if is_linear:  # It cannot predict in place.
            data = xgboost.DMatrix(matrix, nthread=1)
            return booster.predict(data, output_margin=as_margin, validate_features=False)
        kind = "margin" if as_margin else "value"
        return booster.inplace_predict(matrix, iteration_range=iterations, predict_type=kind)

    value, margin = partial(predict, False), partial(predict, True)
    methods, classes = _offered(learner, wrapper == "classifier", value, margin)
    return Predictor(inputs, methods, classes, set_threads=partial(booster.set_param, "nthread"))


def _offered(
    learner: dict[str, Any], gives_labels: bool, value: Method, margin: Method
) -> tuple[dict[str, Method], list[int]]:
    """The methods, and the classes."""
    objective, sizes = learner["objective"]["name"], learner["learner_model_param"]
    methods = {"predict": value}
    is_multiclass = objective.startswith("multi:")
    if not (gives_labels or is_multiclass or objective.startswith("binary:")):
        return methods, []
    if gives_labels and is_multiclass:
        methods["predict"] = lambda matrix: margin(matrix).argmax(axis=1)
    elif gives_labels:
        methods["predict"] = lambda matrix: (value(matrix) > 0.5).astype(np.int64)
    if objective == "multi:softmax":
        methods["predict_proba"] = lambda matrix: softmax(margin(matrix), axis=1)
    elif objective not in ("binary:logitraw", "binary:hinge"):
        methods["predict_proba"] = lambda matrix: both_classes(value(matrix))
    classes = list(range(max(2, int(sizes["num_class"]), int(sizes["num_target"]))))
    return methods | {"decision_function": margin}, classes


def open_booster(source: ModelSource) -> Any:
    # As bytes, so that the content tells the format; given a path, XGBoost goes by its ending.
    data = source.file.read_bytes().removeprefix(codecs.BOM_UTF8).lstrip()
    if not data.startswith(b"{"):
        raise LoadFailure(
            f"{source.file} is neither JSON nor UBJSON. If it is a pickle, name it model.joblib; "
            f"if it is in the old binary format, {RESAVE_XGBOOST}"
        )
    if source.file.suffix.lower() == ".json":
        data = b"{" + data[1:].lstrip()  # It tells JSON by a quote right after the brace.
    booster = xgboost.Booster(model_file=bytearray(data))
    booster.set_param({"nthread": source.threads})
    return booster


def columns_of(booster: Any) -> list[Column]:
    """Before XGBoost 3.1 a file kept no categories, and such a column takes their codes."""
    columns = numbers_like(_first_splits(booster), booster.num_features())
    if "c" in (booster.feature_types or ()):
        trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
        stored = trees.get("gbtree", trees)["model"].get("cats", {}).get("enc", [])
        for index, entry in enumerate(stored):
            if entry["values"]:
                is_text = "offsets" in entry
                found = _Names(**entry) if is_text else Categories(entry["values"])
                columns[index] = categorical(found)
    return columns


def _first_splits(booster: Any) -> dict[int, list[float]]:
    """The values at which the first round's trees split each column."""
    try:
        model = json.loads(booster[:1].save_raw("json"))["learner"]["gradient_booster"]
    except (xgboost.core.XGBoostError, IndexError):  # It is linear, or has no trees.
        return {}
    splits: dict[int, list[float]] = {}
    for tree in model.get("gbtree", model)["model"]["trees"]:
        for node, child in enumerate(tree["left_children"]):
            if child >= 0:
                column = tree["split_indices"][node]
                splits.setdefault(column, []).append(tree["split_conditions"][node])
    return splits


class _Names(Categories):
    """String categories, stored as joined UTF-8 and the offsets into it.

    From a pandas column, XGBoost 3.1 and 3.2 count those offsets in characters, and keep only
    that many bytes. Past ASCII, the names then come apart in the wrong places and the last lose
    their ends. The file does not say how it was counted, so both readings are known here.
    """

    def __init__(self, offsets: list[int], values: list[int]) -> None:
        data = bytes(value % 256 for value in values)
        text = data.decode(errors="ignore").ljust(len(data), _LOST)
        super().__init__([text[start:end] for start, end in pairwise(offsets)])
        self._cut = [(x.rstrip(_LOST), len(x)) for x in self.values if x.endswith(_LOST)]
        for code, (start, end) in enumerate(pairwise(offsets)):
            self._codes.setdefault(data[start:end].decode(errors="replace"), code)
        # pandas wants them distinct, and XGBoost drops these characters again.
        for code, name in enumerate(self.values):
            if name.startswith(_LOST):
                self.values[code] = name[:-1] + chr(0xF0000 + code % 0xFFFE)

    def code(self, value: Any) -> int | None:
        if value not in self._codes:
            for start, length in self._cut:
                if start and len(value) == length and value.startswith(start):
                    return self._codes[start.ljust(length, _LOST)]
        return self._codes.get(value)

    def expectation(self) -> str:
        lost = "; XGBoost lost the last names, so list all in model.toml's parameters.columns"
        return super().expectation() + (lost if any(not start for start, _ in self._cut) else "")
