import json

from hypothesis import example, given
from hypothesis import strategies as st

from tensorgate.tensors.json_document import parse_object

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
