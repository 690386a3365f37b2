"""Serves a `TritonPythonModel`."""

import asyncio
import contextlib
import inspect
import json
import logging
import math
import threading
from collections.abc import Coroutine, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import replace
from time import monotonic
from types import CoroutineType
from typing import Any

import numpy as np

from tensorgate.contract import Address, Outcome, Request, Tensors
from tensorgate.errors import DeadlineExceeded, Fault, LoadFailure
from tensorgate.runtimes.base import ModelSource, Runtime
from tensorgate.runtimes.event_loops import run_until_done
from tensorgate.runtimes.faults import as_call_fault, broken_contract, cause_of
from tensorgate.runtimes.python.imports import ModelPackage
from tensorgate.runtimes.server_client import ServerClient, Services
from tensorgate.runtimes.triton.config import placements_of
from tensorgate.runtimes.triton.interface import Interface
from tensorgate.runtimes.triton.pb_utils import host
from tensorgate.runtimes.triton.pb_utils.config import ModelConfig
from tensorgate.runtimes.triton.pb_utils.messages import InferenceResponse, to_outcome
from tensorgate.runtimes.triton.pb_utils.requests import ResponseSender, received
from tensorgate.tensors.datatypes import blank

log = logging.getLogger("tensorgate")

_LOOP_STOP_WAIT_S = 2.0


class _Sender(ResponseSender):
    """A decoupled model's responses go straight to the server; another's one is kept here."""

    def __init__(
        self,
        request: Request,
        interface: Interface,
        server: ServerClient,
        streams: bool,
        closing: threading.Condition,
    ) -> None:
        self.outcomes: list[Outcome] = []
        self._call_id, self._wanted = request.call_id, request.outputs
        self._interface, self._server, self._closing = interface, server, closing
        self._forwards = streams and bool(request.call_id)  # A warm-up has no call id.

    def _close(self) -> None:
        with self._closing:
            self.is_closed = True
            self._closing.notify_all()

    def end_with(self, response: object, may_share: bool) -> None:
        self.outcomes.append(self._outcome(response, may_share))
        self.is_closed = True

    def _outcome(self, response: object, may_share: bool = False) -> Outcome:
        outcome = to_outcome(response, self._wanted, may_share)
        if isinstance(outcome, dict):
            self._interface.warn_of_datatypes(outcome)
            self._interface.client_outputs(outcome)
        return outcome

    def _deliver(self, response: InferenceResponse | None, is_last: bool) -> None:
        if self._forwards:
            outcomes = [] if response is None else [self._outcome(response)]
            self._server.ask(Services.respond, self._call_id, outcomes, is_last)
        elif response is not None:
            self.outcomes.append(self._outcome(response))

    def is_cancelled(self) -> bool:
        return bool(self._call_id) and self._server.ask(Services.is_cancelled, self._call_id)

    def _closes_by(self, deadline: float) -> bool:
        left_s = max(0, min(deadline - monotonic(), threading.TIMEOUT_MAX))
        with self._closing:
            return self._closing.wait_for(lambda: self.is_closed, left_s)

    def result(self, deadline: float, streams: bool) -> Outcome:
        if self._forwards:
            return {}
        if not (self.is_closed or self._closes_by(deadline)):
            return DeadlineExceeded("the model returned no response, and sent no final one in time")
        if streams:
            return next((x for x in self.outcomes if isinstance(x, Fault)), {})
        if len(self.outcomes) != 1:
            return broken_contract(f"it sent {len(self.outcomes)} responses, but is not decoupled")
        return self.outcomes[0]


class TritonPythonRuntime(Runtime):
    """A model that was written for Triton's Python backend."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        folder = source.file.parent
        self._package = ModelPackage(folder, source.model_folder, installed_first=True)
        self._host = host.Host(source.name, folder, source.server)
        self._model: Any = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._starting_loop = threading.Lock()
        self._address = Address(source.name, source.version)
        self._closing = threading.Condition()

    def _activate(self) -> None:
        self._package.activate()
        host.activate(self._host)

    async def start(self) -> None:
        source = self._source
        self._activate()
        model_class = getattr(self._package.run(source.file), "TritonPythonModel", None)
        if not callable(getattr(model_class, "execute", None)):
            raise LoadFailure(f"{source.file}: expected a class TritonPythonModel with an execute")
        assert model_class
        if inspect.iscoroutinefunction(model_class.execute) and not source.server.may_block:
            raise LoadFailure(
                f"{source.file}: an async execute would block the server under "
                'execution = "inline"; use "process" or "thread"'
            )
        config = ModelConfig(json.dumps(source.manifest.config))
        if hasattr(model_class, "auto_complete_config"):
            config = model_class.auto_complete_config(config) or config
        self._interface = Interface(config.as_dict(), source.model_folder)
        self.description = self._interface.describe("listed")
        self.warmups = self._interface.warmups()
        self._pads_slots = self._interface.has_ready_control and "oldest" not in (
            config.as_dict().get("sequence_batching", ())
        )

        model = model_class()
        placements = placements_of(source.manifest.config)
        placement = placements[source.instance % len(placements)]
        if hasattr(model, "initialize"):
            model.initialize(
                {
                    "model_config": str(config),
                    "model_name": source.name,
                    "model_version": str(source.version),
                    "model_repository": str(source.model_folder),
                    "model_instance_name": placement.name,
                    "model_instance_kind": placement.kind,
                    "model_instance_device_id": str(placement.device),
                }
            )
        self._model = model
        if callable(getattr(model, "is_ready", None)):
            source.server.tell(Services.report_readiness, True).result()
            threading.Thread(target=self._answer_probes, daemon=True).start()

    def _answer_probes(self) -> None:
        """As in Triton, `is_ready` may run while `execute` does."""
        self._activate()
        server, last_problem = self._source.server, ""
        with contextlib.suppress(Fault, OSError, CancelledError):  # The server has stopped.
            while server.tell(Services.wait_for_probe).result():
                try:
                    answer = self._model.is_ready()
                    if inspect.iscoroutine(answer):
                        answer = self._on_own_loop(answer).result()
                    is_bool = isinstance(answer, bool | np.bool_)
                    problem = "" if is_bool else f"returned a {type(answer).__name__}, not a bool"
                except BaseException as error:
                    problem = f"raised {cause_of(error)}"
                if problem and problem != last_problem:
                    log.warning("model %r is not ready: is_ready %s", self._source.name, problem)
                last_problem = problem
                server.tell(Services.report_readiness, not problem and bool(answer)).result()

    def run(self, request: Request) -> Tensors:
        (outcome,) = self.run_listed([request])
        if isinstance(outcome, Fault):
            raise outcome
        return outcome

    def run_listed(self, requests: Sequence[Request]) -> list[Outcome]:
        self._activate()
        deadline, key = requests[0].deadline, requests[0].routing_key
        for request in requests[1:]:
            deadline = max(deadline, request.deadline)
            key = key if key == request.routing_key else b""
        host.routing_key.set(key)
        # A decoupled model's threads may be working for any earlier request.
        self._host.routing_key = b"" if self.description.streams else key
        self._host.deadline = deadline
        try:
            return self._execute(requests, deadline)
        finally:
            self._host.deadline, self._host.routing_key = math.inf, b""

    def _execute(self, requests: Sequence[Request], deadline: float) -> list[Outcome]:
        streams, count = self.description.streams, len(requests)
        if self._pads_slots and (step := requests[0].sequence):
            requests = [*[_placeholder(requests[0])] * step.slot, *requests]
        interface, server, senders, incoming = self._interface, self._source.server, [], []
        for request in requests:
            senders.append(sender := _Sender(request, interface, server, streams, self._closing))
            inputs = interface.model_inputs(request)
            incoming.append(received(request, inputs, self._address, sender))
        returned = self._model.execute(incoming)
        if isinstance(returned, CoroutineType):
            running = self._on_own_loop(returned)
            if streams and requests[-1].call_id:  # As in Triton, such calls overlap.
                call_ids = [request.call_id for request in requests]
                running.add_done_callback(lambda done: self._report_failure(done, call_ids))
                return [{} for _ in range(count)]
            returned = running.result()
        self._take(returned, senders)
        return [sender.result(deadline, streams) for sender in senders[-count:]]

    def _take(self, returned: object, senders: list[_Sender]) -> None:
        if returned is None:
            if not self.description.streams and not any(x.was_taken for x in senders):
                raise broken_contract("execute returned None; it must return a list of responses")
            return
        if self.description.streams:
            raise broken_contract("a decoupled model's execute must return None")
        if not isinstance(returned, (list, tuple)) or len(returned) != len(senders):
            came = len(returned) if isinstance(returned, list) else type(returned).__name__
            raise broken_contract(
                f"execute must return a list of {len(senders)} responses, got {came}"
            )
        for sender, response in zip(senders, returned, strict=True):
            if response is not None or not sender.was_taken:
                sender.end_with(response, self.may_share_outputs)

    def _on_own_loop(self, work: Coroutine[Any, Any, Any]) -> Future[Any]:
        """The loop keeps running between calls, for the tasks that the model leaves on it."""
        with self._starting_loop:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._closed: asyncio.Future[None] = self._loop.create_future()
                self._thread = threading.Thread(
                    target=_run_and_close, args=[self._closed], daemon=True
                )
                self._thread.start()
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _report_failure(self, done: Future[Any], call_ids: list[int]) -> None:
        if not done.cancelled() and (error := done.exception()):
            for call_id in call_ids:
                fault = as_call_fault(error, self._source.name)
                self._source.server.tell(Services.respond, call_id, [fault], True)

    async def close(self) -> None:
        try:
            self._activate()
            if hasattr(self._model, "finalize"):
                self._model.finalize()
        finally:
            if self._loop:
                self._loop.call_soon_threadsafe(self._closed.set_result, None)
                self._thread.join(_LOOP_STOP_WAIT_S)  # Its tasks end while their module exists.
            self._package.close()


def _run_and_close(closed: asyncio.Future[None]) -> None:
    with asyncio.Runner(loop_factory=closed.get_loop):  # It cancels the tasks that are left.
        run_until_done(closed)


def _placeholder(request: Request) -> Request:
    """Fills an idle slot, so that a sequence keeps its position in the list that execute gets."""
    inputs = {name: blank(array.shape, array.dtype) for name, array in request.inputs.items()}
    return replace(request, inputs=inputs, id="", sequence=None, call_id=0)
