"""TF-Serving's gRPC inference messages: Predict, Classify, Regress and MultiInference."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from google.protobuf.json_format import ParseDict

from tensorgate.contract import (
    DEFAULT_SIGNATURE,
    Address,
    Description,
    Request,
    Response,
    Signature,
)
from tensorgate.errors import Code, InvalidInput, Unsupported
from tensorgate.protocols.messages import message_class
from tensorgate.protocols.protobuf import (
    MAX_HEAD_FIELDS,
    Encoded,
    Message,
    Parts,
    field,
    integer_field,
    string_fields,
)
from tensorgate.protocols.tfserving.example import CLASSIFY_OUTPUTS, REGRESS_OUTPUTS, Method
from tensorgate.protocols.tfserving.tensor_proto import TensorReader, write_tensor
from tensorgate.tensors.limits import check_string_count
from tensorgate.util.text import listing, quote

CLASSIFY = Method("Classify", "Predict", CLASSIFY_OUTPUTS)
REGRESS = Method("Regress", "Predict", REGRESS_OUTPUTS)
_METHODS = {"tensorflow/serving/classify": CLASSIFY, "tensorflow/serving/regress": REGRESS}
_TensorProto = message_class("tensorflow.TensorProto")

# Field numbers, as in schemas/.
_SPEC = _TASKS = _NAME = _KEY = _LIST = _EXAMPLES = _RESULT = _ITEMS = _LABEL = 1
_INPUT = _METHOD_NAME = _VERSION = _VALUE = _WITH_CONTEXT = _CONTEXT = _REPLY_SPEC = 2
_OUTPUT_FILTER = _SIGNATURE_NAME = 3
_VERSION_LABEL = 4
_CLASSIFICATION_RESULT, _REGRESSION_RESULT = 2, 3

_SCORE_KEY = b"\x15"  # Field 2, a float.
_REGRESSION_START = b"\x0a\x05\x0d"  # Field 1, of five bytes, which hold field 1, a float.


def read_address(data: bytes) -> Address:
    """The model that a request with a `model_spec` is for."""
    return _address(Message.parse(data, MAX_HEAD_FIELDS).message(_SPEC))


def _address(spec: Message) -> Address:
    if not (name := spec.text(_NAME)):
        raise InvalidInput("the request needs a model_spec with the model's name")
    choice = spec.choose(_VERSION, _VERSION_LABEL)
    if choice == _VERSION:
        return Address(name, spec.message(_VERSION).integer(1))
    return Address(name, None, spec.text(_VERSION_LABEL) if choice else None)


def _write_spec(response: Response, request: Request) -> Parts:
    return [
        *field(_NAME, response.model.encode()),
        *field(_VERSION, integer_field(1, response.version)),
        *field(_SIGNATURE_NAME, request.signature.encode()),
    ]


@dataclass(slots=True)
class PredictCall:
    """A Predict request, and whether its reply uses `tensor_content`."""

    request: Request
    as_content: bool

    def reply(self, response: Response) -> bytes:
        parts = field(_REPLY_SPEC, *_write_spec(response, self.request))
        for name, array in response.outputs.items():
            tensor = write_tensor(array, self.as_content)
            parts += field(_RESULT, *field(_KEY, name.encode()), *field(_VALUE, *tensor))
        return b"".join(parts)


def decode_predict(encoded: Encoded, description: Description, as_content: bool) -> PredictCall:
    message = Message.parse(encoded.data)
    try:
        signature = description.signature(message.message(_SPEC).text(_SIGNATURE_NAME))
    except InvalidInput as fault:
        raise InvalidInput(str(fault), code=Code.FAILED_PRECONDITION) from None
    outputs = _chosen_outputs(message, signature)
    tensors = {entry.text(_KEY): entry.message(_VALUE) for entry in message.messages(_INPUT)}
    if description.signature_defs:
        for name, default in description.signature_defs[signature.name]["defaults"].items():
            if name not in tensors:
                tensor = ParseDict(default, _TensorProto(), ignore_unknown_fields=True)
                tensors[name] = Message.parse(tensor.SerializeToString())
    # A map has no order, so a table's columns cannot go by position.
    if signature.table and len(tensors) > 1:
        table = signature.table.for_names(tensors)
        for name in tensors:
            table.spec(name)
    reader = TensorReader(encoded, signature)
    inputs = signature.complete({name: reader.read(x, name) for name, x in tensors.items()})
    return PredictCall(Request(inputs, outputs, signature.name), as_content)


def _chosen_outputs(message: Message, signature: Signature) -> tuple[str, ...]:
    names: list[str] = []
    for name in message.texts(_OUTPUT_FILTER):
        if name in names:
            raise InvalidInput(f"output {quote(name)} is in output_filter twice")
        names.append(signature.output(name).name)
    return tuple(names) or signature.default_outputs


class Task(NamedTuple):
    """One signature to run on a request's examples."""

    signature_name: str
    method: Method


def read_tasks(data: bytes) -> tuple[Address, list[Task]]:
    """Of a MultiInference request. The first task chooses the version."""
    addresses, tasks = [], {}
    for task in Message.parse(data, MAX_HEAD_FIELDS).messages(_TASKS):
        spec, method = task.message(_SPEC), task.text(_METHOD_NAME)
        addresses.append(_address(spec))
        if addresses[-1].name != addresses[0].name:
            names = [addresses[0].name, addresses[-1].name]
            raise InvalidInput(f"all tasks must be for one model, got {listing(names)}")
        if (name := spec.text(_SIGNATURE_NAME) or DEFAULT_SIGNATURE) in tasks:
            raise InvalidInput(f"signature {quote(name)} is in two tasks")
        if method not in _METHODS:
            raise Unsupported(
                f"method_name must be one of {listing(_METHODS)}, got {quote(method)}"
            )
        tasks[name] = Task(name, _METHODS[method])
    if not tasks:
        raise InvalidInput("the request needs at least one task")
    return addresses[0], list(tasks.values())


@dataclass(slots=True)
class ExamplesCall:
    """A Classify or Regress request."""

    request: Request
    method: Method

    def reply(self, response: Response) -> bytes:
        result = _write_result(self.method, self.request, response)
        spec = _write_spec(response, self.request)
        return b"".join(field(_RESULT, *result) + field(_REPLY_SPEC, *spec))


def decode_examples(encoded: Encoded, description: Description, method: Method) -> ExamplesCall:
    message = Message.parse(encoded.data)
    task = Task(message.message(_SPEC).text(_SIGNATURE_NAME), method)
    return ExamplesCall(_request(encoded, message, description, task), method)


class Tasks(NamedTuple):
    """A MultiInference request, with the tasks that have not run. The first of them is next."""

    encoded: Encoded
    tasks: Sequence[Task]


class TaskReply(NamedTuple):
    """One task's part of a MultiInference reply, the version that gave it, and what is left."""

    data: bytes
    address: Address
    left: Sequence[Task]


@dataclass(slots=True)
class TaskCall:
    """The first of a MultiInference request's `tasks`."""

    request: Request
    tasks: Sequence[Task]

    def reply(self, response: Response) -> TaskReply:
        method = self.tasks[0].method
        number = _CLASSIFICATION_RESULT if method is CLASSIFY else _REGRESSION_RESULT
        result = field(number, *_write_result(method, self.request, response))
        parts = field(_RESULT, *field(_SPEC, *_write_spec(response, self.request)), *result)
        return TaskReply(b"".join(parts), Address(response.model, response.version), self.tasks[1:])


def decode_task(given: Tasks, description: Description) -> TaskCall:
    encoded, tasks = given
    for name, method in tasks:  # Nothing runs unless all can.
        method.check(description.signature(name), description)
    return TaskCall(_request(encoded, Message.parse(encoded.data), description, tasks[0]), tasks)


def _request(encoded: Encoded, message: Message, description: Description, task: Task) -> Request:
    signature = task.method.check(description.signature(task.signature_name), description)
    given = message.message(_INPUT)
    form = given.choose(_LIST, _WITH_CONTEXT) or _LIST
    examples = given.message(form)
    if not (count := examples.count(_EXAMPLES)):
        raise InvalidInput("the request's input needs at least one example")
    check_string_count("examples", count)
    context = bytearray()
    for piece in examples.strings(_CONTEXT) if form == _WITH_CONTEXT else ():
        context += piece
    records = examples.strings(_EXAMPLES)
    return task.method.request(signature, bytes(context), records, encoded.reserve)


def _write_result(method: Method, request: Request, response: Response) -> Parts:
    if method is CLASSIFY:
        labels, scores = method.labels_and_scores(request, response.outputs)
        rows = (map(_write_class, x, y.tolist()) for x, y in zip(labels, scores, strict=True))
        return string_fields(_ITEMS, [b"".join(string_fields(_ITEMS, list(x))) for x in rows])
    values = method.values(request, response.outputs)
    records = np.empty(len(values), [("start", "S3"), ("value", "<f4")])
    records["start"], records["value"] = _REGRESSION_START, values
    return [records.tobytes()]


def _write_class(label: bytes, score: float) -> bytes:
    try:
        label.decode()
    except UnicodeDecodeError:  # The caller's library could not parse the reply.
        raise InvalidInput("output 'classes' has a label that is not UTF-8; use Predict") from None
    return b"".join((*field(_LABEL, label), _SCORE_KEY, struct.pack("<f", score)))
