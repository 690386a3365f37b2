"""Reads the members of a request's JSON objects. Every refusal names the member."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

import orjson

from tensorgate.errors import InvalidInput
from tensorgate.tensors.json.document import describe, each, is_list
from tensorgate.util.text import shorten

MAX_ITEMS = 2048
"""In any list. It is OpenAI's limit, and keeps a small request from asking for a huge reply."""

_KINDS = {str: "a string", bool: "true or false", int: "an integer", float: "a number"}


class BadMember(InvalidInput):
    """One member of the request is wrong."""

    member = ""


def refusal(member: str, problem: str) -> BadMember:
    fault = BadMember(f"{member} {problem}")
    fault.member = member
    return fault


class Members:
    """One JSON object. A null is the same as no member. `close` refuses what was not taken."""

    def __init__(self, value: object, where: str = "") -> None:
        if not isinstance(value, dict):
            raise refusal(where, f"must be an object, got {describe(value)}")
        self._prefix = where and f"{where}."
        self._left: dict[str, Any] = {x: y for x, y in value.items() if y is not None}

    def pop(self, name: str, default: object = None) -> Any:
        return self._left.pop(name, default)

    def require(self, name: str) -> Any:
        if name not in self._left:
            raise refusal(self._prefix + name, "is required")
        return self.pop(name)

    def take(self, name: str, kind: type, low: int | None = None, high: int = 2**63 - 1) -> Any:
        """A scalar, or None. A number must be from `low` to `high`."""
        if (value := self.pop(name)) is None:
            return None
        where = self._prefix + name
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise refusal(where, f"must be {_KINDS[kind]}, got {describe(value)}")
        if low is not None and not low <= value <= high:
            raise refusal(where, f"must be from {low} to {high}, got {describe(value)}")
        if kind is str:
            text(value, where)
        return value

    def close(self, harmless: Mapping[str, tuple[object, ...]] | None = None) -> None:
        """`harmless` has, for options that we lack, the values that ask for nothing."""
        for name, value in self._left.items():
            allowed = (harmless or {}).get(name, ())
            # In Python 0 equals False, but `logprobs: 0` asks for something.
            if not any(value == x and (type(value) is bool) == (type(x) is bool) for x in allowed):
                other = f", or send {orjson.dumps(allowed[0]).decode()}" if allowed else ""
                where = self._prefix + shorten(name).encode("unicode_escape").decode()
                raise refusal(where, f"is not supported; leave it out{other}")


def items(value: object, where: str) -> list[Any]:
    """A list that is not empty."""
    if not is_list(value):
        raise refusal(where, f"must be a list, got {describe(value)}")
    found = list(islice(each(value), MAX_ITEMS + 1))
    if not found:
        raise refusal(where, "must not be empty")
    if len(found) > MAX_ITEMS:
        raise refusal(where, f"is past the limit of {MAX_ITEMS} items; send less at a time")
    return found


def text(value: object, where: str, may_be_empty: bool = True) -> bytes:
    """A string, as UTF-8."""
    if not isinstance(value, str):
        raise refusal(where, f"must be a string, got {describe(value)}")
    if not (value or may_be_empty):
        raise refusal(where, "must not be empty")
    try:
        return value.encode()
    except UnicodeEncodeError as error:
        problem = f"is not valid Unicode: it has a lone surrogate at character {error.start}"
        raise refusal(where, problem) from None


def texts(value: object, where: str) -> list[bytes]:
    """One string, or a list of them. None may be empty."""
    if not is_list(value):
        return [text(value, where, False)]
    return [text(x, f"{where}[{index}]", False) for index, x in enumerate(items(value, where))]


def texts_not_tokens(value: Any, where: str) -> list[bytes]:
    """For a member in which OpenAI also takes token ids: a list of them, or a list of lists."""
    head = value
    while is_list(head):
        head = next(iter(each(head)), None)
    if type(head) is int and is_list(value):
        raise refusal(
            where,
            "holds token ids, which may be from another model's vocabulary; send text. With "
            "LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False",
        )
    return texts(value, where)
