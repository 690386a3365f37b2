import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tensorgate.errors import InvalidInput
from tensorgate.tensors.json.document import parse_object, read_document

numbers = st.from_regex(
    r"-?(0|[1-9][0-9]{0,24})(\.[0-9]{1,24})?([eE][-+]?[0-9]{1,3})?", fullmatch=True
)
scalars = st.none() | st.booleans() | st.floats() | st.text(st.characters())
texts = st.recursive(
    numbers | scalars.map(json.dumps),
    lambda inner: (
        st.lists(inner, max_size=4).map(lambda items: f"[{','.join(items)}]")
        | st.tuples(inner, inner).map(lambda pair: '{{"same":{},"same":{}}}'.format(*pair))
    ),
)


@given(texts)
@example("[-0, -0.0, 1e999, 18446744073709551616, -9223372036854775809]")
@example("[-0, -0.0, 1e-999, 999999999999999999]")
def test_a_document_means_what_json_loads_says(text):
    body = f'{{"value": {text}}}'.encode()
    assert repr(parse_object(body)) == repr(json.loads(body))


@given(st.text(alphabet='a"\\\x00\x7f\ud800\u00e9', max_size=4))
def test_keys_mean_what_json_loads_says(key):
    body = json.dumps({key: 1, key + "a": 2}).encode()
    assert parse_object(body) == json.loads(body)


@pytest.mark.parametrize("end", [b"[1, 2", b"[1,", b"1\n", b"", b'{"b": 1}', b"1,"])
@pytest.mark.parametrize("padding", [0, 300_000], ids=["short", "long"])
def test_a_body_that_ends_early_is_told_so(end, padding):
    with pytest.raises(InvalidInput, match=r"a closing } or \] is missing, at line"):
        read_document(b'{"pad": "%b", "a": %b' % (b"x" * padding, end), dict)


def test_a_missing_comma_is_not_called_a_missing_bracket():
    with pytest.raises(InvalidInput, match="Expecting ',' delimiter at line 1, column 9"):
        read_document(b'{"a": 1 "b": 2}', dict)
