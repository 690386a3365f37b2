"""What comes before either format is loaded: the kind of file, the device and the threads."""

import logging
import zipfile
from pathlib import Path
from typing import Any, Literal

import torch

from tensorgate.errors import LoadFailure
from tensorgate.runtimes.base import ModelSource
from tensorgate.runtimes.frameworks.devices import CPU, WantedGpu, wanted_gpu
from tensorgate.util.text import counted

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
    check_file(source, expected)
    torch.set_num_threads(source.threads)
    return device_for(wanted_gpu(source))


def check_file(source: ModelSource, expected: Literal["exported", "script"]) -> None:
    if (kind := kind_of(source.file)) != expected:
        raise LoadFailure(f"{source.file} holds {_CONTENTS[kind]}")
    # torch.export.load unpickles freely, and TorchScript runs each module's __setstate__.
    if source.refuses_pickles:
        raise LoadFailure(
            f"{source.file}: PyTorch's files can run code as they load, and refuse_pickles is "
            "set; export the model to ONNX"
        )


def archive_names(file: Path) -> list[str]:
    with zipfile.ZipFile(file) as archive:
        return [name.split("/", 1)[-1] for name in archive.namelist()]


def kind_of(file: Path) -> str:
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


def device_for(gpu: WantedGpu | None) -> Any:
    if gpu is None:
        return torch.device(CPU)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpu.index < count:
        return torch.device(gpu.device)
    if count:
        problem = f"finds only {counted(count, 'GPU')}"
    elif torch.backends.cuda.is_built():
        problem = "finds no GPU; check the NVIDIA driver and CUDA_VISIBLE_DEVICES"
    else:
        problem = "has no CUDA support; install a CUDA build of torch in its place"
    gpu.fall_back(f"PyTorch {torch.__version__} {problem}")
    return torch.device(CPU)


def warn_of_training_mode(source: ModelSource, layer: str) -> None:
    if source.instance == 0:
        log.warning(
            "%s was recorded in training mode, so its %s gives answers that vary; "
            "call model.eval() before exporting or tracing it",
            *(source.file, layer),
        )
