"""The tuned reader gives what the general one gives: the same bits, or the same refusal."""

import gc
import json
import math
import random
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tensorgate.protocols.kserve import infer
from tensorgate.protocols.tfserving import predict
from tensorgate.tensors.datatypes import DATATYPES
from tensorgate.tensors.json import fast, reader
from tests.protocols.calls import body, model, only_the_general_reader, outcome
from tests.support import ROOT

WITH_AND_WITHOUT_SIMDJSON = sorted({fast.HAS_SIMDJSON, False})
NUMERIC = [name for name, datatype in DATATYPES.items() if datatype.kind in ("integer", "float")]
EDGES = [
    *(str(sign * 2**bits + step) for bits in (7, 8, 15, 16, 31, 32, 53, 63, 64)
      for sign in (1, -1) for step in (-1, 0, 1)),
    *("-0", "-0.0", "2.0", "2e0", "1E+2", "1e-400", "1e400", "-1e400", "1" + "0" * 40),
    *("65504", "65519.99", "65520", "3.4028235e38", "3.4028236e38", "7.038531e-26", "5e-324"),
    *("16777217", "1152921573326323713", "0.1234567890123456789012345678901234567890"),
    *("9007199254740993.0", "9007199254740993.00000000000000000001", "2.2250738585072011e-308"),
    *("1" + "0" * 400, "9" * 4300, "-" + "9" * 4300, "-0e0", "1e" + "9" * 30),
    *("NaN", "Infinity", "-Infinity", "true", "false", "null", '"1"', '"]"', "{}", "[]", "[1]"),
    *('{"b64":"AA=="}', '{"b64":[1,2]}', '{"x":[1,2]}'),
]  # fmt: skip
BYSTANDERS = [
    *("[1,2,3]", "[[1],[2,3]]", "[1,true]", '[1,"a"]', "NaN", "[1,Infinity]", '{"k":[4,5]}'),
    *('"k:[1,2,3]"', '"\\":[1,2]"', '":[1,2]\\\\"', '"NaN"', '"}:[[0]]}"', "7", "null"),
]


def numbers(name):
    datatype = DATATYPES[name]
    if datatype.kind == "integer":
        return st.integers(datatype.lowest, datatype.highest).map(str)
    if datatype.kind != "float":
        return st.sampled_from(["0", "1", "true", '"a"'])
    return (st.floats(datatype.lowest, datatype.highest) | st.integers(-999, 999)).map(repr)


def nested(tokens, shape, gap):
    if not shape:
        return next(tokens)
    return f"[{gap}{f',{gap}'.join(nested(tokens, shape[1:], gap) for _ in range(shape[0]))}]"


@st.composite
def tensors(draw, name):
    """The text of a tensor, mostly well made, and the shape that it is meant to have."""
    shape = draw(st.lists(st.sampled_from([1, 2, 2, 3, 3, 0]), min_size=1, max_size=3))
    tokens = [draw(numbers(name)) for _ in range(math.prod(shape))]
    flaw = draw(st.sampled_from(["none", "none", "none", "edge", "ragged"]))
    if flaw == "edge" and tokens:
        tokens[draw(st.integers(0, len(tokens) - 1))] = draw(st.sampled_from(EDGES))
    if flaw == "ragged":
        lists = st.recursive(st.integers(0, 9), lambda x: st.lists(x, max_size=3), max_leaves=8)
        return json.dumps(draw(st.lists(lists, max_size=3))), shape
    layout = draw(st.sampled_from([shape, shape, [len(tokens)]]))
    return nested(iter(tokens), layout, draw(st.sampled_from(["", " ", "\r\n\t"]))), shape


@st.composite
def requests(draw):
    name = draw(st.sampled_from(list(DATATYPES)))
    (data, shape), (other, _) = draw(tensors(name)), draw(tensors(name))
    entry = f'{{"name":"x","datatype":"{name}","shape":{shape},"data": {data}}}'
    dialect, member = draw(
        st.sampled_from(
            [
                (infer, f'"inputs":[{entry}]'),
                (infer, f'"inputs":[{entry[:-1]},"parameters":{{"content_type":"np"}}}}]'),
                (predict, f'"instances":{data}'),
                (predict, f'"inputs":{data}'),
                (predict, f'"inputs":{{"x":{data},"ignored":{other}}}'),
                (predict, f'"instances":[{{"x":{data}}},{{"x":{data}}}]'),
                (predict, f'"instances":[{{"x":{data}}},{{"x":{other}}}]'),
            ]
        )
    )
    members = [member]
    if draw(st.booleans()):
        places = ['"note":%s', '"parameters":{"p":%s}', '"id":%s', '"outputs":%s', '"inputs":%s']
        extra = draw(st.sampled_from(places)) % draw(st.sampled_from(BYSTANDERS))
        members.insert(draw(st.integers(0, 1)), extra)
    return dialect, f"{{{','.join(members)}}}".encode(), model(("x", name, None))


def assert_readers_agree(dialect, text, description, shortest_block):
    with only_the_general_reader():
        general = outcome(dialect, body(text), description)
    for has_simdjson in WITH_AND_WITHOUT_SIMDJSON:
        with patch.multiple(fast, SHORTEST_BLOCK=shortest_block, HAS_SIMDJSON=has_simdjson):
            assert outcome(dialect, body(text), description) == general


@settings(max_examples=700)
@given(requests())
def test_the_readers_agree(request):
    json.loads(request[1])
    for shortest_block in (3, 12, 20):  # Past a v2 shape's length, only the data is lifted.
        assert_readers_agree(*request, shortest_block)


@pytest.mark.parametrize("name", DATATYPES)
def test_the_readers_agree_on_every_edge(name):
    for edge in EDGES:
        for data in (f"[1,{edge}]", f"[[1,2],[{edge},3]]"):
            text = f'{{"instances":{data}}}'.encode()
            assert_readers_agree(predict, text, model(("x", name, None)), 3)


@pytest.mark.parametrize(
    "data",
    [
        *("[[1,2],[3],[4,5,6]]", "[[1,2],3,[4,5,6]]", "[[1],[[2]]]", "[[1],[],[2,3]]", "[1,[],2]"),
        *("[1,2,]", "[1 2]", "[01,2]", "[1.,2]", "[1,2]]", "[[1,2]", "[1,2] [3]", "[1,\f2]"),
        *("[" * depth + "1" + "]" * depth for depth in (32, 33, 64, 2000)),
    ],
)
def test_the_readers_agree_on_ragged_malformed_and_deep_lists(data):
    for text in (f'{{"instances":{data}}}', f'{{"instances":[{{"x":{data}}}]}}'):
        assert_readers_agree(predict, text.encode(), model(("x", "FP32", None)), 3)


@pytest.mark.parametrize("start", ["", "\ufeff", "\ufeff\ufeff"])
@pytest.mark.parametrize("rest", ['}%s,{"x":[3,4]}]}', "},%s[3,4]]}", "%s}]}", "}]%s}", "}]}%s"])
def test_the_readers_agree_on_what_surrounds_a_list(start, rest):
    text = start + '{"instances":[{"x":[1,2]' + rest % (" " * 2000)
    assert_readers_agree(predict, text.encode(), model(("x", "FP32", None)), 3)


@pytest.mark.parametrize("name", NUMERIC)
@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("has_simdjson", WITH_AND_WITHOUT_SIMDJSON)
def test_usual_bodies_never_reach_the_general_reader(name, indent, has_simdjson, monkeypatch):
    monkeypatch.setattr(fast, "HAS_SIMDJSON", has_simdjson)
    array = (np.arange(600) % 100).astype(DATATYPES[name].dtype).reshape(2, 3, 100)
    entry = {"name": "x", "datatype": name, "shape": array.shape}
    for dialect, document in [
        (infer, {"id": "a", "inputs": [{**entry, "data": array.ravel().tolist()}]}),
        (infer, {"inputs": [{"data": array.tolist(), **entry}], "parameters": {"k": [1]}}),
        (predict, {"instances": array.tolist(), "signature_name": ""}),
        (predict, {"instances": [{"x": row} for row in array.tolist()]}),
        (predict, {"inputs": {"x": array.tolist()}}),
    ]:
        sent = body(json.dumps(document, indent=indent).encode())
        with patch.object(reader, "_flatten", side_effect=AssertionError("the general way")):
            inputs, *_ = outcome(dialect, sent, model(("x", name, None)))
        assert inputs["x"] == (array.dtype, array.shape, array.tobytes())


DOCUMENT_PIECES = [
    *(b"[", b"]", b"{", b"}", b",", b":", b" ", b"\f", b'"', b'"k"', b'"k":', b"\\", b"\xff"),
    *(b"0", b"1", b"-", b".", b"e", b"+", b"null", b"\\u0000", b"\\ud83d", b"\\ude00", b"\t"),
]


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(DOCUMENT_PIECES), max_size=6).map(b"".join)
    | st.sampled_from(EDGES).map(str.encode)
)
@example(b"9" * 4301)
def test_a_plain_document_is_what_the_general_parser_makes(value):
    for template in (b'{"k":%b}', b'{"k":"%b"}', b'{"k":0,"j":1,%b:2}'):
        text = template % value
        try:
            plain = fast.parse_plain(text)
        except ValueError:
            continue
        assert repr(plain) == repr(json.loads(text.decode()))


@pytest.mark.parametrize("name", ["FP32", "FP64"])
def test_the_readers_round_long_numbers_alike(name):
    choose = random.Random(0)
    digits = (choose.randrange(10 ** choose.randint(1, 36)) for _ in range(3000))
    data = ",".join(
        f"{x}{choose.choice(['', '.5', f'e-{choose.randint(1, 350)}'])}" for x in digits
    )
    text = f'{{"instances":[{data}]}}'.encode()
    assert_readers_agree(predict, text, model(("x", name, None)), 3)


STRING_PIECES = [
    *(b'"', b'","', b'", "', b",", b" ", b"]", b'"]', b"[", b':["', b"}", b"a", b"NaN"),
    *(b"\\", b'\\"', b"\\n", b"\n", b"\0", b"\x7f", "é".encode(), b"\xff", b"\xed\xa0\x80"),
]


@settings(max_examples=700)
@given(st.lists(st.sampled_from(STRING_PIECES), max_size=7), st.sampled_from([b"", b'"]']))
def test_the_readers_agree_on_lists_of_strings(pieces, end):
    data = b'["' + b"".join(pieces) + end
    for text in (b'{"instances":%b}', b'{"instances":[{"x":%b}]}', b'{"k":%b,"inputs":["a"]}'):
        assert_readers_agree(predict, text % data, model(("x", "BYTES", None)), 3)


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
def test_plain_strings_never_reach_the_general_reader(separators):
    texts = [f"Köln [{index}], " for index in range(100)]
    text = json.dumps({"instances": texts}, separators=separators, ensure_ascii=False)
    with patch.object(reader, "_flatten", side_effect=AssertionError("the general way")):
        call = predict.decode(body(text.encode()), model(("x", "BYTES", None)))
    assert call.request.inputs["x"].tolist() == [text.encode() for text in texts]


def test_a_later_request_leaves_an_earlier_array_alone():
    description = model(("x", "FP64", None))
    first = predict.decode(body({"instances": [1.5] * 200}), description)
    predict.decode(body({"instances": [2.5] * 200}), description)
    assert first.request.inputs["x"].tolist() == [1.5] * 200


def test_a_large_body_leaves_the_collector_running():
    description = model(("x", "INT8", None))
    rows = [[1]] * 300_000
    call = predict.decode(body({"instances": rows}), description)
    assert call.request.inputs["x"].shape == (300_000, 1)
    assert gc.isenabled()
    assert "at [300000][0]" in outcome(predict, body({"instances": [*rows, [300]]}), description)
    assert gc.isenabled()


def test_bodies_are_read_without_simdjson():
    script = """
import sys
sys.modules["simdjson"] = None
from tensorgate.protocols.tfserving import predict
from tests.protocols.calls import body, model
call = predict.decode(body({"instances": [0.5] * 1000}), model(("x", "FP32", None)))
print(call.request.inputs["x"].sum())
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT).strip() == b"500.0"
