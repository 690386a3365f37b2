"""Arguments of a TorchScript `forward` that are lists or tuples of tensors."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch


def holds_tensors(kind: Any) -> bool:
    is_sequence = isinstance(kind, torch.ListType | torch.TupleType)
    return is_sequence and all(isinstance(x, torch.TensorType) for x in kind.containedTypes())


def fixed_length(kind: Any, value: Any) -> int:
    """How many tensors the argument must hold, or 0 for any number. `value` is it in the graph."""
    if isinstance(kind, torch.TupleType):
        return len(kind.elements())
    users = (use.user for use in value.uses())
    return next((x.outputsSize() for x in users if x.kind() == "prim::ListUnpack"), 0)


def traced_examples(file: Path) -> list[Any]:
    """The arguments of the trace, with no data. PyTorch itself restores only plain tensors."""
    with zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            if name.partition("/")[2] == "traced_inputs.pkl":
                with archive.open(name) as stream:
                    return list(_ShapeReader(stream).load().get("forward", ()))
    return []


class _ShapeReader(pickle.Unpickler):
    """Reads each tensor's datatype and shape, and imports nothing that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        if name.endswith("Storage"):
            return torch.serialization.StorageType(name).dtype
        if name == "_rebuild_tensor_v2":
            return lambda dtype, _, sizes, *rest: torch.empty(sizes, dtype=dtype, device="meta")
        return lambda value=None, *rest: value  # The others only add a type to a container.

    def persistent_load(self, storage: Any) -> Any:
        return storage[1]
