"""Faults, named by whose they are. Each transport maps them to its statuses in one table."""


class Fault(Exception):
    """A failure whose text is written for the caller to read."""


class InvalidInput(Fault):
    """The request is wrong. Raised from `Model.predict`, it gives the caller a 400 and its text."""


class BadCall(InvalidInput):
    """One model's call to another does not fit that one's signature."""


class NotFound(Fault):
    """No such model or version is served."""


class TooLarge(Fault):
    """The body is past a size limit."""


class Unavailable(Fault):
    """The request was fine and did not run; the same one may work a moment later."""


class Unsupported(Fault):
    """The request asks for something that the model, or this server, does not do."""


class ResourceExhausted(Fault):
    """The model's framework ran out of memory or of some quota."""


class DeadlineExceeded(Fault):
    """The request's time ran out."""


class ModelFailure(Fault):
    """The model raised, crashed or broke its own signature. `trace` is for the log alone."""

    def __init__(self, message: str, trace: str = "") -> None:
        super().__init__(message)
        self.trace = trace


class LoadFailure(ModelFailure):
    """A model could not be loaded. `code` is the kind of cause, in gRPC's words."""

    def __init__(self, message: str, trace: str = "", code: str = "UNKNOWN") -> None:
        super().__init__(message, trace)
        self.code = code


class ConfigError(ValueError):
    """A setting or a configuration file is wrong; the text is written for the operator."""
