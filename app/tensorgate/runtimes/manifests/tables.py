"""Inputs for models whose manifests name their columns, or say nothing of them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from tensorgate.contract import DEFAULT_SIGNATURE, Signature, Tensors
from tensorgate.errors import InvalidInput
from tensorgate.tensors.datatypes import Array
from tensorgate.tensors.spec import TensorSpec
from tensorgate.tensors.table import Table
from tensorgate.util.text import unknown

UNNAMED_INPUT = "features"
UNNAMED_OUTPUT = "predict"


@dataclass(frozen=True, slots=True)
class NamedColumns(Table):
    """Columns by name, or all of them in order as the matrix `features`."""

    def for_names(self, names: Collection[str]) -> Table:
        if list(names) != [UNNAMED_INPUT] or UNNAMED_INPUT in self.specs:
            return self
        return Table({UNNAMED_INPUT: TensorSpec(UNNAMED_INPUT, "FP64", [-1, len(self.specs)])})


class _AnyInputs(dict[str, TensorSpec]):
    def __missing__(self, name: str) -> TensorSpec:
        if not name:
            raise InvalidInput("an input needs a name")
        return TensorSpec(name, "FP64", None)


@dataclass(frozen=True, slots=True)
class AnyTensors(Table):
    """Takes tensors of any name, type and shape. The model judges them."""

    def find(self, name: str) -> TensorSpec:
        return self.specs[name]

    def for_names(self, names: Collection[str]) -> Table:
        return _AnyRows(self.specs)

    def read(self, value: Any, name: str) -> Array:
        return Table({name: self.find(name)}, frozenset([name])).read(value, name)

    def arrange(self, given: Mapping[str, Array]) -> dict[str, Array]:
        if not given:
            raise InvalidInput("expected at least one input; got none")
        return dict(given)


class _AnyRows(AnyTensors):
    """As for a matrix, a list in a row's object is that row's value and not a block of rows."""

    @property
    def matrix(self) -> TensorSpec:
        return self.specs[UNNAMED_INPUT]

    def for_names(self, names: Collection[str]) -> Table:
        return self


class _AnyOutputs(dict[str, TensorSpec]):
    def __contains__(self, name: object) -> bool:
        return bool(name)

    def __missing__(self, name: str) -> TensorSpec:
        return TensorSpec(name, "FP64", None, optional=True)


def asked_for(outputs: Tensors, names: tuple[str, ...], signature: Signature) -> Tensors:
    """A caller who names no outputs gets all that the model returned, declared or not."""
    if names == signature.default_outputs:
        return outputs
    for name in names:
        if name not in outputs and name not in signature.default_outputs:
            raise InvalidInput(unknown("output", name, outputs))
    return {name: outputs[name] for name in names if name in outputs}


def signature_of(inputs: Table | list[TensorSpec], outputs: list[TensorSpec]) -> Signature:
    """Where either is empty, the model may take or return anything."""
    unknown_outputs = _AnyOutputs({UNNAMED_OUTPUT: _AnyOutputs()[UNNAMED_OUTPUT]})
    by_name = {x.name: x for x in outputs} or unknown_outputs
    inputs = inputs or any_tensors([])
    if isinstance(inputs, list):
        return Signature(DEFAULT_SIGNATURE, {x.name: x for x in inputs}, by_name)
    return Signature(DEFAULT_SIGNATURE, inputs.specs, by_name, table=inputs)


def any_tensors(declared: list[TensorSpec]) -> AnyTensors:
    declared = declared or [TensorSpec(UNNAMED_INPUT, "FP64", None)]
    return AnyTensors(_AnyInputs({x.name: x for x in declared}))
