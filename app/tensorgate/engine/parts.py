"""Runs a large request of independent texts in parts, so that other callers get turns between."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

import numpy as np

from tensorgate.contract import Outcome, Request, Tensors
from tensorgate.runtimes.base import Outputs

_PART_BYTES = 16_000  # About 4,000 tokens.
_ROW_BYTES = 3000  # Most models read no more of a text than this.


def split(request: Request, rows: int, max_rows: int) -> list[list[int]]:
    """The row numbers of each part, with texts of similar length together. Empty if it is small.

    An input with one row goes with every row of the others.
    """
    arrays = request.inputs.values()
    if (
        rows < 2
        or request.row_numbers
        or any(len(array) not in (1, rows) or not array.size for array in arrays)
    ):
        return []
    sizes = np.zeros(rows, np.int64)
    for array in arrays:
        lengths = np.fromiter(map(len, array.flat), np.int64, array.size).reshape(len(array), -1)
        sizes += np.minimum(lengths, _ROW_BYTES).sum(axis=1)
    order = sizes.argsort(kind="stable")
    parts, ends, start = [], sizes[order].cumsum(), 0
    while start < rows:
        end = min(start + max_rows, int(ends.searchsorted(ends[start] + _PART_BYTES, "right")))
        parts.append(order[start:end].tolist())
        start = end
    return parts if len(parts) > 1 else []


async def run_in_parts(
    request: Request, parts: list[list[int]], run: Callable[[Request], Awaitable[Outcome | None]]
) -> Outcome | None:
    """The response's parameters are counts, which are added up."""
    answers: list[Tensors] = []
    counts: dict[str, int] = {}
    for part in parts:
        inputs = {name: x[part] if len(x) > 1 else x for name, x in request.inputs.items()}
        outcome = await run(replace(request, inputs=inputs, row_numbers=part))
        if not isinstance(outcome, dict):
            return outcome
        answers.append(outcome)
        for name, count in getattr(outcome, "parameters", {}).items():
            counts[name] = counts.get(name, 0) + count
    order = np.concatenate(parts).argsort()
    outputs = {name: np.concatenate([x[name] for x in answers])[order] for name in answers[0]}
    return Outputs(outputs, counts) if counts else outputs
