"""Serves a TensorFlow SavedModel: TF1, TF2 or a Keras export, with all its signatures.

It loads into a session, as TF-Serving does. `tf.saved_model.load` refuses some TF1 models, and
`Session.run` checks declared shapes, which TF-Serving never does and old signatures get wrong.
"""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensorgate import errors
from tensorgate.contract import DEFAULT_SIGNATURE, Description, Request, Signature, Tensors
from tensorgate.errors import Code, Fault, LoadFailure, ModelFailure
from tensorgate.runtimes.base import ModelSource, Runtime
from tensorgate.runtimes.frameworks.errors import device_lost, framework_fault
from tensorgate.runtimes.gpus import mentions_fatal_cuda_error
from tensorgate.runtimes.tensorflow.warmup import WARMUP_FILE, read_warmup_records
from tensorgate.tensors.datatypes import find_datatype
from tensorgate.tensors.spec import TensorSpec, fits, shape_mismatch
from tensorgate.util.text import quote, shorten

# TensorFlow reads this as it is imported. Its own log would repeat each caller's mistake.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import tensorflow as tf
from google.protobuf import json_format
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.core.protobuf.config_pb2 import CallableOptions

from tensorgate.runtimes.tensorflow.session import open_session

tf.get_logger().setLevel(logging.ERROR)  # It calls the loader that we need deprecated.
log = logging.getLogger("tensorgate")

_VARIABLES_INDEX = "variables/variables.index"
_NODE_MARKUP = re.compile(r"^\s*\[\[.*\]\]$", re.MULTILINE)
_MOST_SUBSETS = 32
_INTERNAL_PREFIX = "__saved_model_"
_FAULTS: dict[int, type[Fault]] = {
    tf.errors.INVALID_ARGUMENT: errors.InvalidInput,
    tf.errors.FAILED_PRECONDITION: errors.InvalidInput,
    tf.errors.OUT_OF_RANGE: errors.InvalidInput,
    tf.errors.NOT_FOUND: errors.NotFound,
    tf.errors.RESOURCE_EXHAUSTED: errors.ResourceExhausted,
    tf.errors.UNIMPLEMENTED: errors.Unsupported,
    tf.errors.UNAVAILABLE: errors.Unavailable,
    tf.errors.DEADLINE_EXCEEDED: errors.DeadlineExceeded,
}


class SavedModelRuntime(Runtime):
    """A SavedModel in a TensorFlow session."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._session, self._device = open_session(source)
        self._functions: dict[str, _Function] = {}

    async def start(self) -> None:
        folder, options = self._source.file.parent, self._source.config.saved_model
        try:
            with self._session.graph.as_default():
                meta_graph = tf.compat.v1.saved_model.load(self._session, options.tags, str(folder))
        except tf.errors.OpError as error:
            code = Code(error.error_code)
            raise LoadFailure(f"{folder}: {_message(error)}", code=code) from None
        except ValueError as error:
            if (folder / _VARIABLES_INDEX).exists():
                raise
            raise LoadFailure(f"{folder} has no {_VARIABLES_INDEX}", code=Code.NOT_FOUND) from error
        self.description = self._describe(meta_graph.signature_def)
        if options.warmup_passes and (folder / WARMUP_FILE).exists():
            self.warmups = _warmups(str(folder / WARMUP_FILE), options.warmup_passes)

    def _describe(self, definitions: Any) -> Description:
        signatures, unusable = {}, {}
        for name in sorted(definitions):
            if name.startswith(_INTERNAL_PREFIX):
                continue
            try:
                self._functions[name] = function = _Function(self._session, name, definitions[name])
                signatures[name] = function.signature
            except ValueError as error:
                unusable[name] = f"signature {quote(name)} cannot be served: {error}"
        if DEFAULT_SIGNATURE in unusable or not signatures:
            reason = unusable.get(DEFAULT_SIGNATURE) or next(iter(unusable.values()), "")
            raise LoadFailure(f"{self._source.file}: {reason or 'it was saved with no signatures'}")
        for reason in unusable.values():
            log.warning("%s: %s", self._source.file, reason)
        as_json = {
            name: json_format.MessageToDict(
                definition,
                always_print_fields_with_no_presence=True,
                preserving_proto_field_name=True,
            )
            for name, definition in definitions.items()
        }
        return Description(
            "tensorflow_savedmodel",
            signatures,
            unusable,
            device=self._device,
            signature_defs=as_json,
        )

    def run(self, request: Request) -> Tensors:
        return self._functions[request.signature](request.inputs, request.outputs)

    async def close(self) -> None:
        self._functions.clear()
        self._session.close()


class _Function:
    """One signature, ready to call. Raises ValueError if it has a tensor that we cannot carry."""

    def __init__(self, session: Any, name: str, definition: Any) -> None:
        inputs, outputs = sorted(definition.inputs.items()), sorted(definition.outputs.items())
        self.signature = Signature.of(
            [_spec(session.graph, *item) for item in inputs],
            [_spec(session.graph, *item) for item in outputs],
            name,
            checks_shapes=False,
        )
        self._feeds = {key: info.name for key, info in inputs}
        self._outputs = {key: info.name for key, info in outputs}
        self._session = session
        self._subsets: dict[frozenset[str], tuple[list[str], Any]] = {}
        try:
            self._whole = self._prepare(self._outputs)
        except tf.errors.OpError as error:
            raise ValueError(_message(error)) from None

    def _prepare(self, outputs: Iterable[str]) -> tuple[list[str], Any]:
        """The tensors to fetch, and a callable that computes only those."""
        # A callable refuses to fetch a tensor that it is fed, so those are passed through.
        fetches = sorted({self._outputs[key] for key in outputs} - set(self._feeds.values()))
        options = CallableOptions(feed=self._feeds.values(), fetch=fetches)
        return fetches, self._session._make_callable_from_options(options) if fetches else None

    def _prepared(self, outputs: frozenset[str]) -> tuple[list[str], Any]:
        if len(outputs) in (0, len(self._outputs)):  # A warm-up names none, and computes all.
            return self._whole
        if outputs not in self._subsets:
            if len(self._subsets) == _MOST_SUBSETS:
                del self._subsets[next(iter(self._subsets))]
            self._subsets[outputs] = self._prepare(outputs)
        return self._subsets[outputs]

    def __call__(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        values = {tensor: inputs[key] for key, tensor in self._feeds.items()}
        try:
            fetches, call = self._prepared(frozenset(outputs))
            results = call(*values.values()) if call else ()
        except tf.errors.OpError as error:
            kind = _FAULTS.get(error.error_code, ModelFailure)
            # TensorFlow quotes a request's strings only under other codes.
            is_internal = error.error_code in (tf.errors.INTERNAL, tf.errors.UNKNOWN)
            if is_internal and mentions_fatal_cuda_error(error.message):
                raise device_lost(_message(error), error) from None
            hint = self._shape_hint(inputs) if kind is errors.InvalidInput else ""
            message = f"signature {quote(self.signature.name)}: {_message(error)}{hint}"
            raise framework_fault(kind, message, error, Code(error.error_code)) from None
        for tensor, result in zip(fetches, results, strict=True):
            values[tensor] = np.asarray(result, object if isinstance(result, bytes) else None)
        return {key: values[self._outputs[key]] for key in outputs}

    def _shape_hint(self, inputs: Tensors) -> str:
        """Once the graph has refused, a shape unlike the declared one is the likely cause."""
        for name, spec in self.signature.inputs.items():
            if not fits(inputs[name].shape, spec.shape):
                return f"; input {quote(name)}: {shape_mismatch(inputs[name].shape, spec.shape)}"
        return ""


def _spec(graph: Any, key: str, info: Any) -> TensorSpec:
    if not info.name:
        raise ValueError(f"tensor {quote(key)} is sparse or ragged")
    try:  # The graph knows the real type; a signature may misstate it.
        dtype = graph.as_graph_element(info.name, allow_operation=False).dtype.base_dtype
    except KeyError:
        raise ValueError(f"the graph has no tensor {quote(info.name)}") from None
    is_plain = dtype.is_numpy_compatible and not dtype.is_quantized
    datatype = find_datatype(np.dtype(dtype.as_numpy_dtype)) if is_plain else None
    if datatype is None:
        raise ValueError(f"tensor {quote(key)} has the unsupported datatype {dtype.name}")
    has_rank = info.HasField("tensor_shape") and not info.tensor_shape.unknown_rank
    shape = [dim.size for dim in info.tensor_shape.dim] if has_rank else None
    return TensorSpec(key, datatype.name, shape)


def _warmups(file: str, passes: int) -> list[tuple[str, Request]]:
    try:
        records = read_warmup_records(tf.compat.v1.io.tf_record_iterator(file), _to_array)
    except (ValueError, tf.errors.OpError) as error:
        raise LoadFailure(f"{file}: {_message(error)}") from None
    return [
        (f"{WARMUP_FILE}: record {number}", request)
        for number, requests in enumerate(records, 1)
        for request in requests * passes
    ]


def _to_array(serialized: bytes) -> Any:
    return tf.make_ndarray(TensorProto.FromString(serialized))


def _message(error: Exception) -> str:
    text = getattr(error, "message", str(error))
    # TensorFlow may put the Python stack that built the graph between the node and the cause.
    cause = text.rpartition("\nNode: ")[2].partition("\n\nOriginal stack trace")[0]
    return shorten(" ".join(_NODE_MARKUP.sub("", cause).split()), 400)
