"""Serves TorchScript, or a `torch.nn.Module` class, as Triton's PyTorch backend does."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tensorgate.contract import Request, Tensors
from tensorgate.errors import ConfigError, Fault, InvalidInput, LoadFailure
from tensorgate.runtimes.base import ModelSource, Runtime
from tensorgate.runtimes.faults import broken_contract
from tensorgate.runtimes.python.imports import ModelPackage
from tensorgate.runtimes.pytorch.calls import as_fault, datatype_of, to_numpy, to_torch
from tensorgate.runtimes.pytorch.loading import (
    check_file,
    device_for,
    kind_of,
    warn_of_training_mode,
)
from tensorgate.runtimes.pytorch.script import load_script
from tensorgate.runtimes.pytorch.script_inputs import without_optional
from tensorgate.runtimes.triton import interface, loading
from tensorgate.runtimes.triton.config import Config, controls_of
from tensorgate.runtimes.triton.interface import Interface, model_shape
from tensorgate.tensors.datatypes import Array, object_array
from tensorgate.util.text import counted, listing, quote

_NUMBERED = re.compile(r"(?:(?!__).)*__([0-9]+)")  # Triton splits a name at its first __.


class TritonTorchRuntime(Runtime):
    """A PyTorch model in a Triton repository. The config alone describes its tensors."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._config = loading.own_config(source)
        self._package: ModelPackage | None = None
        self._outputs = {entry["name"]: entry for entry in self._config["output"]}
        self._takes_a_dict = False
        self._arguments: dict[str, Any] = {}
        """By input, the argument of `forward`. Empty where the inputs go by position."""

    async def start(self) -> None:
        source, config = self._source, self._config
        with loading.blaming_the_config(source):
            loading.require_tensors(config)
            self._read_parameters(loading.Parameters(source))
            self._device = device_for(loading.placed_gpu(source))
            is_class = source.file.suffix == ".py"
            self._module = self._load_class() if is_class else self._load_script()
            # Triton's Python runtime for PyTorch goes by the config's order, whatever the names.
            self._positions = {name: index for index, name in enumerate(self._outputs)}
            if not (is_class or config["runtime"] == "model.py"):
                self._positions = _numbers(list(self._outputs)) or self._positions
                self._match_arguments(self._module.forward.schema.arguments[1:])
        loading.note_device(config, source, str(self._device))
        self._interface = Interface(config, source.model_folder)
        self.description = replace(self._interface.describe("merged"), device=str(self._device))
        self.warmups = self._interface.warmups()

    def _read_parameters(self, parameters: loading.Parameters) -> None:
        threads = parameters.count("INTRA_OP_THREAD_COUNT") or parameters.count("NUM_THREADS")
        torch.set_num_threads(threads or self._source.threads)
        is_inference = parameters.switch("INFERENCE_MODE", True)
        self._without_gradients: Any = torch.inference_mode if is_inference else torch.no_grad
        self._optimizes = not parameters.switch("DISABLE_OPTIMIZED_EXECUTION")
        parameters.warn_of_the_rest()

    def _load_script(self) -> Any:
        source = self._source
        if kind_of(source.file) == "pickle" and source.file.with_suffix(".py").exists():
            raise ConfigError(
                f"{source.file.name} holds weights, not TorchScript; to load them into the class "
                'in model.py, write runtime: "model.py" in place of any default_model_filename'
            )
        check_file(source, "script")
        module, layer = load_script(source, self._device)
        if layer:
            warn_of_training_mode(source, layer)
        return module

    def _load_class(self) -> Any:
        source, weights = self._source, self._source.file.with_suffix(".pt")
        self._package = ModelPackage(source.file.parent, source.model_folder, installed_first=True)
        members = vars(self._package.run(source.file))
        # As in Triton, the first by name.
        found = next((members[x] for x in sorted(members) if _is_own_module(members[x])), None)
        if found is None:
            raise LoadFailure(f"{source.file}: expected a subclass of torch.nn.Module")
        module = found()
        if weights.exists():
            if source.refuses_pickles:
                raise LoadFailure(f"{weights} is a pickle, and refuse_pickles is set")
            module.load_state_dict(torch.load(weights, self._device, weights_only=True))
        return module.to(self._device).eval()

    def _match_arguments(self, arguments: Sequence[Any]) -> None:
        """By their names, else by their numbers as in `INPUT__0`, else in the config's order."""
        if len(arguments) == 1 and isinstance(arguments[0].type, torch.DictType):
            self._takes_a_dict = True
            return
        config, names = self._config, [argument.name for argument in arguments]
        listed, controls = [entry["name"] for entry in config["input"]], list(controls_of(config))
        if set(listed) <= set(names):
            positions = {name: names.index(name) for name in listed}
        else:
            positions = _numbers(listed) or {name: index for index, name in enumerate(listed)}
        positions |= _numbers(controls)
        taken = set(positions.values())
        needed = {index for index, x in enumerate(arguments) if not x.has_default_value()}
        if len(taken) < len(listed + controls) or not needed <= taken <= set(range(len(names))):
            raise ConfigError(
                f"forward takes {listing(names)}, but the inputs are {listing(listed + controls)}; "
                "list one for each argument, by its name or as NAME__0, NAME__1 and so on"
            )
        self._arguments = {name: arguments[index] for name, index in positions.items()}
        for entry in config["input"]:
            _check_argument(entry, self._arguments[entry["name"]])

    def run(self, request: Request) -> Tensors:
        if self._package:
            self._package.activate()
        inputs = self._interface.model_inputs(request)
        try:
            with self._without_gradients(), torch.jit.optimized_execution(self._optimizes):
                result = self._call({name: self._value(name, x) for name, x in inputs.items()})
                rows = [len(x) for x in request.inputs.values() if self._config["max_batch_size"]]
                outputs = {name: self._output(name, result, rows[:1]) for name in request.outputs}
        except Fault:
            raise
        except Exception as error:
            raise as_fault(error, inputs, self._device) from None
        return self._interface.client_outputs(outputs)

    def _value(self, name: str, array: Array) -> Any:
        if array.dtype.kind != "O":
            return to_torch(array, self._device)
        try:
            return [item.decode() for item in array.flat]
        except UnicodeDecodeError:
            raise InvalidInput(f"input {quote(name)}: expected UTF-8, got other bytes") from None

    def _call(self, values: dict[str, Any]) -> Any:
        if self._takes_a_dict:
            return self._module(values)
        if not self._arguments:
            return self._module(*(values.get(entry["name"]) for entry in self._config["input"]))
        named = {}
        for name, argument in self._arguments.items():
            if name in values or not argument.has_default_value():
                if name not in values and not without_optional(argument.type)[1]:
                    raise InvalidInput(f"missing input {quote(name)}, which forward needs")
                named[argument.name] = values.get(name)
        return self._module(**named)

    def _output(self, name: str, result: Any, batch: list[int]) -> Array:
        entry, value = self._outputs[name], _pick(result, name, self._positions[name])
        if torch.is_tensor(value):
            came = datatype_of(value.dtype, name, self._source.file)
        else:
            came = "BYTES" if _is_text_list(value) else f"a {type(value).__name__}"
        if came != interface.datatype_of(entry["data_type"]).name:
            raise broken_contract(
                f"output {quote(name)} is {came}, but config.pbtxt says {entry['data_type']}"
            )
        if came != "BYTES":
            # A copy, as the model may keep the tensor and write to it again.
            return np.array(to_numpy(value), order="C")
        texts = object_array([text.encode() for text in value])
        try:
            return texts.reshape(batch + model_shape(entry))
        except ValueError:
            return texts

    async def close(self) -> None:
        if self._package:
            self._package.close()


def _numbers(names: Sequence[str]) -> dict[str, int]:
    """Empty unless every name has one."""
    numbers = {name: int(match[1]) for name in names if (match := _NUMBERED.fullmatch(name))}
    return numbers if len(numbers) == len(names) else {}


def _is_own_module(member: object) -> bool:
    is_module = isinstance(member, type) and issubclass(member, torch.nn.Module)
    return is_module and not member.__module__.startswith("torch.")


def _check_argument(entry: Config, argument: Any) -> None:
    kind = str(without_optional(argument.type)[0])
    given = "List[str]" if entry["data_type"] == "TYPE_STRING" else "Tensor"
    if kind != given:
        raise ConfigError(
            f"input {quote(entry['name'])} is {entry['data_type']}, which is passed as a {given}, "
            f"but forward's argument {quote(argument.name)} is a {kind}"
        )


def _is_text_list(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _pick(result: Any, name: str, position: int) -> Any:
    if isinstance(result, Mapping):
        if name not in result:
            keys = listing(list(map(str, result)))
            raise broken_contract(f"it returned {keys}, and no {quote(name)}")
        return result[name]
    values = result if isinstance(result, tuple | list) and not _is_text_list(result) else [result]
    if position >= len(values):
        raise broken_contract(
            f"output {quote(name)} is value {position}, counted from 0, but forward returned "
            f"{counted(len(values), 'value')}"
        )
    return values[position]
