"""Large JSON, read a slice at a time.

Parsing a large body whole would stop every other thread for seconds, and its Python objects can
take fifty times its size. So `Scanner` only finds where the items of a long list end. The list is
parsed later, in slices, and each slice becomes an array before the next one is parsed.
"""

import json
import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from tensorgate.errors import InvalidInput
from tensorgate.tensors.json import fast
from tensorgate.tensors.limits import MAX_NESTING, SLICE_BYTES, check_depth

T = TypeVar("T")

# An object is kept whole, but for its long lists. These bound what the rest of it can cost.
MAX_MEMBERS = 2**20
MAX_KEPT_CONTAINERS = 2**17
# Each long list or object costs a few scans of a slice, so nesting must not multiply them.
_LONG_CONTAINERS_FOR_A_SLICE = 8

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_KEY = re.compile(rb"[ \t\n\r]*+(%b)[ \t\n\r]*+:" % _STRING.pattern)
_LIST = re.compile(rb"[ \t\n\r]*+\[[ \t\n\r]*+([^\]].*)\][ \t\n\r]*+", re.DOTALL)
_SPACE = re.compile(rb"[ \t\n\r]*")
_WORD = re.compile(rb"[-+.\w]*")
_OPEN, _CLOSE, _QUOTE, _COMMA = 1, 2, 3, 4
_KINDS = dict(zip(b'[{]}",', (_OPEN, _OPEN, _CLOSE, _CLOSE, _QUOTE, _COMMA), strict=True))
_MARKS = bytes(_KINDS.get(byte, 0) for byte in range(256))


class BadSyntax(Exception):
    """The parser's complaint, and the position of the byte that it is about."""


class ItemError(InvalidInput):
    """A refusal that points into a list. Its parts are texts, and indexes such as (2, 0)."""

    def __init__(self, *parts: str | tuple[Any, ...]) -> None:
        texts = (x if isinstance(x, str) else "".join(map("[{}]".format, x)) for x in parts)
        super().__init__("".join(texts))
        self._parts = parts

    def moved(self, start: int) -> "ItemError":
        """The same error, for a slice that starts at this item of its list."""
        return ItemError(
            *(x if isinstance(x, str) else (x[0] + start, *x[1:]) for x in self._parts)
        )

    def nested(self) -> "ItemError":
        """The same error, for a list that is the first item of another."""
        return ItemError(*(x if isinstance(x, str) else (0, *x) for x in self._parts))


class LongList:
    """A JSON list that is not parsed yet. It is never empty."""

    __slots__ = ("_body", "_pieces", "was_read")

    def __init__(self, body: bytes, pieces: list[slice | list[Any]]) -> None:
        """A piece is where some short items stand in the body, or a list of one long item."""
        self._body, self._pieces = body, pieces
        self.was_read = False

    def __iter__(self) -> Iterator[Any]:
        for piece in self._pieces:
            yield from self._items(piece)
        self.was_read = True

    def map(self, read: Callable[[Any], T]) -> Iterator[T]:
        """Pass each slice to `read`, under the rules that `read_document` has for `interpret`."""
        for number, piece in enumerate(self._pieces):
            try:
                yield self._read(piece, read)
            except ItemError as error:
                start = sum(len(self._items(earlier)) for earlier in self._pieces[:number])
                raise error.moved(start) from None
        self.was_read = True

    def _read(self, piece: slice | list[Any], read: Callable[[Any], T]) -> T:
        if isinstance(piece, slice):
            try:
                text = b'{"":[%b]}' % self._body[piece]
                return fast.read(text, lambda document: read(document[""]))
            except fast.NeedsSlowPath:
                pass
        return read(self._items(piece))

    def _items(self, piece: slice | list[Any]) -> list[Any]:
        items: list[Any] = piece if isinstance(piece, list) else _parse(self._body, piece, "[]")
        return items


def _parse(body: bytes, span: slice, brackets: str = "  ") -> Any:
    try:
        return json.loads(f"{brackets[0]}{str(memoryview(body)[span], 'utf-8')}{brackets[1]}")
    except UnicodeDecodeError as error:
        error.start += span.start
        raise
    except json.JSONDecodeError as error:
        raise BadSyntax(error.msg, span.start + len(error.doc[1 : error.pos].encode())) from None
    except ValueError:
        raise BadSyntax("An integer has thousands of digits, after the text", span.start) from None


class Scanner:
    """Makes the document of a UTF-8 body, with a `LongList` for each long list."""

    def __init__(self, body: bytes) -> None:
        self._body = body
        self._lists: list[LongList] = []
        self._kept_containers = self._long_containers = 0
        slices = len(body) // SLICE_BYTES
        self._most_long_containers = MAX_NESTING + _LONG_CONTAINERS_FOR_A_SLICE * slices

    def document(self) -> Any:
        value, end = self._value(0, 0)
        if (end := self._skip_space(end)) < len(self._body):
            raise BadSyntax("Extra data", end)
        return value

    def check_unread_lists(self) -> None:
        for long_list in self._lists:
            if not long_list.was_read:
                for _ in long_list:
                    pass

    def _value(self, start: int, depth: int) -> tuple[Any, int]:
        """Return the value, and the position after it."""
        body, start = self._body, self._skip_space(start)
        if body.startswith((b"[", b"{"), start):
            return self._container(start, depth + 1)
        is_string = body.startswith(b'"', start)
        end = self._end_of_string(start) if is_string else self._end_of(_WORD, start)
        if end == start:
            raise BadSyntax("Expecting value", start)
        return _parse(body, slice(start, end)), end

    def _container(self, opener: int, depth: int) -> tuple[Any, int]:
        check_depth(depth)
        self._long_containers += 1
        if self._long_containers > self._most_long_containers:
            raise InvalidInput(
                f"the JSON is past the limit of {self._most_long_containers} lists and objects "
                f"that are longer than {SLICE_BYTES} bytes; nest them less deeply"
            )
        body, is_list = self._body, self._body.startswith(b"[", opener)
        closer = b"]" if is_list else b"}"
        if body.startswith(closer, end := self._skip_space(opener + 1)):
            return [] if is_list else {}, end + 1
        pieces: list[slice | list[Any]] = []
        members: dict[str, Any] = {}
        end = opener
        while end == opener or body.startswith(b",", end):
            start = self._skip_space(end + 1)
            if ends := self._item_ends(start, depth):
                if ends[0] == start:
                    raise BadSyntax("Expecting value", start)
                end = ends[-1]
                if is_list:
                    pieces.append(slice(start, end))
                else:
                    self._add_members(members, [start - 1, *ends])
                continue
            if is_list:
                item, end = self._value(start, depth)
                pieces.append([item])
            elif key := _KEY.match(body, start, start + SLICE_BYTES):
                members[_parse(body, slice(*key.span(1)))], end = self._value(key.end(), depth)
            else:
                raise BadSyntax(f"Expecting a key of up to {SLICE_BYTES} bytes and a colon", start)
            end = self._skip_space(end)
        if not body.startswith(closer, end):
            raise BadSyntax("Expecting ',' delimiter", end)
        return self._long_list(pieces) if is_list else members, end + 1

    def _item_ends(self, start: int, depth: int) -> list[int]:
        """Where the items end that lie within one slice: at a comma, or at their container's end.

        In a list of bare numbers, only the last is given.
        """
        body, stop = self._body, start + SLICE_BYTES
        if all(body.find(byte, start, stop) < 0 for byte in b'"[]{}'):
            return [comma] if (comma := body.rfind(b",", start, stop)) >= 0 else []
        marks = np.frombuffer(self._without_escapes(start).translate(_MARKS), np.uint8)
        positions = np.flatnonzero(marks != 0)
        marks = marks[positions]
        outside = ~np.logical_xor.accumulate(marks == _QUOTE)
        steps = ((marks == _OPEN).view(np.int8) - (marks == _CLOSE).view(np.int8)) * outside
        levels = np.cumsum(steps, dtype=np.int32)
        is_end = (levels < 0) | ((levels == 0) & (marks == _COMMA) & outside)
        count = int(np.argmax(levels < 0)) + 1 if levels.min() < 0 else len(levels)
        check_depth(depth + levels[:count].max())
        ends: list[int] = (positions[:count][is_end[:count]] + start).tolist()
        return ends

    def _add_members(self, members: dict[str, Any], cuts: list[int]) -> None:
        """Each member lies between two cuts."""
        body, done = self._body, cuts[0]
        for before, after in pairwise(cuts):
            if (
                after - before >= fast.SHORTEST_BLOCK
                and (key := _KEY.match(body, before + 1, after))
                and (items := _LIST.fullmatch(body, key.end(), after))
            ):
                self._keep(members, done, before)
                name = _parse(body, slice(*key.span(1)))
                members[name], done = self._long_list([slice(*items.span(1))]), after
        self._keep(members, done, cuts[-1])

    def _keep(self, members: dict[str, Any], before: int, after: int) -> None:
        if before < after:
            if not (parsed := _parse(self._body, slice(before + 1, after), "{}")):
                raise BadSyntax("Expecting property name enclosed in double quotes", after)
            members.update(parsed)
            bare = _STRING.sub(b"", self._body[before + 1 : after])
            self._kept_containers += bare.count(b"[") + bare.count(b"{")
        if len(members) > MAX_MEMBERS:
            raise InvalidInput(f"a JSON object is past the limit of {MAX_MEMBERS} members")
        if self._kept_containers > MAX_KEPT_CONTAINERS:
            raise InvalidInput(
                f"the JSON is past the limit of {MAX_KEPT_CONTAINERS} lists and objects outside "
                "its long lists"
            )

    def _long_list(self, pieces: list[slice | list[Any]]) -> LongList:
        self._lists.append(LongList(self._body, pieces))
        return self._lists[-1]

    def _without_escapes(self, start: int) -> bytes:
        text = self._body[start : start + SLICE_BYTES]
        return text.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in text else text

    def _end_of_string(self, opener: int) -> int:
        start = opener + 1
        while start < len(self._body):
            text = self._without_escapes(start)
            if (found := text.find(b'"')) >= 0:
                return start + found + 1
            start += len(text) + text.endswith(b"\\")  # Skip what that backslash escapes.
        raise BadSyntax("Unterminated string starting at", opener)

    def _skip_space(self, start: int) -> int:
        while (end := self._end_of(_SPACE, start)) == start + SLICE_BYTES:
            start = end
        return end

    def _end_of(self, pattern: re.Pattern[bytes], start: int) -> int:
        match = pattern.match(self._body, start, start + SLICE_BYTES)
        return match.end() if match else start
