"""Compares answers to one request: any two, or those of a version's instances."""

from tensorgate.cli.check.host import Host
from tensorgate.cli.check.report import Finding
from tensorgate.contract import Request, Tensors
from tensorgate.engine.version import Version
from tensorgate.errors import Fault
from tensorgate.tensors.comparison.arrays import array_differences
from tensorgate.tensors.comparison.tolerance import Tolerance
from tensorgate.util.text import listing

_SLACK = {"FP16": 10, "BF16": 80}  # BF16 has three bits fewer.
_REPEATS = 8


def differences(
    first: Tensors, second: Tensors, tolerance: Tolerance, labels: tuple[str, str]
) -> dict[str, str]:
    """As `array_differences`, with more room for the short floats."""
    return array_differences(first, second, tolerance, labels, _SLACK)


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
