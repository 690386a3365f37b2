"""Compares answers to one request: any two, or those of a version's instances."""

import numpy as np

from tensorgate.cli.check.host import Host
from tensorgate.cli.check.report import Finding
from tensorgate.cli.compare.differences import Comparison
from tensorgate.cli.compare.tolerance import Tolerance, element_name
from tensorgate.contract import Request, Tensors
from tensorgate.engine.version import Version
from tensorgate.errors import Fault
from tensorgate.tensors.datatypes import BY_DTYPE, Array
from tensorgate.util.text import listing, quote, shorten

_SLACK = {"FP16": 10, "BF16": 80}  # BF16 has three bits fewer.
_REPEATS = 8


def differences(
    first: Tensors, second: Tensors, tolerance: Tolerance, labels: tuple[str, str]
) -> dict[str, str]:
    """A description for each output that differs. `labels` say where the answers came from."""
    found = {x: f"output {quote(x)} is in one answer only" for x in first.keys() ^ second}
    for name in filter(second.__contains__, first):
        if text := _difference(name, first[name], second[name], tolerance, labels):
            found[name] = text
    return found


def _differ(one: object, other: object, tolerance: Tolerance) -> bool:
    (comparison := Comparison(tolerance)).compare(one, other)
    return bool(comparison.differences)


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
        unequal = map(int, np.flatnonzero(ones != others))
        position = next((i for i in unequal if _differ(ones[i], others[i], tolerance)), None)
    if position is None:
        return ""
    one, other = (shorten(str(values[position])) for values in (ones, others))
    return f"{element_name(name, first.shape, position)} is {one} {here}, {other} {there}"


async def compare_instances(
    host: Host, version: Version, request: Request, tolerance: Tolerance
) -> Finding:
    """`request` is one that the model has answered. Raises the fault of an instance that fails."""

    async def answer(instance: int) -> Tensors:
        outcome = await host.call_instance(version, instance, request)
        if isinstance(outcome, Fault):
            raise outcome
        return outcome

    count = version.spec.config.instances
    answers = [await answer(instance) for instance in range(count)]
    found: dict[str, str] = {}
    for instance, other in enumerate(answers[1:], 1):
        labels = "from instance 0", f"from instance {instance}"
        found = differences(answers[0], other, tolerance, labels) | found
    if not found:
        return Finding("ok", "request", f"its {count} instances give the same answer")
    varying: set[str] = set()  # Random outputs, and those that keep state.
    for instance, first in list(enumerate(answers)) * _REPEATS:
        varying.update(differences(first, await answer(instance), tolerance, ("", "")))
        if varying >= found.keys():
            message = (
                f"its instances cannot be compared, as output {listing(sorted(found))} changes "
                "from one call to the next"
            )
            return Finding("note", "request", message)
    example = next(text for name, text in found.items() if name not in varying)
    message = (
        f"its instances give different answers to one request: {example}. Look for state that "
        "they share, or for random numbers in `load`"
    )
    return Finding("fault", "request", message)
