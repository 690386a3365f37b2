"""Serves a TorchScript module, traced or scripted.

The format gives tensors no datatypes or shapes. Those of the inputs come from `script_inputs`,
and those of the outputs from model.toml, a trial call, or at worst the return type.
"""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tensorgate.contract import DEFAULT_SIGNATURE, Description, Request, Signature, Tensors
from tensorgate.errors import InvalidInput, LoadFailure, ModelFailure, Reason
from tensorgate.runtimes.base import ModelSource, Runtime
from tensorgate.runtimes.frameworks.devices import CPU, wanted_gpu
from tensorgate.runtimes.pytorch.calls import (
    as_fault,
    datatype_of,
    has_lost_gpu,
    leaves,
    output_name,
    short_cause,
    to_numpy,
)
from tensorgate.runtimes.pytorch.loading import archive_names, prepare, warn_of_training_mode
from tensorgate.runtimes.pytorch.script_inputs import (
    PLAIN_TYPES,
    candidate_arguments,
    is_traced,
    weights_datatype,
    without_optional,
)
from tensorgate.tensors.conform import conform, to_tensor
from tensorgate.tensors.datatypes import BY_DTYPE, DATATYPES, Array
from tensorgate.tensors.spec import TensorSpec
from tensorgate.util.text import listing, quote

log = logging.getLogger("tensorgate")

_RETRACE = "trace the model on the device that serves it, or save it with torch.export"
_DECLARE = "declare the model's tensors under [torchscript] in model.toml"


class ScriptRuntime(Runtime):
    """A TorchScript module."""

    def __init__(self, source: ModelSource) -> None:
        self._file = source.file
        declared = [x.spec() for x in source.config.torchscript.outputs]
        self._declared_names = [spec.name for spec in declared]
        trial = self._load_where_it_runs(source, prepare(source, "script"))
        if self._training_layer:
            warn_of_training_mode(source, self._training_layer)
        outputs = declared or (self._specs_of(trial) if trial else self._specs_of_return_type())
        self._outputs = {spec.name: spec for spec in outputs}
        if trial is not None:
            try:
                self._arrays(trial, list(self._outputs))
            except ModelFailure as failure:
                raise LoadFailure(f"{source.file}: {failure}") from None

        arguments = self._arguments.values()
        origins = {argument.origin for argument in arguments}
        self._advice = f"; if a datatype is wrong, {_DECLARE}" if "assumed" in origins else ""
        inputs = [argument.spec for argument in arguments]
        signature = Signature.of(inputs, outputs, checks_shapes=origins == {"stated"})
        self.description = Description(
            "pytorch_libtorch", {DEFAULT_SIGNATURE: signature}, device=str(self._device)
        )

    def _load_where_it_runs(self, source: ModelSource, device: Any) -> dict[str, Any] | None:
        """Return the trial call's results. A trace fixes the device of tensors made in forward."""
        trial = self._load_on(source, device)
        if trial is not None or not (cause := self._trial_error):
            return trial
        if device.type == CPU:
            if "CUDA" in cause or "NVIDIA" in cause:
                _warn_of_a_gpu_trace(source, cause)
            return None
        if (trial := self._load_on(source, torch.device(CPU))) is None:
            return self._load_on(source, device)  # The device was not the cause.
        gpu = wanted_gpu(source)
        assert gpu
        gpu.fall_back(f"a trial call fails on {device} and passes on the CPU: {cause}; {_RETRACE}")
        return trial

    def _load_on(self, source: ModelSource, device: Any) -> dict[str, Any] | None:
        self._device, self._trial_error = device, ""
        self._module, self._training_layer = load_script(source, device)
        # Use the first candidate that the model accepts, or else the last one.
        for arguments in candidate_arguments(self._module, source):
            self._arguments = {argument.spec.name: argument for argument in arguments}
            if (trial := self._try()) is not None:
                return trial
        return None

    def run(self, request: Request) -> Tensors:
        try:
            results = self._call(request.inputs)
        except InvalidInput:
            raise
        except Exception as error:
            raise as_fault(error, request.inputs, self._device, self._advice) from None
        return self._arrays(results, request.outputs)

    def _call(self, inputs: Tensors) -> dict[str, Any]:
        with torch.inference_mode():
            values: dict[str, Any] = {}
            for name, argument in self._arguments.items():
                value = argument.value(inputs[name], self._device) if name in inputs else None
                if argument.item_of:  # TorchScript takes a tuple for a list too.
                    values[argument.item_of] = (*values.get(argument.item_of, ()), value)
                elif name in inputs or argument.defaults_to_none:
                    values[name] = value
            result = self._module(**values)
        # Copying from a GPU waits for it, so its errors may show only here.
        results = {
            output_name(path): value.cpu() if torch.is_tensor(value) else value
            for path, value in leaves(result)
        }
        names = self._declared_names
        # Declared names that are not the model's own rename its outputs, in order.
        if len(names) == len(results) and results.keys().isdisjoint(names):
            return dict(zip(names, results.values(), strict=True))
        return results

    def _try(self, growth: int = 1) -> dict[str, Any] | None:
        needed = [argument for argument in self._arguments.values() if not argument.spec.optional]
        if any(argument.trial_shape is None for argument in needed):
            return None
        try:
            return self._call({argument.spec.name: argument.zeros(growth) for argument in needed})
        except Exception as error:  # The model may be sound, and need real values.
            self._trial_error = short_cause(error)
            if has_lost_gpu(error, self._device):
                raise LoadFailure(
                    f"{self._file}: a trial call with zeros broke the process's CUDA context: "
                    f"{self._trial_error}",
                    reason=Reason.DEVICE_LOST,
                ) from None
            return None

    def _arrays(self, results: dict[str, Any], names: Sequence[str]) -> Tensors:
        arrays = {}
        for name in names:
            spec, value = self._outputs[name], results.get(name)
            if value is None and name in results and spec.optional:
                continue
            if value is None:
                returned = [key for key in results if results[key] is not None]
                raise ModelFailure(
                    f"it returned {listing(returned)}, and no {quote(name)}",
                    reason=Reason.BROKE_CONTRACT,
                )
            arrays[name] = self._array(value, spec)
        return arrays

    def _array(self, value: Any, spec: TensorSpec) -> Array:
        if torch.is_tensor(value):
            if (came := datatype_of(value.dtype, spec.name, self._file)) != spec.datatype:
                raise ModelFailure(
                    f"output {quote(spec.name)} is {came}, not {spec.datatype}; {_DECLARE}",
                    reason=Reason.BROKE_CONTRACT,
                )
            value = to_numpy(value)
        try:
            return conform(value, DATATYPES[spec.datatype])
        except ValueError as error:
            raise ModelFailure(
                f"output {quote(spec.name)}: {error}", reason=Reason.BROKE_CONTRACT
            ) from None

    def _specs_of(self, trial: dict[str, Any]) -> list[TensorSpec]:
        """A size is fixed if a second trial, with larger inputs, gives it again."""
        if any(x is None or (isinstance(x, list) and not x) for x in trial.values()):
            return self._specs_of_return_type()
        larger, specs = self._try(growth=2) or {}, []
        for name, value in trial.items():
            if torch.is_tensor(value):
                datatype = datatype_of(value.dtype, name, self._file)
            else:
                datatype = BY_DTYPE[to_tensor(value).dtype].name
            first, second = np.shape(value), np.shape(larger.get(name, value))
            shape = None
            if len(first) == len(second):
                sizes = zip(first, second, strict=True)
                shape = [one if larger and 0 < one == other else -1 for one, other in sizes]
            specs.append(TensorSpec(name, datatype, shape))
        return specs

    def _specs_of_return_type(self) -> list[TensorSpec]:
        return list(self._specs_of_type(self._module.forward.schema.returns[0].type, ()))

    def _specs_of_type(self, kind: Any, path: tuple[Any, ...]) -> Iterator[TensorSpec]:
        kind, is_optional = without_optional(kind)
        name = output_name(path)
        if isinstance(kind, torch.TensorType):
            yield TensorSpec(
                name, weights_datatype(self._module, name, self._file), None, is_optional
            )
        elif str(kind) in PLAIN_TYPES:
            yield TensorSpec(name, *PLAIN_TYPES[str(kind)], is_optional)
        elif isinstance(kind, torch.TupleType) and not is_optional:
            for key, element in zip(_keys(kind), kind.elements(), strict=True):
                yield from self._specs_of_type(element, (*path, key))
        else:
            raise LoadFailure(f"{self._file}: forward returns a {kind}; {_DECLARE}")


def _warn_of_a_gpu_trace(source: ModelSource, cause: str) -> None:
    if source.instance == 0:
        log.warning("%s needs a GPU, and fails on the CPU: %s; %s", source.file, cause, _RETRACE)


def _keys(kind: Any) -> Sequence[str | int]:
    """A named tuple's fields show only in its text: NamedTuple(a : Tensor, b : int)."""
    text: str = kind.str()
    if not text.startswith("NamedTuple("):
        return range(len(kind.elements()))
    for element in kind.elements():
        text = text.replace(f" : {element.str()}", "", 1)
    return text.removeprefix("NamedTuple(").removesuffix(")").split(", ")


def _with_its_example(file: Path, device: Any) -> Any:
    """The module, with the datatypes and shapes that it was traced with; None if it has none."""
    if "traced_inputs.pkl" in archive_names(file):
        with contextlib.suppress(RuntimeError):  # PyTorch cannot restore tuples and the like.
            return torch.jit.load(file, device, _restore_shapes=True)
    return None


def load_script(source: ModelSource, device: Any) -> tuple[Any, str]:
    """The module, and the name of a layer that was traced in training mode, if it has one."""
    # The deprecation concerns the model's author. The server can do nothing about it.
    warnings.filterwarnings("ignore", "`torch.jit.load` is", DeprecationWarning)
    try:
        if (module := _with_its_example(source.file, device)) is None:
            module = torch.jit.load(source.file, device)
    except Exception as error:
        raise LoadFailure(
            f"{source.file}: PyTorch {torch.__version__} cannot load it: {short_cause(error)}"
        ) from None
    if not hasattr(module, "forward"):
        raise LoadFailure(f"{source.file}: the module has no forward method")
    layer = _layer_in_training(module)
    return module.eval(), layer


def _layer_in_training(module: Any) -> str:
    """Only a trace keeps the mode that it was saved in."""
    layers = module.modules() if is_traced(module) else ()
    names = (x.original_name for x in layers if getattr(x, "training", False))
    return next((name for name in names if name.startswith(("Dropout", "BatchNorm"))), "")
