"""A file that is sent in place of JSON is known for one."""

import json

import pytest

from tensorgate.errors import InvalidInput
from tensorgate.protocols.base import Body
from tensorgate.protocols.kserve import infer
from tensorgate.protocols.tfserving import predict
from tests.protocols.calls import model

MODEL = model(("x", "FP32", [1]))


@pytest.mark.parametrize("start", [b"GIF89a", b"BM", b"II*\0", b"MM\0*", b"\0\0\0 ftypheic"])
def test_an_image_of_a_format_that_is_not_read(start):
    with pytest.raises(InvalidInput, match="the body is a file, not JSON"):
        infer.decode(Body(start + b"\xff" * 20), MODEL)


def test_json_that_starts_with_zero_bytes_is_no_file():
    entry = {"name": "x", "datatype": "FP32", "shape": [1], "data": [2]}
    text = " " + json.dumps({"inputs": [entry]})
    assert infer.decode(Body(text.encode("utf-32-be")), MODEL).request.inputs["x"] == [2]


@pytest.mark.parametrize("decode", [infer.decode, predict.decode])
def test_a_form(decode):
    form = b"--cut\r\nContent-Disposition: form-data; name=file\r\n\r\n\xff\xd8\xff\r\n--cut--\r\n"
    with pytest.raises(InvalidInput, match="is a multipart form"):
        decode(Body(form), MODEL)
