"""TF-Serving's `:classify` and `:regress`, which feed a signature serialized `tf.Example`s."""

from dataclasses import dataclass

import numpy as np
import orjson

from tensorgate.contract import Description, Request, Signature, Tensors
from tensorgate.errors import InvalidInput
from tensorgate.protocols.base import Body, Reply
from tensorgate.protocols.tf_example_encoding import encode_example
from tensorgate.protocols.tfserving.predict import chosen_signature
from tensorgate.tensors.datatypes import DATATYPES, Array, object_array
from tensorgate.tensors.json.document import describe, parse_object
from tensorgate.tensors.json.writer import write_rows, write_tensor
from tensorgate.util.text import listing, quote

_INPUT = "inputs"
_REGRESS_OUTPUTS = {"outputs": "FP32"}
_CLASSIFY_OUTPUTS = {"classes": "BYTES", "scores": "FP32"}
_LARGEST_WITH_CONTEXT = 256 << 20


@dataclass(slots=True)
class RegressCall:
    request: Request

    def reply(self, outputs: Tensors, model_name: str, version: int) -> Reply:
        count = len(self.request.inputs[_INPUT])
        values = _output(outputs, "outputs")
        if values.shape not in ((count,), (count, 1)):
            raise _wrong_shape("outputs", f"[{count}] or [{count}, 1]", values)
        return Reply(b'{"results":%b}' % write_tensor(values.ravel()))


@dataclass(slots=True)
class ClassifyCall:
    request: Request

    def reply(self, outputs: Tensors, model_name: str, version: int) -> Reply:
        count = len(self.request.inputs[_INPUT])
        given = {name: _output(outputs, name) for name in self.request.outputs}
        shape = next(iter(given.values())).shape
        for name, array in given.items():
            if array.ndim != 2 or len(array) != count or array.shape != shape:
                raise _wrong_shape(name, f"[{count}, classes], for classes and scores alike", array)
        labels = given.get("classes", np.full(shape, b"", object))
        scores = given.get("scores", np.zeros(shape, np.float32))
        results = [
            [
                (orjson.Fragment(label), orjson.Fragment(score))
                for label, score in zip(write_rows(row[0]), write_rows(row[1]), strict=True)
            ]
            for row in zip(labels, scores, strict=True)
        ]
        return Reply(orjson.dumps({"results": results}))


def _output(outputs: Tensors, name: str) -> Array:
    datatype = DATATYPES[(_REGRESS_OUTPUTS | _CLASSIFY_OUTPUTS)[name]]
    if name not in outputs or outputs[name].dtype != datatype.dtype:
        raise InvalidInput(f"the model gave no {datatype.name} output {name!r}; use :predict")
    return outputs[name]


def _wrong_shape(name: str, expected: str, array: Array) -> InvalidInput:
    return InvalidInput(
        f"output {name!r} must have shape {expected}, got {list(array.shape)}; use :predict"
    )


def decode_regress(body: Body, description: Description) -> RegressCall:
    return RegressCall(_request(body, description, "regress", _REGRESS_OUTPUTS))


def decode_classify(body: Body, description: Description) -> ClassifyCall:
    return ClassifyCall(_request(body, description, "classify", _CLASSIFY_OUTPUTS))


def _request(body: Body, description: Description, verb: str, known: dict[str, str]) -> Request:
    document = parse_object(body.json)
    signature = chosen_signature(document, description)
    if not _suits(signature, known):
        others = [name for name, other in description.signatures.items() if _suits(other, known)]
        wanted = " or ".join(f"{name!r} ({datatype})" for name, datatype in known.items())
        raise InvalidInput(
            f"signature {quote(signature.name)} is not for :{verb}, which needs one string input "
            f"{_INPUT!r} and the output {wanted}; "
            + (f'set "signature_name" to one of {listing(others)}' if others else "use :predict")
        )
    examples = document.get("examples")
    if type(examples) is not list or not examples:
        came = describe(examples) if "examples" in document else f"only {listing(document)}"
        raise InvalidInput(f'"examples" must be a non-empty list of objects, got {came}')
    context = encode_example(document.get("context", {}), '"context"')
    if len(context) * len(examples) > _LARGEST_WITH_CONTEXT:
        raise InvalidInput(
            f'"context" is copied into each example, which would pass {_LARGEST_WITH_CONTEXT} '
            "bytes; send fewer examples at a time"
        )
    # Joined messages merge, and the later one's features win.
    records = [context + encode_example(x, f"examples[{i}]") for i, x in enumerate(examples)]
    signature.check_shape(signature.inputs[_INPUT], [len(records)])
    outputs = tuple(name for name in known if name in signature.outputs)
    return Request({_INPUT: object_array(records)}, outputs, signature.name)


def _suits(signature: Signature, known: dict[str, str]) -> bool:
    outputs = [spec for name, spec in signature.outputs.items() if name in known]
    return (
        list(signature.inputs) == [_INPUT]
        and signature.inputs[_INPUT].datatype == "BYTES"
        and 0 < len(outputs) <= len(signature.outputs) <= len(known)
        and all(spec.datatype == known[spec.name] for spec in outputs)
    )
