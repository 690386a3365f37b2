"""From text to a tree of named values, each of which knows its place in the file."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tensorgate.errors import ConfigError
from tensorgate.util.text import quote

_DEEPEST = 64
_CLOSERS = {"{": "}", "<": ">"}
_TOKEN = re.compile(
    r"""(?P<space>(?:\s|\#[^\n]*)+)
    |(?P<string>"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')
    |(?P<word>[\w.](?:[\w.]|(?<=[0-9.][eE])[-+])*)
    |(?P<mark>.)""",
    re.VERBOSE,
)
_ESCAPE = re.compile(rb"\\(?:([0-7]{1,3})|[xX]([0-9a-fA-F]{1,2})|u(.{4})|U(.{8})|(.))")
_LETTER_ESCAPES = dict(zip(b"abfnrtv\\'\"?", b"\a\b\f\n\r\t\v\\'\"?", strict=True))


@dataclass(frozen=True, slots=True)
class Place:
    """A position in a file, for error messages."""

    file: str
    line: int = 1
    column: int = 1

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"

    def error(self, message: str) -> ConfigError:
        return ConfigError(f"{self}: {message}")


@dataclass(frozen=True, slots=True)
class Token:
    """One word, string or punctuation mark."""

    kind: Literal["string", "word", "mark", "end"]
    text: str
    place: Place

    def __str__(self) -> str:
        return "the end of the file" if self.kind == "end" else quote(self.text)


@dataclass(frozen=True, slots=True)
class Block:
    """The entries between a pair of braces, or of the whole file."""

    entries: list["Entry"]
    place: Place


@dataclass(frozen=True, slots=True)
class Entry:
    """A field's name and its values."""

    name: Token
    values: list[Token | Block]
    is_list: bool


def parse(text: str, file: str) -> Block:
    return _Parser(_tokens(text, file)).block(Place(file), closer="", depth=0)


def _tokens(text: str, file: str) -> Iterator[Token]:
    line, line_start = 1, 0
    for match in _TOKEN.finditer(text):
        place = Place(file, line, match.start() - line_start + 1)
        if match["space"]:
            if "\n" in match[0]:
                line += match[0].count("\n")
                line_start = match.start() + match[0].rindex("\n") + 1
        elif match[0] in ("'", '"'):
            raise place.error("this string is not closed on its line")
        else:
            kind: Literal["string", "word", "mark"]
            kind = "string" if match["string"] else "word" if match["word"] else "mark"
            yield Token(kind, match[0], place)
    while True:
        yield Token("end", "", Place(file, line, len(text) - line_start + 1))


class _Parser:
    def __init__(self, tokens: Iterator[Token]) -> None:
        self._tokens = tokens
        self._next = next(tokens)

    def _take(self) -> Token:
        token, self._next = self._next, next(self._tokens)
        return token

    def _skip(self, *marks: str) -> bool:
        if found := self._next.text in marks:
            self._take()
        return found

    def block(self, place: Place, closer: str, depth: int) -> Block:
        if depth > _DEEPEST:
            raise place.error(f"nested deeper than {_DEEPEST} levels")
        entries = []
        while not self._skip(closer):
            if self._next.kind == "end":
                raise place.error(f"this block has no closing {closer!r}")
            entries.append(self._entry(depth))
            self._skip(",", ";")
        return Block(entries, place)

    def _entry(self, depth: int) -> Entry:
        name = self._take()
        if name.kind != "word":
            fix = "; names take no quotes, as this is not JSON" if name.kind == "string" else ""
            raise name.place.error(f"expected a field's name, got {name}{fix}")
        has_colon = self._skip(":")
        values: list[Token | Block] = []
        if is_list := self._skip("["):
            while not self._skip("]"):
                if values and not self._skip(","):
                    raise self._next.place.error(f"expected ',' or ']', got {self._next}")
                values.append(self._value(depth))
        elif has_colon or self._next.text in _CLOSERS:
            values.append(self._value(depth))
        else:
            raise self._next.place.error(f"expected ':' after {name}, got {self._next}")
        return Entry(name, values, is_list)

    def _value(self, depth: int) -> Token | Block:
        token = self._take()
        if token.text in _CLOSERS:
            return self.block(token.place, _CLOSERS[token.text], depth + 1)
        if token.text == "-" and self._next.kind == "word":
            return Token("word", "-" + self._take().text, token.place)
        if token.kind == "word":
            return token
        if token.kind != "string":
            fix = "; use straight quotes" if token.text in ("\u201c", "\u2018") else ""
            raise token.place.error(f"expected a value, got {token}{fix}")
        pieces = [token]
        while self._next.kind == "string":
            pieces.append(self._take())
        try:
            data = b"".join(_ESCAPE.sub(_unescape, piece.text[1:-1].encode()) for piece in pieces)
            return Token("string", data.decode(), token.place)
        except (ValueError, KeyError, OverflowError):
            raise token.place.error("this string has a bad escape; write \\\\ for \\") from None


def _unescape(match: re.Match[bytes]) -> bytes:
    octal, hexadecimal, short, long, letter = match.groups()
    if octal or hexadecimal:
        return bytes([int(octal, 8) if octal else int(hexadecimal, 16)])
    if short or long:
        return chr(int(short or long, 16)).encode()
    return bytes([_LETTER_ESCAPES[letter[0]]])
