"""`tensorgate.load`: models in this process, called with arrays, for tests and debugging."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np

from tensorgate.config.settings import read_settings
from tensorgate.contract import Address, Request, Tensors
from tensorgate.engine.engine import Engine
from tensorgate.engine.stream import Stream
from tensorgate.errors import Fault, InvalidInput, Unavailable
from tensorgate.protocols.kserve.request import start_request
from tensorgate.repository.scan import Repository
from tensorgate.repository.wanted import VersionSpec, Wanted
from tensorgate.runtimes.event_loops import run_until_done
from tensorgate.server.server import Server

T = TypeVar("T")
Inputs: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]]

_OUTSIDE = ""  # No model has this name.
_TIME_AT_A_BREAKPOINT_S = 86_400


class _InThisProcess(Repository):
    """So that a debugger, coverage and mocks all reach the model."""

    def _read(self, name: str, path: Path, is_root: bool) -> Wanted:
        wanted = super()._read(name, path, is_root)
        return replace(wanted, specs=tuple(map(_without_a_process, wanted.specs)))


def _without_a_process(spec: VersionSpec) -> VersionSpec:
    if spec.config.execution != "process" or spec.config.python:
        return spec
    return replace(spec, config=spec.config.model_copy(update={"execution": "thread"}))


class LoadedModels:
    """What `load` returns. Close it, or use it in a `with` block."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        settings = read_settings(
            path=path,
            model_control_mode="none",
            load_model=[],
            max_loaded_models=None,
            exit_on_error=True,
            workers=1,
            timeout_s=_TIME_AT_A_BREAKPOINT_S,
            load_timeout_s=_TIME_AT_A_BREAKPOINT_S,
        )
        source = _InThisProcess(settings)
        self._server = Server(Engine(settings))
        self._calls = self._server.api.nested_calls
        self._running = contextlib.AsyncExitStack()
        self._streams: set[Stream] = set()
        self._loop = asyncio.new_event_loop()
        self._closed: asyncio.Future[None] = self._loop.create_future()
        self._thread = threading.Thread(target=self._run_loop, daemon=True)
        self._thread.start()
        try:
            self._run(self._open(source))
        except BaseException:
            self.close()
            raise

    def infer(
        self,
        model: str,
        inputs: Inputs,
        *,
        version: int | str | None = None,
        outputs: Sequence[str] = (),
        parameters: Mapping[str, Any] | None = None,
    ) -> Tensors:
        """Return the outputs by name. Raises `InvalidInput` where a server would answer 400.

        `version` is a number or a label.
        """
        request = _request(inputs, outputs, parameters)
        return self._run(self._calls.infer(_OUTSIDE, Address.of(model, version), request))

    def stream(
        self,
        model: str,
        inputs: Inputs,
        *,
        version: int | str | None = None,
        outputs: Sequence[str] = (),
        parameters: Mapping[str, Any] | None = None,
    ) -> Iterator[Tensors]:
        """Yield each response of a model that streams."""
        request = _request(inputs, outputs, parameters)
        stream = self._run(
            self._calls.open_stream(_OUTSIDE, Address.of(model, version), request, True)
        )
        self._streams.add(stream)
        try:
            while (outcome := self._run(stream.get())) is not None:
                if isinstance(outcome, Fault):
                    raise _with_its_trace(outcome)
                yield outcome
        finally:
            self._streams.discard(stream)
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(stream.close)

    def close(self) -> None:
        if not self._loop.is_closed():
            self._run(self._close())
            self._loop.call_soon_threadsafe(self._closed.set_result, None)
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):  # It cancels what is left.
            run_until_done(self._closed)

    async def _open(self, source: Repository) -> None:
        controller = await self._running.enter_async_context(self._server.run(source))
        await controller.start()

    async def _close(self) -> None:
        for stream in list(self._streams):
            stream.end(Unavailable("the models were closed"))
        await self._running.aclose()

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        if self._loop.is_closed():
            work.close()
            raise Unavailable("the models were closed")
        try:
            return asyncio.run_coroutine_threadsafe(work, self._loop).result()
        except Fault as fault:
            raise _with_its_trace(fault) from None


def _request(
    inputs: Inputs, outputs: Sequence[str], parameters: Mapping[str, Any] | None
) -> Request:
    """The parameters mean what they do in v2. The inputs become arrays once the model is found."""
    given = {
        name: value.item() if isinstance(value, np.generic) else value
        for name, value in (parameters or {}).items()
    }
    given |= {name: bool(given[name]) for name in given.keys() & {"sequence_start", "sequence_end"}}
    request = start_request({"parameters": given})
    request.inputs, request.outputs = _by_name(inputs), tuple(outputs)
    request.deadline = monotonic() + _TIME_AT_A_BREAKPOINT_S
    return request


def _by_name(inputs: Any) -> Any:
    if hasattr(inputs, "items"):
        return inputs
    rows = inputs if isinstance(inputs, Sequence) else ()
    if rows and all(isinstance(row, Mapping) and row.keys() == rows[0].keys() for row in rows):
        return {name: [row[name] for row in rows] for name in rows[0]}
    raise InvalidInput(
        'expected inputs by name, as in {"x": values}, or a list of such rows with the same names'
    )


def _with_its_trace(fault: Fault) -> Fault:
    if fault.trace:
        fault.add_note(fault.trace)
    return fault


def load(path: str | os.PathLike[str]) -> LoadedModels:
    """Load a repository, a model's folder or a model file. Raises ValueError if any model fails."""
    return LoadedModels(path)
