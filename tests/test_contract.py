"""Binding in-memory values to a signature."""

import math

import numpy as np
import pytest

from tensorgate import InvalidInput, TensorSpec
from tensorgate.contract import Signature
from tensorgate.tensors.table import Table

PLAIN = Signature.of([TensorSpec("x", "FP32", [-1])], [])
COLUMNS = {"age": TensorSpec("age", "FP64", [-1]), "town": TensorSpec("town", "BYTES", [-1])}
TABLE = Signature("t", COLUMNS, {}, table=Table(COLUMNS))


@pytest.mark.parametrize("value", [[1, 2], [1.0, 2], np.array([1.0, 2.0]), np.float32([1, 2])])
def test_values_become_private_copies_of_the_declared_type(value):
    bound = PLAIN.bind({"x": value})["x"]
    assert (bound.dtype, bound.tolist()) == (np.float32, [1, 2])
    assert not np.shares_memory(bound, value)


@pytest.mark.parametrize("value", [np.array([1]), ["a"], [None], [[1.0], []], [[1.0]], [True]])
def test_a_wrong_value_is_refused_by_name(value):
    with pytest.raises(InvalidInput, match="input 'x'"):
        PLAIN.bind({"x": value})


def assert_has_gaps(bound):
    np.testing.assert_array_equal(bound["age"], [3, math.nan])
    assert bound["town"].tolist() == [None, b"Oslo"]


@pytest.mark.parametrize("gap", [None, math.nan, np.float32("nan")])
def test_a_table_takes_missing_cells(gap):
    assert_has_gaps(TABLE.bind({"age": [3, gap], "town": [gap, "Oslo"]}))


def test_a_data_frame_goes_by_its_column_names():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"town": [None, "Oslo"], "age": [3, None]})
    for form in (frame, frame.convert_dtypes(), frame.astype({"town": "category"})):
        assert_has_gaps(TABLE.bind(form))
        assert_has_gaps(TABLE.bind({"input": form}))
