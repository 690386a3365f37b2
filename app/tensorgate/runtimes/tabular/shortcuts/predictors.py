"""Short cuts for the scores of forests, boosted trees and linear models.

Most stand in for an inner method, from whose result the library itself makes labels and
probabilities. Sums are taken in the library's order.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensorgate.runtimes.tabular.shortcuts.data import Reader, Shortcut, is_plain_csr
from tensorgate.tensors.datatypes import Array

_MOST_DENSE_COLUMNS = 4096
_MOST_VALUES = 1 << 20
_MOST_WALKS = 20_000
"""Rows times trees. With more, the library's compiled walk makes up for its fixed cost."""


def linear(step: Any) -> Shortcut:
    reader, weights = Reader(step), step.coef_.T
    takes_sparse = not hasattr(step, "feature_names_in_")

    def scores(data: Any) -> Any:
        is_sparse = takes_sparse and is_plain_csr(data, step.n_features_in_)
        matrix = data if is_sparse else reader.numbers(data, allows_nan=False)
        if matrix is None or type(weights) is not np.ndarray:
            return None
        return matrix @ weights + step.intercept_

    return scores


def linear_classifier(step: Any) -> Shortcut:
    scores = linear(step)
    return lambda data: x[:, 0] if (x := scores(data)) is not None and x.shape[1:] == (1,) else x


def forest(step: Any) -> Shortcut | None:
    """Calls each tree's compiled code, with no job and no validation for each."""
    if step.n_outputs_ > 1:
        return None
    reader, width = Reader(step), step.n_features_in_
    trees = [member.tree_.predict for member in step.estimators_]
    allows_nan = step.estimators_[0]._support_missing_values(np.zeros((1, width)))
    classes = getattr(step, "n_classes_", 0)

    def mean(data: Any) -> Any:
        matrix = reader.numbers(_dense_if_narrow(data, step), allows_nan)
        if matrix is None or len(matrix) * len(trees) * classes > _MOST_VALUES:
            return None
        rows = matrix.astype(np.float32, order="C")
        total = np.array([predict(rows) for predict in trees]).cumsum(axis=0)[-1]
        return (total if classes else total[:, 0]) / len(trees)

    return mean


def gradient_boosting(step: Any) -> Shortcut | None:
    from sklearn.ensemble._gradient_boosting import predict_stages

    if step.init not in (None, "zero"):  # Only these start every row from the same score.
        return None
    reader = Reader(step)
    start = step._raw_predict_init(np.zeros((1, step.n_features_in_), np.float32))

    def raw_scores(data: Any) -> Any:
        if (matrix := reader.numbers(_dense_if_narrow(data, step), allows_nan=False)) is None:
            return None
        rows, scores = matrix.astype(np.float32, order="C"), start.repeat(len(matrix), axis=0)
        predict_stages(step.estimators_, rows, step.learning_rate, scores)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    return raw_scores


def _dense_if_narrow(data: Any, step: Any) -> Any:
    width = step.n_features_in_
    return data.toarray() if width <= _MOST_DENSE_COLUMNS and is_plain_csr(data, width) else data


def histogram_boosting(step: Any) -> Shortcut | None:
    """Walks all the trees at once, a level at a time. The library pays for a call to each."""
    if step.is_categorical_ is not None:
        return None
    trees = [tree.nodes for iteration in step._predictors for tree in iteration]
    sizes = list(map(len, trees))
    roots = np.cumsum([0, *sizes[:-1]])

    def joined(field: str) -> Array:
        return np.concatenate([tree[field] for tree in trees])

    is_leaf, values = joined("is_leaf") == 1, joined("value")
    features, thresholds = joined("feature_idx").astype(np.intp), joined("num_threshold")
    nan_goes_right = joined("missing_go_to_left") == 0
    children = np.column_stack([joined("left"), joined("right")]) + np.repeat(roots, sizes)[:, None]
    children[is_leaf] = np.flatnonzero(is_leaf)[:, None]  # A walk that has ended stays there.
    depth, reader = int(joined("depth").max()), Reader(step)

    def raw_scores(data: Any) -> Any:
        matrix = reader.numbers(data)
        if matrix is None or len(matrix) * len(trees) > _MOST_WALKS:
            return None
        rows, cells, has_nan = len(matrix), matrix.ravel(), np.isnan(matrix).any()
        nodes = np.repeat(roots, rows)
        row_starts = np.tile(np.arange(rows) * matrix.shape[1], len(trees))
        for _ in range(depth):
            found = cells[features[nodes] + row_starts]
            goes_right = found > thresholds[nodes]
            if has_nan:
                goes_right |= np.isnan(found) & nan_goes_right[nodes]
            nodes = children.take(nodes + nodes + goes_right)
        leaves = values[nodes].reshape(-1, step.n_trees_per_iteration_, rows)
        leaves[0] += step._baseline_prediction.T
        return leaves.cumsum(axis=0)[-1].T.copy("F")

    return raw_scores


def xgboost_estimator(step: Any) -> dict[str, Shortcut]:
    """Goes straight to the booster, past the estimator's settings and its reading of a frame."""
    booster, trees = step.get_booster(), step._get_iteration_range(None)
    is_classifier = hasattr(step, "predict_proba")
    if not step._can_use_inplace_predict() or str(step.device).startswith(("cuda", "gpu")):
        return {}
    options = {"iteration_range": trees, "missing": step.missing, "validate_features": False}
    values = _on_numbers(step, lambda matrix: booster.inplace_predict(matrix, **options))
    if not is_classifier:
        return {"predict": values}
    if step.objective == "multi:softprob" and step.n_classes_ > 2:
        return {"predict": _then(values, lambda x: x.argmax(axis=1)), "predict_proba": values}
    if step.objective != "binary:logistic":
        return {}
    return {
        "predict": _then(values, lambda x: (x > 0.5).astype(int) if x.ndim == 1 else None),
        "predict_proba": _then(values, lambda x: np.array([1 - x, x]).T if x.ndim == 1 else None),
    }


def lightgbm_estimator(step: Any) -> dict[str, Shortcut]:
    """Goes straight to the booster, past the estimator's settings and its reading of a frame."""
    has_options = any(name.startswith(("pred", "is_pred")) for name in step.get_params())
    if has_options or callable(step.objective_) or step.booster_.pandas_categorical:
        return {}
    predict = partial(step.booster_.predict, num_threads=1)
    values = _on_floats(step, predict)
    if not hasattr(step, "predict_proba"):
        return {"predict": values}
    both = _then(values, lambda x: x if x.ndim > 1 else np.array([1 - x, x]).T)
    labels = _then(both, lambda x: step.classes_[x.argmax(axis=1)])
    found = {"predict": labels, "predict_proba": both}
    if hasattr(step, "decision_function"):
        found["decision_function"] = _on_floats(step, partial(predict, raw_score=True))
    return found


def _on_numbers(step: Any, predict: Callable[[Any], Array]) -> Shortcut:
    reader, width = Reader(step, takes_unnamed=True), step.n_features_in_

    def values(data: Any) -> Any:
        matrix = data if is_plain_csr(data, width) else reader.numbers(data)
        return None if matrix is None else predict(matrix)

    return values


def _on_floats(step: Any, predict: Callable[[Any], Array]) -> Shortcut:
    """LightGBM rounds a matrix of any other type to float32."""
    values = _on_numbers(step, predict)
    return lambda data: (
        None if type(data) is np.ndarray and data.dtype.kind != "f" else values(data)
    )


def _then(first: Shortcut, second: Shortcut) -> Shortcut:
    return lambda data: None if (result := first(data)) is None else second(result)
