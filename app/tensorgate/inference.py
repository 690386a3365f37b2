"""What both dialects decode to, and what every runtime answers."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeAlias

from tensorgate.errors import Fault, InvalidInput
from tensorgate.tensors.datatypes import BY_DTYPE, Array
from tensorgate.tensors.spec import TensorSpec, fits, shape_mismatch
from tensorgate.wording import listing, quote, unknown

DEFAULT_SIGNATURE = "serving_default"

Tensors: TypeAlias = dict[str, Array]
Outcome: TypeAlias = Tensors | Fault


class Address(NamedTuple):
    """Which model a request is for. With no version or label, its highest served version."""

    name: str
    version: int | None = None
    label: str | None = None


@dataclass(slots=True)
class Request:
    inputs: Tensors
    outputs: tuple[str, ...]
    signature: str = DEFAULT_SIGNATURE
    id: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)
    timeout_s: float | None = None


@dataclass(frozen=True, slots=True)
class Signature:
    """One way to call a model."""

    name: str
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]

    @classmethod
    def of(
        cls,
        inputs: Iterable[TensorSpec],
        outputs: Iterable[TensorSpec],
        name: str = DEFAULT_SIGNATURE,
    ) -> Self:
        return cls(name, {s.name: s for s in inputs}, {s.name: s for s in outputs})

    def input(self, name: str) -> TensorSpec:
        if name not in self.inputs:
            raise InvalidInput(unknown("input", name, self.inputs))
        return self.inputs[name]

    def output(self, name: str) -> TensorSpec:
        if name not in self.outputs:
            raise InvalidInput(unknown("output", name, self.outputs))
        return self.outputs[name]

    def check_shape(self, spec: TensorSpec, shape: Sequence[int]) -> None:
        if not fits(shape, spec.shape):
            raise InvalidInput(f"input {quote(spec.name)}: {shape_mismatch(shape, spec.shape)}")

    def missing(self, given: Collection[str]) -> list[str]:
        return [name for name, s in self.inputs.items() if not s.optional and name not in given]

    def check_complete(self, given: Collection[str]) -> None:
        """`given` holds only known names."""
        if len(given) < len(self.inputs) and (missing := self.missing(given)):
            raise InvalidInput(f"missing input {listing(missing)}; got {listing(given)}")

    def check(self, request: Request) -> None:
        """Check a request that was not decoded against this signature."""
        for name, array in request.inputs.items():
            spec, came = self.input(name), BY_DTYPE[array.dtype].name
            if came != spec.datatype:
                raise InvalidInput(f"input {quote(name)}: expected {spec.datatype}, got {came}")
            self.check_shape(spec, array.shape)
        self.check_complete(request.inputs)
        for name in request.outputs:
            self.output(name)


@dataclass(frozen=True, slots=True)
class Description:
    """What a loaded model says about itself."""

    platform: str
    signatures: Mapping[str, Signature]

    @classmethod
    def of(cls, platform: str, inputs: Iterable[TensorSpec], outputs: Iterable[TensorSpec]) -> Self:
        return cls(platform, {DEFAULT_SIGNATURE: Signature.of(inputs, outputs)})

    def signature(self, name: str = "") -> Signature:
        name = name or DEFAULT_SIGNATURE
        if name not in self.signatures:
            raise InvalidInput(unknown("signature", name, self.signatures))
        return self.signatures[name]
