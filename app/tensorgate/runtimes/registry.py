"""Which runtime serves which file."""

import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from tensorgate.errors import LoadFailure
from tensorgate.runtimes.base import Runtime


@dataclass(frozen=True, slots=True)
class Format:
    file_name: str
    runtime: str
    """The class, as module:name."""

    library: str = ""
    extra: str = ""


# In order of precedence: a model.py may load the files beside it.
FORMATS = (
    Format("model.py", "tensorgate.runtimes.python:PythonRuntime"),
    Format("model.onnx", "tensorgate.runtimes.onnx:OnnxRuntime", "onnxruntime", "onnx"),
    Format(
        "saved_model.pb",
        "tensorgate.runtimes.saved_model:SavedModelRuntime",
        "tensorflow",
        "tensorflow",
    ),
)
_TRITON_BACKENDS = {
    "python": Format("model.py", "tensorgate.runtimes.triton.python:TritonPythonRuntime"),
    "onnxruntime": Format(
        "model.onnx", "tensorgate.runtimes.triton.onnx:TritonOnnxRuntime", "onnxruntime", "onnx"
    ),
    "ensemble": Format("config.pbtxt", "tensorgate.runtimes.triton.ensemble:EnsembleRuntime"),
}
FILE_NAMES = [format.file_name for format in FORMATS]


def pick_model_file(names: Iterable[str]) -> str | None:
    """Choose among a folder's files. A lone ONNX file may have any name."""
    by_folded = {name.lower(): name for name in sorted(names)}
    for standard in FILE_NAMES:
        if standard in by_folded:
            return by_folded[standard]
    graphs = [name for folded, name in by_folded.items() if folded.endswith(".onnx")]
    return graphs[0] if len(graphs) == 1 else None


def format_of(file: Path) -> Format | None:
    suffix = file.suffix.lower()
    return next((format for format in FORMATS if Path(format.file_name).suffix == suffix), None)


def runtime_for(file: Path, triton_backend: str | None) -> type[Runtime]:
    format = _TRITON_BACKENDS[triton_backend] if triton_backend else format_of(file)
    if format is None:
        raise LoadFailure(f"{file}: not a kind of model file ({', '.join(FILE_NAMES)})")
    if format.library and find_spec(format.library) is None:
        raise LoadFailure(
            f"{file} needs {format.library}, which is not installed; in Tensorgate's source "
            f"folder, run: pip install '.[{format.extra}]'"
        )
    runtime: type[Runtime] = pkgutil.resolve_name(format.runtime)
    return runtime
