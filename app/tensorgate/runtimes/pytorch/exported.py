"""Serves a `torch.export` program. It supplies the specs, and its guards check the sizes."""

import threading
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

from tensorgate.contract import Description, Request, Tensors
from tensorgate.errors import LoadFailure
from tensorgate.runtimes.base import ModelSource, Runtime
from tensorgate.runtimes.pytorch.archive import open_archive
from tensorgate.runtimes.pytorch.calls import (
    as_fault,
    datatype_of,
    output_name,
    short_cause,
    to_numpy,
    to_torch,
)
from tensorgate.runtimes.pytorch.loading import prepare, warn_of_training_mode
from tensorgate.tensors.conform import conform
from tensorgate.tensors.datatypes import DATATYPES
from tensorgate.tensors.spec import TensorSpec

_SCALARS = (
    ((bool, torch.SymBool), "BOOL"),
    ((int, torch.SymInt), "INT64"),
    ((float, torch.SymFloat), "FP64"),
    ((str,), "BYTES"),
)
_VARIABLE = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)

# PyTorch's deserializer keeps its state in a global, so only one thread may use it.
_LOADING = threading.Lock()


class ExportedRuntime(Runtime):
    """A program that `torch.export.save` wrote."""

    def __init__(self, source: ModelSource) -> None:
        self._device = prepare(source, "exported")
        with _LOADING:
            program = move_to_device_pass(_load(source.file, self._device), self._device)
            self._module = program.module()
        if layer := _layer_in_training(program):
            warn_of_training_mode(source, layer)
        self._structure = program.call_spec.in_spec

        values = {node.name: node.meta.get("val") for node in program.graph.nodes}
        signature = program.graph_signature
        arguments = _user_values(signature.input_specs, "USER_INPUT", values)
        results = _user_values(signature.output_specs, "USER_OUTPUT", values)
        # An argument that is no tensor was fixed by the export, so we pass it, not the caller.
        self._arguments = [None if isinstance(x, _VARIABLE) else x for x in arguments]
        self._inputs = {
            name: (position, isinstance(value, torch.Tensor), _spec(name, value, source.file))
            for position, (name, value) in enumerate(
                zip(_input_names(program), arguments, strict=True)
            )
            if isinstance(value, _VARIABLE)
        }
        output_names = map(output_name, _paths(program.call_spec.out_spec))
        self._outputs = {
            name: (position, _spec(name, value, source.file))
            for position, (name, value) in enumerate(zip(output_names, results, strict=True))
            if value is not None
        }
        description = Description.of(
            "pytorch_export",
            [spec for *_, spec in self._inputs.values()],
            [spec for _, spec in self._outputs.values()],
        )
        self.description = replace(description, device=str(self._device))

    def run(self, request: Request) -> Tensors:
        arguments = self._arguments.copy()
        try:
            with torch.inference_mode():
                for name, array in request.inputs.items():
                    position, is_tensor, _ = self._inputs[name]
                    arguments[position] = (
                        to_torch(array, self._device) if is_tensor else array.item()
                    )
                args, kwargs = pytree.tree_unflatten(arguments, self._structure)
                results = pytree.tree_leaves(self._module(*args, **kwargs))
                # Copying from a GPU waits for it, so its errors may show only here.
                arrays = {x: _as_array(results[self._outputs[x][0]]) for x in request.outputs}
        except Exception as error:
            raise as_fault(error, request.inputs, self._device) from None
        return {
            name: conform(array, DATATYPES[self._outputs[name][1].datatype])
            for name, array in arrays.items()
        }


def _as_array(value: Any) -> Any:
    return to_numpy(value) if torch.is_tensor(value) else np.asarray(value)


def _load(file: Path, device: Any) -> Any:
    try:
        with open_archive(file, device) as stream:
            return torch.export.load(stream)
    except Exception as error:
        cause, fix = short_cause(error), ""
        if "pytree" in cause:
            fix = "; export a module that takes and returns only tensors, tuples, lists and dicts"
        elif "CUDA" in cause and device.type == "cpu":
            fix = "; move the model and its example inputs to the CPU, and export it again"
        raise LoadFailure(
            f"{file}: PyTorch {torch.__version__} cannot load it: {cause}{fix}"
        ) from None


def _user_values(specs: list[Any], kind: str, values: dict[str, Any]) -> list[Any]:
    """Stand-ins for the tensors and symbols, and the constants themselves."""
    return [
        spec.arg.value if hasattr(spec.arg, "value") else values[spec.arg.name]
        for spec in specs
        if spec.kind.name == kind
    ]


def _paths(structure: Any) -> list[tuple[Any, ...]]:
    filled = pytree.tree_unflatten(range(structure.num_leaves), structure)
    # A step has one field: an index, a key or an attribute's name.
    return [
        tuple(astuple(step)[0] for step in path) for path, _ in pytree.tree_leaves_with_path(filled)
    ]


def _input_names(program: Any) -> list[str]:
    """As `forward` spells them; the graph's own names are lower-cased and made unique."""
    positional = program.module_call_graph[0].signature.forward_arg_names
    return [
        ".".join(map(str, (key if is_keyword else positional[key], *rest)))
        for is_keyword, key, *rest in _paths(program.call_spec.in_spec)
    ]


def _spec(name: str, value: Any, file: Path) -> TensorSpec:
    if isinstance(value, torch.Tensor):
        shape = [size if isinstance(size, int) else -1 for size in value.shape]
        return TensorSpec(name, datatype_of(value.dtype, name, file), shape)
    datatype = next(datatype for kinds, datatype in _SCALARS if isinstance(value, kinds))
    return TensorSpec(name, datatype, [])


def _layer_in_training(program: Any) -> str:
    for node in program.graph.nodes:
        if schema := getattr(node.target, "_schema", None):
            given = dict(zip((x.name for x in schema.arguments), node.args, strict=False))
            if given.get("train") and given.get("p"):
                return "dropout"
            if given.get("training") and given.get("running_mean") is not None:
                return "batch normalisation"
    return ""
