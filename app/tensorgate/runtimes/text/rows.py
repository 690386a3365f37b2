"""Runs the rows of several requests together, sorted by length, since padding is the main cost."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tensorgate.contract import DEFAULT_SIGNATURE, Outcome, Request, Signature, Tensors
from tensorgate.errors import Fault, InvalidInput, Reason
from tensorgate.runtimes.base import ModelSource, Outputs
from tensorgate.runtimes.faults import as_call_fault
from tensorgate.runtimes.frameworks.devices import CPU
from tensorgate.runtimes.text.signatures import TRUNCATED, Task
from tensorgate.tensors.datatypes import DATATYPES, object_array
from tensorgate.tensors.spec import TensorSpec
from tensorgate.util.text import counted, quote, unknown

_USUAL_BATCH_ROWS = 64
# Clients of MLServer and of Triton's generate routes send these of their own accord.
_CLIENTS_PARAMETERS = ("content_type", "headers", "stream")


@dataclass(frozen=True, slots=True)
class CallLimits:
    """How many rows share one call to the network. Both figures are in tokens."""

    padding: int
    """About what a further call costs. More padding than this is not worth having."""

    size: int


_GPU_LIMITS = CallLimits(2048, 16_384)


@dataclass(frozen=True, slots=True)
class Cells:
    """One row of a request's inputs."""

    request: Request
    index: int

    def get(self, name: str) -> Any:
        array = self.request.inputs[name]
        return array[self.index if len(array) > 1 else 0]

    def text(self, name: str) -> str:
        return decoded(self.get(name), self.where(name))

    def where(self, name: str) -> str:
        numbers = self.request.row_numbers
        return f"input {quote(name)} at [{numbers[self.index] if numbers else self.index}]"


@dataclass(slots=True)
class Row:
    """One item that is ready for the network, and then its answer."""

    item: Any
    tokens: int
    is_cut: bool = False
    features: Mapping[str, Any] = field(default_factory=dict)
    """What the tokenizer made of it."""

    group: Hashable = None
    """Only rows of one group share a call."""

    answer: dict[str, Any] = field(default_factory=dict)


class RowTask(ABC):
    """A task that answers each row by itself, whichever rows share its call."""

    task: Task
    example: Mapping[str, Any]
    more_inputs: Sequence[TensorSpec] = ()
    more_outputs: Sequence[TensorSpec] = ()
    """Further outputs, or more exact forms of the task's own."""

    on_request: Collection[str] = ("tokens", "scores")
    parameters: Collection[str] = ()
    classes: Sequence[str] = ()

    @abstractmethod
    def prepare(self, cells: Cells) -> Row:
        """Check and measure one row. Raises InvalidInput."""

    @abstractmethod
    def compute(self, rows: Sequence[Row]) -> Mapping[str, Any]:
        """Make one call to the network. Each output has one element for each row."""


class RowBatcher:
    """Answers requests with a `RowTask`."""

    def __init__(self, task: RowTask, source: ModelSource, device: str, on_cpu: CallLimits) -> None:
        self._task, self._name = task, source.name
        self._limits = on_cpu if device == CPU else _GPU_LIMITS
        config, fixed = source.config, task.task
        signature = Signature.of(
            (*fixed.inputs, *task.more_inputs),
            (*fixed.outputs, *task.more_outputs),
            DEFAULT_SIGNATURE,
        )
        stated = config.max_batch_size
        self.signature = replace(
            signature,
            usual_outputs=tuple(x for x in signature.outputs if x not in task.on_request),
            listed_rows=_USUAL_BATCH_ROWS if stated is None else stated,
            example=task.example,
            checks_parameters=True,
        )

    def run(self, request: Request) -> Tensors:
        rows = self._prepare(request)
        self._compute(rows)
        return self._outputs(request, rows)

    def run_listed(self, requests: Sequence[Request]) -> list[Outcome]:
        prepared = [self._attempt(self._prepare, request) for request in requests]
        ready = [row for rows in prepared if not isinstance(rows, Fault) for row in rows]
        if fault := self._attempt(self._compute, ready):
            if fault.reason is Reason.DEVICE_LOST:
                return [fault] * len(requests)
            return [self._attempt(self.run, x) for x in requests]  # Only the culprit fails.
        return [
            rows if isinstance(rows, Fault) else self._outputs(request, rows)
            for request, rows in zip(requests, prepared, strict=True)
        ]

    def _attempt(self, step: Any, argument: object) -> Any:
        try:
            return step(argument)
        except Exception as error:
            return as_call_fault(error, self._name)

    def _prepare(self, request: Request) -> list[Row]:
        refuse_other_parameters(request, self._task.parameters)
        count = max(map(len, request.inputs.values()))
        for name, array in request.inputs.items():
            if not array.size:
                raise InvalidInput(f"input {quote(name)}: expected at least one element, got none")
            if len(array) not in (1, count):
                raise InvalidInput(
                    f"input {quote(name)}: expected {count} rows, or one for all of them; "
                    f"got {counted(len(array), 'row')}"
                )
        return [self._task.prepare(Cells(request, index)) for index in range(count)]

    def _compute(self, rows: Sequence[Row]) -> None:
        for call in plan_calls(rows, self._limits):
            for name, values in self._task.compute(call).items():
                for row, value in zip(call, values, strict=True):
                    row.answer[name] = value

    def _outputs(self, request: Request, rows: Sequence[Row]) -> Tensors:
        outputs = {}
        for name in request.outputs:
            values: list[Any] = [x.tokens if name == "tokens" else x.answer[name] for x in rows]
            datatype = DATATYPES[self.signature.outputs[name].datatype]
            if datatype.kind == "bytes":
                outputs[name] = object_array([value.encode() for value in values])
            else:
                outputs[name] = np.array(values, datatype.dtype)
        cut = sum(row.is_cut for row in rows)
        return Outputs(outputs, {TRUNCATED: cut}) if cut else outputs


def plan_calls(rows: Sequence[Row], limits: CallLimits) -> Iterator[list[Row]]:
    """Each call is padded to its first row, which is its longest."""
    groups: dict[Hashable, list[Row]] = {}
    for row in sorted(rows, key=lambda row: -row.tokens):
        groups.setdefault(row.group, []).append(row)
    for first, *rest in groups.values():
        call, padding = [first], 0
        for row in rest:
            width = call[0].tokens
            padding += width - row.tokens
            if padding > limits.padding or width * (len(call) + 1) > limits.size:
                yield call
                call, padding = [], 0
            call.append(row)
        yield call


def decoded(data: bytes, where: str) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise InvalidInput(
            f"{where}: expected UTF-8 text, got other bytes from byte {error.start}"
        ) from None


def refuse_other_parameters(request: Request, known: Collection[str]) -> None:
    for name in request.parameters:
        if name not in known and name not in _CLIENTS_PARAMETERS:
            raise InvalidInput(unknown("parameter", name, known))


def bad_parameter(name: str, expected: str, value: object) -> InvalidInput:
    came = quote(value if isinstance(value, str) else str(value))
    return InvalidInput(f"parameter {quote(name)}: expected {expected}, got {came}")
