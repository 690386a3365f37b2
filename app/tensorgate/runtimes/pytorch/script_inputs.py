"""What a TorchScript module's `forward` takes.

A tensor's datatype and shape come from model.toml, else from the example that it was traced with,
else from its first layer. A trace's sizes are enforced, except the first. It has lost the model's
own checks and branches, so other sizes may give wrong answers and no error.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from tensorgate.errors import InvalidInput, LoadFailure
from tensorgate.runtimes.base import ModelSource
from tensorgate.runtimes.pytorch.calls import datatype_of, to_torch
from tensorgate.tensors.datatypes import DATATYPES, Array, blank
from tensorgate.tensors.spec import TensorSpec, fits, shape_mismatch
from tensorgate.util.text import quote, unknown

_SCALARS = {"bool": "BOOL", "int": "INT64", "float": "FP64", "str": "BYTES"}
PLAIN_TYPES: dict[str, tuple[str, list[int]]] = {
    **{kind: (datatype, []) for kind, datatype in _SCALARS.items()},
    **{f"List[{kind}]": (datatype, [-1]) for kind, datatype in _SCALARS.items()},
}
_OTHER_SIZES = "; if the trace suits other sizes, declare them under [torchscript] in model.toml"
_TRIAL_ROWS = 2  # One might be squeezed away.
_TRIAL_LENGTH = 8
_TRIAL_SIDE = 224


@dataclass(frozen=True, slots=True)
class Argument:
    """One argument of `forward`, with where its datatype and shape came from."""

    spec: TensorSpec
    is_tensor: bool
    origin: Literal["stated", "traced", "assumed"]
    trial_shape: Sequence[int] | None
    defaults_to_none: bool = False
    """An Optional with no default: callers may leave it out, but we must pass it."""

    def zeros(self, growth: int) -> Array:
        """A value for a trial call, with each open size multiplied by `growth`."""
        datatype = DATATYPES[self.spec.datatype]
        sizes = zip(self.trial_shape or (), self.spec.shape or (), strict=True)
        shape = [size * growth if declared == -1 else size for size, declared in sizes]
        return blank(shape, datatype.dtype)

    def value(self, array: Array, device: Any) -> Any:
        name, shape = self.spec.name, self.spec.shape
        if self.origin != "assumed" and not fits(array.shape, shape):
            fix = _OTHER_SIZES if self.origin == "traced" else ""
            raise InvalidInput(f"input {quote(name)}: {shape_mismatch(array.shape, shape)}{fix}")
        if self.is_tensor:
            return to_torch(array, device)
        if array.dtype.kind != "O":
            return array.tolist()
        try:
            texts = [item.decode() for item in array.flat]
        except UnicodeDecodeError:
            raise InvalidInput(
                f"input {quote(name)}: TorchScript strings must be UTF-8, got other bytes"
            ) from None
        return texts if array.ndim else texts[0]


def without_optional(kind: Any) -> tuple[Any, bool]:
    is_optional = isinstance(kind, torch.OptionalType)
    return kind.getElementType() if is_optional else kind, is_optional


def is_traced(module: Any) -> bool:
    return any(map(_example, _recorded_types(module)))


def weights_datatype(module: Any, name: str, file: Path) -> str:
    dtypes = (weight.dtype for weight in module.parameters() if weight.is_floating_point())
    return datatype_of(next(dtypes, torch.float32), name, file)


def candidate_arguments(module: Any, source: ModelSource) -> Iterator[list[Argument]]:
    """The ways to read `forward`'s arguments, from the most specific to the most general."""
    arguments = list(_arguments(module, source))
    tensors = [x for x in arguments if x.is_tensor and not x.spec.optional]
    is_unknown = (
        len(tensors) == 1 and tensors[0].spec.shape is None and tensors[0].origin == "assumed"
    )
    if is_unknown and (guess := _as_the_first_layer_takes(tensors[0], module)):
        yield [guess if argument is tensors[0] else argument for argument in arguments]
    yield arguments


def _recorded_types(module: Any) -> list[Any]:
    return [value.type() for value in module.graph.inputs()][1:]


def _example(kind: Any) -> Any:
    return kind if isinstance(kind, torch.TensorType) and kind.sizes() is not None else None


def _arguments(module: Any, source: ModelSource) -> Iterator[Argument]:
    parameters, file = module.forward.schema.arguments[1:], source.file
    declared = {tensor.name: tensor.spec() for tensor in source.config.torchscript.inputs}
    tensors = [
        x.name for x in parameters if isinstance(without_optional(x.type)[0], torch.TensorType)
    ]
    for name, spec in declared.items():
        if name not in tensors:
            raise LoadFailure(
                f"{file}: [torchscript]: {unknown('tensor', name, tensors, 'forward')}"
            )
        if spec.datatype == "BYTES":
            raise LoadFailure(f"{file}: [torchscript]: tensor {quote(name)} cannot hold BYTES")

    for parameter, recorded in zip(parameters, _recorded_types(module), strict=True):
        name, has_default = parameter.name, parameter.has_default_value()
        kind, is_optional = without_optional(parameter.type)
        if name in declared:
            argument = Argument(declared[name], True, "stated", _trial_shape(declared[name]))
        elif example := _example(recorded):
            sizes = example.sizes()
            shape = [-1, *sizes[1:]] if sizes else []
            spec = TensorSpec(name, datatype_of(example.dtype(), name, file), shape)
            argument = Argument(spec, True, "traced", sizes)
        elif name in tensors:
            spec = TensorSpec(name, weights_datatype(module, name, file), None)
            argument = Argument(spec, True, "assumed", None)
        elif str(kind) in PLAIN_TYPES:
            spec = TensorSpec(name, *PLAIN_TYPES[str(kind)])
            argument = Argument(spec, False, "stated", _trial_shape(spec))
        elif has_default:
            continue
        else:
            raise LoadFailure(
                f"{file}: forward's argument {quote(name)} is a {kind}, which no tensor can "
                "carry; give each tensor an argument of its own, or use torch.export"
            )
        yield replace(
            argument,
            spec=replace(argument.spec, optional=has_default or is_optional),
            defaults_to_none=is_optional and not has_default,
        )


def _trial_shape(spec: TensorSpec) -> list[int] | None:
    if spec.shape is None:
        return None
    open_size = _TRIAL_SIDE if len(spec.shape) == 4 else _TRIAL_LENGTH
    return [
        size if size != -1 else open_size if axis else _TRIAL_ROWS
        for axis, size in enumerate(spec.shape)
    ]


def _as_the_first_layer_takes(argument: Argument, module: Any) -> Argument | None:
    layers = (x for x in module.modules() if torch.is_tensor(getattr(x, "weight", None)))
    if (layer := next(layers, None)) is None:
        return None
    spec, sizes = argument.spec, list(layer.weight.shape)
    if layer.original_name == "Embedding":
        spec = replace(spec, datatype="INT64", shape=[-1, -1])
    elif layer.original_name in ("Linear", "Conv1d", "Conv2d"):
        spec = replace(spec, shape=[-1, sizes[1], *[-1] * len(sizes[2:])])
    else:
        return None
    return replace(argument, spec=spec, trial_shape=_trial_shape(spec))
