"""Four tabular models, fitted on seeded data and saved in files that every server can load."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

LIBRARIES = ("scikit-learn", "xgboost-cpu", "lightgbm", "pandas")
_FITTED_ROWS, _KEPT_ROWS = 10_000, 64
_CATEGORIES = {"plan": 3, "channel": 5, "device": 8, "region": 20}


@dataclass(frozen=True)
class Fitted:
    """A saved model, and rows that it was not fitted on."""

    library: str
    file: Path
    predict: Callable[[Any], np.ndarray]
    rows: Any
    """A matrix or a DataFrame."""

    def inputs(self, index: int) -> dict[str, np.ndarray]:
        """The tensors of a request for one row."""
        row = self.rows[index : index + 1]
        if isinstance(row, np.ndarray):
            return {"features": row}
        return {column: row[column].to_numpy() for column in row}


def _data(columns: int) -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import make_classification

    return make_classification(
        _FITTED_ROWS + _KEPT_ROWS, columns, n_informative=columns // 2, flip_y=0.05, random_state=0
    )


def _pipeline(folder: Path) -> Fitted:
    import joblib
    import pandas as pd
    from sklearn.compose import make_column_transformer
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    x, y = _data(10)
    numbers = ["age", "income", "balance", "tenure", "visits", "spend"]
    table = pd.DataFrame(x, columns=[*numbers, *_CATEGORIES])
    for column, count in _CATEGORIES.items():
        names = [f"{column}-{number}" for number in range(count)]
        table[column] = pd.qcut(table[column], count, labels=names).astype(str)
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(strategy="median"), StandardScaler()), numbers),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), list(_CATEGORIES)),
    )
    model = make_pipeline(columns, HistGradientBoostingClassifier(random_state=0))
    model.fit(table[:_FITTED_ROWS], y[:_FITTED_ROWS])
    joblib.dump(model, file := folder / "model.joblib")
    return Fitted("sklearn", file, model.predict, table[_FITTED_ROWS:])


def _forest(folder: Path) -> Fitted:
    import joblib
    from sklearn.ensemble import RandomForestClassifier

    x, y = _data(20)
    model = RandomForestClassifier(100, random_state=0).fit(x[:_FITTED_ROWS], y[:_FITTED_ROWS])
    joblib.dump(model, file := folder / "model.joblib")
    return Fitted("sklearn", file, model.predict, x[_FITTED_ROWS:])


def _xgboost(folder: Path) -> Fitted:
    from xgboost import XGBClassifier

    x, y = _data(20)
    model = XGBClassifier(n_estimators=200, random_state=0).fit(x[:_FITTED_ROWS], y[:_FITTED_ROWS])
    model.save_model(file := folder / "model.ubj")
    return Fitted("xgboost", file, model.predict, x[_FITTED_ROWS:])


def _lightgbm(folder: Path) -> Fitted:
    import lightgbm

    x, y = _data(20)
    settings = {"objective": "binary", "seed": 0, "verbosity": -1}
    model = lightgbm.train(settings, lightgbm.Dataset(x[:_FITTED_ROWS], y[:_FITTED_ROWS]), 200)
    model.save_model(file := folder / "model.txt")
    return Fitted("lightgbm", file, model.predict, x[_FITTED_ROWS:])


FITTERS = {"pipeline": _pipeline, "forest": _forest, "xgboost": _xgboost, "lightgbm": _lightgbm}
"""Each saves its model in the folder that it is given."""
