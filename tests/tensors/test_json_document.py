import json

from hypothesis import example, given
from hypothesis import strategies as st

from tensorgate.tensors.json.document import parse_object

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
