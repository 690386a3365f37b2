"""Refuses releases of LightGBM and XGBoost that give wrong predictions with no error."""

import re
from importlib import import_module
from importlib.metadata import packages_distributions
from pathlib import Path

from tensorgate.errors import LoadFailure

# The extras have the same bounds, but an environment may have these libraries without the extras.
OLDEST = {"lightgbm": "4.5", "xgboost": "3.1.1"}


def check_release(library: str, file: Path) -> None:
    installed, oldest = import_module(library).__version__, OLDEST[library]
    if _numbers(installed) < _numbers(oldest):
        package, *_ = packages_distributions().get(library, [library])  # It may be xgboost-cpu.
        raise LoadFailure(
            f"{file}: {library} {installed} is installed, and releases before {oldest} can give "
            f"wrong predictions here; run pip install '{package}>={oldest}', and restart the server"
        )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
