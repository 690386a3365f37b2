"""TF-Serving's `:classify` and `:regress`, which feed a signature serialized `tf.Example`s."""

import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import numpy as np

from tensorgate.contract import Description, Request, Response, Signature, Tensors
from tensorgate.errors import InvalidInput
from tensorgate.protocols.base import Body, Reply
from tensorgate.protocols.tfserving.predict import chosen_signature
from tensorgate.tensors.datatypes import DATATYPES, Array, object_array
from tensorgate.tensors.json import b64
from tensorgate.tensors.json.document import describe, each, is_list, read_document
from tensorgate.tensors.json.reader import BadElement, read_element
from tensorgate.tensors.json.writer import Column, write_rows, write_tensor
from tensorgate.tensors.limits import check_string_count
from tensorgate.util.protobuf.wire import delimited, varint
from tensorgate.util.text import listing, quote

_INPUT = "inputs"
REGRESS_OUTPUTS = {"outputs": "FP32"}
CLASSIFY_OUTPUTS = {"classes": "BYTES", "scores": "FP32"}
_LARGEST_WITH_CONTEXT = 256 << 20
_RECORD_OVERHEAD = 48  # bytes, of each Python object


@dataclass(frozen=True, slots=True)
class Method:
    """Classify or regress: its rules for signatures and outputs, over REST and gRPC alike."""

    name: str
    predict_name: str
    """What the same transport calls predict, for the advice in errors."""

    outputs: dict[str, str]

    def check(self, signature: Signature, description: Description) -> Signature:
        if _suits(signature, self.outputs):
            return signature
        others = [name for name, x in description.signatures.items() if _suits(x, self.outputs)]
        wanted = " or ".join(f"{name!r} ({datatype})" for name, datatype in self.outputs.items())
        choose = f'set "signature_name" to one of {listing(others)}'
        raise InvalidInput(
            f"signature {quote(signature.name)} is not for {self.name}, which needs one string "
            f"input {_INPUT!r} and the output {wanted}; "
            + (choose if others else f"use {self.predict_name}")
        )

    def request(
        self,
        signature: Signature,
        context: bytes,
        records: list[bytes],
        reserve: Callable[[int], object],
    ) -> Request:
        """`context` and `records` are serialized examples."""
        if context:
            if (size := len(context) * len(records)) > _LARGEST_WITH_CONTEXT:
                raise InvalidInput(
                    '"context" is copied into each example, which would pass '
                    f"{_LARGEST_WITH_CONTEXT} bytes; send fewer examples at a time"
                )
            reserve(size + _RECORD_OVERHEAD * len(records))
            for index, record in enumerate(records):
                records[index] = context + record  # Joined messages merge; the later features win.
        inputs = signature.arrange({_INPUT: object_array(records)})
        outputs = tuple(name for name in self.outputs if name in signature.outputs)
        return Request(inputs, outputs, signature.name)

    def values(self, request: Request, outputs: Tensors) -> Array:
        """A regression's number for each example."""
        count = len(request.inputs[_INPUT])
        values = self._output(outputs, "outputs")
        if values.shape not in ((count,), (count, 1)):
            raise self._wrong_shape("outputs", f"[{count}] or [{count}, 1]", values)
        return values.ravel()

    def labels_and_scores(self, request: Request, outputs: Tensors) -> tuple[Array, Array]:
        """A classification's row of each for each example."""
        count = len(request.inputs[_INPUT])
        given = {name: self._output(outputs, name) for name in request.outputs}
        shape = next(iter(given.values())).shape
        for name, array in given.items():
            if array.ndim != 2 or len(array) != count or array.shape != shape:
                expected = f"[{count}, classes], for classes and scores alike"
                raise self._wrong_shape(name, expected, array)
        labels = given.get("classes", np.broadcast_to(object_array([b""]), shape))
        return labels, given.get("scores", np.broadcast_to(np.float32(0), shape))

    def _output(self, outputs: Tensors, name: str) -> Array:
        datatype = DATATYPES[self.outputs[name]]
        if name not in outputs or outputs[name].dtype != datatype.dtype:
            raise InvalidInput(
                f"the model gave no {datatype.name} output {name!r}; use {self.predict_name}"
            )
        return outputs[name]

    def _wrong_shape(self, name: str, expected: str, array: Array) -> InvalidInput:
        return InvalidInput(
            f"output {name!r} must have shape {expected}, got {list(array.shape)}; "
            f"use {self.predict_name}"
        )


_REGRESS = Method(":regress", ":predict", REGRESS_OUTPUTS)
_CLASSIFY = Method(":classify", ":predict", CLASSIFY_OUTPUTS)


@dataclass(slots=True)
class RegressCall:
    """A `:regress` request. Its reply has one number for each example."""

    request: Request

    def reply(self, response: Response) -> Reply:
        out = BytesIO()
        out.write(b'{"results":')
        write_tensor(out, "outputs", _REGRESS.values(self.request, response.outputs))
        out.write(b"}")
        return Reply(out.getvalue())


@dataclass(slots=True)
class ClassifyCall:
    """A `:classify` request. Its reply has pairs of a label and a score for each example."""

    request: Request

    def reply(self, response: Response) -> Reply:
        labels, scores = _CLASSIFY.labels_and_scores(self.request, response.outputs)
        out = BytesIO()
        out.write(b'{"results":[')
        for index in range(len(labels)):
            out.write(b"," if index else b"")
            pair = Column(b"[", "classes", labels[index]), Column(b",", "scores", scores[index])
            write_rows(out, pair, b"]")
        out.write(b"]}")
        return Reply(out.getvalue())


def decode_regress(body: Body, description: Description) -> RegressCall:
    return RegressCall(_request(body, description, _REGRESS))


def decode_classify(body: Body, description: Description) -> ClassifyCall:
    return ClassifyCall(_request(body, description, _CLASSIFY))


def _request(body: Body, description: Description, method: Method) -> Request:
    signature, context, records = read_document(
        body.json, lambda document: _interpret(document, description, method)
    )
    return method.request(signature, context, records, body.reserve)


def _interpret(
    document: dict[str, Any], description: Description, method: Method
) -> tuple[Signature, bytes, list[bytes]]:
    """Return the signature, and the context and the examples, serialized."""
    signature = method.check(chosen_signature(document, description), description)
    examples = document.get("examples")
    if not is_list(examples) or not examples:
        came = describe(examples) if "examples" in document else f"only {listing(document)}"
        raise InvalidInput(f'"examples" must be a non-empty list of objects, got {came}')
    context = encode_example(document.get("context", {}), '"context"')
    records: list[bytes] = []
    for index, example in enumerate(each(examples)):
        check_string_count("examples", index + 1)
        records.append(encode_example(example, f"examples[{index}]"))
    return signature, context, records


def _suits(signature: Signature, known: dict[str, str]) -> bool:
    outputs = [spec for name, spec in signature.outputs.items() if name in known]
    return (
        list(signature.inputs) == [_INPUT]
        and signature.inputs[_INPUT].datatype == "BYTES"
        and 0 < len(outputs) <= len(signature.outputs) <= len(known)
        and all(spec.datatype == known[spec.name] for spec in outputs)
    )


# Field numbers in example.proto and feature.proto.
_FEATURES = _FEATURE = _KEY = _VALUES = 1
_MAP_VALUE = 2
_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 1, 2, 3

_KINDS = {str: _BYTES_LIST, float: _FLOAT_LIST, int: _INT64_LIST, bool: _INT64_LIST}
_KIND_NAMES = {_BYTES_LIST: "strings", _FLOAT_LIST: "floats", _INT64_LIST: "integers"}


def encode_example(features: Any, where: str) -> bytes:
    """From a JSON object to a serialized `tf.Example`. A value's spelling alone picks its kind."""
    if type(features) is not dict:
        raise InvalidInput(f"{where} must be an object of features, got {describe(features)}")
    entries = []
    for name, value in features.items():
        try:
            key = delimited(_KEY, read_element(name, DATATYPES["BYTES"]))
            feature = _feature(each(value) if is_list(value) else [value])
        except BadElement as problem:
            raise InvalidInput(f"{where}, feature {quote(name)}: {problem}") from None
        entries.append(delimited(_FEATURE, key + delimited(_MAP_VALUE, feature)))
    return delimited(_FEATURES, b"".join(entries)) if entries else b""


def _feature(values: Iterable[Any]) -> bytes:
    kinds: set[int] = set()
    packed = bytearray()
    for value in values:
        kinds.add(kind := _kind(value))
        if len(kinds) > 1:
            fix = "" if _BYTES_LIST in kinds else "; write every float with a point, as in 2.0"
            mixed = " and ".join(_KIND_NAMES[kind] for kind in sorted(kinds))
            raise BadElement(f"expected values of one kind, got {mixed}{fix}")
        if kind == _BYTES_LIST:
            packed += delimited(_VALUES, read_element(value, DATATYPES["BYTES"]))
        elif kind == _FLOAT_LIST:
            packed += struct.pack("<f", read_element(value, DATATYPES["FP32"]))
        else:
            packed += varint(read_element(int(value), DATATYPES["INT64"]))
    if not kinds:
        return b""
    content = bytes(packed)
    return delimited(kind, content if kind == _BYTES_LIST else delimited(_VALUES, content))


def _kind(value: object) -> int:
    if b64.is_element(value):
        return _BYTES_LIST
    if type(value) not in _KINDS:
        raise BadElement(
            'expected a number, a boolean, a string, {"b64": "..."} or a flat list of those, '
            f"got {describe(value)}"
        )
    return _KINDS[type(value)]
