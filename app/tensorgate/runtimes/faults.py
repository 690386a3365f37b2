"""From whatever a model raised to a fault that is safe to keep, pickle and show."""

import errno
import traceback
from pathlib import Path

from tensorgate import errors
from tensorgate.contract import Tensors
from tensorgate.errors import Fault, InvalidInput, LoadFailure, ModelFailure, Reason
from tensorgate.runtimes.gpus import is_fatal_cuda_error
from tensorgate.util.text import quote, shorten

_LONGEST_CAUSE = 1000
_LONGEST_TRACE_PART = 4000
_LONGEST_TRACE = 16_000
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)


def _text(error: BaseException) -> str:
    try:
        return shorten(str(error).strip(), _LONGEST_CAUSE)
    except Exception:
        return ""


def cause_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {_text(error)}".removesuffix(": ")


def trace_of(error: BaseException) -> str:
    """The traceback, bounded in size, because an exception's text may quote a whole request."""
    parts = [shorten(part, _LONGEST_TRACE_PART) for part in traceback.format_exception(error)]
    trace = "".join(part.removesuffix("\n") + "\n" for part in parts)
    if len(trace) <= _LONGEST_TRACE:
        return trace
    return f"{trace[: _LONGEST_TRACE // 2]}\n...\n{trace[-_LONGEST_TRACE // 2 :]}"


def broken_contract(message: str) -> ModelFailure:
    """The fault of a model that returned what its signature or its interface does not allow."""
    return ModelFailure(message, reason=Reason.BROKE_CONTRACT)


def as_call_fault(error: BaseException, model_name: str) -> Fault:
    """Always a new, plain fault: the original holds the model's frames, and may not pickle."""
    name = quote(model_name)
    if not isinstance(error, Fault):
        return ModelFailure(
            f"model {name} raised {cause_of(error)}",
            reason=_reason_for(error),
            trace=trace_of(error),
        )
    if isinstance(error, ModelFailure):
        return _plain_copy(error, f"model {name} failed: {_text(error)}")
    fallback = "the model refused the input" if isinstance(error, InvalidInput) else ""
    return _plain_copy(error, _text(error) or fallback)


def _plain_copy(fault: Fault, message: str) -> Fault:
    """A model's own subclass, and what it holds, may not exist in the server's process."""
    kind: type[Fault] = next(x for x in type(fault).__mro__ if x.__module__ == errors.__name__)
    plain = kind(message)
    for name in ("code", "origin", "reason", "trace"):
        if type(value := getattr(fault, name)) is type(getattr(plain, name)):
            setattr(plain, name, value)
    return plain


def _reason_for(error: BaseException) -> Reason:
    if isinstance(error, AttributeError):  # None is what a lookup of an odd input gives.
        return Reason.OTHER if error.name and error.obj is None else Reason.CODE_ERROR
    if isinstance(error, NameError | ImportError):
        return Reason.CODE_ERROR
    # The text is tried first, as a model's own exception may fail to give one.
    return Reason.DEVICE_LOST if _text(error) and is_fatal_cuda_error(error) else Reason.OTHER


def _is_out_of_resources(error: BaseException | None) -> bool:
    seen = set()
    while error is not None and id(error) not in seen:
        if (
            isinstance(error, MemoryError)
            or (isinstance(error, OSError) and error.errno in _SHORTAGES)
            or (isinstance(error, Fault) and error.reason is Reason.OUT_OF_RESOURCES)
            # CPython has no class for the first, and native libraries pass on only the second.
            or any(x in _text(error) for x in ("can't start new thread", "Too many open files"))
        ):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


def as_load_failure(error: BaseException, file: Path) -> LoadFailure:
    """A new failure with the cause, at the last line of the model's own code that led to it."""
    failure = _located(error, file)
    if _is_out_of_resources(error):
        failure.reason = Reason.OUT_OF_RESOURCES
    elif isinstance(error, Fault):
        failure.reason = error.reason
    return failure


def _located(error: BaseException, file: Path) -> LoadFailure:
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
