"""Merging requests into one call, so that each caller gets what it would have got alone."""

import contextlib
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tensorgate.contract import Batching, Outcome, Request, Signature, Tensors
from tensorgate.errors import Fault, InvalidInput
from tensorgate.util.text import listing, quote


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
    specs = [signature.inputs[name] for name in request.inputs]
    specs += [signature.outputs[name] for name in request.outputs]
    if any(spec.shape is not None and tuple(spec.shape[:1]) != (-1,) for spec in specs):
        return None
    return (
        request.signature,
        frozenset((name, array.dtype, array.shape[1:]) for name, array in request.inputs.items()),
        request.outputs,
        # As text, because 1, 1.0 and true are equal in Python and not to a model.
        repr(sorted(request.parameters.items())),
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


async def run_merged(
    requests: Sequence[Request], run: Callable[[Request], Awaitable[Outcome]]
) -> list[Outcome]:
    """If the merged call fails, halve it and run each half, so that only the culprit fails."""
    if len(requests) == 1:
        return [await run(requests[0])]
    with contextlib.suppress(MemoryError):  # The halves may fit where the whole does not.
        outcome = await run(_merge(requests))
        if not isinstance(outcome, Fault) and (parts := _split(outcome, requests)):
            return list(parts)
    half = len(requests) // 2
    return await run_merged(requests[:half], run) + await run_merged(requests[half:], run)


def _merge(requests: Sequence[Request]) -> Request:
    """The arrays are new, so a model that writes to its inputs spoils no rerun."""
    first = requests[0]
    inputs = {name: np.concatenate([x.inputs[name] for x in requests]) for name in first.inputs}
    same_id = all(request.id == first.id for request in requests)
    deadline = max(request.deadline for request in requests)
    return replace(first, inputs=inputs, id=first.id if same_id else "", deadline=deadline)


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
