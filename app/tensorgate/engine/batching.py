"""Merging requests into one call, so that each caller gets what it would have got alone."""

import contextlib
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from tensorgate.contract import Batching, Description, Outcome, Request, Signature, Tensors
from tensorgate.errors import Fault, InvalidInput, Reason
from tensorgate.tensors.spec import TensorSpec
from tensorgate.util.text import listing, quote

Run: TypeAlias = Callable[[Request], Awaitable[Outcome]]

_MOST_KINDS = 1024


def row_count(request: Request) -> int:
    """The inputs' common first dimension; 0 if they have none."""
    rows = 0
    for array in request.inputs.values():
        size = len(array) if array.ndim else 0
        if not size or rows not in (0, size):
            return 0
        rows = size
    return rows


def check_rows(request: Request, rows: int, batching: Batching) -> None:
    """The rules of Triton's and TF-Serving's config files; ours let any request run alone."""
    if batching.refuses_larger and 0 < batching.max_rows < rows:
        raise InvalidInput(
            f"input {listing(request.inputs)} has {rows} rows, but the model's max_batch_size is "
            f"{batching.max_rows}; send them in several requests"
        )
    if batching.needs_rows and request.inputs and not rows:
        sizes = [f"{quote(name)} has {len(array)}" for name, array in request.inputs.items()]
        raise InvalidInput(
            f"every input needs the same number of rows, from 1 to {batching.max_rows}, but "
            + ", ".join(sizes[:8])
        )


def merge_key(request: Request, signature: Signature, batching: Batching) -> Hashable | None:
    """Requests with equal keys may share a call. None means that this one runs alone."""
    if batching.mode == "none":
        return None
    if batching.mode == "listed":
        return _row_shapes(request, batching)
    if not batching.is_automatic:  # Or else the runtime has tested these things.
        specs = [signature.inputs[name] for name in request.inputs]
        specs += [signature.outputs[name] for name in request.outputs]
        if any(spec.shape is not None and tuple(spec.shape[:1]) != (-1,) for spec in specs):
            return None
        if any(signature.outputs[name].optional for name in request.outputs):
            return None  # Another request's rows could decide whether such an output comes.
    return (
        request.signature,
        frozenset((name, array.dtype, array.shape[1:]) for name, array in request.inputs.items()),
        request.outputs,
        # As text, because 1, 1.0 and true are equal in Python and not to a model.
        repr(sorted(request.parameters.items())) if request.parameters else "",
    )


def alike(requests: Mapping[int, Request], batching: Batching) -> Iterable[dict[int, Request]]:
    """Regroup a batch whose inputs have changed since it was formed, as images do in decoding."""
    groups: dict[Hashable, dict[int, Request]] = {}
    for index, request in requests.items():
        groups.setdefault(_row_shapes(request, batching), {})[index] = request
    return groups.values()


def _row_shapes(request: Request, batching: Batching) -> Hashable:
    shaped = request.inputs.keys() - batching.ragged
    return frozenset((name, request.inputs[name].shape[1:]) for name in shaped)


class Merger:
    """Runs an instance's batches as merged calls.

    A model may give a merged call another layout than its requests would get alone: a graph that
    squeezes drops the batch dimension only for a single row. So unless the model's outputs are held
    to fixed shapes, one request of each kind runs alone first, and merged outputs must match it.
    """

    def __init__(self, description: Description, checks_outputs: bool) -> None:
        self._signatures = description.signatures
        self._fixed = {
            name
            for name, signature in description.signatures.items()
            if checks_outputs and all(map(_has_fixed_rows, signature.outputs.values()))
        }
        self._layouts: dict[Hashable, Hashable] = {}
        """By kind of request. None if that kind has no single layout, and so cannot be merged."""

    async def run(self, requests: Sequence[Request], run: Run) -> list[Outcome]:
        if requests[0].signature in self._fixed:
            return await self._run_halving(requests, run, are_fixed=True)
        outcomes: dict[int, Outcome] = {}
        for index, request in enumerate(requests):
            if len(requests) == 1 or self._layouts.get(_kind_of(request)) is None:
                outcomes[index] = await self._run_alone(request, run)
        if rest := {index: x for index, x in enumerate(requests) if index not in outcomes}:
            answers = await self._run_halving(list(rest.values()), run, are_fixed=False)
            outcomes.update(zip(rest, answers, strict=True))
        return [outcomes[index] for index in range(len(requests))]

    async def _run_alone(self, request: Request, run: Run) -> Outcome:
        kind, rows = _kind_of(request), row_count(request)  # Before the model can change them.
        outcome = await run(request)
        if not isinstance(outcome, Fault):
            if len(self._layouts) >= _MOST_KINDS:
                self._layouts.clear()
            layout = None if self._may_be_padded(request, outcome) else _layout_of(outcome, rows)
            if self._layouts.setdefault(kind, layout) != layout:
                self._layouts[kind] = None
        return outcome

    async def _run_halving(
        self, requests: Sequence[Request], run: Run, are_fixed: bool
    ) -> list[Outcome]:
        """If the merged call fails, halve it and run each half, so that only the culprit fails."""
        if len(requests) == 1:
            return [await (run(requests[0]) if are_fixed else self._run_alone(requests[0], run))]
        with contextlib.suppress(MemoryError):  # The halves may fit where the whole does not.
            outcome = await run(_merge(requests))
            if isinstance(outcome, Fault):
                if outcome.reason is Reason.DEVICE_LOST:
                    return [outcome] * len(requests)
            elif (parts := _split(outcome, requests)) and (
                are_fixed or all(map(self._is_as_if_alone, requests, parts))
            ):
                return list(parts)
        half = len(requests) // 2
        first = await self._run_halving(requests[:half], run, are_fixed)
        return first + await self._run_halving(requests[half:], run, are_fixed)

    def _may_be_padded(self, request: Request, outputs: Tensors) -> bool:
        """A model that takes text may pad its rows to the longest text in the call."""
        signature = self._signatures[request.signature]
        if signature.table or all(array.dtype != object for array in request.inputs.values()):
            return False
        specs = signature.outputs
        return any(x.ndim > 1 and not _has_fixed_rows(specs[name]) for name, x in outputs.items())

    def _is_as_if_alone(self, request: Request, outputs: Tensors) -> bool:
        return self._layouts.get(_kind_of(request)) == _layout_of(outputs, row_count(request))


def _has_fixed_rows(spec: TensorSpec) -> bool:
    return spec.shape is not None and -1 not in spec.shape[1:]


def _kind_of(request: Request) -> Hashable:
    shapes = tuple((name, x.dtype, x.shape[1:]) for name, x in request.inputs.items())
    parameters = hash(repr(request.parameters)) if request.parameters else 0
    return request.signature, request.outputs, shapes, parameters, min(row_count(request), 2)


def _layout_of(outputs: Tensors, rows: int) -> Hashable:
    """None if the outputs do not have one row for each row that went in."""
    if any(array.shape[:1] != (rows,) for array in outputs.values()):
        return None
    return frozenset((name, array.dtype, array.shape[1:]) for name, array in outputs.items())


def _merge(requests: Sequence[Request]) -> Request:
    """The arrays are new, so a model that writes to its inputs spoils no rerun."""
    first = requests[0]
    inputs = {name: np.concatenate([x.inputs[name] for x in requests]) for name in first.inputs}
    same_id = all(request.id == first.id for request in requests)
    same_key = all(request.routing_key == first.routing_key for request in requests)
    deadline = max(request.deadline for request in requests)
    return replace(
        first,
        inputs=inputs,
        id=first.id if same_id else "",
        deadline=deadline,
        routing_key=first.routing_key if same_key else b"",
    )


def _split(outputs: Tensors, requests: Sequence[Request]) -> list[Tensors]:
    """Empty if the outputs do not have one row for each row that went in."""
    counts = list(map(row_count, requests))
    if any(array.shape[:1] != (sum(counts),) for array in outputs.values()):
        return []
    parts, start = [], 0
    for count in counts:
        parts.append({name: array[start : start + count] for name, array in outputs.items()})
        start += count
    return parts
