"""Which runtime serves which file."""

import functools
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path

from tensorgate.errors import LoadFailure
from tensorgate.runtimes.base import ModelSource, Runtime
from tensorgate.runtimes.format import Format
from tensorgate.util.text import if_missing

_PLUG_IN_GROUP = "tensorgate.runtimes"
_HERE = "tensorgate.runtimes"
_JOBLIB = Format("model.joblib", f"{_HERE}.tabular.sklearn:JoblibRuntime", "sklearn", "sklearn")
_XGBOOST = Format("model.ubj", f"{_HERE}.tabular.xgboost:XGBoostRuntime", "xgboost", "xgboost")
_LIGHTGBM = Format(
    "model.txt",
    f"{_HERE}.tabular.lightgbm:LightGBMRuntime",
    "lightgbm",
    "lightgbm",
    head=rb"\A(\xef\xbb\xbf)?tree\r?\nversion=",
)
# It names one of these libraries, or joblib has compressed it. Any other may be mere data.
_PICKLED_MODEL = rb"sklearn|xgboost|lightgbm|\A(\x78[\x01\x5e\x9c\xda]|\x1f\x8b|BZh|\xfd7zXZ)"

# In order of precedence: a model.py may load the files beside it.
FORMATS = (
    Format("model.py", f"{_HERE}.python.runtime:PythonRuntime", any_name=False),
    Format("model.onnx", f"{_HERE}.onnx.runtime:OnnxRuntime", "onnxruntime", "onnx"),
    Format(
        "saved_model.pb",
        f"{_HERE}.tensorflow.saved_model:SavedModelRuntime",
        "tensorflow",
        "tensorflow",
        any_name=False,
        needs_folder=True,
    ),
    _JOBLIB,
    Format("model.skops", f"{_HERE}.tabular.sklearn:SkopsRuntime", "skops", "sklearn"),
    _XGBOOST,
    replace(_XGBOOST, file_name="model.json", head=rb'\A(\xef\xbb\xbf)?\s*\{\s*"learner"'),
    _LIGHTGBM,
    Format("model.pt2", f"{_HERE}.pytorch:ExportedRuntime", "torch", "torch"),
    Format("model.pt", f"{_HERE}.pytorch:ScriptRuntime", "torch", "torch"),
)
# What KServe, MLServer and tutorials also use. Both boosting libraries' files go by .bst there.
_OTHER_ENDINGS = (
    replace(_LIGHTGBM, file_name="model.bst"),
    replace(_XGBOOST, file_name="model.bst"),
    replace(_JOBLIB, file_name="model.pkl", head=_PICKLED_MODEL),
    replace(_JOBLIB, file_name="model.pickle", head=_PICKLED_MODEL),
    replace(_JOBLIB, file_name="model.sav", head=_PICKLED_MODEL),
)
FILE_NAMES = [format.file_name for format in FORMATS]

_FOR_WEIGHTS = "load the weights from a model.py, or write a model.pt2 with torch.export.save()"
ADVICE_BY_ENDING = {
    ".py": "name it model.py",
    **dict.fromkeys((".keras", ".h5"), "write a SavedModel with model.export()"),
    **dict.fromkeys((".pkl", ".pickle"), "if that is an estimator, name it model.joblib"),
    **dict.fromkeys(
        (".gz", ".z", ".bz2", ".xz", ".lzma"), "if joblib wrote that, name it model.joblib"
    ),
    ".model": "if XGBoost wrote that, name it model.ubj",
    ".pth": f"if that is TorchScript, name it model.pt; otherwise {_FOR_WEIGHTS}",
    **dict.fromkeys((".ckpt", ".safetensors"), _FOR_WEIGHTS),
}
"""What to do with a file that no format takes."""


@functools.cache
def _plug_ins() -> list[Format]:
    """Only their names are read here, so that a broken one harms none but its own models."""
    points = sorted((x.name.lower(), x.value) for x in entry_points(group=_PLUG_IN_GROUP))
    return [Format(name, value, any_name=False, is_plug_in=True) for name, value in points]


def _formats() -> Iterator[Format]:
    """Lazy, so that installed packages are searched only for a file that is not one of ours."""
    yield from FORMATS
    yield from _OTHER_ENDINGS
    yield from _plug_ins()


def has_standard_name(file: Path) -> bool:
    return any(x.file_name == file.name.lower() and x.has_head_of(file) for x in _formats())


def needs_its_folder(file: Path) -> bool:
    return any(x.needs_folder and x.file_name == file.name for x in FORMATS)


def freely_named(files: Iterable[Path]) -> list[Path]:
    """Those that would be a folder's model if they were alone in it."""
    formats = [format for format in (*FORMATS, *_OTHER_ENDINGS) if format.any_name]
    return [f for f in files if any(x.has_ending_of(f) and x.has_head_of(f) for x in formats)]


def pick_model_file(files: Sequence[Path]) -> Path | None:
    """Choose among a folder's files: one with a standard name, or else the only model there."""
    if not files:
        return None
    by_name = {file.name.lower(): file for file in sorted(files)}
    doubtful = None
    for format in _formats():
        if file := by_name.get(format.file_name):
            if format.has_head_of(file):
                return file
            doubtful = doubtful or file  # If there is no better, its load says what is wrong.
    models = freely_named(files)
    # An ONNX graph often lies beside what it was exported from.
    models = [file for file in models if file.suffix.lower() == ".onnx"] or models
    return models[0] if len(models) == 1 else doubtful


def format_of(file: Path) -> Format | None:
    for format in _formats():
        if format.file_name == file.name.lower() and format.has_head_of(file):
            return format
    formats = [format for format in _formats() if format.has_ending_of(file)]
    return next((x for x in formats if x.has_head_of(file)), formats[0] if formats else None)


def runtime_for(file: Path, format: Format | None) -> Callable[[ModelSource], Runtime]:
    """`format` is the one that a manifest chose, if any."""
    format = format or format_of(file)
    if format is None:
        raise LoadFailure(f"{file}: not a kind of model file ({', '.join(FILE_NAMES)})")
    if format.is_plug_in:
        rivals = [x.runtime for x in _plug_ins() if x.file_name == format.file_name]
        if len(set(rivals)) > 1:
            raise LoadFailure(f"{file} is claimed by {' and '.join(rivals)}; uninstall all but one")
        plug_in = pkgutil.resolve_name(f"{_HERE}.python.runtime:PlugInRuntime")
        return functools.partial(plug_in, class_name=format.runtime)
    if format.head != _PICKLED_MODEL and not format.has_head_of(file):
        file.open("rb").close()  # If it cannot be read, that is the cause.
        raise LoadFailure(
            f"{file} is not a model as {format.library}'s save_model() writes it; "
            "what dump_model() writes cannot be loaded"
        )
    if format.library and (advice := if_missing(format.library, format.extra)):
        raise LoadFailure(f"{file} {advice}")
    runtime: type[Runtime] = pkgutil.resolve_name(format.runtime)
    return runtime
