"""From whatever a model raised to a fault that is safe to keep, pickle and show."""

import traceback
from pathlib import Path

from tensorgate.contract import Tensors
from tensorgate.errors import Fault, InvalidInput, LoadFailure, ModelFailure
from tensorgate.util.text import quote, shorten

_LONGEST_CAUSE = 1000


def _text(error: BaseException) -> str:
    try:
        return shorten(str(error).strip(), _LONGEST_CAUSE)
    except Exception:
        return ""


def cause_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {_text(error)}".removesuffix(": ")


def trace_of(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


def as_call_fault(error: BaseException, model_name: str) -> Fault:
    """Always a new, plain fault: the original holds the model's frames, and may not pickle."""
    name = quote(model_name)
    if not isinstance(error, Fault):
        return ModelFailure(f"model {name} raised {cause_of(error)}", trace=trace_of(error))
    if isinstance(error, InvalidInput):  # A model's own subclass may not exist in the server.
        message = _text(error) or "the model refused the input"
        if type(error).__module__ != InvalidInput.__module__:
            return InvalidInput(message)
        return InvalidInput(message, code=error.code, origin=error.origin, reason=error.reason)
    is_failure = isinstance(error, ModelFailure)
    return error.reworded(f"model {name} failed: {_text(error)}" if is_failure else _text(error))


def as_load_failure(error: BaseException, file: Path) -> LoadFailure:
    """A new failure with the cause, at the last line of the model's own code that led to it."""
    if isinstance(error, LoadFailure):
        return error.reworded(str(error))
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        cause = f"{type(error).__name__}: {error.msg}"
        return LoadFailure(f"{error.filename}:{error.lineno}: {cause}")
    own_lines = [
        f"{frame.filename}:{frame.lineno}"
        for frame in traceback.extract_tb(error.__traceback__)
        if _is_beside(Path(frame.filename), file)
    ]
    if not own_lines:
        return LoadFailure(f"{file}: {cause_of(error)}")
    missing = error.filename if isinstance(error, FileNotFoundError) else None
    is_beside = isinstance(missing, str | Path) and (file.parent / missing).exists()
    fix = "; it lies beside the model, so use self.path to find it" if is_beside else ""
    return LoadFailure(f"{own_lines[-1]}: {cause_of(error)}{fix}", trace=trace_of(error))


def _is_beside(code: Path, file: Path) -> bool:
    """A virtual environment inside the model's folder is not the model's own code."""
    folder = file.parent
    return code.is_relative_to(folder) and "site-packages" not in code.relative_to(folder).parts


def shapes_sent(inputs: Tensors) -> str:
    """For a framework's refusal, which seldom says which tensor it means."""
    shapes = {name: list(array.shape) for name, array in inputs.items()}
    return f"the shapes sent were {shorten(str(shapes), 200)}"
