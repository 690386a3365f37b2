"""Serves a fitted scikit-learn estimator or pipeline, or anything that acts as one."""

import logging
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import chain
from typing import Any

import joblib
import numpy as np
import scipy.sparse
import sklearn
import threadpoolctl
from sklearn.exceptions import NotFittedError

from tensorgate.contract import Request, Tensors
from tensorgate.errors import ConfigError, InvalidInput, LoadFailure
from tensorgate.runtimes.base import ModelSource
from tensorgate.runtimes.faults import cause_of
from tensorgate.runtimes.python.imports import ModelPackage
from tensorgate.runtimes.tabular import probes, sklearn_files
from tensorgate.runtimes.tabular.base import NotATensor, SetThreads, TabularRuntime
from tensorgate.runtimes.tabular.columns import ANY, Column, read_declared
from tensorgate.runtimes.tabular.inputs import FLOAT32_MATRIX, MATRIX, Inputs
from tensorgate.runtimes.tabular.object_inputs import ObjectInputs, dicts
from tensorgate.runtimes.tabular.releases import OLDEST, check_release
from tensorgate.runtimes.tabular.row_wise import merging_risk
from tensorgate.runtimes.tabular.shortcuts.estimator import QuickEstimator
from tensorgate.runtimes.tabular.sklearn_columns import (
    booster_library,
    class_names,
    columns_of,
    dict_reader,
    parts_of,
    steps_of,
    takes_text,
    text_column,
    width_of,
)
from tensorgate.tensors.datatypes import Array
from tensorgate.util.text import listing

log = logging.getLogger("tensorgate")

_METHODS = ("predict", "predict_proba", "decision_function", "transform")
_COLUMN_PREFIXES = {"xgboost": "f", "lightgbm": "Column_", "catboost": ""}
_TEXT_INPUT = "text"
_MAX_DENSE_ELEMENTS = 1 << 25
_MOST_SHORTCUT_ROWS = 256


class _SklearnRuntime(TabularRuntime):
    platform = "sklearn"

    shortcuts: QuickEstimator | None = None
    """None if the model has none, or if they did not answer as the library does."""

    _needs_float32 = _is_bare_booster = False

    def __init__(self, source: ModelSource) -> None:
        # The file may name classes and functions of modules that lie beside it.
        self._package = ModelPackage(source.file.parent)
        self._package.activate()
        try:
            super().__init__(source)
        except BaseException as error:
            self._package.close()
            if isinstance(error, AttributeError) and not isinstance(error, NotFittedError):
                raise LoadFailure(
                    f"{source.file}: {cause_of(error)}; was it saved by another version of "
                    f"scikit-learn? This is {sklearn.__version__}"
                ) from None
            raise

    @abstractmethod
    def _read(self, source: ModelSource) -> Any: ...

    def _load(self, source: ModelSource) -> None:
        self._estimator = estimator = self._read(source)
        parts = list(parts_of(estimator))
        for library in OLDEST:
            if any(class_names(part, library) for part in parts):
                check_release(library, source.file)
        self._merging_risk = merging_risk(estimator)
        library = booster_library(estimator)
        if library == "catboost" or "Booster" in class_names(estimator, library):
            module = import_module(f"{__package__}.{library}")
            self._use(module.predictor_of(estimator, source))
            self._is_bare_booster = True
            return
        steps = list(steps_of(estimator))
        _check_servable(estimator, steps, source)
        declared = read_declared(source.config.parameters)
        if (reader := dict_reader(estimator)) is not None:
            _check_takes_objects(reader, declared, source)
            self._inputs, self._build = ObjectInputs(reader), dicts
        else:
            self._learn_inputs(steps[0], declared)
        self._methods = {x: partial(self._call, x) for x in _METHODS if hasattr(estimator, x)}
        self._classes = _classes(estimator)
        self._is_regressor = "RegressorMixin" in class_names(steps[-1])
        float_types = _needed_float_types(steps[-1], parts)
        self._needs_float32 = "f" in float_types
        if any(str(getattr(part, "device", "")).startswith(("cuda", "gpu")) for part in parts):
            self._device = ""  # The estimator's own parameter decides.
        self._limit_threads(steps, source)
        if reader is None and not float_types and not self._refuses_float32():
            self._inputs.table = replace(self._inputs.table, keeps_float32=True)

    def _refuses_float32(self) -> bool:
        """As any step may, if it was fitted on float64. The first rows that it takes show it."""

        def call(tensors: Tensors) -> Tensors:
            tensors = self._inputs.rounded(tensors)
            return {name: method(self._features(tensors)) for name, method in self._methods.items()}

        with probes.without_warnings():
            for wide in chain([self._inputs.sample()], self._inputs.probe_rows()):
                if probes.attempt(call, _as_float32(wide)):
                    return False
                if probes.attempt(call, wide):
                    return True
        return False

    def _limit_threads(self, steps: list[Any], source: ModelSource) -> None:
        openmp = threadpoolctl.ThreadpoolController().select(user_api="openmp")
        openmp.limit(limits=source.threads)  # It holds for this thread.
        # The user's own code may need its threads for one row, and inline models share a thread.
        if not self._merging_risk and source.config.execution != "inline":
            self._thread_setters.append(lambda count: openmp.limit(limits=count))
        for step in filter(booster_library, steps):
            self._thread_setters.append(set_threads := _thread_setter(step, source))
            set_threads(source.threads)

    def _learn_inputs(self, first: Any, declared: dict[str, Column]) -> None:
        estimator = self._estimator
        names = list(map(str, _fitted(estimator, first, "feature_names_in_", ())))
        width = len(names) or _fitted(estimator, first, "n_features_in_", -1)
        library = booster_library(first)
        if library == "catboost":
            from tensorgate.runtimes.tabular import catboost

            names = first.feature_names_ if catboost.has_names(first) else []
            width = width_of(first)
        elif library == "lightgbm":
            from tensorgate.runtimes.tabular import lightgbm

            names = first.booster_.feature_name() if lightgbm.has_names(first.booster_) else []
            declared = lightgbm.underscored(declared)
        in_matrix = found = columns_of(estimator, width, declared) if width > 0 else []
        if class_names(first, "xgboost") and any(column.categories for column in found):
            self._build, names = Inputs.matrix, names or _numbered(width)
        elif names:
            self._build = Inputs.frame
        elif any(column.kind in ("text", "label") for column in found):
            self._build, names = _objects, _numbered(width)
        elif width > 0:
            self._build, found = Inputs.matrix, []
        elif declared and declared != FLOAT32_MATRIX:
            self._build, names, found = Inputs.frame, list(declared), [ANY] * len(declared)
        elif takes_text(estimator):
            self._build, names, found = _texts, [_TEXT_INPUT], [text_column(estimator)]
        else:
            _check_needs_no_frame(estimator, first, self._source)
            self._build = Inputs.matrix
        columns = dict(zip(names, found, strict=True))
        prefix = _COLUMN_PREFIXES.get(library)
        self._inputs = Inputs(columns, declared, width, library == "lightgbm", prefix, in_matrix)

    def _features(self, tensors: Tensors, is_lazy: bool = False) -> Any:
        tensors = _as_float32(tensors) if self._needs_float32 else tensors
        if is_lazy and self._build is Inputs.frame:
            return self._inputs.lazy_frame(tensors)
        features: Any = self._build(self._inputs, tensors)
        # A step may write to its input, which the next method still needs.
        return np.array(features) if features is tensors.get(MATRIX) else features

    def _is_refusal(self, error: Exception) -> bool:
        if isinstance(error, NotFittedError):
            return False
        # The user's own steps raise these when they get a string in place of a number.
        is_mistyped = isinstance(error, TypeError | AttributeError) and not self._inputs.are_known
        return is_mistyped or isinstance(error, ValueError | OverflowError)

    def _call(self, method: str, features: Any) -> Array:
        # An n_jobs that suited training would start threads or processes for every request.
        with joblib.parallel_config("sequential"):
            return self._as_array(getattr(self._estimator, method)(features), method)

    def _as_array(self, returned: Any, method: str) -> Array:
        result = _dense(returned, method)
        # Whether other results are whole numbers may depend on the request.
        keeps_type = method == "predict" and not self._is_regressor
        return result if keeps_type or result.dtype.kind not in "biu" else result.astype(float)

    def _add_shortcuts(self) -> None:
        if self._is_bare_booster or not (estimator := QuickEstimator(self._estimator)).saves_time:
            return
        self.shortcuts, names = estimator, tuple(self._outputs)
        quick = partial(self._answer_quickly, estimator, names=names)
        library = partial(super()._answer, names=names)
        with probes.without_warnings():
            if not probes.agree(self._inputs.probe_rows(), quick, library):
                self._drop_shortcuts("they could not be confirmed on made-up rows")

    def _drop_shortcuts(self, reason: str) -> None:
        if not self._source.instance:
            log.info("model %r takes no short cuts, as %s", self._source.name, reason)
        self.shortcuts = None

    def _answer(self, tensors: Tensors, names: Sequence[str]) -> Tensors:
        if not self.shortcuts or len(next(iter(tensors.values()))) > _MOST_SHORTCUT_ROWS:
            return super()._answer(tensors, names)
        try:
            return self._answer_quickly(self.shortcuts, tensors, names)
        except Exception as error:
            cause = type(error).__name__
        outputs = super()._answer(tensors, names)  # Only the library's own run refuses a request.
        self._drop_shortcuts(f"they raised {cause} for a request that the library answers")
        return outputs

    def _answer_quickly(
        self, estimator: QuickEstimator, tensors: Tensors, names: Sequence[str]
    ) -> Tensors:
        with joblib.parallel_config("sequential"):
            features = self._features(self._inputs.rounded(tensors), is_lazy=True)
            results = estimator.results(features, names)
            arrays = map(self._as_array, results, names)
            return dict(zip(names, map(self._conform, names, arrays), strict=True))

    def run(self, request: Request) -> Tensors:
        self._package.activate()
        return super().run(request)

    async def close(self) -> None:
        self._package.close()


class JoblibRuntime(_SklearnRuntime):
    """An estimator in a joblib or pickle file."""

    def _read(self, source: ModelSource) -> Any:
        return sklearn_files.read_joblib(source)


class SkopsRuntime(_SklearnRuntime):
    """An estimator in a skops file."""

    parameter_names = ("columns", "trusted_types")

    def _read(self, source: ModelSource) -> Any:
        return sklearn_files.read_skops(source)


def _check_servable(estimator: Any, steps: list[Any], source: ModelSource) -> None:
    if not steps or not any(hasattr(estimator, method) for method in _METHODS):
        raise LoadFailure(
            f"{source.file} holds a {type(estimator).__name__}, which has none of the methods "
            f"{listing(_METHODS)}; save one estimator or Pipeline by itself, or load the file "
            "from a model.py"
        )


def _check_takes_objects(reader: Any, declared: dict[str, Column], source: ModelSource) -> None:
    name = type(reader).__name__
    if declared:
        raise ConfigError(f"parameters.columns has no effect, as a {name} takes any keys")
    has_text_keys = all(isinstance(key, str) for key in getattr(reader, "vocabulary_", ()))
    if getattr(reader, "input_type", "dict") != "dict" or not has_text_keys:
        raise LoadFailure(
            f"{source.file} holds a {name} whose rows are not dicts with strings as keys; "
            "load it from a model.py"
        )


def _thread_setter(booster: Any, source: ModelSource) -> SetThreads:
    library = booster_library(booster)
    if library == "catboost":
        from tensorgate.runtimes.tabular import catboost

        return catboost.adapt(booster, source)

    def set_threads(count: int) -> None:
        # Not set_params: it reads every parameter, and an older release's pickle lacks some.
        booster.n_jobs = count
        if library == "xgboost":
            booster.get_booster().set_param({"nthread": count})

    return set_threads


def _check_needs_no_frame(estimator: Any, first: Any, source: ModelSource) -> None:
    if any(hasattr(step, "feature_names_in_") for step in steps_of(estimator)):
        raise LoadFailure(
            f"{source.file} was fitted on a DataFrame, but its first step, {type(first).__name__}, "
            "has no feature_names_in_; list all the columns in order in model.toml, under "
            '[parameters.columns], as in age = "number", city = "text" or joined = "datetime", '
            "each on its own line"
        )


def _needed_float_types(last: Any, parts: list[Any]) -> set[str]:
    """KMeans.predict and NMF take only the float type that they were fitted on."""
    fitted = [getattr(x, "components_", None) for x in parts if "_BaseNMF" in class_names(x)]
    centres = getattr(last, "cluster_centers_", None)
    # Other clusterers take either type, but centres of float32 show what they were fitted on.
    if "_BaseKMeans" in class_names(last) or getattr(centres, "dtype", None) == np.float32:
        fitted.append(centres)
    return {array.dtype.char for array in fitted if isinstance(array, np.ndarray)}


def _as_float32(tensors: Tensors) -> Tensors:
    with np.errstate(over="ignore"):
        return {name: x.astype("f") if x.dtype == "d" else x for name, x in tensors.items()}


def _fitted(estimator: Any, first: Any, attribute: str, default: Any) -> Any:
    return getattr(estimator, attribute, getattr(first, attribute, default))


def _classes(estimator: Any) -> list[Any]:
    classes = getattr(estimator, "classes_", ())
    return [np.array(np.asarray(x).tolist()).tolist() for x in classes]


def _numbered(width: int) -> list[str]:
    return [f"x{index}" for index in range(width)]


def _objects(inputs: Inputs, tensors: Tensors) -> Any:
    return inputs.frame(tensors).to_numpy(object)


def _texts(inputs: Inputs, tensors: Tensors) -> Any:
    return inputs.frame(tensors)[_TEXT_INPUT]


def _dense(result: Any, method: str) -> Array:
    if scipy.sparse.issparse(result):
        rows, width = result.shape
        if rows * width > _MAX_DENSE_ELEMENTS:
            raise InvalidInput(
                f"{method} gives {width} values for each row, and a reply holds "
                f"{_MAX_DENSE_ELEMENTS}; send at most {_MAX_DENSE_ELEMENTS // width} rows"
            )
        result = result.toarray()
    elif isinstance(result, list) and result and np.ndim(result[0]) == 2:  # One for each target.
        if len({part.shape for part in result}) > 1:
            raise NotATensor("a different number of classes for each target")
        result = np.stack(result, axis=1)
    array = np.asarray(result)
    if array.dtype.kind == "O" and not any(isinstance(x, str | bytes) for x in array.flat):
        array = np.array(array.tolist())
    return array
