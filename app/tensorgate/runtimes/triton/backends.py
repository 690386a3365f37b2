"""Triton's backends: which one a config asks for, and which runtime and file serve it."""

import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tensorgate.runtimes.format import Format
from tensorgate.runtimes.pbtxt.reader import Message
from tensorgate.util.text import quote, unknown

CONFIG_FILE = "config.pbtxt"


class Backend(NamedTuple):
    """One kind of model, with the `backend` and `platform` that its completed config has."""

    name: str
    platform: str
    format: Format
    inner_file: str = ""
    """The file to load if the model is a folder."""


def _format(file_name: str, runtime: str, library: str = "", extra: str = "") -> Format:
    return Format(file_name, f"tensorgate.runtimes.triton.{runtime}", library, extra or library)


PYTHON = Backend("python", "", _format("model.py", "python:TritonPythonRuntime"))
ENSEMBLE = Backend("", "ensemble", _format(CONFIG_FILE, "ensemble:EnsembleRuntime"))
ONNX = Backend(
    "onnxruntime",
    "onnxruntime_onnx",
    _format("model.onnx", "onnx:TritonOnnxRuntime", "onnxruntime", "onnx"),
    "model.onnx",  # A graph with external weights is a folder.
)
PYTORCH = Backend(
    "pytorch", "pytorch_libtorch", _format("model.pt", "pytorch:TritonTorchRuntime", "torch")
)
SAVED_MODEL = Backend(
    "tensorflow",
    "tensorflow_savedmodel",
    _format("model.savedmodel", "tensorflow:TritonSavedModelRuntime", "tensorflow"),
    "saved_model.pb",
)
GRAPH_DEF = Backend(
    "tensorflow",
    "tensorflow_graphdef",
    _format("model.graphdef", "tensorflow:TritonGraphDefRuntime", "tensorflow"),
)
_FIL = Backend("fil", "", _format("xgboost.model", "fil.xgboost:FilXGBoostRuntime", "xgboost"))
# With no `backend` or `platform`, the first whose file is there.
BACKENDS = (PYTHON, ONNX, SAVED_MODEL, GRAPH_DEF, PYTORCH, _FIL, ENSEMBLE)

_FORESTS = {
    "xgboost": _FIL.format,
    "xgboost_json": replace(_FIL.format, file_name="xgboost.json"),
    "xgboost_ubj": replace(_FIL.format, file_name="xgboost.ubj"),
    "lightgbm": _format("model.txt", "fil.lightgbm:FilLightGBMRuntime", "lightgbm"),
}

_IN_PLACE_OF = "in place of any backend, platform and default_model_filename"
_TO_ONNX = (
    "export the original model as model.onnx in the version's folder, and write "
    f'backend: "onnxruntime" {_IN_PLACE_OF}'
)
_TO_PYTHON = (
    "call its library from a class TritonPythonModel in model.py in the version's folder, and "
    f'write backend: "python" {_IN_PLACE_OF}'
)
_ADVICE = {
    **dict.fromkeys(("tensorrt", "tensorrt_plan", "openvino"), _TO_ONNX),
    "torch_aoti": "save the original model as TorchScript in model.pt in the version's folder, "
    f'name its tensors INPUT__0, OUTPUT__0 and so on, and write backend: "pytorch" {_IN_PLACE_OF}',
}
_NO_TREELITE = (
    "Treelite checkpoints are not supported; save the original model in the version's folder. For "
    "XGBoost write xgboost.ubj and set model_type to xgboost_ubj; for LightGBM, model.txt and "
    "lightgbm. For scikit-learn write model.joblib, and delete config.pbtxt"
)


def holds(folder: Path, name: str) -> bool:
    return os.path.exists(folder / name)  # noqa: PTH110 (Path.exists raises for some broken links)


def choose_backend(config: Message, folder: Path, found_name: str) -> Backend:
    """`folder` is the version's. `found_name` is the model that a scan found there, if any."""
    field = "backend" if config["backend"] and config["platform"] != "torch_aoti" else "platform"
    candidates = [x for x in BACKENDS if config[field] in (x.name, x.platform)]
    if not config[field]:
        candidates = [ENSEMBLE] if "ensemble_scheduling" in config else list(BACKENDS)
    if not candidates:
        advice = _ADVICE.get(config[field], _TO_PYTHON)
        raise config.error(field, f"the {quote(config[field])} {field} is not supported; {advice}")
    named = [x for x in candidates if x.platform and x.platform == config["platform"]]
    backend = _by_file(named or candidates, folder, config["default_model_filename"] or found_name)
    if (backend is ENSEMBLE) != bool(config.get("ensemble_scheduling", {}).get("step")):
        raise config.error(field, 'platform: "ensemble" and ensemble_scheduling steps go together')
    if backend is _FIL:
        return backend._replace(format=_forest_format(config))
    may_be_class = config["runtime"] == "model.py" or not holds(folder, "model.pt")
    if backend is PYTORCH and may_be_class and holds(folder, "model.py"):
        return backend._replace(format=replace(backend.format, file_name="model.py"))
    return backend


def _by_file(candidates: list[Backend], folder: Path, file_name: str) -> Backend:
    others = [x for x in candidates if x is not ENSEMBLE]
    matches = [x for x in others if x.format.has_ending_of(Path(file_name))]
    matches += [x for x in others if holds(folder, x.format.file_name)]
    return (matches or candidates)[0]


def _forest_format(config: Message) -> Format:
    parameter = config["parameters"].get("model_type")
    model_type = parameter["string_value"] if parameter else "xgboost"
    if model_type == "treelite_checkpoint":
        raise parameter.error("string_value", _NO_TREELITE)
    if model_type not in _FORESTS:
        raise parameter.error("string_value", unknown("model_type", model_type, _FORESTS, "fil"))
    return _FORESTS[model_type]
