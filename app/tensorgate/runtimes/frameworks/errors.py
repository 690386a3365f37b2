"""Turns a framework's errors into faults."""

from tensorgate.errors import Code, Fault, ModelFailure, Origin, Reason
from tensorgate.runtimes.faults import trace_of


def framework_fault(
    kind: type[Fault], message: str, error: Exception, code: Code | None = None
) -> Fault:
    """A fault whose kind is a guess or whose text is the framework's.

    The model may be the real cause, so the server logs it, and `hide_model_errors` hides its text.
    """
    return kind(message, code=code, origin=Origin.FRAMEWORK, trace=trace_of(error))


def device_lost(cause: str, error: Exception) -> ModelFailure:
    """The server treats this as a crash, since only a new process can use the GPU again."""
    return ModelFailure(
        f"its process can no longer use the GPU: {cause}",
        reason=Reason.DEVICE_LOST,
        trace=trace_of(error),
    )
