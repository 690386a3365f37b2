"""Faults: why a request or a load failed. Each has gRPC's code; api/faults.py gives HTTP's."""

import copy
import enum
from typing import Self


class Code(enum.IntEnum):
    """The kind of a fault, by gRPC's names and numbers. TensorFlow uses the same ones."""

    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


class Origin(enum.Enum):
    """Whose fault it is. This decides whether it is logged, and whether its text may be hidden."""

    CALLER = enum.auto()
    MODEL = enum.auto()
    SERVER = enum.auto()
    FRAMEWORK = enum.auto()
    """A framework raised, and the runtime guessed the status. The model may be the real cause."""


class Reason(enum.Enum):
    """What happened, for code that must act on it. Such code never reads a fault's text."""

    OTHER = enum.auto()
    CRASHED = enum.auto()
    """The model's process ended."""

    CODE_ERROR = enum.auto()
    """The model raised an error that no input excuses, such as a NameError."""

    BROKE_CONTRACT = enum.auto()
    """The model returned what its signature or its interface does not allow."""

    BAD_CALL = enum.auto()
    """The model's call to another does not fit that one's signature."""

    DEVICE_LOST = enum.auto()
    """The process cannot use its GPU again, so it must be replaced."""

    OUT_OF_RESOURCES = enum.auto()
    """The machine had no file descriptor, thread or memory to spare. A later try may work."""


class Fault(Exception):
    """A failure whose text is written for the caller to read. `trace` is for the log alone."""

    code = Code.INTERNAL
    origin = Origin.SERVER
    reason = Reason.OTHER
    trace = ""

    def __init__(
        self,
        *message: object,
        code: Code | None = None,
        origin: Origin | None = None,
        reason: Reason | None = None,
        trace: str = "",
    ) -> None:
        super().__init__(*message)
        given = {"code": code, "origin": origin, "reason": reason, "trace": trace}
        vars(self).update({name: value for name, value in given.items() if value})

    def reworded(self, message: str) -> Self:
        """The same fault with another text, and with no traceback."""
        other = copy.copy(self)
        other.args = (message,)
        return other


class InvalidInput(Fault):
    """The request is wrong. Raised from `Model.predict`, it gives the caller a 400 and its text."""

    code, origin = Code.INVALID_ARGUMENT, Origin.CALLER


class UnsupportedEncoding(InvalidInput):
    """The body is compressed in a way that we cannot read."""


class BadCall(InvalidInput):
    """One model's call to another does not fit that one's signature."""

    reason = Reason.BAD_CALL


class NotFound(Fault):
    """No such model or version is served."""

    code, origin = Code.NOT_FOUND, Origin.CALLER


class TooLarge(Fault):
    """The request is past a size limit."""

    code, origin = Code.RESOURCE_EXHAUSTED, Origin.CALLER


class Unauthorized(Fault):
    """The request has no valid key."""

    code, origin = Code.UNAUTHENTICATED, Origin.CALLER


class Forbidden(Fault):
    """The caller may not do this."""

    code, origin = Code.PERMISSION_DENIED, Origin.CALLER


class UploadTimeout(Fault):
    """The request did not arrive in time."""

    code, origin = Code.DEADLINE_EXCEEDED, Origin.CALLER


class HungUp(Fault):
    """The caller left. Its status is for the log and the metrics; nobody receives it."""

    code, origin = Code.CANCELLED, Origin.CALLER


class Unsupported(Fault):
    """The request asks for something that the model, or this server, does not do."""

    code, origin = Code.UNIMPLEMENTED, Origin.CALLER


class Unavailable(Fault):
    """The request was fine and did not run; the same one may work a moment later."""

    code = Code.UNAVAILABLE


class ResourceExhausted(Fault):
    """The model's framework ran out of memory or of some quota."""

    code = Code.RESOURCE_EXHAUSTED


class DeadlineExceeded(Fault):
    """The request's time ran out."""

    code = Code.DEADLINE_EXCEEDED


class InternalError(Fault):
    """A mistake of our own."""

    def __init__(self, message: str = "the server failed internally; its log has the cause"):
        super().__init__(message)


class ModelFailure(Fault):
    """The model raised, crashed or broke its own signature."""

    origin = Origin.MODEL


class LoadFailure(ModelFailure):
    """A model could not be loaded."""

    code = Code.UNKNOWN


class ConfigError(ValueError):
    """A setting or a configuration file is wrong; the text is written for the operator."""
