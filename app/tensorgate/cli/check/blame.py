"""Whose fault it is when a model fails on inputs that were made up for it."""

from collections.abc import Iterable

from tensorgate.contract import Address, Tensors
from tensorgate.errors import DeadlineExceeded, Fault, NotFound, Reason

_NO_INPUT_EXCUSES = (
    Reason.CRASHED,
    Reason.DEVICE_LOST,
    Reason.CODE_ERROR,
    Reason.BROKE_CONTRACT,
    Reason.BAD_CALL,
)
_QUOTED_LENGTH = 200  # A long text is cut short when it is passed on.


def is_the_models(fault: Fault) -> bool:
    """No input excuses a crash, a hang, a mistake in the code or a broken signature."""
    return isinstance(fault, DeadlineExceeded) or fault.reason in _NO_INPUT_EXCUSES


def with_its_cause(
    fault: Fault, failed_calls: Iterable[tuple[Address, Fault]], inputs: Tensors
) -> Fault:
    """Give `fault` the reason of the failed call to another model that it passes on, if any.

    A Triton model gets such a failure as text, and raises it again as an error of its own.
    """
    if is_the_models(fault):
        return fault
    for callee, cause in failed_calls:
        is_missing = isinstance(cause, NotFound) and not _is_named_in(callee, inputs)
        if (is_missing or is_the_models(cause)) and str(cause)[:_QUOTED_LENGTH] in str(fault):
            blamed = fault.reworded(str(fault))
            blamed.reason = cause.reason if cause.reason in _NO_INPUT_EXCUSES else Reason.BAD_CALL
            return blamed
    return fault


def _is_named_in(model: Address, inputs: Tensors) -> bool:
    """If so, the model that is missing is only our own made-up text."""
    return any(model.name.encode() in x.flat for x in inputs.values() if x.dtype == object)
