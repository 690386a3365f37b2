"""Reads an estimator from a joblib or skops file, as far as the operator's trust goes."""

from typing import Any

import joblib

from tensorgate.errors import ConfigError, LoadFailure
from tensorgate.runtimes.base import ModelSource
from tensorgate.runtimes.python.imports import running_package

# Parts of ordinary estimators that skops leaves to its user. None runs code from the file, though
# a forged tree can crash the process, as a forged file of any native format can.
_TRUSTED = {
    "functools.partial",
    "numpy.dtype",
    "sklearn.calibration._CalibratedClassifier",
    "sklearn.calibration._SigmoidCalibration",
    "sklearn.compose._column_transformer.make_column_selector",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.feature_selection._mutual_info.mutual_info_classif",
    "sklearn.feature_selection._mutual_info.mutual_info_regression",
    "sklearn.feature_selection._univariate_selection.chi2",
    "sklearn.feature_selection._univariate_selection.f_classif",
    "sklearn.feature_selection._univariate_selection.f_regression",
    "sklearn.feature_selection._univariate_selection.r_regression",
    "sklearn.metrics._dist_metrics.EuclideanDistance64",
    "sklearn.metrics._dist_metrics.ManhattanDistance64",
    "sklearn.metrics._scorer._PassthroughScorer",
    "sklearn.model_selection._split.KFold",
    "sklearn.model_selection._split.StratifiedKFold",
    "sklearn.neighbors._ball_tree.BallTree",
    "sklearn.neighbors._kd_tree.KDTree",
    "sklearn.neural_network._stochastic_optimizers.AdamOptimizer",
    "sklearn.neural_network._stochastic_optimizers.SGDOptimizer",
    "sklearn.tree._tree.Tree",
    "sklearn.utils._bunch.Bunch",
    "sklearn.utils.validation.check_array",
}


def read_joblib(source: ModelSource) -> Any:
    if source.refuses_pickles:
        raise LoadFailure(
            f"{source.file} is a pickle, which runs code as it loads, and refuse_pickles is set; "
            'replace it with what skops.io.dump(model, "model.skops") writes, or for XGBoost, '
            "LightGBM and CatBoost with what their save_model() writes"
        )
    try:
        return joblib.load(source.file)
    except (AttributeError, ModuleNotFoundError) as error:
        raise LoadFailure(
            f"{source.file} refers to code that is not here ({error}). Install its package in the "
            "version that saved it, or put your own module beside the file; code in the saving "
            "script (__main__) must move to a module first"
        ) from None


def read_skops(source: ModelSource) -> Any:
    import skops.io  # It imports every estimator, which a joblib model need not wait for.

    listed = source.config.parameters.get("trusted_types", [])
    if not isinstance(listed, list) or not all(isinstance(name, str) for name in listed):
        raise ConfigError("parameters.trusted_types must be a list of strings")
    needed = skops.io.get_untrusted_types(file=source.file)
    beyond = sorted(set(needed) - _TRUSTED)
    if beyond and source.refuses_pickles:
        raise LoadFailure(
            f"{source.file} holds the types {beyond}, which may run code, and refuse_pickles is set"
        )
    if not set(beyond) <= set(listed):
        raise LoadFailure(
            f"{source.file} holds types that skops does not trust. If you do, write in model.toml, "
            f"under [parameters]: trusted_types = {beyond}"
        )
    package = running_package()
    if hidden := [name for name in beyond if package and package.hides(name)]:
        raise LoadFailure(
            f"{source.file} holds {hidden[0]}, whose module is both beside it and installed, and "
            'skops would take the installed one; set execution = "process", or rename the module'
        )
    return skops.io.load(source.file, trusted=needed)
