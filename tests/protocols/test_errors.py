"""A refusal gives the tensor, the place, what was expected, what came and the usual fix."""

import pytest

from tensorgate.protocols.kserve import infer
from tensorgate.protocols.tfserving import predict
from tests.protocols.calls import body, model, outcome

MODEL = model(("pixels", "FP32", [-1, 2]), ("ids", "INT8", None, True), ("s", "BYTES", None, True))


def v2(**changes):
    entry = {"name": "pixels", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}
    return {"inputs": [{**entry, **changes}]}


def binary(size, **changes):
    return v2(data=None, parameters={"binary_data_size": size}, **changes)


def columns(**more):
    return {"inputs": {"pixels": [[1, 2]], **more}}


def assert_refused(dialect, sent, words):
    message = outcome(dialect, sent, MODEL)
    assert isinstance(message, str)
    assert [word for word in words if word not in message] == [], message
    assert len(message) < 300


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (v2(shape=[2]), ["'pixels'", "[-1, 2]", "got [2]", "add the batch dimension: [1, 2]"]),
        (v2(name="pixel"), ["'pixel'", "did you mean 'pixels'"]),
        (v2(datatype="float32"), ["'pixels'", "'float32'", "write 'FP32'"]),
        (v2(datatype="FP64"), ["expected datatype FP32, got FP64"]),
        (v2(shape=[-1, 2]), ["give the real size"]),
        (v2(shape=[2**40, 2]), ["'pixels'", "2147483647 elements"]),
        (v2(shape=[1] * 33), ["rank 33", "32"]),
        (v2(data=list(range(5000))), ["takes 2 elements, got 5000"]),
        (v2(shape=[2, 2], data=[[1, 2], [3]]), ["unequal length", "[0] has 2", "[1] is a list"]),
        (v2(data=[[1], [2]]), ["nested as [2, 1]"]),
        (v2(data=[1, "2"]), ["'pixels' at [1]", "leave out the quotes"]),
        (v2(data=[1, None]), ["at [1]", "null", "NaN"]),
        (v2(data=[1e39, 1]), ["at [0]", "FP32 holds", "1e+39"]),
        (binary(8), ["set Inference-Header-Content-Length"]),
        ({**v2(), "outputs": [{"name": "Y"}]}, ["did you mean 'y'"]),
        ({"instances": [[1, 2]]}, ["TF-Serving body", "/v1/models/NAME:predict"]),
        (columns(), ["TF-Serving body"]),
        (b"", ["empty"]),
        (b"{'inputs': []}", ["line 1, column 2", "double quotes"]),
        (b'{"inputs": [nan]}', ["the spellings are NaN"]),
        (b"[" * 200_000, ["nested deeper", "64"]),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_v2(document, words):
    assert_refused(infer, body(document), words)


@pytest.mark.parametrize(
    ("document", "data", "words"),
    [
        (binary(16), bytes(16), ["takes 8 bytes, got 16", "64 bits wide"]),
        (binary(8), bytes(9), ["9 bytes after its JSON", "add up to 8"]),
        (binary(5, name="s", datatype="BYTES", shape=[1]), b"hello", ["'s'", "4-byte"]),
        (b"", bytes(8), ["raw request", "one input"]),
    ],
)
def test_v2_binary(document, data, words):
    assert_refused(infer, body(document, data), words)


@pytest.mark.parametrize(
    ("document", "words"),
    [
        ({"instances": [1, 2]}, ["'pixels'", "add the batch dimension"]),
        ({"instances": [[1, 2], [3]]}, ["'pixels'", "unequal length", "[1] is a list of 1 item"]),
        ({"instances": [{"Pixels": [1, 2]}]}, ["did you mean 'pixels'"]),
        ({"instances": [{"pixels": [1, 2]}, {}]}, ["instances[1]", "missing input 'pixels'"]),
        ({"inputs": {"pixel": [[1, 2]]}}, ["'pixel' is not an input", "did you mean 'pixels'"]),
        ({"inputs": [{"pixels": [1, 2]}]}, ['send rows under "instances"']),
        ({"instance": []}, ['"instances"', "it has 'instance'"]),
        (columns(ids=[[1, 128]]), ["'ids' at [0][1]", "-128 to 127, got 128"]),
        (columns(ids=2.0), ["'ids':", "no point or exponent"]),
        (columns(s={"b64": "data:image/png;base64,AA=="}), ["leave out the data: prefix"]),
        (columns(s=["\udc80"]), ["'s' at [0]", "lone surrogate"]),
        (b'{"inputs": "\xff"}', ["not UTF-8", "b64"]),
        (v2(), ["KServe v2 body", "/v2/models/NAME/infer"]),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_tf_serving(document, words):
    assert_refused(predict, body(document), words)


def test_nesting_is_counted_outside_strings_only():
    def with_note(note):
        return outcome(predict, body(b'{"note":%b,"instances":[[1,2]]}' % note), MODEL)

    assert with_note(b"[" * 63 + b"]" * 63) == with_note(b"0")
    assert with_note(b'["\\\\","\\"' + b"[" * 500 + b'"]') == with_note(b"0")
    assert "nested deeper" in with_note(b"[" * 64 + b"]" * 64)
