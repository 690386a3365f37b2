"""Every value survives JSON and binary, bit for bit."""

import base64
import json
import struct
from io import BytesIO
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from tensorgate.tensors.binary import read_binary, write_binary
from tensorgate.tensors.datatypes import BY_DTYPE, DATATYPES
from tensorgate.tensors.json import writer
from tensorgate.tensors.json.reader import read_tensor
from tests.protocols.calls import exactly

every_datatype = pytest.mark.parametrize("name", DATATYPES)


def write_tensor(array, always_b64=False):
    writer.write_tensor(out := BytesIO(), "y", array, always_b64)
    return out.getvalue()


def write_rows(array):
    writer.write_rows(out := BytesIO(), [writer.Column(b"", "y", array)], b"")
    return out.getvalue()


def arrays(name):
    shapes = hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
    texts = st.binary(max_size=5) | st.text(max_size=5).map(str.encode)
    dtype = DATATYPES[name].dtype
    if name == "BF16":  # Hypothesis does not know it.
        made = hnp.arrays(np.uint16, shapes).map(lambda bits: bits.view(dtype))
    else:
        made = hnp.arrays(dtype, shapes, elements=texts if name == "BYTES" else None)
    return made | made.map(np.transpose)


def plain(value):
    """The reference writer, short of its text."""
    if isinstance(value, list):
        return list(map(plain, value))
    if not isinstance(value, bytes):
        return value
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"b64": base64.b64encode(value).decode()}


def through_json(array):
    return read_tensor(json.loads(write_tensor(array)), "x", BY_DTYPE[array.dtype])


def with_one_nan(array):
    """JSON has one spelling for all NaNs."""
    if BY_DTYPE[array.dtype].kind != "float":
        return array
    with np.errstate(invalid="ignore"):
        return np.where(np.isnan(array), array.dtype.type(np.nan), array)


@every_datatype
@settings(max_examples=50)
@given(data=st.data())
def test_json(name, data):
    array = data.draw(arrays(name))

    def at_its_width(token):
        return float(array.dtype.type(float(token)))

    written = json.loads(write_tensor(array), parse_float=at_its_width)
    assert json.dumps(written) == json.dumps(plain(array.tolist()))
    assert exactly(through_json(array).reshape(array.shape)) == exactly(with_one_nan(array))
    whole = write_tensor(array)
    assert not array.ndim or write_rows(array) == whole
    with patch.multiple(writer, _SLICE_ELEMENTS=data.draw(st.integers(3, 9)), SLICE_BYTES=1):
        assert write_tensor(array) == whole
        assert not array.ndim or write_rows(array) == whole


@pytest.mark.parametrize("name", ["BF16", "FP16", "FP32", "FP64"])
def test_json_keeps_floats_from_all_over_the_range(name):
    bits = np.random.default_rng(0).bytes(1 << 18)
    array = np.frombuffer(
        np.arange(1 << 16, dtype=np.uint16).tobytes() + bits, DATATYPES[name].dtype
    )
    assert exactly(through_json(array)) == exactly(with_one_nan(array))


def test_the_fp32_whose_shortest_spelling_is_misread_through_fp64():
    array = np.array([0x15AE43FD, 0x95AE43FD, 0x15AE43FE], np.uint32).view(np.float32)
    assert exactly(through_json(array)) == exactly(array)


def test_floats_are_short_and_keep_a_point():
    array = np.array([0.1, 4, -0.0, np.nan, -np.inf], np.float32)
    assert write_tensor(array) == b"[0.1,4.0,-0.0,NaN,-Infinity]"


@every_datatype
@settings(max_examples=30)
@given(data=st.data(), offset=st.integers(0, 7))
def test_binary(name, data, offset):
    array = data.draw(arrays(name))
    written = bytes(write_binary(array))
    if name == "BYTES":
        assert written == b"".join(struct.pack("<I", len(item)) + item for item in array.flat)
    else:
        assert written == array.tobytes()
    part = memoryview(bytearray(offset) + written)[offset:]
    read = read_binary(part, "x", DATATYPES[name], array.shape)
    assert exactly(read) == exactly(array)
    assert read.flags.carray


def test_any_byte_but_zero_is_true():
    read = read_binary(memoryview(b"\0\1\2\xff"), "x", DATATYPES["BOOL"], [4])
    assert read.tobytes() == b"\0\1\1\1"


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        ([b"", b"a\\", b'"', b""], ["", "a\\", '"', ""]),
        ([b"a\x7fb", b"c"], ["a\x7fb", "c"]),
        ([b"\xc3", b"\xa9"], [{"b64": "ww=="}, {"b64": "qQ=="}]),
    ],
)
def test_strings_that_are_written_together_stay_apart(items, expected):
    assert json.loads(write_tensor(np.array(items, object))) == expected
