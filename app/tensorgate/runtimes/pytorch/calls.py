"""Names and datatypes of a model's values, and the faults for its errors."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from tensorgate.contract import Tensors
from tensorgate.errors import Fault, InvalidInput, LoadFailure, ModelFailure, ResourceExhausted
from tensorgate.runtimes.faults import shapes_sent
from tensorgate.runtimes.frameworks.errors import device_lost, framework_fault
from tensorgate.runtimes.gpus import is_fatal_cuda_error
from tensorgate.tensors.datatypes import BF16, DATATYPES, Array
from tensorgate.util.text import quote, shorten

_DATATYPES = {
    torch.bfloat16 if datatype is BF16 else getattr(torch, datatype.dtype.name): name
    for name, datatype in DATATYPES.items()
    if datatype.kind != "bytes"
}

# PyTorch raises RuntimeError for nearly everything, so only the text tells a caller's mistake.
_REFUSAL = re.compile(
    r"guard failed|runtime assertion failed|^(AssertionError|builtins\.ValueError)"
    r"|cannot be multiplied|(must|n't|not) match|size mismatch|inconsistent tensor size"
    r"|must be equal to|is invalid for input|cannot reshape|out of (range|bounds)"
    r"|expected input|expected .*\b\d(D|-dimensional)\b|at least \dD|must be a (matrix|\dD tensor)"
    r"|number of dim|normalized_shape|should contain \d+ elements|non-zero size"
    r"|too small|can't be greater than",
    re.IGNORECASE,
)
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory")


def datatype_of(dtype: Any, name: str, file: Path) -> str:
    if dtype not in _DATATYPES:
        raise LoadFailure(
            f"{file}: tensor {quote(name)} has the unsupported datatype {dtype}; "
            "convert it inside the model's forward"
        )
    return _DATATYPES[dtype]


def to_torch(array: Array, device: Any) -> Any:
    """PyTorch and NumPy exchange BF16 only as its bits."""
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def to_numpy(tensor: Any) -> Any:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy(force=True).view(BF16.dtype)
    return tensor.numpy(force=True)


def output_name(path: tuple[Any, ...]) -> str:
    """A result's keys and field names are kept. What has none is `output`, or `output_0` and on."""
    if not path:
        return "output"
    first = f"output_{path[0]}" if isinstance(path[0], int) else path[0]
    return ".".join(map(str, (first, *path[1:])))


def leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The values inside dicts, tuples and lists, with the keys that lead to each.

    A list of plain numbers or strings is one value.
    """
    if isinstance(value, Mapping):
        children = list(value.items())
    elif isinstance(value, tuple):
        children = list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif isinstance(value, list) and not all(isinstance(x, int | float | str) for x in value):
        children = list(enumerate(value))
    else:
        yield path, value
        return
    for key, child in children:
        yield from leaves(child, (*path, key))


def short_cause(error: Exception) -> str:
    """TorchScript puts the model's source before the cause, which is not for callers to see."""
    text = str(error).strip()
    if "Traceback of TorchScript" in text:
        text = re.split(r"^(?=RuntimeError: |[\w.]+(?:Error|Exception): )", text, flags=re.M)[-1]
    return shorten(" ".join(text.removeprefix("RuntimeError: ").split()), 300)


def has_lost_gpu(error: Exception, device: Any) -> bool:
    """A lost GPU may show as another error, such as one of cuBLAS. So ask CUDA as well."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError:
            return True
    return is_fatal_cuda_error(error)


def as_fault(error: Exception, inputs: Tensors, device: Any, advice: str = "") -> Fault:
    cause = short_cause(error)
    if has_lost_gpu(error, device):
        return device_lost(cause, error)
    if _OUT_OF_MEMORY.search(cause):
        return framework_fault(ResourceExhausted, f"PyTorch ran out of memory: {cause}", error)
    if isinstance(error, IndexError) or _REFUSAL.search(cause):
        cause = f"{cause.removeprefix('builtins.')}; {shapes_sent(inputs)}"
        return framework_fault(InvalidInput, f"the model refused the input: {cause}", error)
    return framework_fault(ModelFailure, cause + advice, error)
