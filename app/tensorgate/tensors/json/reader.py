"""The general reader: from parsed JSON values to an array. It words every element's error.

NumPy would cast `true`, `"1.5"` and `null`, cut 1.7 to 1 and turn 1e40 into infinity, so values
are checked before it sees them: all at once, and one by one only to find the culprit.
"""

import json
import math
from collections import Counter
from collections.abc import Callable
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from tensorgate.errors import InvalidInput
from tensorgate.tensors.datatypes import Array, Datatype
from tensorgate.tensors.json import b64
from tensorgate.tensors.json.document import describe, is_list
from tensorgate.tensors.json.fast import ListBlock, NeedsSlowPath
from tensorgate.tensors.json.slices import ItemError, LongList
from tensorgate.tensors.limits import check_rank, check_string_count
from tensorgate.util.text import counted, quote

Convert: TypeAlias = Callable[[list[Any], list[int], str, Any], Array]

_PAD = "; pad the rows or send them in separate requests"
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


def read_tensor(
    value: Any, name: str, datatype: Datatype | None, convert: Convert | None = None
) -> Array:
    """Make an array whose shape is the nesting of `value`.

    `convert` takes the place of `read_items`. With no datatype, it must choose one.
    """
    if type(value) is ListBlock:
        if datatype is None:
            raise NeedsSlowPath  # A block cannot tell 1 from 1.0.
        return value.read(datatype)
    if type(value) is LongList:
        return read_slices(value, lambda x: {name: read_tensor(x, name, datatype, convert)})[name]
    if type(value) is list and len(value) == 1 and type(value[0]) is LongList:
        try:
            row = read_tensor(value[0], name, datatype, convert)
        except ItemError as error:
            raise error.nested() from None
        check_rank(name, row.ndim + 1)
        return row[np.newaxis]
    shape, items = _flatten(value, name)
    if convert:
        return convert(items, shape, name, datatype)
    assert datatype is not None
    return read_items(items, shape, name, datatype)


def read_slices(rows: Any, read: Callable[[Any], dict[str, Array]]) -> dict[str, Array]:
    """Return `read(rows)`. A long list is passed to it in slices, and the arrays are joined."""
    if type(rows) is not LongList:
        return read(rows)
    parts: dict[str, list[Array]] = {}
    strings: Counter[str] = Counter()

    def read_alike(items: Any) -> dict[str, Array]:
        arrays = read(items)
        for name, array in arrays.items():
            if name in parts and array.shape[1:] != (shape := parts[name][0].shape[1:]):
                raise ItemError(
                    f"input {quote(name)} has rows of unequal length: ",
                    (0,),
                    f" has shape {list(array.shape[1:])}, but those before it {list(shape)}{_PAD}",
                )
        return arrays

    for arrays in rows.map(read_alike):
        for name, array in arrays.items():
            parts.setdefault(name, []).append(array)
            if array.dtype.kind == "O":
                strings[name] += array.size
                check_string_count(name, strings[name])
    return {name: _join(parts.pop(name), name) for name in list(parts)}


def _join(parts: list[Array], name: str) -> Array:
    if len(parts) == 1:
        return parts[0]
    if any(part.dtype.kind == "O" for part in parts):
        check_string_count(name, sum(part.size for part in parts))
        # In a table's column of strings, a slice of only missing cells was read as numbers.
        for index, part in enumerate(parts):
            if part.dtype.kind != "O":
                if not np.isnan(part).all():
                    raise InvalidInput(f"input {quote(name)} has both strings and numbers")
                parts[index] = np.full(part.shape, None)
    return np.concatenate(parts)


def read_items(items: list[Any], shape: list[int], name: str, datatype: Datatype) -> Array:
    """Make an array of this shape from a flat list."""
    array = _convert_at_once(items, datatype)
    if array is None:
        converted = []
        try:
            for item in items:
                converted.append(read_element(item, datatype))
        except BadElement as problem:
            where = (" at ", np.unravel_index(len(converted), shape)) if shape else ()
            raise ItemError(f"input {quote(name)}", *where, f": {problem}") from None
        with np.errstate(under="ignore"):
            array = datatype.cast(converted)
    return array if len(shape) == 1 else array.reshape(shape)


def read_null_as_nan(items: list[Any], shape: list[int], name: str, datatype: Datatype) -> Array:
    if datatype.kind == "float" and None in items:
        items = [math.nan if item is None else item for item in items]
    return read_items(items, shape, name, datatype)


def read_rows(rows: list[Any], name: str, datatype: Datatype) -> Array:
    """Stack values gathered from separate objects along a new first axis."""
    if ListBlock not in set(map(type, rows)):
        return read_tensor(rows, name, datatype)
    # `fast.read` takes any error here, NumPy's too, as a reason to start again.
    arrays = [read_tensor(row, name, datatype) for row in rows]
    check_rank(name, 1 + max(array.ndim for array in arrays))
    return np.stack(arrays)


def _flatten(value: Any, name: str) -> tuple[list[int], list[Any]]:
    if type(value) is not list:
        return [], [value]
    shape, items = [len(value)], value
    while items and type(items[0]) is list:
        size = len(items[0])
        if set(map(type, items)) != {list} or set(map(len, items)) != {size}:
            index = next(i for i, x in enumerate(items) if type(x) is not list or len(x) != size)
            raise ItemError(
                f"input {quote(name)} has rows of unequal length: ",
                (0,) * len(shape),
                f" has {counted(size, 'item')}, but ",
                np.unravel_index(index, shape),
                f" is {describe(items[index])}{_PAD}",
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
    return datatype.cast(items)


def read_element(item: Any, datatype: Datatype) -> Any:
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
            return bool(np.isfinite(datatype.cast(float(number))))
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
    if is_list(item):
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
