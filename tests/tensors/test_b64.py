import base64

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorgate.tensors.json import b64


@given(st.binary(max_size=100))
def test_every_usual_spelling_is_read(data):
    standard = base64.b64encode(data).decode()
    assert b64.element(data) == {"b64": standard}
    url_safe, in_lines = base64.urlsafe_b64encode(data), base64.encodebytes(data)
    for text in (standard, standard.rstrip("="), url_safe.decode(), in_lines.decode()):
        assert b64.decode(text) == data
    assert b64.decode(" ".join(standard)) == data


def test_spare_low_bits_are_ignored():
    assert b64.decode("QR==") == b64.decode("QR") == b"A"


@pytest.mark.parametrize(
    "text",
    ["A", "AAAAA", "AA=", "AAA==", "AAAA====", "A===", "====", "AA==AA==", "=AAA", "AA!A", "AAAé"],
)
def test_what_is_not_base64_is_refused(text):
    with pytest.raises(ValueError):  # noqa: PT011
        b64.decode(text)
