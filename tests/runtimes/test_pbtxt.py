"""Our reader of protobuf text, held equal to protobuf's own."""

import re

import pytest
from google.protobuf import descriptor_pb2, text_format
from hypothesis import given
from hypothesis import strategies as st

from tensorgate.errors import ConfigError
from tensorgate.runtimes.pbtxt.reader import MapOf, read_file, read_text

# A message that protobuf ships, with strings, integers, floats, booleans, enums and repeats.
OPTION = {"identifier_value": str, "negative_int_value": int, "double_value": float}
FIELD = {
    "name": str,
    "number": int,
    "proto3_optional": bool,
    "options": {"ctype": ("STRING", "CORD", "STRING_PIECE"), "uninterpreted_option": [OPTION]},
}
FILE = {
    "name": str,
    "dependency": [str],
    "public_dependency": [int],
    "message_type": [{"name": str, "field": [FIELD]}],
}

int32s = st.integers(-(2**31), 2**31 - 1)
options = st.fixed_dictionaries(
    {},
    optional={
        "identifier_value": st.text(),
        "negative_int_value": st.integers(-(2**63), 2**63 - 1),
        "double_value": st.floats(allow_nan=False),
    },
)
fields = st.fixed_dictionaries(
    {},
    optional={
        "name": st.text(),
        "number": int32s,
        "proto3_optional": st.booleans(),
        "options": st.fixed_dictionaries(
            {"ctype": st.sampled_from(FIELD["options"]["ctype"])},
            optional={"uninterpreted_option": st.lists(options, max_size=2)},
        ),
    },
)
files = st.fixed_dictionaries(
    {
        "dependency": st.lists(st.text(), max_size=3),
        "public_dependency": st.lists(int32s, max_size=3),
        "message_type": st.lists(
            st.fixed_dictionaries({"field": st.lists(fields, max_size=2)}), max_size=2
        ),
    }
)
styles = st.fixed_dictionaries(
    dict.fromkeys(
        ["as_utf8", "as_one_line", "use_short_repeated_primitives", "pointy_brackets"],
        st.booleans(),
    )
    | {"force_colon": st.booleans()}
)


def as_we_read_it(message, schema):
    result = {}
    for name, kind in schema.items():
        value = getattr(message, name)
        if isinstance(kind, list):
            inner = kind[0]
            result[name] = [as_we_read_it(x, inner) if type(inner) is dict else x for x in value]
        elif isinstance(kind, tuple):
            result[name] = kind[value]
        elif not isinstance(kind, dict):
            result[name] = value
        elif message.HasField(name):
            result[name] = as_we_read_it(value, kind)
    return result


def assert_same_as_protobuf(text):
    theirs = text_format.Parse(text, descriptor_pb2.FileDescriptorProto())
    assert read_text(text, FILE, "f") == as_we_read_it(theirs, FILE)


@given(files, styles)
def test_reads_what_protobuf_writes(content, style):
    assert_same_as_protobuf(
        text_format.MessageToString(descriptor_pb2.FileDescriptorProto(**content), **style)
    )


@pytest.mark.parametrize(
    "text",
    [
        "",
        "# only a comment",
        "name: 'a' \"b\" # joined\n 'c#'",
        r'name: "\x41\101\u00e9\U0001F989\n\\\"\303\251"',
        "public_dependency: 1 public_dependency: [2, 0x1F, 017, -4], public_dependency: []",
        "message_type [{name: 'a'}, <name: 'b'>]; message_type: {field {number: 3,},}",
        "message_type {field {proto3_optional: True} field {proto3_optional: f}}",
        "message_type {field {options {ctype: 1 uninterpreted_option {double_value: -1.5e-3f}}}}",
        "message_type {field {options {uninterpreted_option [{double_value: -inf}, {double_value: 2}]}}}",  # noqa: E501
        "name:'a'\r\ndependency\t:\r\n'b'",
    ],
)
def test_reads_what_people_write(text):
    assert_same_as_protobuf(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: 'a'\n  nmae: 'b'", "f:2:3: unknown field 'nmae' (did you mean 'name'?)"),
        ("name: a", "f:1:7: name takes a quoted string, got 'a'"),
        ("name: 'a' name: 'b'", "f:1:11: name is already given on line 1"),
        ("name: ['a']", "f:1:1: name takes one value, not a list"),
        ("name: 'a", "f:1:7: this string is not closed"),
        ("name 'a'", "f:1:6: expected ':' after 'name'"),
        ("message_type {\n name: 'a'\n", "f:1:14: this block has no closing '}'"),
        ("name: 'a' }", "f:1:11: expected a field's name, got '}'"),
        ("public_dependency: [1 2]", "f:1:23: expected ',' or ']'"),
        ("public_dependency: [1,]", "f:1:23: expected a value"),
        ("public_dependency: 1.5", "takes a whole number, got '1.5'"),
        ("public_dependency: '1'", "takes a whole number, got the string '1'"),
        ("message_type: 3", "f:1:15: message_type takes a block"),
        ("message_type {field {options {ctype: ROPE}}}", "one of STRING, CORD, STRING_PIECE"),
        ("name: \u201ca\u201d", "use straight quotes"),
        ('{"name": "a"}', "f:1:1: expected a field's name"),
    ],
)
def test_refuses_what_protobuf_refuses_and_says_where(text, message):
    with pytest.raises(text_format.ParseError):
        text_format.Parse(text, descriptor_pb2.FileDescriptorProto())
    with pytest.raises(ConfigError, match=re.escape(message)):
        read_text(text, FILE, "f")


@given(st.text("name dependency message_type field{}<>[]:,;'\"\\#\n-01x.", max_size=40))
def test_any_text_is_read_or_refused_with_its_place(text):
    try:
        outcome = set(read_text(text, FILE, "f"))
    except ConfigError as error:
        outcome = bool(re.match(r"f:\d+:\d+: ", str(error)))
    assert outcome in (True, set(FILE))


def test_a_map_keeps_the_last_value_of_a_key():
    text = "m {key: 'a' value: 1} m [{key: 'b'}, {key: 'a' value: 2}]"
    assert read_text(text, {"m": MapOf(int)}, "f") == {"m": {"a": 2, "b": 0}}


def test_a_file_may_have_a_byte_order_mark(tmp_path):
    (tmp_path / "f").write_bytes(b"\xef\xbb\xbfname: 'a'\r\n")
    assert read_file(tmp_path / "f", FILE)["name"] == "a"
