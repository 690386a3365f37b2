"""What both dialects decode to, and what every runtime answers."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np

from tensorgate.errors import Fault, InvalidInput
from tensorgate.tensors.conform import conform, to_tensor
from tensorgate.tensors.datatypes import BY_DTYPE, DATATYPES, Array, Datatype, unknown_datatype
from tensorgate.tensors.json import b64
from tensorgate.tensors.json.document import first, is_list
from tensorgate.tensors.json.reader import read_null_as_nan, read_tensor
from tensorgate.tensors.spec import TensorSpec, fits, shape_mismatch
from tensorgate.tensors.table import Table, copy_cells
from tensorgate.util.text import as_version, listing, quote, unknown

DEFAULT_SIGNATURE = "serving_default"

Tensors: TypeAlias = dict[str, Array]
Outcome: TypeAlias = Tensors | Fault


class Address(NamedTuple):
    """Which model a request is for. With no version or label, the server chooses the version."""

    name: str
    version: int | None = None
    label: str | None = None
    is_label_a_guess: bool = False
    """Set if the label stood where a version may too, so that an unknown one is a 404."""

    @classmethod
    def of(cls, name: str, version: int | str | None) -> Self:
        """`version` is a number, its digits or a label. None and "" name no version."""
        if not isinstance(version, str):
            return cls(name, version)
        number = as_version(version)
        return cls(name, None, version, True) if version and number is None else cls(name, number)

    @property
    def is_plain(self) -> bool:
        """Whether it names neither a version nor a label."""
        return self.version is None and self.label is None


class SequenceStep(NamedTuple):
    """A request's position in a sequence of them that share state in the model."""

    id: int | str
    starts: bool
    ends: bool
    slot: int = 0
    """Among the sequences that its instance holds; the scheduler sets it."""


class RegionPart(NamedTuple):
    """Where a tensor lies in a registered region of shared memory."""

    region: str
    offset: int
    size: int


class RegionInput(NamedTuple):
    """An input that is still to be read. `position` is its index among all the inputs."""

    position: int
    name: str
    datatype: str
    shape: Sequence[int]
    part: RegionPart


class RegionTensors(NamedTuple):
    """The tensors that a request names in shared memory. The API reads and writes them."""

    inputs: list[RegionInput]
    outputs: dict[str, RegionPart]


@dataclass(slots=True)
class Request:
    """One call to a model, whatever protocol carried it."""

    inputs: Tensors
    outputs: tuple[str, ...]
    signature: str = DEFAULT_SIGNATURE
    id: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)
    timeout_s: float | None = None
    sequence: SequenceStep | None = None
    deadline: float = math.inf
    """On the monotonic clock, which all of a machine's processes share."""

    call_id: int = 0
    """Names the request to the server while a model runs it. A warm-up has none."""

    priority: int = 0
    """1 is served first, where the model has levels. 0 is its default, and -1 was not valid."""

    regions: RegionTensors | None = None

    row_numbers: Sequence[int] = ()
    """Where its rows stood in the caller's request, if it is a part of that."""

    protocol: str = ""
    """Set if `inputs` is a whole body of this protocol, for a model that reads it `verbatim`."""

    routing_key: bytes = b""
    """The caller's X-Routing-Key, which the model's calls to others inherit."""


def verbatim(body: bytes) -> Tensors:
    """A whole body as a request's inputs or a response's outputs. It has no rows to batch."""
    return {"": np.array(body, object)}


@dataclass(slots=True)
class Response:
    """A model's answer to one request, before a protocol encodes it."""

    outputs: Tensors
    model: str
    version: int
    parameters: Mapping[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class Signature:
    """One way to call a model."""

    name: str
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    checks_shapes: bool = True
    """False where the declared shapes are only advice, and the model itself has the last word."""

    variants: Mapping[str, Sequence[TensorSpec]] = field(default_factory=dict)
    """The other datatypes, each with its shape, in which an input may come."""

    table: Table | None = None
    """Set for a tabular model, whose inputs may come in any form that this can arrange."""

    usual_outputs: tuple[str, ...] = ()
    """Set where the other outputs come only on request."""

    rank_notes: Mapping[int, str] = field(default_factory=dict)
    """The likely cause of an input with this many dimensions too many, or too few if negative."""

    listed_rows: int = 0
    """Set where each row is a text that the runtime answers by itself. Whatever the model's
    `Batching`, it then gets waiting requests as a list, with up to this many rows in all."""

    example: Mapping[str, Any] | None = None
    """BYTES inputs that show what the model is for, as nested lists."""

    checks_parameters: bool = False
    """Set where a request's parameter is obeyed or refused, so that no protocol may drop one."""

    @property
    def default_outputs(self) -> tuple[str, ...]:
        """What a caller gets who names none."""
        return self.usual_outputs or tuple(self.outputs)

    @classmethod
    def of(
        cls,
        inputs: Iterable[TensorSpec],
        outputs: Iterable[TensorSpec],
        name: str = DEFAULT_SIGNATURE,
        checks_shapes: bool = True,
    ) -> Self:
        return cls(name, {s.name: s for s in inputs}, {s.name: s for s in outputs}, checks_shapes)

    def input(self, name: str) -> TensorSpec:
        if name not in self.inputs:
            raise InvalidInput(unknown("input", name, self.inputs))
        return self.inputs[name]

    def variant(self, spec: TensorSpec, datatype: object) -> TensorSpec:
        """The form of this input that has `datatype`; `spec` itself if no other has."""
        return next((x for x in self.variants.get(spec.name, ()) if x.datatype == datatype), spec)

    def output(self, name: str) -> TensorSpec:
        if name not in self.outputs:
            raise InvalidInput(unknown("output", name, self.outputs))
        return self.outputs[name]

    def accept(self, name: str, datatype: str, shape: Sequence[int]) -> Datatype:
        """Check one input's name, datatype and shape. Every kind of request comes through here.

        A table takes tensors as they describe themselves, and judges them together in `complete`.
        """
        if self.table:
            if datatype not in DATATYPES:
                raise InvalidInput(f"input {quote(name)}: {unknown_datatype(datatype)}")
            if datatype == "BF16":
                raise InvalidInput(f"input {quote(name)}: this model takes no BF16; send FP32")
            return DATATYPES[datatype]
        spec = self.input(name)
        if (
            datatype != spec.datatype
            and datatype != (spec := self.variant(spec, datatype)).datatype
        ):
            came = f"{datatype}; values are never cast"
            if datatype not in DATATYPES:
                came = f"the {unknown_datatype(datatype)}"
            raise InvalidInput(
                f"input {quote(name)}: expected datatype {spec.datatype}, got {came}"
            )
        if self.checks_shapes and not fits(shape, spec.shape):
            note = self.rank_notes.get(len(shape) - len(spec.shape or ()), "")
            raise InvalidInput(f"input {quote(name)}: {shape_mismatch(shape, spec.shape)}{note}")
        return DATATYPES[datatype]

    def complete(self, inputs: Tensors) -> Tensors:
        """Check that no input is missing, once each was accepted, and arrange a table."""
        if self.table:
            return self.table.arrange(inputs)
        self.check_complete(inputs)
        return inputs

    def spec_for(self, value: Any, name: str) -> TensorSpec:
        """Where JSON names no datatype, a first element that is text picks the BYTES variant."""
        spec = self.input(name)
        if name in self.variants:
            while is_list(value):
                value = first(value)
            if type(value) is str or b64.is_element(value):
                return self.variant(spec, "BYTES")
        return spec

    def read(self, value: Any, name: str) -> Array:
        """Read one input from JSON that names no datatype."""
        if self.table:
            return self.table.read(value, name)
        return read_tensor(value, name, DATATYPES[self.spec_for(value, name).datatype])

    def read_as(self, value: Any, name: str, datatype: Datatype, content_type: object) -> Array:
        """Read one input from JSON that names its datatype, and perhaps MLServer's codec."""
        if self.table:
            return self.table.read_as(value, name, datatype, content_type)
        # MLServer's codecs write NaN as null. From anyone else it may have been Infinity.
        return read_tensor(
            value, name, datatype, None if content_type is None else read_null_as_nan
        )

    def missing(self, given: Collection[str]) -> list[str]:
        return [name for name, s in self.inputs.items() if not s.optional and name not in given]

    def check_complete(self, given: Collection[str]) -> None:
        """`given` holds only known names."""
        if len(given) < len(self.inputs) and (missing := self.missing(given)):
            raise InvalidInput(f"missing input {listing(missing)}; got {listing(given)}")

    def check(self, request: Request) -> None:
        """Check a request that was not decoded against this signature, and arrange its table."""
        if request.protocol:
            return
        request.inputs = self.arrange(request.inputs)
        for name in request.outputs:
            self.output(name)

    def arrange(self, inputs: Tensors) -> Tensors:
        """Check a request's tensors, and return them as the model takes them. Copies nothing."""
        for name, array in inputs.items():
            self.accept(name, BY_DTYPE[array.dtype].name, array.shape)
        return self.complete(inputs)

    def bind(self, inputs: Mapping[str, Any]) -> Tensors:
        """Return checked copies of in-memory values: arrays, lists, scalars or pandas columns.

        `inputs` may be a DataFrame. In a table, None and NaN are missing cells.
        """
        given = {str(name): value for name, value in inputs.items()}
        if len(given) < len(inputs.keys()):
            raise InvalidInput(f"an input is given twice among {listing(given)}")
        if self.table and not self.table.matrix and len(given) == 1:
            (only,) = given.values()
            if hasattr(only, "columns"):  # A DataFrame's columns go by name, not by position.
                return self.bind(only)
        for name, value in given.items():
            try:
                given[name] = copy_cells(value, name) if self.table else self._copy(value, name)
            except ValueError as error:
                raise InvalidInput(f"input {quote(name)}: {error}") from None
        return self.arrange(given)

    def _copy(self, value: Any, name: str) -> Array:
        spec = self.input(name)
        if name in self.variants:
            spec = self.variant(spec, BY_DTYPE[to_tensor(value).dtype].name)
        datatype = DATATYPES[spec.datatype]
        # As in JSON, a plain 2 is a float too. An array of integers is not.
        is_plain = datatype.kind == "float" and isinstance(value, list | tuple | int)
        if is_plain and np.asarray(value).dtype.kind in "iu":
            value = np.asarray(value, np.float64)
        return conform(value, datatype)


class QueuePolicy(NamedTuple):
    """The limits on the waiting requests of one priority level. 0 is no limit."""

    max_size: int
    timeout_s: float
    delays: bool
    """Whether a request that times out goes behind its level's others, instead of failing."""


class QueueRules(NamedTuple):
    """A model's priority levels, from 1 to `levels`, and their limits."""

    levels: int
    default_level: int
    default_policy: QueuePolicy
    policies: Mapping[int, QueuePolicy]


@dataclass(frozen=True, slots=True)
class Batching:
    """How a model's waiting requests may be run together."""

    max_rows: int = 0
    delay_s: float = 0
    mode: Literal["merged", "listed", "none"] = "none"
    """Whether waiting requests are joined into one, passed as a list, or run one by one."""

    refuses_larger: bool = False
    needs_rows: bool = False
    """Triton's rule: every input starts with the same batch dimension, of 1 or more."""

    ragged: frozenset[str] = frozenset()
    """Inputs whose shapes may differ within a list."""

    queue: QueueRules | None = None
    is_automatic: bool = False
    """Whether the runtime chose this with no setting. Clients are then told of no batching."""


@dataclass(frozen=True, slots=True)
class SequenceRules:
    """The limits of a model that keeps state between requests."""

    slots: int
    """How many sequences one instance holds at once."""

    idle_s: float


class _LocalCache(dict[object, Any]):
    """A dict that arrives empty in another process."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _LocalCache, ()


@dataclass(frozen=True, slots=True)
class Description:
    """What a loaded model says about itself."""

    platform: str
    signatures: Mapping[str, Signature]
    unusable: Mapping[str, str] = field(default_factory=dict)
    """Why each of the model's other signatures cannot be called."""

    device: str = ""
    """Where it runs, as "cpu" or "cuda:0". Empty if the model's own code decides."""

    batching: Batching = Batching()
    streams: bool = False
    """Whether a request gets any number of responses, each sent by the model as it is ready."""

    sequences: SequenceRules | None = None
    class_labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    classes: Sequence[Any] = ()
    """A classifier's classes as JSON values, in the order of its scores."""

    manifest_config: Mapping[str, Any] | None = None
    """The reply to a request for the model's config, if its manifest gives one."""

    signature_defs: Mapping[str, Any] | None = None
    """A SavedModel's own account of its signatures."""

    verbatim: tuple[str, ...] = ()
    """The protocols whose bodies the model reads and answers itself."""

    envelopes: dict[object, Any] = field(
        default_factory=_LocalCache, init=False, repr=False, compare=False
    )
    """What the v2 decoder remembers of small requests that this description accepted."""

    @classmethod
    def of(cls, platform: str, inputs: Iterable[TensorSpec], outputs: Iterable[TensorSpec]) -> Self:
        return cls(platform, {DEFAULT_SIGNATURE: Signature.of(inputs, outputs)})

    @property
    def is_batched(self) -> bool:
        """Whether each tensor's first dimension counts separate items, as Triton means it."""
        signature = self.signatures.get(DEFAULT_SIGNATURE) or Signature.of((), ())
        specs = (*signature.inputs.values(), *signature.outputs.values())
        is_declared = bool(self.batching.max_rows) and not self.batching.is_automatic
        return is_declared and all(x.shape and x.shape[0] == -1 for x in specs)

    def signature(self, name: str = "") -> Signature:
        name = name or DEFAULT_SIGNATURE
        if name not in self.signatures:
            raise InvalidInput(
                self.unusable.get(name) or unknown("signature", name, self.signatures)
            )
        return self.signatures[name]
