"""Serves an ONNX graph with ONNX Runtime. The graph supplies the specs."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from tensorgate.contract import Description, Request, Signature, Tensors
from tensorgate.errors import InvalidInput, LoadFailure
from tensorgate.runtimes.base import ModelSource, Runtime
from tensorgate.runtimes.faults import shapes_sent
from tensorgate.runtimes.frameworks.devices import CPU, WantedGpu, wanted_gpu
from tensorgate.runtimes.frameworks.errors import device_lost, framework_fault
from tensorgate.runtimes.gpus import mentions_fatal_cuda_error
from tensorgate.runtimes.onnx.bfloat16 import Bfloat16Session, has_bfloat16
from tensorgate.runtimes.onnx.columns import as_graph_input, table_of
from tensorgate.runtimes.onnx.graph import Graph
from tensorgate.runtimes.onnx.session import open_session
from tensorgate.tensors.conform import conform
from tensorgate.tensors.datatypes import DATATYPES, Array, object_array
from tensorgate.tensors.spec import TensorSpec
from tensorgate.util.text import quote, shorten

_DATATYPES = {
    **{f"tensor({name.lower()})": name for name in DATATYPES if "INT" in name},
    "tensor(bool)": "BOOL",
    "tensor(bfloat16)": "BF16",
    "tensor(float16)": "FP16",
    "tensor(float)": "FP32",
    "tensor(double)": "FP64",
    "tensor(string)": "BYTES",
}
_ONLY_FATAL_LOGS = 4
# Operators report most inputs that they cannot take as general failures, told only by their text.
_SHAPE_FAULT = re.compile(r"broadcast|cannot be reshaped|mismatch|kernel channels", re.IGNORECASE)
_UNSEEN_CATEGORY = "Unknown Category"
_PREAMBLE = re.compile(r"\A.*(Status Message: (\S+:\d+ \w+ )?| was false\. )", re.DOTALL)


class OnnxRuntime(Runtime):
    """An ONNX graph in an ONNX Runtime session."""

    def __init__(self, source: ModelSource) -> None:
        self._open(source, {}, wanted_gpu(source))

    def _open(
        self, source: ModelSource, options: Mapping[str, object], gpu: WantedGpu | None
    ) -> None:
        self._file = source.file
        self._session, self._device = open_session(source, options, gpu)
        # ONNX Runtime logs each failed run, which would let callers write to our log.
        self._run_options = onnxruntime.RunOptions()
        self._run_options.log_severity_level = _ONLY_FATAL_LOGS
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        self._run = self._session.run
        if has_bfloat16(self._session):
            self._run = Bfloat16Session(self._session, source.file).run
        graph = Graph(source.file)
        self._ranked = ranked = graph.names_with_a_rank()
        mapped = [node.name for node in outputs if node.type.startswith("seq(map(")]
        self._classes = {name: keys for name in mapped if (keys := graph.zipped_classes(name))}
        input_specs = [_spec(node, ranked, source.file) for node in inputs]
        output_specs = [
            TensorSpec(node.name, "FP32", [-1, len(self._classes[node.name])])
            if node.name in self._classes
            else _spec(node, ranked, source.file)
            for node in outputs
        ]
        table = None if source.manifest.format else table_of(graph.producer(), input_specs)
        self._columns = input_specs if table else []
        signature = Signature.of(table.specs.values() if table else input_specs, output_specs)
        self.description = Description(
            "onnxruntime_onnx",
            {signature.name: replace(signature, table=table)},
            device=self._device,
            class_labels={name: list(map(str, keys)) for name, keys in self._classes.items()},
            classes=next(iter(self._classes.values())) if len(self._classes) == 1 else (),
        )

    def _initializers(self, names: Collection[str]) -> dict[str, TensorSpec]:
        """Of these names, the weights that the graph lets a caller replace."""
        return {
            node.name: replace(_spec(node, self._ranked, self._file), optional=True)
            for node in self._session.get_overridable_initializers()
            if node.name in names
        }

    def run(self, request: Request) -> Tensors:
        inputs = request.inputs
        if self._columns:
            inputs = {x.name: as_graph_input(inputs[x.name], x) for x in self._columns}
        feed = {
            name: _as_text(name, array) if array.dtype.kind == "O" else array
            for name, array in inputs.items()
        }
        try:
            results = self._run(request.outputs, feed, self._run_options)
        except Exception as error:
            cause = " ".join(_PREAMBLE.sub("", str(error)).split())
            is_refusal = isinstance(error, InvalidArgument)
            if self._device != CPU and not is_refusal and mentions_fatal_cuda_error(str(error)):
                raise device_lost(shorten(cause, 300), error) from None
            self._check_named_dimensions(request.inputs)
            if _UNSEEN_CATEGORY in cause:
                cause = "it has a category that an encoder has not seen"
            elif is_refusal or _SHAPE_FAULT.search(cause):
                cause = f"{shorten(cause, 300)}; {shapes_sent(request.inputs)}"
            else:
                raise
            message = f"the graph refused the input: {cause}"
            raise framework_fault(InvalidInput, message, error) from None
        outputs = {}
        for name, result in zip(request.outputs, results, strict=True):
            if type(result) is list:
                outputs[name] = _unzipped(result, self._classes[name])
            elif result is not None:
                is_text = result.dtype.kind == "O"
                outputs[name] = conform(result, DATATYPES["BYTES"]) if is_text else result
        return outputs

    def _check_named_dimensions(self, inputs: Tensors) -> None:
        """Only after a failure: some graphs broadcast dimensions that they name alike."""
        seen: dict[str, tuple[str, int]] = {}
        for node in self._session.get_inputs():
            sizes = inputs[node.name].shape if node.name in inputs else ()
            for symbol, size in zip(node.shape, sizes, strict=False):
                if isinstance(symbol, str):
                    other, other_size = seen.setdefault(symbol, (node.name, size))
                    if size != other_size:
                        raise InvalidInput(
                            f"input {quote(node.name)}: dimension {quote(symbol)} is {size}, "
                            f"but {other_size} in input {quote(other)}; they must agree"
                        )


def _spec(node: Any, ranked: set[str], file: Path) -> TensorSpec:
    optional = node.type.startswith("optional(")
    kind = node.type.removeprefix("optional(")[:-1] if optional else node.type
    if kind not in _DATATYPES:
        raise LoadFailure(f"{file}: tensor {quote(node.name)} has the unsupported datatype {kind}")
    shape = [size if isinstance(size, int) and size >= 0 else -1 for size in node.shape]
    has_rank = shape or node.name in ranked
    return TensorSpec(node.name, _DATATYPES[kind], shape if has_rank else None, optional)


def _unzipped(maps: list[Mapping[Any, float]], classes: Sequence[Any]) -> Array:
    scores = [[row[label] for label in classes] for row in maps]
    return np.array(scores, np.float32).reshape(len(maps), len(classes))


def _as_text(name: str, array: Array) -> Array:
    """Given bytes, ONNX Runtime would feed the graph their repr, b'...'."""
    texts: list[str] = []
    try:
        texts.extend(map(bytes.decode, array.ravel().tolist()))
    except UnicodeDecodeError:
        where = [int(index) for index in np.unravel_index(len(texts), array.shape)]
        raise InvalidInput(
            f"input {quote(name)} at {where}: ONNX strings must be UTF-8, got other bytes"
        ) from None
    return object_array(texts).reshape(array.shape)
