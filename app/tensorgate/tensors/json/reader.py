"""The general reader: from parsed JSON values to an array. It words every element's error.

NumPy would cast `true`, `"1.5"` and `null`, cut 1.7 to 1 and turn 1e40 into infinity, so values
are checked before it sees them: all at once, and one by one only to find the culprit.
"""

import json
import math
from itertools import chain
from typing import Any

import numpy as np

from tensorgate.errors import InvalidInput
from tensorgate.tensors.datatypes import Array, Datatype
from tensorgate.tensors.json import b64
from tensorgate.tensors.json.document import describe
from tensorgate.tensors.json.fast import ListBlock, NeedsSlowPath
from tensorgate.tensors.limits import MAX_RANK, check_rank
from tensorgate.tensors.spec import subscripts
from tensorgate.util.text import counted, quote

_PYTHON_TYPES: dict[str, set[type]] = {"bool": {bool}, "integer": {int}, "float": {int, float}}
_EXPECTED = {
    "bool": "true or false",
    "integer": "an integer",
    "float": "a number",
    "bytes": 'a string or {"b64": "..."}',
}
# The parser gives these same objects for the tokens, and new ones for literals such as 1e999.
_INFINITY, _MINUS_INFINITY = json.loads("[Infinity, -Infinity]")


class BadElement(Exception):
    """What is wrong with one value; whoever catches it knows where the value stands."""


def read_tensor(value: Any, name: str, datatype: Datatype, null_is_nan: bool = False) -> Array:
    """Make an array whose shape is the nesting of `value`."""
    if type(value) is ListBlock:
        return value.read(datatype)
    shape, items = flatten(value, name)
    return read_items(items, shape, name, datatype, null_is_nan)


def read_items(
    items: list[Any], shape: list[int], name: str, datatype: Datatype, null_is_nan: bool = False
) -> Array:
    """Make an array from what `flatten` returned."""
    array = _convert_at_once(items, datatype)
    if array is None:
        converted = []
        try:
            for item in items:
                converted.append(read_element(item, datatype, null_is_nan))
        except BadElement as problem:
            where = subscripts(len(converted), shape)
            raise InvalidInput(f"input {quote(name)}{where and ' at '}{where}: {problem}") from None
        with np.errstate(under="ignore"):
            array = np.array(converted, datatype.dtype)
    return array if len(shape) == 1 else array.reshape(shape)


def read_rows(rows: list[Any], name: str, datatype: Datatype) -> Array:
    """Stack values gathered from separate objects along a new first axis."""
    if ListBlock not in set(map(type, rows)):
        return read_tensor(rows, name, datatype)
    try:
        stacked = np.stack([read_tensor(row, name, datatype) for row in rows])
    except (InvalidInput, ValueError):
        raise NeedsSlowPath from None
    if stacked.ndim > MAX_RANK:
        raise NeedsSlowPath
    return stacked


def flatten(value: Any, name: str) -> tuple[list[int], list[Any]]:
    if type(value) is not list:
        return [], [value]
    shape, items = [len(value)], value
    while items and type(items[0]) is list:
        size = len(items[0])
        if set(map(type, items)) != {list} or set(map(len, items)) != {size}:
            index = next(i for i, x in enumerate(items) if type(x) is not list or len(x) != size)
            raise InvalidInput(
                f"input {quote(name)} has rows of unequal length: {subscripts(0, shape)} has "
                f"{counted(size, 'item')}, but {subscripts(index, shape)} is "
                f"{describe(items[index])}; pad the rows or send them in separate requests"
            )
        shape.append(size)
        items = list(chain.from_iterable(items))
    check_rank(name, len(shape))
    return shape, items


def _convert_at_once(items: list[Any], datatype: Datatype) -> Array | None:
    if datatype.kind == "bytes":
        try:
            return np.fromiter(map(str.encode, items), object, len(items))
        except (TypeError, UnicodeEncodeError):
            return None
    if not set(map(type, items)) <= _PYTHON_TYPES[datatype.kind]:
        return None
    if (
        items
        and datatype.kind != "bool"
        and not (datatype.lowest <= min(items) and max(items) <= datatype.highest)
    ):
        return None
    return np.array(items, datatype.dtype)


def read_element(item: Any, datatype: Datatype, null_is_nan: bool = False) -> Any:
    if datatype.kind == "bytes":
        if type(item) is str:
            return _utf8(item)
        if b64.is_element(item):
            return _base64(item["b64"])
    elif type(item) in _PYTHON_TYPES[datatype.kind]:
        if datatype.kind != "bool" and not _in_range(item, datatype):
            came = "a larger number" if item in (math.inf, -math.inf) else describe(item)
            raise BadElement(
                f"{datatype.name} holds {datatype.lowest} to {datatype.highest}, got {came}"
            )
        return item
    elif item is None and null_is_nan and datatype.kind == "float":
        return math.nan
    raise BadElement(
        f"expected {_EXPECTED[datatype.kind]} ({datatype.name}), got {describe(item)}"
        + _likely_fix(item, datatype)
    )


def _in_range(number: float, datatype: Datatype) -> bool:
    if datatype.lowest <= number <= datatype.highest:
        return True
    if datatype.kind == "integer":
        return False
    if number != number or number is _INFINITY or number is _MINUS_INFINITY:
        return True
    try:  # A little past the largest value still rounds to it.
        with np.errstate(over="ignore"):
            return bool(np.isfinite(datatype.dtype.type(float(number))))
    except OverflowError:
        return False


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise BadElement(
            f"the string has a lone surrogate ({text[error.start]!a}), which has no UTF-8 form; "
            'send raw bytes as {"b64": "..."}'
        ) from None


def _base64(text: object) -> bytes:
    if type(text) is not str:
        raise BadElement(f'"b64" must be a string, got {describe(text)}')
    try:
        return b64.decode(text)
    except ValueError:
        fix = "; leave out the data: prefix" if text.startswith("data:") else ""
        raise BadElement(f'"b64" is not valid base64: {quote(text)}{fix}') from None


def _likely_fix(item: object, datatype: Datatype) -> str:
    if type(item) is list:
        return "; every row must be nested equally deep"
    if item is None and datatype.kind == "float":
        return "; write NaN or Infinity as a bare token, or send v2 binary data"
    if type(item) is str and datatype.kind != "bytes":
        return "; leave out the quotes" if _is_literal(item) else ""
    if type(item) is float and datatype.kind == "integer" and item.is_integer():
        return "; write it with no point or exponent"
    return ""


def _is_literal(text: str) -> bool:
    try:
        float(text[:40])
    except ValueError:
        return text in ("true", "false")
    return True
