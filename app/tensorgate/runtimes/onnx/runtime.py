"""Serves an ONNX graph with ONNX Runtime. The graph supplies the specs."""

import re
from collections.abc import Mapping, Sequence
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
from tensorgate.runtimes.frameworks.errors import framework_fault
from tensorgate.runtimes.onnx.columns import as_graph_input, table_of
from tensorgate.runtimes.onnx.graph import Graph
from tensorgate.tensors.conform import conform
from tensorgate.tensors.datatypes import DATATYPES, Array, object_array
from tensorgate.tensors.spec import TensorSpec
from tensorgate.util.text import quote, shorten

_DATATYPES = {
    **{f"tensor({name.lower()})": name for name in DATATYPES if "INT" in name},
    "tensor(bool)": "BOOL",
    "tensor(float16)": "FP16",
    "tensor(float)": "FP32",
    "tensor(double)": "FP64",
    "tensor(string)": "BYTES",
}
_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_ONLY_FATAL_LOGS = 4
# Operators report most inputs that they cannot take as general failures, told only by their text.
_SHAPE_FAULT = re.compile(r"broadcast|cannot be reshaped|mismatch|kernel channels", re.IGNORECASE)
_UNSEEN_CATEGORY = "Unknown Category"
_PREAMBLE = re.compile(r"\A.*(Status Message: (\S+:\d+ \w+ )?| was false\. )", re.DOTALL)


class OnnxRuntime(Runtime):
    def __init__(
        self, source: ModelSource, options: Mapping[str, object] = {}, gpu: int = 0
    ) -> None:
        """`options` are attributes of ONNX Runtime's `SessionOptions`."""
        self._session = _open_session(source, options, gpu)
        # ONNX Runtime logs each failed run, which would let callers write to our log.
        self._run_options = onnxruntime.RunOptions()
        self._run_options.log_severity_level = _ONLY_FATAL_LOGS
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        graph = Graph(source.file)
        ranked = graph.names_with_a_rank()
        mapped = [node.name for node in outputs if node.type.startswith("seq(map(")]
        self._classes = {name: keys for name in mapped if (keys := graph.zipped_classes(name))}
        input_specs = [_spec(node, ranked, source.file) for node in inputs]
        output_specs = [
            TensorSpec(node.name, "FP32", [-1, len(self._classes[node.name])])
            if node.name in self._classes
            else _spec(node, ranked, source.file)
            for node in outputs
        ]
        table = None if source.triton else table_of(graph.producer(), input_specs)
        self._columns = input_specs if table else []
        signature = Signature.of(table.specs.values() if table else input_specs, output_specs)
        self.description = Description(
            "onnxruntime_onnx",
            {signature.name: replace(signature, table=table)},
            class_labels={name: list(map(str, keys)) for name, keys in self._classes.items()},
            classes=next(iter(self._classes.values())) if len(self._classes) == 1 else (),
        )

    def run(self, request: Request) -> Tensors:
        inputs = request.inputs
        if self._columns:
            inputs = {x.name: as_graph_input(inputs[x.name], x) for x in self._columns}
        feed = {
            name: _as_text(name, array) if array.dtype.kind == "O" else array
            for name, array in inputs.items()
        }
        try:
            results = self._session.run(request.outputs, feed, self._run_options)
        except Exception as error:
            self._check_named_dimensions(request.inputs)
            cause = " ".join(_PREAMBLE.sub("", str(error)).split())
            if _UNSEEN_CATEGORY in cause:
                cause = "it has a category that an encoder has not seen"
            elif isinstance(error, InvalidArgument) or _SHAPE_FAULT.search(cause):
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


def _open_session(source: ModelSource, given: Mapping[str, object], gpu: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = source.threads
    # Threads that spin between calls take the CPU that the event loop needs to feed them.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for attribute, value in given.items():
        setattr(options, attribute, value)

    device, _, index = source.config.device.partition(":")
    providers: list[Any] = [_CPU]
    if device != "cpu" and _CUDA in onnxruntime.get_available_providers():
        providers.insert(0, (_CUDA, {"device_id": int(index or gpu)}))
    session = onnxruntime.InferenceSession(str(source.file), options, providers)
    if device == "cuda" and _CUDA not in session.get_providers():
        raise LoadFailure(
            f"{source.file}: device is {source.config.device!r}, but ONNX Runtime cannot use "
            "CUDA here; install onnxruntime-gpu in place of onnxruntime, and check the driver"
        )
    return session


def _spec(node: Any, ranked: set[str], file: Path) -> TensorSpec:
    optional = node.type.startswith("optional(")
    kind = node.type.removeprefix("optional(")[:-1] if optional else node.type
    if kind not in _DATATYPES:
        name = "BF16" if kind == "tensor(bfloat16)" else kind
        raise LoadFailure(f"{file}: tensor {quote(node.name)} has the unsupported datatype {name}")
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
        where = [int(place) for place in np.unravel_index(len(texts), array.shape)]
        raise InvalidInput(
            f"input {quote(name)} at {where}: ONNX strings must be UTF-8, got other bytes"
        ) from None
    return object_array(texts).reshape(array.shape)
