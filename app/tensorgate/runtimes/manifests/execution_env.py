"""Triton's EXECUTION_ENV_PATH, which is `python` in a model.toml."""

import os
from dataclasses import replace
from pathlib import Path

from tensorgate.runtimes.format import Manifest
from tensorgate.util.text import quote

_MODEL_FOLDER = "$$TRITON_MODEL_DIRECTORY"


def with_environment(manifest: Manifest, model_folder: Path) -> Manifest:
    parameter = manifest.config.get("parameters", {}).get("EXECUTION_ENV_PATH")
    if not parameter or manifest.config.get("backend") != "python":
        return manifest
    given: str = parameter["string_value"]
    path = given.replace(_MODEL_FOLDER, ".") if _MODEL_FOLDER in given else Path(given).absolute()
    if given and os.path.lexists(model_folder / path):
        return replace(manifest, overrides={**manifest.overrides, "python": str(path)})
    warning = (
        f"{model_folder / 'config.pbtxt'}: EXECUTION_ENV_PATH {quote(given)} does not exist, so "
        "it has no effect"
    )
    return replace(manifest, warnings=(*manifest.warnings, warning))
