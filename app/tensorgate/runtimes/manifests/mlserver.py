"""MLServer's model-settings.json, by the rules of its runtimes and of its `get_model_uri`."""

import json
import os
from pathlib import Path
from urllib.parse import urlparse

from tensorgate.util.text import quote

FILE_NAME = "model-settings.json"

# By package and class: the library of the file that it loads, and the names that it looks for in
# a folder. MLflow's runtime follows the MLmodel, which is checked by itself.
_SKLEARN, _MLFLOW = "mlserver_sklearn.SKLearnModel", "mlserver_mlflow.MLflowRuntime"
_RUNTIMES = {
    _SKLEARN: ("sklearn", ("model.joblib", "model.pickle", "model.pkl")),
    "mlserver_xgboost.XGBoostModel": ("xgboost", ("model.bst", "model.json", "model.ubj")),
    "mlserver_lightgbm.LightGBMModel": ("lightgbm", ("model.bst",)),
    "mlserver_catboost.CatboostModel": ("", ()),  # Only a plug-in can read its files.
    _MLFLOW: (None, ()),
    "": (None, ()),  # KServe and Seldon name the runtime in the environment.
}


class ModelSettings:
    """One such manifest. Each `other_*` method returns what it asks for in addition, or ""."""

    def __init__(self, text: str, folder: Path) -> None:
        self._folder = folder
        self._settings = settings = json.loads(text)
        if not isinstance(settings, dict):
            raise ValueError("expected a JSON object")
        self._parameters = settings.get("parameters") or {}
        self._uri: str = self._parameters.get("uri") or "."
        name = settings.get("implementation") or settings.get("MLSERVER_MODEL_IMPLEMENTATION") or ""
        exported = f"{name.partition('.')[0]}.{name.rpartition('.')[2]}"
        self.implementation: str = exported if exported in _RUNTIMES else name
        self.is_mlflow = self.implementation in (_MLFLOW, "")
        self.name: str = settings.get("name") or ""
        self.version = str(self._parameters.get("version") or "")
        self.environment: str = (
            self._parameters.get("environment_path")
            or self._parameters.get("environment_tarball")
            or ""
        )

    def named_file(self, file: Path) -> Path | None:
        """The file that one of MLServer's own runtimes would load."""
        target = self._target(file)
        names = ("MLmodel",) if self.is_mlflow else _RUNTIMES[self.implementation][1]
        return next((x for x in (target, *(target / x for x in names)) if x.is_file()), None)

    def moved_uri(self, file: Path) -> str:
        """In place of a uri that says where the folder was once mounted: the path inside it."""
        is_gone = self._uri.startswith("/") and not Path(self._uri).exists()
        target = self._target(file)
        return os.path.relpath(target, self._folder) if is_gone and target.exists() else ""

    def only_other_method(self, file: Path, library: str) -> str:
        """The predict_fn, if that is all that the bare file lacks."""
        if self.implementation not in (_SKLEARN, "") or library != "sklearn":
            return ""
        return "" if self.other_model(file) or self._has_base64() else self._method()

    def _method(self) -> str:
        return str((self._parameters.get("extra") or {}).get("predict_fn", "predict"))

    def _has_base64(self) -> bool:
        tensors = [x for side in ("inputs", "outputs") for x in self._settings.get(side) or ()]
        owners = (self._settings, *tensors)
        return any((x.get("parameters") or {}).get("content_type") == "base64" for x in owners)

    def reaches(self, file: Path) -> bool:
        """Whether this manifest, in a folder above a model's own, is about that model."""
        if (target := self._target(file)) != self._folder and target.exists():
            return file.is_relative_to(target)
        # A class of the user's own may read any subfolder.
        return file.parent.parent == self._folder and bool(self.other_code())

    def other_code(self) -> str:
        if self.implementation in _RUNTIMES:
            return ""
        return f"the class {quote(self.implementation)} (implementation)"

    def other_model(self, file: Path) -> str:
        target = self._target(file)
        if self.implementation == _MLFLOW:
            return "" if file.is_relative_to(target) else self._uri
        if not _is_same(target, file.parent):
            return "" if _is_same(target, file) else self._uri
        _, usual_names = _RUNTIMES[self.implementation]
        chosen = next((target / x for x in usual_names if (target / x).is_file()), file)
        return "" if _is_same(chosen, file) else chosen.name

    def other_options(self, file: Path, library: str) -> str:
        if _RUNTIMES[self.implementation][0] not in (None, library):
            return f"a model for {self.implementation}"
        method = self._method()
        if method != "predict" and self.implementation in (_SKLEARN, ""):  # Others ignore it.
            return f"the method {quote(method)} (predict_fn)"
        return "the content type base64" if self._has_base64() else ""

    def _target(self, file: Path) -> Path:
        """The file or folder that the uri names."""
        folder, url = self._folder, urlparse(self._uri, scheme="file")
        target = Path(os.path.normpath(folder / url.path))
        if url.scheme != "file" or (url.path.startswith("/") and not target.exists()):
            # It says where the folder was once mounted or stored, such as /mnt/models.
            names_a_file = target.suffix[1:].isalpha()
            target = folder / target.name if names_a_file else folder
        is_version = file.parent.parent == folder and file.parent.name.isdigit()
        if is_version and (target == folder or (target.parent == folder and not target.exists())):
            return file.parent / target.relative_to(folder)  # One manifest for all versions.
        return target


def _is_same(named: Path, path: Path) -> bool:
    return named.samefile(path) if named.exists() else str(named).lower() == str(path).lower()
