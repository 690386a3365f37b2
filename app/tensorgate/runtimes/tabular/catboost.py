"""Serves a CatBoost model, from its own file or from a pickle."""

from collections.abc import Callable
from functools import partial
from typing import Any

import catboost

from tensorgate.errors import LoadFailure
from tensorgate.runtimes.base import ModelSource
from tensorgate.runtimes.tabular.base import Method, Predictor, SetThreads, TabularRuntime
from tensorgate.runtimes.tabular.columns import (
    LABEL,
    TEXT,
    Column,
    numbers_like,
    read_declared,
)
from tensorgate.runtimes.tabular.inputs import Inputs


class CatBoostRuntime(TabularRuntime):
    """A file that CatBoost's `save_model` wrote."""

    platform = "catboost"

    def _load(self, source: ModelSource) -> None:
        model = _loaded(catboost.CatBoost(), source)
        # The file does not name the class that saved it, and each has its own `predict`.
        kind = catboost.CatBoostClassifier if len(model.classes_) else catboost.CatBoostRegressor
        self._use(predictor_of(_loaded(kind(), source), source))


def _loaded(model: Any, source: ModelSource) -> Any:
    try:
        return model.load_model(str(source.file))
    except catboost.CatBoostError as error:
        raise LoadFailure(
            f"{source.file}: CatBoost {catboost.__version__} cannot load it: {error}"
        ) from None


def predictor_of(model: Any, source: ModelSource) -> Predictor:
    if not model.is_fitted():
        raise LoadFailure(f"{source.file} holds a {type(model).__name__} that is not fitted")
    set_threads = adapt(model, source)
    found = columns_of(model)
    is_matrix = not has_names(model) and all(column.kind == "number" for column in found)
    columns = {} if is_matrix else dict(zip(model.feature_names_, found, strict=True))
    declared = read_declared(source.config.parameters)
    methods: dict[str, Method] = {"predict": model.predict}
    if classes := model.classes_.tolist():
        methods["predict_proba"] = partial(model.predict, prediction_type="Probability")
        methods["decision_function"] = partial(model.predict, prediction_type="RawFormulaVal")
    inputs = Inputs(columns, declared, len(found), column_prefix="", in_matrix=found)
    return Predictor(
        inputs, methods, classes, Inputs.matrix if is_matrix else Inputs.frame, set_threads
    )


def adapt(model: Any, source: ModelSource) -> SetThreads:
    """Make a model keep to its share of the CPUs, and refuse values as scikit-learn does."""
    if model.get_embedding_feature_indices():
        raise LoadFailure(
            f"{source.file} has embedding features, which no column can hold; "
            "load it from a model.py"
        )
    fixed = {"thread_count": source.threads}
    for name in ("predict", "predict_proba"):
        if method := getattr(model, name, None):
            setattr(model, name, partial(_call, method, fixed))
    return partial(fixed.__setitem__, "thread_count")


def _call(method: Callable[..., Any], fixed: dict[str, int], features: Any, **options: Any) -> Any:
    try:
        return method(features, **(fixed | options))
    except catboost.CatBoostError as error:
        raise ValueError(str(error)) from error


def has_names(model: Any) -> bool:
    names: list[str] = model.feature_names_
    return names != [str(index) for index in range(len(names))]


def columns_of(model: Any) -> list[Column]:
    special = dict.fromkeys(model.get_cat_feature_indices(), LABEL)
    special |= dict.fromkeys(model.get_text_feature_indices(), TEXT)
    numbers = numbers_like(model.get_borders(), len(model.feature_names_))
    return [special.get(index, column) for index, column in enumerate(numbers)]
