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
from tensorgate.runtimes.text.files import WEIGHTS, is_weights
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
    Format("model.onnx", f"{_HERE}.text.onnx:OnnxTextRuntime", "onnxruntime", "onnx"),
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
_CATBOOST = Format("model.cbm", f"{_HERE}.tabular.catboost:CatBoostRuntime", "catboost", "catboost")
_KERAS = Format("model.keras", f"{_HERE}.keras:KerasRuntime", "keras", "tensorflow")
_PICKLED_ESTIMATOR = rb"(?s)\A\x80.*(sklearn|xgboost|lightgbm|catboost)"
_PEEKABLE = ("gz", "z", "xz", "lzma")  # Other compressions cannot be read from their first bytes.
# A folder's model only if it has no other: these often lie beside one, as a checkpoint or a backup.
_FALLBACKS = (
    _CATBOOST,
    _KERAS,
    *(replace(_JOBLIB, file_name=f"model.joblib.{x}") for x in (*_PEEKABLE, "bz2", "lz4")),
    *(replace(_JOBLIB, file_name=f"model.pkl.{x}") for x in ("bz2", "lz4")),
    *(
        replace(_JOBLIB, file_name=f"model.{x}", head=_PICKLED_ESTIMATOR)
        for x in (*_PEEKABLE, "pkl", "pickle", "sav")
    ),
)
FILE_NAMES = [format.file_name for format in (*FORMATS, _CATBOOST, _KERAS)]
# A last resort, and only beside a config.json: other formats' folders often hold such weights.
_HUB_WEIGHTS = Format(
    "model.safetensors",
    f"{_HERE}.text.runtime:TransformersRuntime",
    "sentence_transformers",
    "transformers",
)

RESAVE_XGBOOST = 'load it in XGBoost 1.6 to 3.0, and replace it with save_model("model.ubj")'
MANIFEST_NAMES = ("model-settings.json", "mlmodel")
"""These stand for a model that has no file which a format takes."""

_FOR_WEIGHTS = "load the weights from a model.py, or write a model.pt2 with torch.export.save()"
ADVICE_BY_ENDING = {
    ".py": "name it model.py",
    **dict.fromkeys(
        (".h5", ".hdf5"),
        "if that is a whole Keras model, run keras.saving.load_model(FILE, compile=False).save("
        '"model.keras") in its folder; otherwise load the weights from a model.py',
    ),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".tar.gz"), "unpack it into its folder"),
    **dict.fromkeys((".pkl", ".pickle"), "if that is an estimator, name it model.joblib"),
    **dict.fromkeys(
        (".gz", ".z", ".bz2", ".xz", ".lzma"), "if joblib wrote that, name it model.joblib"
    ),
    ".model": f"if XGBoost wrote that in its old binary format, {RESAVE_XGBOOST}",
    ".pth": f"if that is TorchScript, name it model.pt; otherwise {_FOR_WEIGHTS}",
    ".ckpt": _FOR_WEIGHTS,
    ".safetensors": f"write the whole folder with save_pretrained(), {_FOR_WEIGHTS}",
}
"""What to do with a file that no format takes."""

_TOLD_BY_CONTENT = (
    replace(_CATBOOST, head=rb"\ACBM1"),
    replace(_XGBOOST, head=rb"\A\{L\x00{7}\x07learner"),
    *(format for format in FORMATS if format.head),
    replace(_JOBLIB, head=_PICKLED_ESTIMATOR),
)
_MLSERVER_CLASS = Format("models.py", "", head=rb"(?m)^(from|import) mlserver\b")


def advice_for(file: Path) -> str:
    """How to serve a file that no format takes; or "" if it does not look like a model."""
    if format := next((x for x in _TOLD_BY_CONTENT if x.has_head_of(file)), None):
        return f"name it {format.file_name}"
    if _MLSERVER_CLASS.has_ending_of(file) and _MLSERVER_CLASS.has_head_of(file):
        settings = f'{{"implementation": "{file.stem}.CLASS"}}'
        return f"write {settings}, with your MLModel's name, in a model-settings.json beside it"
    last_two = "".join(file.suffixes[-2:]).lower()
    return ADVICE_BY_ENDING.get(last_two) or ADVICE_BY_ENDING.get(file.suffix.lower(), "")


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


def stem_of(file: Path) -> str:
    """Its name without the ending, which may have two parts, as in churn.joblib.gz."""
    inner = Path(file.stem)
    is_compressed = file.suffix[1:].lower() in (*_PEEKABLE, "bz2", "lz4")
    has_two = is_compressed and inner.suffix.lower() in (".joblib", ".pkl", ".pickle", ".sav")
    return inner.stem if has_two else file.stem


def outranks(file: Path | None, other: Path | None) -> bool:
    """Whether `other`, in a folder below `file`, is only a checkpoint or a backup of it."""
    if not (file and other and format_of(other) in _FALLBACKS):
        return False
    return format_of(file) not in _FALLBACKS or stem_of(file).lower() == "model"


def freely_named(files: Sequence[Path]) -> list[Path]:
    """Those that would be a folder's model if they were alone in it."""
    return _in_formats(files, (*FORMATS, *_OTHER_ENDINGS)) or _in_formats(files, _FALLBACKS)


def _in_formats(files: Iterable[Path], formats: Iterable[Format]) -> list[Path]:
    formats = [format for format in formats if format.any_name]
    return [f for f in files if any(x.has_ending_of(f) and x.has_head_of(f) for x in formats)]


def pick_model_file(files: Sequence[Path]) -> Path | None:
    """Choose among a folder's files: one with a standard name, or else the only model there."""
    file = _pick_usual(files)
    # A model.json or model.txt that is no booster cannot be served.
    if file and (file.suffix.lower() not in (".json", ".txt") or _is_readable(file)):
        return file
    named = [x for x in _in_formats(sorted(files), _FALLBACKS) if stem_of(x).lower() == "model"]
    models = named[:1] or freely_named(files)
    return models[0] if len(models) == 1 else file


def _is_readable(file: Path) -> bool:
    return any(x.has_ending_of(file) and x.has_head_of(file) for x in _formats())


def _pick_usual(files: Sequence[Path]) -> Path | None:
    if not files:
        return None
    by_name = {file.name.lower(): file for file in sorted(files)}
    doubtful = None
    for format in _formats():
        if file := by_name.get(format.file_name):
            if format.has_head_of(file):
                return file
            doubtful = doubtful or file  # If there is no better, its load says what is wrong.
    models = _in_formats(files, (*FORMATS, *_OTHER_ENDINGS))
    # An ONNX graph often lies beside what it was exported from.
    models = [file for file in models if file.suffix.lower() == ".onnx"] or models
    doubtful = doubtful or next(filter(None, map(by_name.get, MANIFEST_NAMES)), None)
    weights = (by_name[name] for name in WEIGHTS if name in by_name)
    return models[0] if len(models) == 1 else next(filter(is_weights, weights), doubtful)


def format_of(file: Path) -> Format | None:
    for format in _formats():
        if format.file_name == file.name.lower() and format.has_head_of(file):
            return format
    if is_weights(file):
        return _HUB_WEIGHTS
    formats = [format for format in (*_formats(), *_FALLBACKS) if format.has_ending_of(file)]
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
        if format in _FALLBACKS:
            raise LoadFailure(f"{file} is not a kind of model file; {advice_for(file)}")
        raise LoadFailure(
            f"{file} is not a model as {format.library}'s save_model() writes it; "
            "what dump_model() writes cannot be loaded"
        )
    if format.library and (advice := if_missing(format.library, format.extra)):
        raise LoadFailure(f"{file} {advice}")
    runtime: type[Runtime] = pkgutil.resolve_name(format.runtime)
    return runtime
