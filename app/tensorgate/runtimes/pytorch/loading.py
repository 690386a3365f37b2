"""What comes before either format is loaded: the kind of file, the device and the threads."""

import logging
import zipfile
from pathlib import Path
from typing import Any, Literal

import torch

from tensorgate.errors import LoadFailure
from tensorgate.runtimes.base import ModelSource

log = logging.getLogger("tensorgate")

_PICKLE_START = b"\x80"
_SAVE_A_PROGRAM = (
    "build the model in Python and write it with "
    'torch.export.save(torch.export.export(model.eval(), example_inputs), "model.pt2"), '
    "or load it from a model.py"
)
_CONTENTS = {
    "exported": "a torch.export program; name it model.pt2",
    "script": "TorchScript; name it model.pt",
    "pickle": "weights or a pickled module from torch.save, without the model's code; "
    + _SAVE_A_PROGRAM,
    "compiled": "only an AOTInductor build; write the program itself with torch.export.save",
    "other": "no PyTorch model; is it cut short, or a Git LFS pointer?",
}


def prepare(source: ModelSource, expected: Literal["exported", "script"]) -> Any:
    """Check that the file may be loaded as `expected`, and return the device to load it on."""
    if (kind := _kind(source.file)) != expected:
        raise LoadFailure(f"{source.file} holds {_CONTENTS[kind]}")
    # torch.export.load unpickles freely, and TorchScript runs each module's __setstate__.
    if source.refuses_pickles:
        raise LoadFailure(
            f"{source.file}: PyTorch's files can run code as they load, and refuse_pickles is "
            "set; export the model to ONNX"
        )
    torch.set_num_threads(source.threads)
    return _device(source)


def archive_names(file: Path) -> list[str]:
    with zipfile.ZipFile(file) as archive:
        return [name.split("/", 1)[-1] for name in archive.namelist()]


def _kind(file: Path) -> str:
    """From the archive's list of names, so that nothing in it runs."""
    try:
        names = archive_names(file)
    except zipfile.BadZipFile:
        with file.open("rb") as stream:
            return "pickle" if stream.read(1) == _PICKLE_START else "other"
    if "models/model.json" in names or "serialized_exported_program.json" in names:
        return "exported"
    if "constants.pkl" in names:
        return "script"
    if any(name.startswith("data/aotinductor/") for name in names):
        return "compiled"
    return "pickle" if "data.pkl" in names else "other"


def _device(source: ModelSource) -> Any:
    wanted, gpus = source.config.device, torch.cuda.device_count()
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(wanted.partition(":")[2] or 0)
    if index >= gpus:
        raise LoadFailure(
            f"{source.file}: device is {wanted!r}, but PyTorch {torch.__version__} finds "
            f"{gpus or 'no'} CUDA device{'' if gpus == 1 else 's'}; check its build and the driver"
        )
    return torch.device("cuda", index)


def warn_of_training_mode(source: ModelSource, layer: str) -> None:
    if source.instance == 0:
        log.warning(
            "%s was recorded in training mode, so its %s gives unsteady answers; "
            "call model.eval() before exporting or tracing it",
            *(source.file, layer),
        )
