"""A request whose envelope is remembered gets what the full decoder would have given it."""

import json
import pickle
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorgate.errors import InvalidInput
from tensorgate.protocols.base import Body
from tensorgate.protocols.kserve import infer, prepared
from tests.protocols.calls import exactly, model, table
from tests.protocols.test_two_readers import EDGES, NUMERIC

# X and Z stand for the values of the two inputs, and ID for the request's id.
X = '{"name":"x","datatype":"TYPE","shape":[1,2],"data":X}'
Z = '{"data": Z,"name":"z","datatype":"TYPE","shape":[2]}'
ESCAPED = Z.replace('"data": Z', '"dat\\u0061":[7,8]')
ENVELOPES = [
    f'{{"inputs":[{X},{Z}]}}',
    f'{{"inputs":[{Z},{X}],"parameters":{{"timeout":5,"binary_data_output":true}}}}',
    f'{{"id":"ID","inputs":[{X},{Z}]}}',
    f'{{"inputs":[{X},{Z}],"id":"ID"}}',
    f'{{"id":"ID","inputs":[{X},{Z}],"id":"last"}}',
    f'{{"id":"ID","inputs":[{X},{Z}],"\\u0069d":"last"}}',
    f'{{"inputs":[{X},{Z}],"parameters":{{"data":X}}}}',
    f'{{"inputs":[{X},{Z}],"parameters":{{"sequence_id":1,"sequence_start":true}}}}',
    f'{{"note":{{"data":Z}},"inputs":[{X},{Z.replace("Z", "[[7,8]]")}]}}',
    f'{{"note":{{"data":Z}},"inputs":[{X},{ESCAPED}]}}',
    f'{{"inputs":[{Z}],"inputs":[{X},{Z.replace("Z", "[7,8]")}]}}',
]
values = st.lists(st.sampled_from(["1", "2", "3", *EDGES]), max_size=3) | st.lists(
    st.integers(0, 99).map(str), min_size=2, max_size=2
)


def decoded(decode, text, binary, description):
    try:
        call = decode(Body(text.encode(), binary and bytearray(binary)), description)
    except InvalidInput as refusal:
        return str(refusal)
    assert all(array.flags.carray for array in call.request.inputs.values())
    inputs = {name: exactly(array) for name, array in call.request.inputs.items()}
    call.request.inputs = {}
    return inputs, call


def assert_as_in_full(text, description, binary=None):
    full = decoded(infer._decode_fully, text, binary, description)
    assert decoded(infer.decode, text, binary, description) == full


def filled(envelope, datatype, request_id, x, z):
    text = envelope.replace("TYPE", datatype).replace("ID", request_id)
    return text.replace("X", f"[{','.join(x)}]").replace("Z", f"[{','.join(z)}]")


@settings(max_examples=400)
@given(st.sampled_from(ENVELOPES), st.sampled_from(NUMERIC), values, values)
def test_other_values_in_a_known_envelope(envelope, datatype, x, z):
    description = model(("x", datatype, [-1, 2]), ("z", datatype, None))
    assert_as_in_full(filled(envelope, datatype, "first", "45", "67"), description)
    assert_as_in_full(filled(envelope, datatype, "second", x, z), description)


@pytest.mark.parametrize("datatype", NUMERIC)
def test_every_edge_in_a_known_envelope(datatype):
    description = model(("x", datatype, [-1, 2]), ("z", datatype, None))
    for edge in ("0", *EDGES, "01", "1.", "+1", "1 1", ""):
        assert_as_in_full(filled(ENVELOPES[0], datatype, "", ["1", edge], "67"), description)


def table_model():
    return table(("x", "FP64"), ("z", "BYTES"))


def columns(datatype, x, z, more=""):
    return (
        f'{{"inputs":[{{"name":"z","datatype":"BYTES","shape":[2],"data":[{",".join(z)}]{more}}},'
        f'{{"name":"x","datatype":"{datatype}","shape":[2,1],"data":[{",".join(x)}]}}]}}'
    )


TEXTS = ['"a"', '"Köln"', '""', '"]"', '"a,b"', '"data"', '"\\n"', '"\n"', '"1"', '"\\"a\\""']
cells = st.sampled_from([*TEXTS, *EDGES, "1", "2.5", "true", "false", "null", "NaN", '"'])
pairs = st.lists(cells, min_size=1, max_size=3)


@settings(max_examples=400)
@given(
    st.sampled_from([*NUMERIC, "BOOL"]),
    pairs | st.just("12") | st.just(["true", "false"]),
    pairs | st.lists(st.sampled_from(TEXTS), min_size=2, max_size=2),
    st.sampled_from(["", "", ',"parameters":{"content_type":"pd_json"}', ',"note":NaN']),
)
def test_other_cells_in_a_known_table(datatype, x, z, more):
    description, usual = table_model(), ["true", "false"] if datatype == "BOOL" else "45"
    assert_as_in_full(columns(datatype, usual, ['"null"', '"null"'], more), description)
    assert_as_in_full(columns(datatype, x, z, more), description)


def test_a_table_is_decoded_in_full_once_and_keeps_no_value():
    description, more = table_model(), f',"note":"{"long" * 400}"'
    with patch.object(infer, "_decode_fully", wraps=infer._decode_fully) as fully:
        for city in ("Bonn", "Köln", "Ulm"):
            text = columns("INT32", "45", [f'"{city}"', '"a]"'], more)
            inputs = infer.decode(Body(text.encode()), description).request.inputs
            assert inputs["z"].tolist() == [city.encode(), b"a]"]
            np.testing.assert_array_equal(inputs["x"], np.array([4.0, 5.0]), strict=True)
    assert fully.call_count == 1
    assert "Bonn" not in repr(description.envelopes)


def binary_head():
    def entry(name, datatype, size):
        parameters = {"binary_data_size": size}
        return {"name": name, "datatype": datatype, "shape": [2], "parameters": parameters}

    return json.dumps({"inputs": [entry("z", "BOOL", 2), entry("x", "FP32", 8)]})


def test_binary_data_of_any_length_after_a_known_envelope():
    description = model(("x", "FP32", [2]), ("z", "BOOL", [2]))
    for size in (10, 10, 9, 11, 1, 0):
        assert_as_in_full(binary_head(), description, np.random.default_rng(size).bytes(size))


def test_usual_requests_are_decoded_in_full_once_for_each_model():
    first, second = (model(("x", "FP32", None), ("z", kind, None)) for kind in ("FP32", "BOOL"))
    with patch.object(infer, "_decode_fully", wraps=infer._decode_fully) as fully:
        for number in "123":
            text = filled(ENVELOPES[2], "FP32", number, number * 2, "67")
            assert decoded(infer.decode, text, None, first)[1].request.id == number
            assert decoded(infer.decode, binary_head(), number.encode() * 10, second)[0]["z"]
        assert fully.call_count == 2
        assert "expected datatype BOOL" in decoded(infer.decode, text, None, second)


def test_only_so_many_envelopes_are_remembered():
    description = model(("x", "FP32", None), ("z", "FP32", None))
    for number in range(prepared._MOST_ENVELOPES + 1):
        text = filled(ENVELOPES[0], "FP32", "", "45", "67")
        infer.decode(Body(f'{text[:-1]},"n":{number}}}'.encode()), description)
    assert 0 < len(description.envelopes) <= prepared._MOST_ENVELOPES
    assert not pickle.loads(pickle.dumps(description)).envelopes


def test_a_request_with_a_field_that_is_not_remembered_is_always_decoded_in_full():
    def with_another_field(body, description):
        call = infer._decode_fully(body, description)
        call.request.deadline = 7
        return call

    description = model(("x", "FP32", None), ("z", "FP32", None))
    sent = Body(filled(ENVELOPES[0], "FP32", "", "45", "67").encode())
    for _ in range(2):
        assert prepared.decode(sent, description, with_another_field).request.deadline == 7
