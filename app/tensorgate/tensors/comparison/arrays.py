"""How two answers differ, as arrays by name. The rules are those of `values`."""

from collections.abc import Mapping

import numpy as np

from tensorgate.tensors.comparison.tolerance import Tolerance, element_name
from tensorgate.tensors.comparison.values import Comparison
from tensorgate.tensors.datatypes import BY_DTYPE, Array
from tensorgate.util.text import quote, shorten


def array_differences(
    first: Mapping[str, Array],
    second: Mapping[str, Array],
    tolerance: Tolerance,
    labels: tuple[str, str] = ("", ""),
    slack: Mapping[str, float] = {},
) -> dict[str, str]:
    """A description for each output that differs. `labels` say where the answers came from.

    `slack` multiplies the tolerance, by datatype.
    """
    found = {x: f"output {quote(x)} is in one answer only" for x in first.keys() ^ second}
    for name in filter(second.__contains__, first):
        times = slack.get(BY_DTYPE[first[name].dtype].name, 1)
        allowed = Tolerance(tolerance.relative * times, tolerance.absolute * times)
        if text := _difference(name, first[name], second[name], allowed, labels):
            found[name] = text
    return found


def _difference(
    name: str, first: Array, second: Array, tolerance: Tolerance, labels: tuple[str, str]
) -> str:
    here, there = labels
    datatype = BY_DTYPE[first.dtype]
    if first.dtype != second.dtype:
        return f"{name} is {datatype.name} {here}, {BY_DTYPE[second.dtype].name} {there}"
    if first.shape != second.shape:
        return f"{name} has shape {list(first.shape)} {here}, {list(second.shape)} {there}"
    ones, others = first.ravel(), second.ravel()
    if datatype.kind == "float":
        gap = tolerance.gap(ones, others)
        position = gap.position if gap and gap.beyond else None
    else:
        unequal = map(int, np.flatnonzero(ones != others))
        position = next((i for i in unequal if _differ(ones[i], others[i], tolerance)), None)
    if position is None:
        return ""
    one, other = (shorten(str(values[position])) for values in (ones, others))
    return f"{element_name(name, first.shape, position)} is {one} {here}, {other} {there}"


def _differ(one: object, other: object, tolerance: Tolerance) -> bool:
    (comparison := Comparison(tolerance)).compare(one, other)
    return bool(comparison.differences)
