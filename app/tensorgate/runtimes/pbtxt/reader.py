"""Checks a parsed file against a schema, and gives it as plain dicts with defaults filled in.

A schema is a dict from field names to kinds. A kind is `str`, `int`, `float` or `bool`; a tuple of
an enum's names; a schema, for a message; `[kind]`, for a repeated field; `MapOf(kind)`; or
`UNREAD`, for a value that must only parse.
"""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from tensorgate.errors import ConfigError
from tensorgate.runtimes.pbtxt.syntax import Block, Entry, Place, Token, parse
from tensorgate.util.text import quote, read_utf8, suggestion

Schema: TypeAlias = dict[str, Any]

UNREAD = object()

_EXPECTED = {
    str: "a quoted string",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
}
_BOOLEANS = {
    **dict.fromkeys(("true", "True", "t", "1"), True),
    **dict.fromkeys(("false", "False", "f", "0"), False),
}


@dataclass(frozen=True, slots=True)
class MapOf:
    """The type of a map field in a schema."""

    value: Any
    key: type = str


class Message(dict[str, Any]):
    """A message's fields. A sub-message that the file does not have is absent."""

    def __init__(self, place: Place) -> None:
        super().__init__()
        self.place = place
        self.given: dict[str, Place] = {}

    def where(self, field: str) -> Place:
        return self.given.get(field, self.place)

    def error(self, field: str, message: str) -> ConfigError:
        return self.where(field).error(message)


def read_file(file: Path, schema: Schema) -> Message:
    return read_text(read_utf8(file), schema, str(file))


def read_text(text: str, schema: Schema, file: str) -> Message:
    return _message(parse(text, file), schema)


def _message(block: Block, schema: Schema) -> Message:
    message = Message(block.place)
    for name, kind in schema.items():
        if isinstance(kind, type | tuple):
            message[name] = kind() if isinstance(kind, type) else kind[0]
        elif isinstance(kind, list | MapOf):
            message[name] = [] if isinstance(kind, list) else {}
    for entry in block.entries:
        name = entry.name.text
        if name not in schema:
            raise entry.name.place.error(f"unknown field {quote(name)}{suggestion(name, schema)}")
        _store(message, entry, schema[name])
        message.given.setdefault(name, entry.name.place)
    return message


def _store(message: Message, entry: Entry, kind: Any) -> None:
    name = entry.name.text
    if isinstance(kind, list):
        message[name] += [_value(name, value, kind[0]) for value in entry.values]
    elif isinstance(kind, MapOf):
        for value in entry.values:
            pair = _value(name, value, {"key": kind.key, "value": kind.value})
            if "value" not in pair:
                pair["value"] = _message(Block([], pair.place), kind.value)
            message[name][pair["key"]] = pair["value"]
    elif kind is UNREAD:
        pass
    elif name in message.given:
        first = message.given[name].line
        raise entry.name.place.error(f"{name} is already given on line {first}")
    elif entry.is_list:
        raise entry.name.place.error(f"{name} takes one value, not a list")
    else:
        message[name] = _value(name, entry.values[0], kind)


def _value(name: str, value: Token | Block, kind: Any) -> Any:
    if isinstance(kind, dict):
        if isinstance(value, Block):
            return _message(value, kind)
        expected = f"a block such as {{ {next(iter(kind), '')}: ... }}" if kind else "{ }"
    else:
        if isinstance(value, Token):
            with contextlib.suppress(ValueError, LookupError):
                return _scalar(value, kind)
        expected = f"one of {', '.join(kind)}" if isinstance(kind, tuple) else _EXPECTED[kind]
    if isinstance(value, Block):
        raise value.place.error(f"{name} takes {expected}, got a block")
    came = f"the string {value}" if value.kind == "string" else value
    raise value.place.error(f"{name} takes {expected}, got {came}")


def _scalar(token: Token, kind: Any) -> Any:
    text = token.text
    if (kind is str) != (token.kind == "string") or (kind in (int, float) and "_" in text):
        raise ValueError(text)
    if isinstance(kind, tuple):
        return kind[int(text) if text.isdigit() else kind.index(text)]
    if kind is bool:
        return _BOOLEANS[text]
    if kind is float:
        return float(re.sub(r"(?<=[0-9.])[fF]$", "", text))
    if kind is int:
        number = int(text, 8 if re.fullmatch(r"-?0[0-7]+", text) else 0)
        if not -(2**63) <= number < 2**64:
            raise ValueError(text)
        return number
    return text
