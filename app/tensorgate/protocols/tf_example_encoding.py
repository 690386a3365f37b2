"""From a JSON object to a serialized `tf.Example`. A value's spelling alone picks its kind."""

from typing import Any

import numpy as np

from tensorgate.errors import InvalidInput
from tensorgate.tensors.datatypes import DATATYPES
from tensorgate.tensors.json import b64
from tensorgate.tensors.json.document import describe
from tensorgate.tensors.json.reader import BadElement, read_element
from tensorgate.util.protobuf.wire import delimited, varint
from tensorgate.util.text import quote

# Field numbers in example.proto and feature.proto.
_FEATURES = _FEATURE = _KEY = _VALUES = 1
_MAP_VALUE = 2
_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 1, 2, 3

_KINDS = {str: _BYTES_LIST, float: _FLOAT_LIST, int: _INT64_LIST, bool: _INT64_LIST}
_KIND_NAMES = {_BYTES_LIST: "strings", _FLOAT_LIST: "floats", _INT64_LIST: "integers"}


def encode_example(features: Any, where: str) -> bytes:
    if type(features) is not dict:
        raise InvalidInput(f"{where} must be an object of features, got {describe(features)}")
    entries = []
    for name, value in features.items():
        try:
            key = delimited(_KEY, read_element(name, DATATYPES["BYTES"]))
            feature = _feature(value if type(value) is list else [value])
        except BadElement as problem:
            raise InvalidInput(f"{where}, feature {quote(name)}: {problem}") from None
        entries.append(delimited(_FEATURE, key + delimited(_MAP_VALUE, feature)))
    return delimited(_FEATURES, b"".join(entries)) if entries else b""


def _feature(values: list[Any]) -> bytes:
    kinds = sorted(set(map(_kind, values)))
    if not kinds:
        return b""
    if len(kinds) > 1:
        fix = "" if _BYTES_LIST in kinds else "; write every float with a point, as in 2.0"
        mixed = " and ".join(_KIND_NAMES[kind] for kind in kinds)
        raise BadElement(f"expected values of one kind, got {mixed}{fix}")
    if kinds == [_BYTES_LIST]:
        items = [read_element(value, DATATYPES["BYTES"]) for value in values]
        return delimited(_BYTES_LIST, b"".join(delimited(_VALUES, item) for item in items))
    if kinds == [_FLOAT_LIST]:
        packed = np.array([read_element(x, DATATYPES["FP32"]) for x in values], "<f4").tobytes()
    else:
        packed = b"".join(varint(read_element(int(x), DATATYPES["INT64"])) for x in values)
    return delimited(kinds[0], delimited(_VALUES, packed))


def _kind(value: object) -> int:
    if b64.is_element(value):
        return _BYTES_LIST
    if type(value) not in _KINDS:
        raise BadElement(
            'expected a number, a boolean, a string, {"b64": "..."} or a flat list of those, '
            f"got {describe(value)}"
        )
    return _KINDS[type(value)]
