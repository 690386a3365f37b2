"""Works out the types of a fitted estimator's columns, of which scikit-learn keeps no record.

Each column is followed to the first step that says something about it: an encoder's categories, a
vectorizer, or an estimator that takes only numbers. The user's own steps give no hint.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from tensorgate.runtimes.tabular.columns import (
    ANY,
    NUMBER,
    TEXT,
    UNUSED,
    Column,
    is_missing,
    kind_of,
    numbers_like,
)

# Classes go by name, as importing all their modules would take a second.
_ENCODERS = {"OneHotEncoder", "OrdinalEncoder", "TargetEncoder"}
_TAKE_ANYTHING = {"FunctionTransformer", "DummyClassifier", "DummyRegressor", "MissingIndicator"}
_ENSEMBLES = {
    *("VotingClassifier", "VotingRegressor", "StackingClassifier", "StackingRegressor"),
    *("OneVsRestClassifier", "MultiOutputClassifier", "MultiOutputRegressor"),
}
_WRAPPED = {
    "BaseSearchCV": "best_estimator_",
    "BaseThresholdClassifier": "estimator_",
    "FrozenEstimator": "estimator",
    "SelfTrainingClassifier": "estimator_",
    "TransformedTargetRegressor": "regressor_",
}
_TYPICAL_ATTRIBUTES = (
    *("mean_", "means_", "center_", "data_min_", "data_max_", "max_abs_", "statistics_"),
    *("quantiles_", "theta_", "cluster_centers_", "centroids_", "support_vectors_", "_fit_X"),
)
_MOST_TYPICAL = 1000


def class_names(estimator: Any, library: str = "sklearn") -> set[str]:
    """Its classes that belong to that library."""
    classes = type(estimator).__mro__
    return {cls.__name__ for cls in classes if cls.__module__.partition(".")[0] == library}


def booster_library(estimator: Any) -> str:
    """The boosting library that it belongs to, or ""."""
    return next((x for x in ("xgboost", "lightgbm", "catboost") if class_names(estimator, x)), "")


def steps_of(estimator: Any) -> Iterator[Any]:
    """The fitted steps that the data passes through, without pipelines and wrappers."""
    names = class_names(estimator)
    is_identity = "FunctionTransformer" in names and estimator.func is None
    if "Pipeline" in names:
        for _, step in estimator.steps:
            yield from steps_of(step)
    elif wrapper := next(iter(names & _WRAPPED.keys()), None):
        yield from steps_of(getattr(estimator, _WRAPPED[wrapper], None))
    elif not (estimator is None or isinstance(estimator, str) or is_identity):
        yield estimator


def _members(estimator: Any) -> list[Any]:
    """Estimators that each get all of this one's columns."""
    names = class_names(estimator)
    if "FeatureUnion" in names:
        return [member for _, member in estimator.transformer_list if member != "drop"]
    if "CalibratedClassifierCV" in names:
        return [calibrated.estimator for calibrated in estimator.calibrated_classifiers_]
    return list(estimator.estimators_) if names & _ENSEMBLES else []


def parts_of(estimator: Any) -> Iterator[Any]:
    """Its steps, and those of the members of any ensemble or union among them."""
    for step in steps_of(estimator):
        yield step
        for member in _members(step):
            yield from parts_of(member)


def dict_reader(estimator: Any) -> Any:
    """The step that takes the rows as dicts, if they go to one first."""
    first = next(steps_of(estimator), None)
    if class_names(first) & {"DictVectorizer", "FeatureHasher"}:
        return first
    return next((x for x in map(dict_reader, _members(first)) if x is not None), None)


def takes_text(estimator: Any) -> bool:
    return any(hasattr(part, "build_analyzer") for part in parts_of(estimator))


def text_column(estimator: Any) -> Column:
    """With some of the words that its vectorizers know."""
    words = (word for part in parts_of(estimator) for word in getattr(part, "vocabulary_", ()))
    return replace(TEXT, typical=list(map(str, islice(words, _MOST_TYPICAL))))


def width_of(step: Any) -> int:
    """0 if it is unknown. CatBoost loses its n_features_in_ in a pickle."""
    if class_names(step, "catboost"):
        return len(step.feature_names_)
    return getattr(step, "n_features_in_", 0)


def columns_of(estimator: Any, count: int, declared: Mapping[str, Column]) -> list[Column]:
    return _Tracer(declared).through(list(steps_of(estimator)), [ANY] * count)


class _Tracer:
    def __init__(self, declared: Mapping[str, Column]) -> None:
        self._declared = declared

    def through(self, steps: Sequence[Any], after: list[Column]) -> list[Column]:
        """`after` is what holds for the columns if they pass all these steps unchanged."""
        if not steps:
            return after
        step, rest, count = steps[0], steps[1:], len(after)
        names = class_names(step)
        if (width_of(step) or count) != count:
            return [ANY] * count  # An imputer dropped or added some.
        if members := _members(step):
            views = [self.through(list(steps_of(member)), [ANY] * count) for member in members]
            return [_merged(columns) for columns in zip(*views, strict=True)]
        if "ColumnTransformer" in names:
            return self._split(step, rest)
        if "SimpleImputer" in names and step.strategy not in ("mean", "median"):
            later = self.through(rest, after)
            return [_imputed(step, index, column) for index, column in enumerate(later)]
        if "BaseHistGradientBoosting" in names and step.is_categorical_ is not None:
            encoded = self._split(step._preprocessor, [])
            return [x if y else NUMBER for x, y in zip(encoded, step.is_categorical_, strict=True)]
        if names & _ENCODERS:
            return list(map(_encoded, step.categories_))
        if hasattr(step, "build_analyzer"):
            return [text_column(step)] * count
        if booster_library(step):
            return self._boosted(step)
        is_plain = type(step).__name__ in names and not names & _TAKE_ANYTHING
        return numbers_like(_typical_numbers(step), count) if is_plain else [ANY] * count

    def _split(self, splitter: Any, rest: Sequence[Any]) -> list[Column]:
        width = max((span.stop for span in splitter.output_indices_.values()), default=0)
        later = self.through(rest, [ANY] * width)
        views: list[list[Column]] = [[] for _ in range(splitter.n_features_in_)]
        for name, transformer, _ in splitter.transformers_:
            indices = splitter._transformer_to_input_indices[name]
            if transformer == "drop" or not len(indices):
                continue
            after = later[splitter.output_indices_[name]]
            after = after if len(after) == len(indices) else [ANY] * len(indices)
            columns = self.through(list(steps_of(transformer)), after)
            for index, column in zip(indices, columns, strict=True):
                views[index].append(column)
        return list(map(_merged, views))

    def _boosted(self, wrapper: Any) -> list[Column]:
        if class_names(wrapper, "xgboost"):
            from tensorgate.runtimes.tabular import xgboost

            return xgboost.columns_of(wrapper.get_booster())
        if class_names(wrapper, "catboost"):
            from tensorgate.runtimes.tabular import catboost

            return catboost.columns_of(wrapper)
        from tensorgate.runtimes.tabular import lightgbm

        return lightgbm.columns_of(wrapper.booster_, lightgbm.underscored(self._declared))


def _typical_numbers(step: Any) -> dict[int, Any]:
    """What a step that takes numbers has kept of each column's values."""
    members = getattr(step, "estimators_", [step])
    member = next(iter(members.flat if isinstance(members, np.ndarray) else members), None)
    tree: Any = getattr(member, "tree_", None)
    if hasattr(tree, "threshold"):
        columns, splits = tree.feature[:_MOST_TYPICAL], tree.threshold[:_MOST_TYPICAL]
        return {x: splits[columns == x] for x in set(columns.tolist()) if 0 <= x < width_of(step)}
    if bins := getattr(step, "_bin_mapper", None):
        return dict(enumerate(x[::16] for x in bins.bin_thresholds_[:_MOST_TYPICAL]))
    kept = [np.atleast_2d(getattr(step, name, ())) for name in _TYPICAL_ATTRIBUTES]
    kept = [x for x in kept if x.dtype.kind == "f" and x.shape[1:] == (width_of(step),)]
    rows = [row[:_MOST_TYPICAL] for array in kept for row in array[:16]]
    return dict(enumerate(zip(*rows, strict=True)))


def _merged(views: Sequence[Column]) -> Column:
    """What holds for a column that several steps read. The most specific view wins."""
    used = [column for column in views if column.is_used]
    return max(used, key=lambda x: (bool(x.seen), x.kind != "any"), default=UNUSED)


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _encoded(categories: Any) -> Column:
    if categories.dtype.kind == "M":
        return Column("datetime", np.datetime_as_string(categories[:1], "auto").tolist())
    seen = list(map(_plain, categories.tolist()))
    kind = "float32" if categories.dtype == np.float32 else kind_of(seen)
    missing_value = None if any(value is None for value in seen) else math.nan
    needs_objects = categories.dtype.kind == "O" and (kind != "text" or missing_value is None)
    return Column(kind, seen, needs_objects=needs_objects, missing_value=missing_value)


def _imputed(imputer: Any, index: int, later: Column) -> Column:
    fill = _plain(imputer.statistics_[index])
    is_constant = imputer.strategy == "constant"  # Its text may have filled a column of numbers.
    if imputer.statistics_.dtype.kind != "O":
        later = NUMBER if later.kind == "any" else later
    elif later.kind == "any" and not is_constant and not is_missing(fill):
        later = Column(kind_of([fill]))
    missing_value = None if imputer.missing_values is None else math.nan
    return replace(
        later,
        missing_value=missing_value,
        needs_objects=missing_value is None,
        is_category=False,
        categories=None,
    )
