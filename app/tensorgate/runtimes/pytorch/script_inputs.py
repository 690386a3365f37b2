"""What a TorchScript module's `forward` takes.

A tensor's datatype and shape come from model.toml, else from the example that it was traced with,
else from its first layer. A trace's sizes are enforced, except the first. It has lost the model's
own checks and branches, so other sizes may give wrong answers and no error.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any, Literal

import torch

from tensorgate.errors import InvalidInput, LoadFailure
from tensorgate.runtimes.base import ModelSource
from tensorgate.runtimes.pytorch.calls import datatype_of, to_torch
from tensorgate.runtimes.pytorch.script_lists import fixed_length, holds_tensors, traced_examples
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

    item_of: str = ""
    """The list or tuple that this tensor is an item of, if that is what `forward` takes."""

    is_stacked: bool = False
    """Whether `forward` takes a list of any length, which runs along the tensor's first axis."""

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
        if self.is_stacked:
            if not array.ndim:
                raise InvalidInput(f"input {quote(name)}: expected a list of tensors, got a scalar")
            return list(to_torch(array, device).unbind())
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
    if (
        is_unknown
        and not tensors[0].is_stacked
        and (guess := _as_the_first_layer_takes(tensors[0], module))
    ):
        yield [guess if argument is tensors[0] else argument for argument in arguments]
    yield arguments


def _recorded_types(module: Any) -> list[Any]:
    return [value.type() for value in module.graph.inputs()][1:]


def _example(kind: Any) -> Any:
    return kind if isinstance(kind, torch.TensorType) and kind.sizes() is not None else None


def _arguments(module: Any, source: ModelSource) -> Iterator[Argument]:
    parameters, file = module.forward.schema.arguments[1:], source.file
    declared = {tensor.name: tensor.spec() for tensor in source.config.torchscript.inputs}
    tensors: list[str] = []

    def tensor(name: str, example: tuple[Any, list[int]] | None) -> Argument:
        """`example` is the datatype and the sizes that it was traced with."""
        tensors.append(name)
        if name in declared:
            return Argument(declared[name], True, "stated", _trial_shape(declared[name]))
        if example is None:
            spec = TensorSpec(name, weights_datatype(module, name, file), None)
            return Argument(spec, True, "assumed", None)
        dtype, sizes = example
        spec = TensorSpec(name, datatype_of(dtype, name, file), [-1, *sizes[1:]] if sizes else [])
        return Argument(spec, True, "traced", sizes)

    takes_lists = any(holds_tensors(parameter.type) for parameter in parameters)
    examples = dict(enumerate(traced_examples(file) if takes_lists else ()))
    values = list(module.graph.inputs())[1:]
    for index, (parameter, value) in enumerate(zip(parameters, values, strict=True)):
        name, has_default = parameter.name, parameter.has_default_value()
        kind, is_optional = without_optional(parameter.type)
        example = examples.get(index)
        if holds_tensors(parameter.type) and not has_default:
            stated = takewhile(declared.__contains__, map(f"{name}.{{}}".format, count()))
            length = fixed_length(kind, value) or len(list(stated))
            for position in range(length):
                item = tensor(f"{name}.{position}", _form_of(example and example[position]))
                yield replace(item, item_of=name)
            if not length:
                yield replace(tensor(name, None), is_stacked=True)
            continue
        if isinstance(kind, torch.TensorType):
            recorded = _example(value.type())
            argument = tensor(
                name, (recorded.dtype(), recorded.sizes()) if recorded else _form_of(example)
            )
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
    for name, spec in declared.items():
        if name not in tensors:
            raise LoadFailure(
                f"{file}: [torchscript]: {unknown('tensor', name, tensors, 'forward')}"
            )
        if spec.datatype == "BYTES":
            raise LoadFailure(f"{file}: [torchscript]: tensor {quote(name)} cannot hold BYTES")


def _form_of(tensor: Any) -> tuple[Any, list[int]] | None:
    return None if tensor is None else (tensor.dtype, list(tensor.shape))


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
