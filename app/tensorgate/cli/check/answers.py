"""Finds where two answers to one request differ."""

import numpy as np

from tensorgate.cli.compare.tolerance import Tolerance, element_name
from tensorgate.contract import Tensors
from tensorgate.tensors.datatypes import BY_DTYPE, Array
from tensorgate.util.text import quote, shorten

_SLACK = {"FP16": 10, "BF16": 80}  # BF16 has three bits fewer.


def differences(
    first: Tensors, second: Tensors, tolerance: Tolerance, labels: tuple[str, str]
) -> dict[str, str]:
    """A description for each output that differs. `labels` say where the answers came from."""
    found = {x: f"output {quote(x)} is in one answer only" for x in first.keys() ^ second}
    for name in filter(second.__contains__, first):
        if text := _difference(name, first[name], second[name], tolerance, labels):
            found[name] = text
    return found


def _difference(
    name: str, first: Array, second: Array, tolerance: Tolerance, labels: tuple[str, str]
) -> str:
    here, there = labels
    if first.shape != second.shape:
        return f"{name} has shape {list(first.shape)} {here}, {list(second.shape)} {there}"
    ones, others = first.ravel(), second.ravel()
    if (datatype := BY_DTYPE[first.dtype]).kind == "float":
        slack = _SLACK.get(datatype.name, 1)
        gap = Tolerance(tolerance.relative * slack, tolerance.absolute * slack).gap(ones, others)
        position = gap.position if gap and gap.beyond else None
    else:
        position = next(map(int, np.flatnonzero(ones != others)), None)
    if position is None:
        return ""
    one, other = (shorten(str(values[position])) for values in (ones, others))
    return f"{element_name(name, first.shape, position)} is {one} {here}, {other} {there}"
