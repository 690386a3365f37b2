"""Reads TF-Serving's warm-up records: `PredictionLog` messages, known here by field number."""

from collections.abc import Callable, Iterable
from itertools import islice

from tensorgate.contract import DEFAULT_SIGNATURE, Request
from tensorgate.tensors.datatypes import Array, object_array
from tensorgate.util.protobuf.wire import fields, find

WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"

_MAX_RECORDS = 1000  # TF-Serving's limit

_CLASSIFY, _REGRESS, _MULTI_INFERENCE, _PREDICT, _PREDICT_STREAMED = 2, 3, 4, 6, 7
_REQUEST = _MODEL_SPEC = _TASKS = _KEY = _EXAMPLE_LIST = _EXAMPLES = 1
_INPUT = _VALUE = _WITH_CONTEXT = _CONTEXT = 2
_SIGNATURE_NAME = 3


def read_warmup_records(
    records: Iterable[bytes], to_array: Callable[[bytes], Array]
) -> list[list[Request]]:
    """The requests of each record. `to_array` reads a `TensorProto`. Raises ValueError."""
    taken = list(islice(records, _MAX_RECORDS + 1))
    if len(taken) > _MAX_RECORDS:
        raise ValueError(f"it has more than {_MAX_RECORDS} records")
    found = [_requests(memoryview(record), to_array) for record in taken]
    if not all(found):
        raise ValueError(f"record {found.index([]) + 1} is no predict, classify or regress log")
    return found


def _requests(record: memoryview, to_array: Callable[[bytes], Array]) -> list[Request]:
    requests = []
    for kind, log in fields(record):
        for request in find(log, _REQUEST) if isinstance(log, memoryview) else ():
            if kind in (_PREDICT, _PREDICT_STREAMED):
                inputs = {
                    _joined(entry, _KEY).decode(): to_array(_joined(entry, _VALUE))
                    for entry in find(request, _INPUT)
                }
                requests.append(Request(inputs, (), _signature_name(request)))
            elif kind in (_CLASSIFY, _REGRESS, _MULTI_INFERENCE):
                tasks = find(request, _TASKS) if kind == _MULTI_INFERENCE else [request]
                inputs = {"inputs": _examples(request)}
                requests += [Request(inputs, (), _signature_name(task)) for task in tasks]
    return requests


def _joined(message: memoryview, *path: int) -> bytes:
    return b"".join(find(message, *path))


def _signature_name(request: memoryview) -> str:
    return _joined(request, _MODEL_SPEC, _SIGNATURE_NAME).decode() or DEFAULT_SIGNATURE


def _examples(request: memoryview) -> Array:
    context = _joined(request, _INPUT, _WITH_CONTEXT, _CONTEXT)
    return object_array(
        [
            context + example
            for form in (_EXAMPLE_LIST, _WITH_CONTEXT)
            for example in find(request, _INPUT, form, _EXAMPLES)
        ]
    )
