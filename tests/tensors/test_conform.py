import numpy as np
import pytest

from tensorgate import TensorSpec
from tensorgate.tensors.conform import conform, to_tensor
from tensorgate.tensors.datatypes import DATATYPES


@pytest.mark.parametrize(
    ("value", "name", "expected"),
    [
        (np.array([0.5, np.inf, 1e-60]), "FP32", [0.5, np.inf, 0]),
        (np.array([[1, 2], [3, 4]], np.float32).T, "FP32", [[1, 3], [2, 4]]),
        (np.array([1, 2], ">i4"), "INT32", [1, 2]),
        (np.array([127, -128]), "INT8", [127, -128]),
        ([0, 2**64 - 1], "UINT64", [0, 2**64 - 1]),
        (np.float64(1.5), "FP16", 1.5),
        (True, "BOOL", True),
        ([], "INT32", []),
        ([b"a\0", "é\0"], "BYTES", [b"a\0", b"\xc3\xa9\0"]),
        (np.array([["a"], ["bc"]]), "BYTES", [[b"a"], [b"bc"]]),
        ("word", "BYTES", b"word"),
        (bytearray(b"ab"), "BYTES", b"ab"),
        ([bytearray(b"ab"), bytearray(b"cd")], "BYTES", [b"ab", b"cd"]),
        ([[memoryview(b"ab")], [memoryview(b"c")]], "BYTES", [[b"ab"], [b"c"]]),
    ],
)
def test_values_are_cast_within_their_kind(value, name, expected):
    array = conform(value, DATATYPES[name])
    assert (array.dtype, array.tolist()) == (DATATYPES[name].dtype, expected)
    assert array.flags.carray
    assert not (isinstance(value, np.ndarray) and np.shares_memory(array, value))


@pytest.mark.parametrize(
    ("value", "name", "reason"),
    [
        ([128], "INT8", "128 does not fit INT8"),
        ([-1], "UINT64", "-1 does not fit"),
        ([-1, 2**63], "INT64", "9223372036854775808 does not fit"),
        ([np.inf, 1e39], "FP32", r"1e\+39 does not fit FP32"),
        ([1.0], "INT32", "expected INT32, got float64"),
        ([1], "FP32", "expected FP32, got int64"),
        ([1], "BOOL", "expected BOOL"),
        ([True], "INT8", "got bool"),
        ([1j], "FP32", "got complex128"),
        (["1.5"], "FP32", "got str values"),
        (None, "FP32", "got NoneType"),
        ([1.5, None], "FP32", "got NoneType"),
        (np.array([1.5], object), "FP32", "got object values"),
        ([b"a", 1], "BYTES", "got int"),
        (np.ma.array([1.0, 2.0], mask=[0, 1]), "FP64", "masked"),
    ],
)
def test_anything_else_is_refused(value, name, reason):
    with pytest.raises(ValueError, match=reason):
        conform(value, DATATYPES[name])


def test_an_undeclared_value_keeps_its_own_datatype():
    assert to_tensor(np.array([1], ">u2")).dtype == np.uint16
    assert to_tensor([b"a\0", b"b"]).tolist() == [b"a\0", b"b"]
    assert to_tensor(np.array(["a"], "U" if np.__version__ < "2" else "T")).tolist() == [b"a"]
    with pytest.raises(ValueError, match="no datatype holds complex128"):
        to_tensor([1j])


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (("x", "float32", [1]), "write 'FP32'"),
        (("x", np.float32, [1]), "write 'FP32'"),
        (("x", "FP8", [1]), "unsupported datatype 'FP8'"),
        (("x", "FP32", [None, 4]), "-1 for any size"),
        (("x", "FP32", 4), "must be a list"),
        (("", "FP32", [1]), "non-empty"),
    ],
)
def test_a_wrong_spec_says_how_to_write_it(arguments, reason):
    with pytest.raises(ValueError, match=reason):
        TensorSpec(*arguments)
