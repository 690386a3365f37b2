import base64

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorgate.errors import InvalidInput
from tensorgate.protocols.tfserving.example import encode_example

texts = st.text() | st.binary().map(lambda data: {"b64": base64.b64encode(data).decode()})
integers = st.integers(-(2**63), 2**63 - 1) | st.booleans()
floats = st.floats(-3e38, 3e38) | st.floats(width=32, allow_infinity=False)
values = st.one_of(*(kind | st.lists(kind, max_size=200) for kind in (texts, integers, floats)))
objects = st.dictionaries(st.text(max_size=3), values, max_size=4)


def built_by_tensorflow(tf, features):
    example = tf.train.Example()
    for name, value in features.items():
        feature = example.features.feature[name]
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, float):
                feature.float_list.value.append(np.float32(item))
            elif isinstance(item, int):
                feature.int64_list.value.append(int(item))
            else:
                data = item.encode() if isinstance(item, str) else base64.b64decode(item["b64"])
                feature.bytes_list.value.append(data)
    return example


def canonical(example):
    return example.SerializeToString(deterministic=True)


@pytest.mark.heavy
@given(context=objects, features=objects)
def test_our_encoding_equals_tensorflows(tf, context, features):
    ours = encode_example(context, "context") + encode_example(features, "example")
    theirs = built_by_tensorflow(tf, context | features)
    assert canonical(tf.train.Example.FromString(ours)) == canonical(theirs)
    if not context and len(features) <= 1:  # With more, the order of a map is free.
        assert ours == canonical(theirs)


@pytest.mark.parametrize(
    ("value", "mention"),
    [
        ([0.5, 2], "floats and integers; write every float with a point"),
        (["a", 1], "strings and integers"),
        (None, "got null"),
        ([[1]], "flat list"),
        ({"value": 1}, "an object with 'value'"),
        (2**63, "INT64 holds"),
        (1e39, "FP32 holds"),
        ("\ud800", "lone surrogate"),
        ({"b64": "!"}, "not valid base64"),
    ],
)
def test_a_value_with_no_exact_form_is_refused_by_name(value, mention):
    with pytest.raises(InvalidInput, match=r"examples\[3\], feature 'age'") as refusal:
        encode_example({"age": value}, "examples[3]")
    assert mention in str(refusal.value)
