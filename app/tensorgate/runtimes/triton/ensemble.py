"""Serves a Triton ensemble: steps that are other models, each run once its inputs exist."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tensorgate.contract import Address, Description, Request, Tensors
from tensorgate.errors import Fault, LoadFailure, Unavailable
from tensorgate.runtimes.base import ModelSource, Outputs, Runtime
from tensorgate.runtimes.faults import broken_contract
from tensorgate.runtimes.server_client import Services
from tensorgate.runtimes.triton.config import Config
from tensorgate.runtimes.triton.interface import Interface
from tensorgate.tensors.spec import TensorSpec, fits
from tensorgate.util.text import listing, quote


@dataclass(frozen=True, slots=True, eq=False)
class _Step:
    """Both maps go from the step's name for a tensor to the ensemble's."""

    address: Address
    inputs: dict[str, str]
    outputs: dict[str, str]
    description: Description


@dataclass(frozen=True, slots=True)
class _Progress:
    """What one request has so far, by the ensemble's names for tensors."""

    tensors: Tensors
    parameters: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each tensor of a step that has answered, made or left out, the response's parameters."""

    def after(self, step: _Step, outputs: Tensors) -> "_Progress":
        parameters = outputs.parameters if isinstance(outputs, Outputs) else {}
        return _Progress(
            self.tensors | {step.outputs[key]: array for key, array in outputs.items()},
            self.parameters | dict.fromkeys(step.outputs.values(), parameters),
        )


class EnsembleRuntime(Runtime):
    """A Triton ensemble, which calls its steps through the server."""

    is_async = overlaps = True

    def __init__(self, source: ModelSource) -> None:
        self._config = dict(source.manifest.config)
        self._file = source.model_folder / "config.pbtxt"
        self._server = source.server

    async def start(self) -> None:
        self._steps = [await self._step(x) for x in self._config["ensemble_scheduling"]["step"]]
        streams = any(step.description.streams for step in self._steps)
        self._config["model_transaction_policy"] = {"decoupled": streams}
        self._interface = Interface(self._config, self._file.parent)
        description = self._interface.describe("none")
        own_labels = {name: labels for name, labels in description.class_labels.items() if labels}
        self.description = replace(description, class_labels=self._steps_labels() | own_labels)
        self._check_wiring()

    def _steps_labels(self) -> dict[str, Sequence[str]]:
        """An output with no labels of its own has those of the step that makes it."""
        return {
            name: step.description.class_labels.get(key, ())
            for step in self._steps
            for key, name in step.outputs.items()
        }

    async def _step(self, entry: Config) -> _Step:
        name, version = entry["model_name"], entry["model_version"]
        address = Address(name, version if version > 0 else None)
        try:
            description = await self._server.ask_async(Services.describe, address)
            signature = description.signature()
            signature.check_complete([signature.input(key).name for key in entry["input_map"]])
            for key in entry["output_map"]:
                signature.output(key)
        except Fault as fault:
            raise LoadFailure(f"{self._file}: step {quote(name)}: {fault}") from None
        return _Step(address, entry["input_map"], entry["output_map"], description)

    def _check_wiring(self) -> None:
        signature = self.description.signature()
        types = {name: spec.datatype for name, spec in signature.inputs.items()}
        waiting = list(self._steps)
        while ready := [step for step in waiting if types.keys() >= set(step.inputs.values())]:
            for step in ready:
                waiting.remove(step)
                callee = step.description.signature()
                for key, name in step.inputs.items():
                    self._check_type(name, types[name], callee.inputs[key], step.address.name)
                for key, name in step.outputs.items():
                    if name in types:
                        raise LoadFailure(f"{self._file}: tensor {quote(name)} has two sources")
                    types[name] = callee.outputs[key].datatype
        if waiting:
            lacking = [name for name in waiting[0].inputs.values() if name not in types]
            raise LoadFailure(
                f"{self._file}: step {quote(waiting[0].address.name)} can never run: nothing "
                f"makes {listing(lacking)} before it, or the steps form a cycle"
            )
        for name, spec in signature.outputs.items():
            if name not in types:
                raise LoadFailure(f"{self._file}: no step makes the output {quote(name)}")
            self._check_type(name, types[name], spec, self._config["name"])

    def _check_type(self, name: str, made: str, spec: TensorSpec, taker: str) -> None:
        if made != spec.datatype:
            raise LoadFailure(
                f"{self._file}: tensor {quote(name)} is {made}, but {quote(taker)} takes it as "
                f"{spec.datatype}"
            )

    async def run(self, request: Request) -> Tensors:
        steps = self._steps_for(request.outputs)
        outputs = await self._flow(request, _Progress(self._interface.model_inputs(request)), steps)
        if self.description.streams:
            self._server.tell(Services.respond, request.call_id, [], True)
        return outputs

    def _steps_for(self, outputs: tuple[str, ...]) -> list[_Step]:
        needed, steps = set(outputs), list[_Step]()
        while more := [x for x in self._steps if x not in steps and needed & {*x.outputs.values()}]:
            steps += more
            needed.update(name for step in more for name in step.inputs.values())
        return steps

    async def _flow(self, request: Request, progress: _Progress, steps: list[_Step]) -> Tensors:
        """Run `steps`. After one that streams, the rest run once for each of its responses."""
        waiting, running = list(steps), set[asyncio.Task[tuple[_Step, Tensors]]]()
        try:
            while True:
                ready = [step for step in waiting if self._is_ready(step, progress)]
                for step in ready:
                    if not step.description.streams:
                        waiting.remove(step)
                        running.add(
                            asyncio.create_task(self._call(step, request, progress.tensors))
                        )
                if not running:
                    break
                done, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                for step, outcome in await asyncio.gather(*done):
                    progress = progress.after(step, outcome)
        finally:
            for task in running:
                task.cancel()
        if ready:
            waiting.remove(ready[0])
            return await self._follow_stream(ready[0], request, progress, waiting)
        if waiting and not self.description.streams:
            raise broken_contract(
                f"step {quote(waiting[0].address.name)} was left without an input"
            )
        outputs = self._response(request, progress)
        if not self.description.streams:
            return outputs
        if outputs and not await self._server.ask_async(
            Services.respond, request.call_id, [outputs], False
        ):
            raise Unavailable("the caller left")
        return {}

    def _response(self, request: Request, progress: _Progress) -> Tensors:
        """It has the parameters of the steps that made its tensors."""
        names = [name for name in request.outputs if name in progress.tensors]
        outputs = self._interface.client_outputs({name: progress.tensors[name] for name in names})
        parameters = {x: y for name in names for x, y in progress.parameters.get(name, {}).items()}
        return Outputs(outputs, parameters) if parameters else outputs

    def _is_ready(self, step: _Step, progress: _Progress) -> bool:
        """It need not wait for what the caller left out, or an earlier step if it is optional."""
        own, specs = self.description.signature().inputs, step.description.signature().inputs
        return all(
            name in progress.tensors
            or name in own
            or (name in progress.parameters and specs[key].optional)
            for key, name in step.inputs.items()
        )

    def _request(self, step: _Step, request: Request, tensors: Tensors) -> Request:
        inputs = {key: tensors[name] for key, name in step.inputs.items() if name in tensors}
        for key, array in inputs.items():
            # Between a step that batches and one that does not, a batch of one comes or goes.
            declared = step.description.signature().inputs[key].shape
            if not fits(array.shape, declared):
                if fits((1, *array.shape), declared):
                    inputs[key] = array[None]
                elif array.shape[:1] == (1,) and fits(array.shape[1:], declared):
                    inputs[key] = array[0, ...]
        return replace(request, inputs=inputs, outputs=tuple(step.outputs))

    async def _call(self, step: _Step, request: Request, tensors: Tensors) -> tuple[_Step, Tensors]:
        outgoing = self._request(step, request, tensors)
        return step, await self._server.ask_async(Services.infer, step.address, outgoing)

    async def _follow_stream(
        self, step: _Step, request: Request, progress: _Progress, rest: list[_Step]
    ) -> Tensors:
        ask = self._server.ask_async
        outgoing = self._request(step, request, progress.tensors)
        opening = asyncio.create_task(ask(Services.open_stream, step.address, outgoing, True))
        try:
            # A stream that opened just as the caller left would hold its model back for ever.
            stream = await asyncio.shield(opening)
            while (outcome := await ask(Services.next_response, stream)) is not None:
                await self._flow(request, progress.after(step, outcome), rest)
        finally:
            opening.add_done_callback(self._close_stream)
        return {}

    def _close_stream(self, opening: asyncio.Task[int]) -> None:
        if not opening.cancelled() and not opening.exception():
            self._server.tell(Services.close_stream, opening.result())
