"""Makes a copy of a fitted estimator in which each step takes its short cut, if it has one.

The copy shares the fitted arrays. The original stays as it is, to be compared with and to fall
back on.
"""

import contextlib
import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial, wraps
from typing import Any

import numpy as np
import scipy.sparse
import sklearn

from tensorgate.runtimes.tabular.inputs import LazyFrame
from tensorgate.runtimes.tabular.shortcuts import predictors, transformers
from tensorgate.runtimes.tabular.shortcuts.data import Reader, Shortcut

_INNER_ESTIMATORS = (
    *("steps", "transformers_", "transformer_list", "best_estimator_", "calibrated_classifiers_"),
    *("estimator", "estimator_", "estimators_", "final_estimator_", "regressor_"),
)
_PREDICTING = ("predict", "predict_proba", "decision_function")
_LAZY_METHODS = "_takes_lazy_frames"
"""The attribute of a copied step that names the methods which need no real DataFrame."""

_BOOSTERS = {
    **dict.fromkeys(("XGBClassifier", "XGBRegressor"), predictors.xgboost_estimator),
    **dict.fromkeys(("LGBMClassifier", "LGBMRegressor"), predictors.lightgbm_estimator),
}


class QuickEstimator:
    """A fitted estimator with short cuts."""

    def __init__(self, estimator: Any) -> None:
        self.taken: Counter[str] = Counter()
        """How many calls each short cut has answered, by its step's class."""

        self._estimator = self._copy(estimator)
        self.saves_time = bool(self.taken) or _is(estimator, "Pipeline")

    def results(self, data: Any, methods: Sequence[str]) -> Iterator[Any]:
        """The steps before a pipeline's last run once for all the methods."""
        last = self._estimator
        while _is(last, "Pipeline", "GridSearchCV", "RandomizedSearchCV"):
            if _is(last, "Pipeline"):
                data, last = _through(last.steps[:-1], data), last.steps[-1][1]
            else:
                last = last.best_estimator_
        for method in methods:  # The library's own methods may write to their data.
            is_shared = len(methods) > 1 and type(data) is not LazyFrame
            yield _call(last, method, copy.deepcopy(data) if is_shared else data)

    def _copy(self, part: Any) -> Any:
        if type(part) in (list, tuple):
            return type(part)(map(self._copy, part))
        library = type(part).__module__.partition(".")[0]
        if library not in ("sklearn", "xgboost", "lightgbm") or not hasattr(part, "__dict__"):
            return part  # The user's own classes, subclasses too, are left alone.
        twin = object.__new__(type(part))
        vars(twin).update(vars(part))
        if not type(part).__module__.endswith("._forest"):
            inner = [name for name in _INNER_ESTIMATORS if name in vars(part)]
            vars(twin).update({name: self._copy(vars(part)[name]) for name in inner})
        # It is an unfitted template, or another release keeps other attributes.
        with contextlib.suppress(Exception):
            for method, shortcut in _shortcuts_of(twin).items():
                vars(twin)[method] = self._with_fallback(shortcut, part, method)
                # Each of a scikit-learn predictor's methods hands its data to the same inner one.
                is_inner = library == "sklearn" and method != "transform"
                is_inner &= not _is(part, "RidgeClassifier", "RidgeClassifierCV")  # Theirs read it.
                lazy = vars(twin).setdefault(_LAZY_METHODS, set())
                lazy.update(_PREDICTING if is_inner else [method])
        return twin

    def _with_fallback(self, shortcut: Shortcut, step: Any, method: str) -> Callable[..., Any]:
        own, name = getattr(step, method), type(step).__name__
        self.taken[name] = 0

        @wraps(own)
        def call(data: Any, *arguments: Any, **options: Any) -> Any:
            if arguments or options or (result := shortcut(data)) is None:
                return own(_for_the_library(data), *arguments, **options)
            self.taken[name] += 1
            return result

        return call


def _is(step: Any, *names: str) -> bool:
    return type(step).__name__ in names and type(step).__module__.startswith("sklearn.")


def _for_the_library(data: Any) -> Any:
    return data.frame() if type(data) is LazyFrame else data


def _call(step: Any, method: str, data: Any) -> Any:
    takes_lazy = method in getattr(step, "__dict__", {}).get(_LAZY_METHODS, ())
    return getattr(step, method)(data if takes_lazy else _for_the_library(data))


def _through(steps: Sequence[tuple[str, Any]], data: Any) -> Any:
    for _, step in steps:
        if not (step is None or isinstance(step, str)):
            data = _call(step, "transform", data)
    return data


def _pipeline(step: Any) -> Shortcut:
    return partial(_through, step.steps)


def _column_transformer(step: Any) -> Shortcut | None:
    reader, parts = Reader(step), []
    for name, inner, columns in step.transformers_:
        indices = step._transformer_to_input_indices[name]
        if len(set(indices)) < len(indices):
            return None
        if inner != "drop" and len(indices):
            is_one = isinstance(columns, str | int | np.integer)
            parts.append((inner, indices[0] if is_one else list(indices)))

    def transform(data: Any) -> Any:
        if not reader.fits(data):
            return None
        blocks = [_block(inner, data, indices) for inner, indices in parts]
        if step.sparse_output_:
            return _joined_sparse(step, blocks)
        return np.hstack([x.toarray() if scipy.sparse.issparse(x) else x for x in blocks])

    return transform if parts and not step.transformer_weights else None


def _block(step: Any, data: Any, indices: int | list[int]) -> Any:
    """What one of a ColumnTransformer's steps makes of its columns."""
    chosen = data.take(indices) if type(data) is LazyFrame else data[:, indices]
    passes = _is(step, "FunctionTransformer") and step.func is None and not step.validate
    if passes and type(chosen) is LazyFrame:
        columns = list(chosen.series.values())
        if all(type(x) is np.ndarray and x.dtype.kind in "iuf" for x in columns):
            return np.array(columns).T
    block = _call(step, "transform", chosen)
    if np.ndim(block) != 2:
        raise ValueError("a step's output is not a matrix")  # The library's own run words it.
    return block


def _joined_sparse(step: Any, blocks: list[Any]) -> Any:
    kinds = {type(block) for block in blocks} - {np.ndarray}
    csr = kinds.pop() if len(kinds) == 1 else None
    is_csr = csr in (scipy.sparse.csr_matrix, scipy.sparse.csr_array)
    if csr and is_csr and all(x.dtype.kind in "if" and x.shape[1] for x in blocks):
        return scipy.sparse.hstack([x if type(x) is csr else csr(x) for x in blocks], "csr")
    return step._hstack(blocks, n_samples=blocks[0].shape[0])


# By the class that defines the method, so that a class which overrides it gets no short cut.
_MAKERS: dict[str, Callable[[Any], Shortcut | None]] = {
    "Pipeline.transform": _pipeline,
    "ColumnTransformer.transform": _column_transformer,
    "SimpleImputer.transform": transformers.simple_imputer,
    "StandardScaler.transform": transformers.standard_scaler,
    "RobustScaler.transform": transformers.robust_scaler,
    "MinMaxScaler.transform": transformers.min_max_scaler,
    "OneHotEncoder.transform": transformers.one_hot_encoder,
    "OrdinalEncoder.transform": transformers.ordinal_encoder,
    "ForestClassifier.predict_proba": predictors.forest,
    "ForestRegressor.predict": predictors.forest,
    "GradientBoostingClassifier.decision_function": predictors.gradient_boosting,
    "GradientBoostingRegressor.predict": predictors.gradient_boosting,
    "BaseHistGradientBoosting._raw_predict": predictors.histogram_boosting,
    "LinearClassifierMixin.decision_function": predictors.linear_classifier,
    "LinearModel._decision_function": predictors.linear,
}
_METHODS = {name.partition(".")[2] for name in _MAKERS}


def _shortcuts_of(step: Any) -> dict[str, Shortcut]:
    if any(callable(vars(step).get(name)) for name in _METHODS):  # The user replaced a method.
        return {}
    if booster := _BOOSTERS.get(type(step).__name__):
        return booster(step)
    output = getattr(step, "_sklearn_output_config", {})
    gives_arrays = output.get("transform", sklearn.get_config()["transform_output"]) == "default"
    for method in _METHODS - (set() if gives_arrays else {"transform"}):
        make = _MAKERS.get(getattr(getattr(step, method, None), "__qualname__", ""))
        if make and (shortcut := make(step)):
            return {method: shortcut}
    return {}
