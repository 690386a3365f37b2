"""Every way to write one table decodes to the same tensors."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorgate import InvalidInput, TensorSpec
from tensorgate.contract import DEFAULT_SIGNATURE, Description, Signature
from tensorgate.protocols.kserve import generate, infer
from tensorgate.protocols.tfserving import predict
from tensorgate.tensors.table import Table
from tests.protocols.calls import body, exactly, model, outcome


def tabular(*specs, **options):
    table = Table({spec[0]: TensorSpec(*spec) for spec in specs}, **options)
    outputs = {name: TensorSpec(name, "FP64", None) for name in ("predict", "predict_proba")}
    signature = Signature(
        DEFAULT_SIGNATURE, table.specs, outputs, table=table, usual_outputs=("predict",)
    )
    return Description("test", {DEFAULT_SIGNATURE: signature})


MIXED = tabular(("age", "FP64", [-1]), ("city", "BYTES", [-1]))
NUMBERS = tabular(("a", "FP64", [-1]), ("b_c", "FP64", [-1]), has_underscores=True)
MATRIX = tabular(("features", "FP64", [-1, 2]))
CODES = tabular(("id", "INT64", [-1]))
UNTYPED = tabular(("x", "FP64", [-1]), untyped=frozenset("x"))


def tensor(name, datatype, data, **parameters):
    shape = list(np.array(data, object).shape)
    entry = {"name": name, "datatype": datatype, "shape": shape, "data": data}
    return entry | {"parameters": parameters}


def v2(*inputs):
    return infer, {"inputs": inputs}


def rows(*instances):
    return predict, {"instances": instances}


def columns(inputs):
    return predict, {"inputs": inputs}


def decoded(call, description):
    result = outcome(call[0], body(call[1]), description)
    assert not isinstance(result, str), result
    assert result[1] == ("predict",)
    return result[0]


def floats(values):
    return exactly(np.array(values, float))


@given(st.lists(st.tuples(st.none() | st.integers(-99, 99), st.none() | st.text()), min_size=1))
def test_mixed_columns(cells):
    ages, cities = map(list, zip(*cells, strict=True))
    encoded = np.array([None if city is None else city.encode() for city in cities], object)
    with_nan = [[math.nan if cell is None else cell for cell in row] for row in cells]
    by_label = {"age": dict(enumerate(ages)), "city": dict(reversed(list(enumerate(cities))))}
    as_mlserver = tensor("city", "BYTES", list(map(json.dumps, cities)), content_type="pd_json")
    for call in (
        rows(*({"city": city, "age": age} for age, city in cells)),
        rows(*cells),
        rows(*with_nan),
        rows({"age": ages, "city": cities}),
        columns({"age": ages, "city": cities}),
        columns([by_label]),
        v2(tensor("city", "BYTES", cities), tensor("age", "INT8", ages)),
        v2(tensor("age", "FP32", [[x] for x in ages]), as_mlserver | {"shape": [len(ages), 1]}),
    ):
        assert decoded(call, MIXED) == {"age": floats(ages), "city": exactly(encoded)}


@pytest.mark.parametrize("count", [1, 300], ids=["general reader", "tuned reader"])
@pytest.mark.parametrize("last", [4, None])
def test_numbers(count, last):
    matrix = [[1, 2]] * count + [[3, last]]
    a, b = map(list, zip(*matrix, strict=True))
    for description, expected in [
        (MATRIX, {"features": floats(matrix)}),
        (NUMBERS, {"a": floats(a), "b_c": floats(b)}),
    ]:
        for call in (
            rows(*matrix),
            rows([True, 2], *matrix[1:]),
            columns(matrix),
            *(v2(tensor("input-0", kind, matrix)) for kind in ("FP16", "FP32", "FP64", "UINT8")),
            v2(tensor("a", "INT64", a), tensor("b c", "FP32", b)),
        ):
            assert decoded(call, description) == expected


@pytest.mark.parametrize(
    ("description", "cells", "expected"),
    [
        (CODES, [2**63 - 1] * 50, np.array([2**63 - 1] * 50)),
        (CODES, [2.0], np.array([2])),
        (CODES, [2.5], np.array([2.5])),
        (CODES, [2, None], np.array([2, math.nan])),
        (UNTYPED, [1000] * 200, np.array([1000] * 200)),
        (UNTYPED, [1.0], np.array([1.0])),
        (UNTYPED, [True], np.array([True])),
        (UNTYPED, [None, "a"], np.array([None, b"a"], object)),
    ],
)
def test_no_value_is_changed_to_suit_a_type(description, cells, expected):
    assert list(decoded(rows(*cells), description).values()) == [exactly(expected)]


def test_an_integer_that_no_float_holds_stays_one():
    call = v2(tensor("x", "INT64", [[2**53 + 1, 0]]))
    assert decoded(call, MATRIX) == {"features": exactly(np.array([[2**53 + 1, 0]]))}


def test_binary_raw_and_generate_requests():
    data = np.array([1, 2], "<f4").tobytes()
    entry = tensor("x", "FP32", [[1, 2]], binary_data_size=8) | {"data": None}
    for dialect, sent in [
        (infer, body({"inputs": [entry]}, data)),
        (infer, body(b"", np.array([1, 2], "<f8").tobytes())),
        (generate, body({"features": [1, 2]})),
    ]:
        assert outcome(dialect, sent, MATRIX)[:2] == ({"features": floats([[1, 2]])}, ("predict",))


def test_generate_takes_an_inputs_variant():
    plain = model(("photo", "FP32", [-1, 3, 8, 8])).signature()
    signature = replace(plain, variants={"photo": [TensorSpec("photo", "BYTES", [-1])]})
    description = Description("test", {DEFAULT_SIGNATURE: signature})
    inputs = outcome(generate, body({"photo": {"b64": "/w=="}}), description)[0]
    assert inputs == {"photo": exactly(np.array([b"\xff"], object))}


AGE, CITY = tensor("age", "FP64", [1]), tensor("city", "BYTES", ["a"])


@pytest.mark.parametrize(
    ("description", "call", "error"),
    [
        (MIXED, rows({"age": "31", "city": "a"}), "'age' at [0]: expected a number"),
        (MIXED, rows({"age": 1, "city": 5}), "'city' at [0]: expected a string"),
        (MIXED, rows({"age": 1, "City": "a"}), "unknown input 'City' (did you mean 'city'?)"),
        (MIXED, rows({"age": 1}), "missing input 'city'"),
        (MIXED, rows({"age": 1, "city": "a"}, {"age": 2}), "instances[1]: missing input 'city'"),
        (MIXED, rows([1, "a"], [2]), "instances[1]: expected an object with 'age', 'city', or"),
        (MIXED, rows({"age": [1, 2], "city": ["a"]}), "'age' has 2 rows"),
        (MIXED, columns({"age": [1, 2], "city": ["a"]}), "'city' has 1 row, but 'age' has 2"),
        (MIXED, columns({"age": [], "city": []}), "expected at least one row"),
        (MIXED, columns([AGE, CITY]), "looks like a KServe v2 body"),
        (MIXED, v2(AGE, CITY, AGE), "'age' is given twice"),
        (
            MIXED,
            v2(AGE, tensor("city", "INT64", [1])),
            "'city': expected strings (BYTES), got INT64",
        ),
        (MIXED, v2(tensor("x", "FP64", [[1, 2, 3]])), "or in that order as [-1, 2]"),
        (MIXED, v2(AGE | {"datatype": "float32"}, CITY), "write 'FP32'"),
        (MIXED, v2(AGE | {"datatype": "INT8", "data": [1.5]}, CITY), "expected an integer"),
        (NUMBERS, rows({"a": 1, "b c": 2, "b_c": 2}), "'b_c' is given twice"),
        (MATRIX, rows(1, 2), "add the batch dimension"),
        (MATRIX, rows({"a": 1, "b": 2}), "unknown input 'a'"),
        (MATRIX, columns({"a": [1], "b": [2]}), "unknown input 'a'"),
        (MATRIX, v2(AGE, CITY), "'city': the model takes one matrix"),
        (model(("x", "FP64", None)), rows(None), "got null"),
    ],
)
def test_refusals(description, call, error):
    assert error in outcome(call[0], body(call[1]), description)


NAMES = st.sampled_from(["age", "city", "a", "b c", "id", "x", "features", "b64", ""])
VALUES = st.recursive(
    st.sampled_from([None, True, 1, 2**70, 1.5, math.nan, math.inf, "a", "null", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=6,
)
ENTRIES = st.fixed_dictionaries(
    {
        "name": NAMES,
        "datatype": st.sampled_from(["FP16", "UINT64", "BOOL", "BYTES", None]),
        "shape": st.lists(st.integers(0, 2), max_size=3),
        "data": VALUES,
        "parameters": st.sampled_from([{}, {"content_type": "pd_json"}]),
    }
)


@given(VALUES, st.lists(ENTRIES, max_size=2))
def test_anything_else_is_refused_or_fits(value, entries):
    for description in (MIXED, NUMBERS, MATRIX, CODES, UNTYPED):
        for dialect, document in (rows(value), columns(value), v2(*entries)):
            try:
                inputs = dialect.decode(body(document), description).request.inputs
            except InvalidInput:
                continue
            assert inputs.keys() == description.signature().inputs.keys()
            assert len(set(map(len, inputs.values()))) == 1
