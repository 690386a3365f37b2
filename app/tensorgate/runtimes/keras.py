"""Serves a Keras 3 `.keras` file, on the backend that Keras is set to: TensorFlow by default."""

import contextlib
import logging
import os
import zipfile
from typing import Any

import numpy as np

from tensorgate.contract import DEFAULT_SIGNATURE, Description, Request, Signature, Tensors
from tensorgate.errors import InvalidInput, LoadFailure
from tensorgate.runtimes.base import ModelSource, Runtime
from tensorgate.runtimes.faults import cause_of, shapes_sent
from tensorgate.runtimes.frameworks.devices import CPU, warn_if_gpu_is_asked_for
from tensorgate.runtimes.frameworks.errors import framework_fault
from tensorgate.tensors.conform import conform
from tensorgate.tensors.datatypes import DATATYPES
from tensorgate.tensors.spec import TensorSpec
from tensorgate.util.text import how_to_install, quote, shorten

# TensorFlow reads these as it starts. It would log each caller's mistake, and take a whole GPU.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

try:
    import keras
except ModuleNotFoundError as error:
    raise LoadFailure(
        f"Keras's backend is not installed ({error}); set KERAS_BACKEND to one that is, or, "
        + how_to_install("tensorflow")
    ) from None

logging.getLogger("tensorflow").setLevel(logging.ERROR)  # It warns of each new model's tracing.

_OLDEST = (3, 12)  # A forged file can get past the safe mode of earlier releases.
_DATATYPES = {x.dtype.name: x.name for x in DATATYPES.values()} | {"string": "BYTES"}
_EXPORT = (
    "where the model's code is at hand, write a SavedModel with model.export(FOLDER), "
    "and serve FOLDER"
)


class KerasRuntime(Runtime):
    """A Keras model that is built from Keras's own layers."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._is_on_cpu = source.config.device == CPU
        warn_if_gpu_is_asked_for(source, "Keras chooses its device itself")
        with self._device():
            self._model = model = _load(source)
        # A Sequential keeps the structure of its tensors in the model that it builds.
        graph = model._functional if isinstance(model, keras.Sequential) else model
        if not isinstance(graph, keras.Function):
            raise LoadFailure(
                f"{source.file} does not describe its inputs; begin the model with "
                "keras.Input(SHAPE), and save it again"
            )
        self._structure = graph.input
        inputs = self._specs(graph.input, [x.name for x in graph.inputs])
        names = graph.output_names if len(graph.outputs) > 1 else ["output"]
        self._signature = Signature.of(inputs, self._specs(graph.output, names))
        self.description = Description(
            f"keras_{keras.backend.backend()}",
            {DEFAULT_SIGNATURE: self._signature},
            device=CPU if self._is_on_cpu else "",
        )

    def _device(self) -> Any:
        return keras.device("cpu:0") if self._is_on_cpu else contextlib.nullcontext()

    def _specs(self, structure: Any, names: list[str]) -> list[TensorSpec]:
        """In the order of `keras.tree.flatten`. A dict's keys come before the layers' names."""
        leaves = keras.tree.flatten_with_path(structure)
        if isinstance(structure, dict):
            names = [".".join(map(str, path)) for path, _ in leaves]
        if len(set(names)) < len(names):  # One layer gives several.
            names = [f"{name}_{index}" for index, name in enumerate(names)]
        specs = []
        for name, (_, tensor) in zip(names, leaves, strict=True):
            if tensor.dtype not in _DATATYPES or tensor.sparse or tensor.ragged:
                raise LoadFailure(
                    f"{self._source.file}: {quote(name)} is no dense tensor of numbers or "
                    "strings; load the model from a model.py"
                )
            # A model that was built by its first call keeps that batch's size, but takes any.
            shape = [size if axis and size else -1 for axis, size in enumerate(tensor.shape)]
            specs.append(TensorSpec(name, _DATATYPES[tensor.dtype], shape))
        return specs

    def run(self, request: Request) -> Tensors:
        arrays = [request.inputs[name] for name in self._signature.inputs]
        if len({array.shape[:1] for array in arrays}) > 1:
            raise InvalidInput(
                f"all inputs must have equally many rows; {shapes_sent(request.inputs)}"
            )
        try:
            with self._device():
                values = list(map(keras.ops.convert_to_tensor, arrays))
                result = self._model.predict_on_batch(
                    keras.tree.pack_sequence_as(self._structure, values)
                )
        except Exception as error:
            if not _is_refusal(error):
                raise
            cause = shorten(_last_line(error), 300)
            message = f"the model refused the input: {cause}; {shapes_sent(request.inputs)}"
            raise framework_fault(InvalidInput, message, error) from None
        specs = self._signature.outputs.values()
        return {
            spec.name: conform(np.asarray(value), DATATYPES[spec.datatype])
            for spec, value in zip(specs, keras.tree.flatten(result), strict=True)
            if spec.name in request.outputs
        }


def _load(source: ModelSource) -> Any:
    if tuple(map(int, keras.__version__.split(".")[:2])) < _OLDEST:
        raise LoadFailure(
            f"{source.file}: Keras {keras.__version__} cannot load it safely; "
            "run pip install 'keras>=3.12', and restart the server"
        )
    if source.file.suffix != ".keras":
        raise LoadFailure(f"{source.file}: Keras needs a lower-case ending; name it model.keras")
    if not zipfile.is_zipfile(source.file):
        raise LoadFailure(
            f"{source.file} is no Keras 3 archive. If it is whole, it may be the HDF5 that Keras 2 "
            'wrote; name it old.h5, and run keras.saving.load_model("old.h5", compile=False)'
            '.save("model.keras")'
        )
    try:
        return keras.saving.load_model(source.file, compile=False, safe_mode=True)
    except (TypeError, ValueError) as error:
        raise LoadFailure(
            f"{source.file}: Keras {keras.__version__} cannot load it in safe mode, which takes "
            f"no lambdas or layers of your own; {_EXPORT}. "
            f"The cause: {shorten(cause_of(error), 200)}"
        ) from None


def _is_refusal(error: Exception) -> bool:
    """TensorFlow's error goes by name, as another backend may be in use."""
    is_tensorflows = type(error).__name__ == "InvalidArgumentError"
    return is_tensorflows or isinstance(error, ValueError | IndexError)


def _last_line(error: Exception) -> str:
    """TensorFlow puts a stack of source lines before the cause, and its node's name after it."""
    lines = [x for x in str(error).splitlines() if x and not x.startswith((" ", "\t", "Arguments"))]
    return lines[-1] if lines else type(error).__name__
