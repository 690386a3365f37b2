"""Memory and work follow a body's size. They are counted here, never timed."""

import contextlib
import json
import random
import sys
import tracemalloc
from unittest.mock import patch

import numpy as np
import pytest

from tensorgate import InvalidInput
from tensorgate.contract import Response
from tensorgate.errors import Unavailable
from tensorgate.protocols.base import Body
from tensorgate.protocols.kserve import generate, infer
from tensorgate.protocols.tfserving import example, predict
from tensorgate.tensors.json import document, fast, slices, writer
from tests.protocols.calls import body, model, outcome, table

SIZE = 48_000
SLICE = 1000
ITEMS = [b"1", b"-9", b"0.5", b"NaN", b"null", b'""', b'"ab"', b"[]", b"{}", b'{"b64":""}']
TWO = [("y", "FP32", None), ("z", "FP32", None)]
NUMBERS, STRINGS = model(("x", "FP32", None), outputs=TWO), model(("x", "BYTES", None))
COLUMN = table(("x", "FP64"))
REGRESSOR = model(("inputs", "BYTES", [-1]), outputs=[("outputs", "FP32", [-1])])
ENTRY = b'{"name":"x","datatype":"FP32","shape":[1],"data":[%b]}'
ROUTES = [
    (predict.decode, NUMBERS, b'{"instances":[%b]}'),
    (predict.decode, STRINGS, b'{"inputs":{"x":[%b]}}'),
    (predict.decode, COLUMN, b'{"instances":[%b]}'),
    (predict.decode, NUMBERS, b'{"inputs":1,"unread":[%b]}'),
    (infer.decode, NUMBERS, b'{"inputs":[%b]}' % ENTRY),
    (infer.decode, NUMBERS, b'{"inputs":[%b],"parameters":{"p":[%%b]}}' % (ENTRY % b"1")),
    (generate.decode, STRINGS, b'{"x":[%b]}'),
    (example.decode_regress, REGRESSOR, b'{"examples":[%b]}'),
]


@pytest.fixture
def scaled_down():
    """Slices and fixed allowances shrink with the bodies, so that these can be small."""
    with (
        patch.multiple(document, SLICE_BYTES=SLICE, _LONGEST_PLAIN=SLICE),
        patch.multiple(slices, SLICE_BYTES=SLICE, MAX_KEPT_CONTAINERS=SLICE // 2),
        patch.object(fast, "LONGEST_BODY", 2 * SLICE),
        patch.object(writer, "_SLICE_ELEMENTS", SLICE // 8),
        patch("tensorgate.protocols.kserve.request._MOST_PARAMETER_VALUES", SLICE),
    ):
        yield


def echo(decode, description, text):
    with contextlib.suppress(InvalidInput):
        call = decode(Body(text), description)
        (x,) = call.request.inputs.values()
        x = np.zeros(len(x), np.float32) if description is REGRESSOR else x
        call.reply(Response(dict.fromkeys(call.request.outputs, x), "m", 1))


def assert_cost_follows_size(decode, description, text):
    calls, parsed = 0, [0]
    raw_decode = json.JSONDecoder.raw_decode

    def count(*_):
        nonlocal calls
        calls += 1

    def parse(decoder, text, idx=0):
        parsed.append(len(text))
        return raw_decode(decoder, text, idx)

    with patch.object(json.JSONDecoder, "raw_decode", parse):
        sys.setprofile(count)
        try:
            echo(decode, description, text)
        finally:
            sys.setprofile(None)
    assert calls < 25 * len(text), text[:99]
    assert max(parsed) < 2 * SLICE, text[:99]
    assert sum(parsed) < 4 * len(text), text[:99]

    tracemalloc.start()
    try:
        echo(decode, description, text)
        assert len(text) + tracemalloc.get_traced_memory()[1] < 25 * len(text), text[:99]
    finally:
        tracemalloc.stop()


def filled(template, item):
    return template % b",".join([item] * (SIZE // (len(item) + 1)))


@pytest.mark.parametrize("seed", range(len(ROUTES)))
def test_random_bodies(scaled_down, seed):
    decode, description, template = ROUTES[seed]
    rng = random.Random(seed)
    for depth in (0, 1, 1, 2, 30):
        item = rng.choice(ITEMS)
        for _ in range(depth):
            item = rng.choice([b"[%b]", b"[%b]", b'{"x":%b}']) % item
        assert_cost_follows_size(decode, description, filled(template, item))


@pytest.mark.parametrize("item", [b"[" * 30 + b"]" * 30, b"[1]", b'{"x":1}', b'{"x":[]}'])
def test_the_rows_that_cost_most(scaled_down, item):
    assert_cost_follows_size(predict.decode, NUMBERS, filled(b'{"instances":[%b]}', item))


@pytest.mark.parametrize("value", [b"1", b"[[[[]]]]", b"[%b[]]" % (b"[]," * 200)])
def test_objects_of_many_members(scaled_down, value):
    members = b"".join(b'"%x":%b,' % (n, value) for n in range(SIZE // (len(value) + 6)))
    assert_cost_follows_size(predict.decode, NUMBERS, b'{%b"inputs":1}' % members)


def test_nesting_does_not_multiply_the_scans(scaled_down):
    item = b"[" * 60 + b"1," * (SLICE // 2) + b"1" + b"]" * 60
    text = filled(b'{"inputs":1,"k":[%b]}', item)
    assert "lists and objects that are longer than" in outcome(predict, body(text), NUMBERS)


def v2(shape, datatype="FP32", **members):
    return {"inputs": [{"name": "x", "datatype": datatype, "shape": shape, "data": []}], **members}


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda: v2([2**31 - 1, 0]), "65536 rows in an empty tensor"),
        (lambda: v2([0, 2**31 - 1]), "33554432 for the product"),
        (lambda: v2([0], id="a" * 65_537), "65536 characters"),
        (lambda: v2([0], parameters={"p": [[]] * 2**16}), "65536 keys and values"),
        (lambda: v2([0], parameters={"p": "a" * 2**24}), "16777216 characters"),
        (lambda: v2([0], outputs=[{"name": "y"}] * 2**16), "65536 inputs and outputs"),
        (lambda: v2([0], k={n: [[[[]]]] for n in range(2**15 + 1)}), "131072 lists and objects"),
    ],
)
def test_a_limit_names_itself(make, limit):
    refusal = outcome(infer, body(make()), NUMBERS)
    assert "past the limit of" in refusal
    assert limit in refusal


def test_what_users_bring_is_within_the_limits():
    for shape in ([64, 64, 0, 128], [0, 3, 2160, 3840]):
        sent = v2(shape, parameters={"vector": [0.5] * 4096, "prompt": "a" * 2**20})
        request = infer.decode(body(sent), NUMBERS).request
        assert (list(request.inputs["x"].shape), request.parameters) == (shape, sent["parameters"])


def test_strings_are_counted_before_they_are_made():
    count = 2**22 + 1
    entry = {"name": "x", "datatype": "BYTES", "shape": [count]}
    sent = {"inputs": [{**entry, "parameters": {"binary_data_size": 4 * count}}]}
    assert "limit of 4194304 elements" in outcome(infer, body(sent, bytes(4 * count)), STRINGS)
    with patch("tensorgate.tensors.limits.MAX_STRINGS", 1000):
        assert "limit of 1000 elements" in outcome(
            predict, body({"inputs": ["\n"] * 400_000}), STRINGS
        )


def test_a_reply_builds_nothing_for_empty_rows():
    empty = np.empty((2**31 - 1, 0), np.float32)
    response = Response({"y": empty, "z": empty}, "m", 1)
    for key in ("instances", "inputs"):
        with pytest.raises(InvalidInput, match="limit of 1048576 empty rows"):
            predict.decode(body({key: [1]}), NUMBERS).reply(response)
    wanted = [{"name": "y", "parameters": {"classification": 1}}, {"name": "z"}]
    reply = infer.decode(body(v2([0], outputs=wanted)), NUMBERS).reply(response)
    assert [x["data"] for x in json.loads(reply.json)["outputs"]] == [[], []]


def test_only_so_many_classes_are_written():
    wanted = [{"name": "y", "parameters": {"classification": 2**31}}]
    call = infer.decode(body(v2([0], outputs=wanted)), NUMBERS)
    with pytest.raises(InvalidInput, match="limit of 1048576 in all"):
        call.reply(Response({"y": np.zeros(2**20 + 1, np.float32)}, "m", 1))


def test_the_copies_of_a_context_are_reserved_first():
    def refuse(size):
        raise Unavailable(size)

    text = json.dumps({"context": {"c": "a" * 10_000}, "examples": [{}] * 1000}).encode()
    with pytest.raises(Unavailable) as refusal:
        example.decode_regress(Body(text, reserve=refuse), REGRESSOR)
    assert 10**7 < refusal.value.args[0] < 1.1 * 10**7
