"""One copy of a model, in whichever thread or process runs it. Its exceptions end here, as faults.

The methods are coroutines so that one body serves async and ordinary models. With an ordinary
model they never suspend, and `Driver` runs them with no event loop, as such a model expects.
"""

import asyncio
import gc
import logging
import traceback
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tensorgate.errors import Fault, InvalidInput, LoadFailure, ModelFailure
from tensorgate.inference import Description, Outcome, Request
from tensorgate.logs import fields
from tensorgate.model_config import Warmup
from tensorgate.runtimes.base import CallModel, ModelSource
from tensorgate.runtimes.registry import runtime_for
from tensorgate.serving.batching import run_merged
from tensorgate.serving.plan import Load
from tensorgate.serving.repository import file_to_load
from tensorgate.tensors.datatypes import DATATYPES
from tensorgate.tensors.json_reader import read_tensor
from tensorgate.tensors.limits import element_count
from tensorgate.wording import quote, shorten

T = TypeVar("T")

log = logging.getLogger("tensorgate")

_LONGEST_CAUSE = 1000


class LoadedModel:
    def __init__(self, load: Load, threads: int) -> None:
        self._load = load
        self._file = load.location
        try:
            self._file = file_to_load(load)
            self._runtime = runtime_for(self._file)(ModelSource(self._file, load.config, threads))
        except BaseException as error:
            raise as_load_failure(error, self._file) from None
        self.is_async = self._runtime.is_async

    async def start(self, call_model: CallModel) -> Description:
        """Finish loading and warm up. Call `close` afterwards, whether or not this fails."""
        try:
            await self._runtime.start()
        except BaseException as error:
            raise as_load_failure(error, self._file) from None
        description = self._runtime.description
        for number, warmup in enumerate(self._load.config.warmup, 1):
            try:
                outcome = await self._run_one(_warmup_request(warmup, description), call_model)
            except InvalidInput as fault:
                outcome = fault
            if isinstance(outcome, Fault):
                trace = outcome.trace if isinstance(outcome, ModelFailure) else ""
                raise LoadFailure(f"{self._file}: warm-up request {number}: {outcome}", trace)
        return description

    async def run(self, requests: Sequence[Request], call_model: CallModel) -> list[Outcome]:
        if len(requests) == 1:
            return [await self._run_one(requests[0], call_model)]
        return await run_merged(requests, lambda request: self._run_one(request, call_model))

    async def _run_one(self, request: Request, call_model: CallModel) -> Outcome:
        try:
            result = self._runtime.run(request, call_model)
            return result if isinstance(result, dict) else await result
        except BaseException as error:  # sys.exit() in a model is only its own failure.
            return as_call_fault(error, self._load.name)

    async def close(self) -> None:
        try:
            await self._runtime.close()
        except BaseException as error:
            extra = fields(trace=_trace(error))
            log.error("unloading %r raised %s", self._load.name, _cause(error), extra=extra)
        del self._runtime
        gc.collect()  # Modules and classes are cycles, which may hold the weights.


class Driver:
    """Runs a `LoadedModel`'s coroutines to their end on the calling thread."""

    def __init__(self, model: LoadedModel) -> None:
        self._runner = asyncio.Runner() if model.is_async else None

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        if self._runner:
            return self._runner.run(work)
        try:
            work.send(None)
        except StopIteration as end:
            result: T = end.value
            return result
        work.close()
        raise ModelFailure("the model awaited something, but has no async def method")

    def close(self) -> None:
        if self._runner:
            self._runner.close()


def _warmup_request(warmup: Warmup, description: Description) -> Request:
    signature = description.signature(warmup.signature)
    inputs = {
        name: read_tensor(value, name, DATATYPES[signature.input(name).datatype])
        for name, value in warmup.inputs.items()
    }
    for name, shape in warmup.zeros.items():
        datatype = DATATYPES[signature.input(name).datatype]
        element_count(name, shape)
        inputs[name] = np.full(shape, b"" if datatype.kind == "bytes" else 0, datatype.dtype)
    request = Request(inputs, tuple(signature.outputs), signature.name, "", warmup.parameters)
    signature.check(request)
    return request


def _text(error: BaseException) -> str:
    try:
        return shorten(str(error).strip(), _LONGEST_CAUSE)
    except Exception:
        return ""


def _cause(error: BaseException) -> str:
    return f"{type(error).__name__}: {_text(error)}".removesuffix(": ")


def _trace(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


def as_call_fault(error: BaseException, model_name: str) -> Fault:
    """Always a new, plain fault: the original holds the model's frames, and may not pickle."""
    if isinstance(error, InvalidInput):
        return InvalidInput(_text(error) or "the model refused the input")
    if isinstance(error, ModelFailure):
        return ModelFailure(f"model {quote(model_name)} failed: {_text(error)}", error.trace)
    if isinstance(error, Fault):
        return type(error)(_text(error))
    return ModelFailure(f"model {quote(model_name)} raised {_cause(error)}", _trace(error))


def as_load_failure(error: BaseException, file: Path) -> LoadFailure:
    """A new failure with the cause, at the last line of the model's own code that led to it."""
    if isinstance(error, LoadFailure):
        return LoadFailure(str(error), error.trace)
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        cause = f"{type(error).__name__}: {error.msg}"
        return LoadFailure(f"{error.filename}:{error.lineno}: {cause}")
    own_lines = [
        f"{frame.filename}:{frame.lineno}"
        for frame in traceback.extract_tb(error.__traceback__)
        if _is_beside(Path(frame.filename), file)
    ]
    if not own_lines:
        return LoadFailure(f"{file}: {_cause(error)}")
    return LoadFailure(f"{own_lines[-1]}: {_cause(error)}", _trace(error))


def _is_beside(code: Path, file: Path) -> bool:
    """A virtual environment inside the model's folder is not the model's own code."""
    folder = file.parent
    return code.is_relative_to(folder) and "site-packages" not in code.relative_to(folder).parts
