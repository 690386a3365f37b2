"""`tensorgate.spec`: models in this process, called with arrays, for tests and debugging."""

import asyncio
import os
import threading
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from dataclasses import replace
from time import monotonic
from typing import Any, Self, TypeVar

from tensorgate.config.settings import read_settings
from tensorgate.contract import Address, Request, SequenceStep, Tensors
from tensorgate.engine.engine import Engine
from tensorgate.engine.stream import Stream
from tensorgate.errors import Fault, ModelFailure, Unavailable
from tensorgate.lifecycle.controller import Controller
from tensorgate.repository.scan import Repository
from tensorgate.repository.wanted import VersionSpec, Wanted
from tensorgate.tensors.conform import to_tensor

T = TypeVar("T")

_OUTSIDE = ""  # No model has this name.
_TIME_AT_A_BREAKPOINT_S = 86_400


class _InThisProcess(Repository):
    """So that a debugger, coverage and mocks all reach the model."""

    def scan(self) -> dict[str, Wanted]:
        return {
            name: replace(wanted, specs=tuple(map(_without_a_process, wanted.specs)))
            for name, wanted in super().scan().items()
        }


def _without_a_process(spec: VersionSpec) -> VersionSpec:
    if spec.config.execution != "process":
        return spec
    return replace(spec, config=spec.config.model_copy(update={"execution": "thread"}))


class LoadedModels:
    """What `load` returns. Close it, or use it in a `with` block."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._settings = settings = read_settings(
            path=path,
            model_control_mode="none",
            exit_on_error=True,
            workers=1,
            timeout_s=_TIME_AT_A_BREAKPOINT_S,
            load_timeout_s=_TIME_AT_A_BREAKPOINT_S,
        )
        self._engine = Engine(settings)
        self._controller = Controller(settings, _InThisProcess(settings), self._engine)
        self._streams: set[Stream] = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run_loop, daemon=True)
        self._thread.start()
        try:
            self._run(self._open())
        except BaseException:
            self.close()
            raise

    def infer(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        outputs: Sequence[str] = (),
        parameters: Mapping[str, Any] | None = None,
    ) -> Tensors:
        """Return the outputs by name. Raises `InvalidInput` where a server would answer 400."""
        request = self._request(inputs, outputs, parameters)
        return self._run(self._engine.nested_calls.infer(_OUTSIDE, Address(model), request))

    def stream(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        outputs: Sequence[str] = (),
        parameters: Mapping[str, Any] | None = None,
    ) -> Iterator[Tensors]:
        """Yield each response of a model that streams."""
        request = self._request(inputs, outputs, parameters)
        calls = self._engine.nested_calls
        stream = self._run(calls.open_stream(_OUTSIDE, Address(model), request, True))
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
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):  # It cancels what is left.
            self._loop.run_forever()

    async def _open(self) -> None:
        self._engine.open(self._controller)
        await self._controller.start()

    async def _close(self) -> None:
        for stream in list(self._streams):
            stream.end(Unavailable("the models were closed"))
        await self._controller.close()
        await self._engine.close()

    def _request(
        self,
        inputs: Mapping[str, Any],
        outputs: Sequence[str],
        parameters: Mapping[str, Any] | None,
    ) -> Request:
        given = dict(parameters or {})
        step = SequenceStep(
            given.pop("sequence_id", 0),
            bool(given.pop("sequence_start", False)),
            bool(given.pop("sequence_end", False)),
        )
        return Request(
            {name: to_tensor(value) for name, value in inputs.items()},
            tuple(outputs),
            parameters=given,
            sequence=step if step.id else None,
            deadline=monotonic() + self._settings.timeout_s,
        )

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        if self._loop.is_closed():
            work.close()
            raise Unavailable("the models were closed")
        try:
            return asyncio.run_coroutine_threadsafe(work, self._loop).result()
        except Fault as fault:
            raise _with_its_trace(fault) from None


def _with_its_trace(fault: Fault) -> Fault:
    if isinstance(fault, ModelFailure) and fault.trace:
        fault.add_note(fault.trace)
    return fault


def load(path: str | os.PathLike[str]) -> LoadedModels:
    """Load a repository, a model's folder or a model file. Raises ValueError if any model fails."""
    return LoadedModels(path)
