"""MLflow's MLmodel file, by the rules of `mlflow.pyfunc.load_model`."""

import filecmp
import json
import os
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from tensorgate.runtimes.manifests.yaml_subset import Node, parse
from tensorgate.util.text import listing, quote

FILE_NAME = "MLmodel"
SUBFOLDERS = ("data", "artifacts", "extra_files", "tf2model", "tfmodel")
"""Where MLflow puts a model's files, other than beside the manifest."""
MODEL_FOLDERS = ("data", "data/model", "tf2model", "tfmodel")
"""Those of them in which a bare file may be the whole model."""

# The flavors whose loader only calls the model, and the libraries whose files each one saves.
_FLAVORS = {
    "sklearn": ("sklearn", "skops"),
    "xgboost": ("xgboost",),
    "lightgbm": ("lightgbm", "sklearn", "skops"),
    "onnx": ("onnxruntime",),
    "pytorch": ("torch",),
    "tensorflow": ("tensorflow",),
    "keras": ("tensorflow",),
    "catboost": ("",),  # Only a plug-in can read its files.
}
_FLOAT_TYPES = {"float32": "float", "float64": "double"}
_PATH_KEYS = ("model_path", "data", "pickled_model", "model_data", "saved_model_dir")
_XGBOOST_PARAMS = {
    *("output_margin", "pred_leaf", "pred_contribs", "approx_contribs", "pred_interactions"),
    *("iteration_range", "ntree_limit", "base_margin", "strict_shape", "training"),
}


class MLmodel:
    """One such manifest. Each `other_*` method returns what it asks for in addition, or ""."""

    def __init__(self, text: str, folder: Path) -> None:
        self._folder = folder
        self._document = parse(text)
        self._flavors = self._document.get("flavors", Node()).mapping()
        if not self._flavors:
            raise ValueError("it lists no flavors")
        pyfunc = self._flavors.get("python_function", Node()).mapping()
        self._loader = _text(pyfunc, "loader_module")
        names = [x for x in _FLAVORS if self._loader == f"mlflow.{x}"]
        names = names if pyfunc else [x for x in _FLAVORS if x in self._flavors]
        self._flavor = names[0] if names else ""
        self._options = self._flavors.get(self._flavor, Node()).mapping() | pyfunc

    @property
    def has_code(self) -> bool:
        return bool(_text(self._options, "code"))

    def column_names(self) -> list[str]:
        """Empty unless the signature's inputs are named columns."""
        inputs = self._signature("inputs")
        are_named = all(x.get("name") and x["type"] != "tensor" for x in inputs)
        return [str(x["name"]) for x in inputs] if are_named else []

    def input_types(self) -> dict[str, str]:
        """MLflow's type for each named column; or, under "", for every column of a lone tensor."""
        inputs = self._signature("inputs")
        if [x["type"] for x in inputs] == ["tensor"]:
            dtype = inputs[0].get("tensor-spec", {}).get("dtype")
            return {"": _FLOAT_TYPES[dtype]} if dtype in _FLOAT_TYPES else {}
        return {name: x["type"] for name, x in zip(self.column_names(), inputs, strict=False)}

    def passed_params(self) -> list[str]:
        """The params that a request may set, and that the loader passes to the model."""
        is_passed = self._flavor in ("xgboost", "pytorch")
        return [str(x["name"]) for x in self._signature("params") if is_passed]

    def _signature(self, part: str) -> list[dict[str, Any]]:
        signature = self._document.get("signature", Node()).mapping()
        return list(json.loads(_text(signature, part) or "[]"))

    def other_code(self) -> str:
        if self._flavor:
            return ""
        if self._loader:
            return f"the loader module {quote(self._loader)}"
        return f"the flavors {listing(self._flavors)}"

    def other_model(self, file: Path) -> str:
        path = next(filter(None, (_text(self._options, key) for key in _PATH_KEYS)), ".")
        below = file.relative_to(self._folder).parts[0]
        # The named file may have moved into a version folder.
        bases = [self._folder, self._folder / below] if below.isdigit() else [self._folder]
        return "" if any(_lower(file).is_relative_to(_lower(x / path)) for x in bases) else path

    def other_options(self, file: Path, library: str) -> str:
        if library not in _FLAVORS[self._flavor]:
            return f"a model of the flavor {self._flavor}"
        if (method := _text(self._options, "predict_fn")) not in ("", "predict"):
            return f"the method {quote(method)} (predict_fn)"
        model_class = _text(self._options, "model_class")
        if self._flavor == "xgboost" and model_class.partition(".")[0] not in ("", "xgboost"):
            return f"the class {quote(model_class)}"
        if params := self._params_that_count():
            return f"the params {listing(params)} in its signature"
        code = _text(self._options, "code") if library in ("sklearn", "skops") else ""
        if code and (module := _shadowed(self._folder / code, file)):
            return f"its own {code}/{module}"
        return ""

    def _params_that_count(self) -> list[str]:
        """These two loaders pass the params' defaults to the model. The others drop them."""
        if self._flavor not in ("xgboost", "pytorch"):
            return []
        return [
            str(param["name"])
            for param in self._signature("params")
            if self._flavor == "pytorch" or (param["name"] in _XGBOOST_PARAMS and param["default"])
        ]


def _text(mapping: dict[str, Node], key: str) -> str:
    return mapping.get(key, Node()).text()


def _lower(path: Path) -> Path:
    return Path(os.path.normpath(path).lower())


def _shadowed(code: Path, file: Path) -> str:
    """A module in `code` whose name would give the pickle another, installed or beside it.

    If there is no other, a pickle that needs the module fails to load by itself.
    """
    for module in sorted(code.iterdir()) if code.is_dir() else ():
        name, beside = module.name.removesuffix(".py"), file.parent / module.name
        if not name.isidentifier() or name.startswith("__"):
            continue
        if beside.exists():
            pairs = [(x, beside / x.relative_to(module)) for x in (module, *module.rglob("*.py"))]
            if any(a.is_file() and b.is_file() and not filecmp.cmp(a, b) for a, b in pairs):
                return module.name
        elif (installed := PathFinder.find_spec(name)) and installed.origin:
            return module.name
    return ""
