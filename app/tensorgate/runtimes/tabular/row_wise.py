"""Tells whether a fitted estimator is known to answer each row without regard to the others.

Everything that the estimator holds is looked at, however deep. Classes go by name, as importing
all their modules would take a second. One that is not listed here is not known to be safe.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from tensorgate.util.text import quote

# Some releases of scikit-learn give their compiled losses the module name _loss.
_ROW_WISE_LIBRARIES = ("xgboost", "lightgbm", "catboost", "_catboost", "_loss")
_DATA_LIBRARIES = ("builtins", "collections", "ctypes", "datetime", "numpy", "pandas", "scipy")
_PLAIN = {type(None), bool, int, float, str, bytes, np.int32, np.int64, np.float64, np.str_}

# Each estimator that these modules of scikit-learn define is row-wise, but for the options below.
_ROW_WISE_MODULES = {
    *("calibration", "compose", "cross_decomposition", "discriminant_analysis", "dummy"),
    *("ensemble", "feature_selection", "frozen", "gaussian_process", "isotonic"),
    *("kernel_approximation", "kernel_ridge", "linear_model", "mixture", "model_selection"),
    *("multiclass", "multioutput", "naive_bayes", "neural_network", "pipeline", "preprocessing"),
    *("random_projection", "svm", "tree"),
}
# Others of their modules solve for all rows at once (NMF), or break ties by rounding (KNNImputer).
_ROW_WISE_CLASSES = {
    *("SimpleImputer", "MissingIndicator", "SelfTrainingClassifier"),
    *("CountVectorizer", "HashingVectorizer", "TfidfTransformer", "TfidfVectorizer"),
    *("DictVectorizer", "FeatureHasher"),
    *("PCA", "IncrementalPCA", "KernelPCA", "TruncatedSVD", "FactorAnalysis", "FastICA"),
    *("KMeans", "MiniBatchKMeans", "BisectingKMeans", "FeatureAgglomeration", "EllipticEnvelope"),
    *("KNeighborsClassifier", "KNeighborsRegressor", "LocalOutlierFactor", "NearestCentroid"),
    "NeighborhoodComponentsAnalysis",
}
_ONLY_FOR_FITTING = {
    *("cv", "cv_results_", "best_params_", "param_grid", "param_distributions", "refit"),
    *("scoring", "scorer_", "score_func", "callbacks", "eval_metric"),
    *("transformers", "_columns"),  # A ColumnTransformer predicts with its `transformers_`.
}


def merging_risk(estimator: Any) -> str:
    """Why a row's answer may depend on the other rows of its call. Empty if it cannot."""
    pending, visited = [estimator], {}
    while pending:
        part = pending.pop()
        if id(part) not in visited:
            visited[id(part)] = part  # Held, so that no other object gets its id.
            if risk := _own_risk(part):
                return risk
            pending.extend(x for x in _held_by(part) if type(x) not in _PLAIN)
    return ""


def _module_of(part: Any) -> list[str]:
    named = part if hasattr(part, "__qualname__") else type(part)
    return str(getattr(named, "__module__", "")).split(".")


def _own_risk(part: Any) -> str:
    if isinstance(part, np.ufunc | partial):
        return ""
    name = quote(getattr(part, "__qualname__", type(part).__name__))
    library, module, *_ = *_module_of(part), ""
    if library in _ROW_WISE_LIBRARIES:
        return ""
    if library != "sklearn":
        is_function = hasattr(part, "__qualname__") and not isinstance(part, type)
        is_data = library in _DATA_LIBRARIES and not is_function
        return "" if is_data else f"it holds {name}, whose code may look at several rows"
    if isinstance(part, type) or not hasattr(part, "get_params"):
        return ""
    kind = type(part).__name__
    if module not in _ROW_WISE_MODULES and kind not in _ROW_WISE_CLASSES:
        return f"its step {name} is not known to treat each row by itself"
    if kind == "DummyClassifier" and part.strategy in ("stratified", "uniform"):
        return f"its step {name} draws random numbers"
    if getattr(part, "_fit_method", "") == "brute":
        return f"its step {name} may choose among equally near neighbours by rounding"
    if kind == "FunctionTransformer" and not _is_element_wise(part.func):
        function = quote(getattr(part.func, "__qualname__", type(part.func).__name__))
        return f"its step {name} calls {function}, whose code may look at several rows"
    return ""


def _is_element_wise(function: Any) -> bool:
    if isinstance(function, partial):  # As in HistGradientBoosting's own first step.
        return _module_of(function.func)[0] == "sklearn" and function.func.__name__ == "check_array"
    return function is None or (isinstance(function, np.ufunc) and function.signature is None)


def _held_by(part: Any) -> Iterable[Any]:
    if isinstance(part, dict):
        return part.values()
    if isinstance(part, list | tuple | set | frozenset):
        return part
    if isinstance(part, np.ndarray):
        return part.flat if part.dtype == object else ()
    if isinstance(part, partial):
        return part.func, part.args, part.keywords
    if hasattr(part, "__self__"):  # A bound method.
        return [part.__self__]
    if isinstance(part, type) or _module_of(part)[0] in _DATA_LIBRARIES:
        return ()
    return [x for name, x in getattr(part, "__dict__", {}).items() if name not in _ONLY_FOR_FITTING]
