"""From a request's bytes to its JSON document."""

import gc
import json
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tensorgate.errors import InvalidInput
from tensorgate.tensors.json import fast
from tensorgate.tensors.json.fast import ListBlock, NeedsSlowPath
from tensorgate.tensors.limits import MAX_NESTING
from tensorgate.util.text import counted, listing, quote, shorten

T = TypeVar("T")

_DECODER = json.JSONDecoder()
_LARGE_BODY = 1 << 20
_ALL_BUT_NESTING = bytes(set(range(256)) - set(b'[]{}"'))
_DEPTH_STEPS = bytes.maketrans(b'[{]}"', b"\x01\x01\xff\xff\x00")


def read_document(body: bytes, interpret: Callable[[dict[str, Any]], T]) -> T:
    """Parse a JSON object and return what `interpret` makes of it.

    `interpret` may run twice, so it must have no side effects. In its first run long arrays are
    `ListBlock`s, which it passes to `read_tensor` or `describe` like any other value.
    """
    if len(body) >= _LARGE_BODY and gc.isenabled():
        return _read_with_gc_paused(body, interpret)
    if fast.AVAILABLE and len(body) >= fast.SHORTEST_BLOCK:
        try:
            return _read_tuned(body, interpret)
        except NeedsSlowPath:
            pass
    return interpret(parse_object(body))


def _read_with_gc_paused(body: bytes, interpret: Callable[[dict[str, Any]], T]) -> T:
    """JSON has no cycles, and searching millions of new lists for them costs more than parsing."""
    gc.disable()
    try:
        return read_document(body, interpret)
    except InvalidInput as refusal:
        message = str(refusal)  # Its traceback would keep the document for the collector to search.
    finally:
        gc.enable()
    raise InvalidInput(message)


def _read_tuned(body: bytes, interpret: Callable[[dict[str, Any]], T]) -> T:
    envelope, blocks = fast.lift(body)
    unplaced = blocks[::-1]

    def constant(token: str) -> object:
        return unplaced.pop() if token == "NaN" and unplaced else _DECODER.decode(token)

    try:
        document = _parse_generally(envelope, json.JSONDecoder(parse_constant=constant))
    except InvalidInput:
        raise NeedsSlowPath from None
    if unplaced:
        raise NeedsSlowPath
    try:
        result = interpret(document)
    except InvalidInput:
        _check_nesting(body)  # The general reader would say first if an unread block is too deep.
        raise
    if not all(block.was_read for block in blocks):
        raise NeedsSlowPath  # An unread block may be malformed, or be meant for the model.
    return result


def parse_object(body: bytes) -> dict[str, Any]:
    return _parse_if_plain(body) or _parse_generally(body)


def _parse_if_plain(body: bytes) -> dict[str, Any] | None:
    """simdjson is faster, and either agrees or refuses: NaN, say, or an integer past 64 bits."""
    # It miscounts lists of millions, and the general reader must measure deep nesting.
    if not fast.AVAILABLE or len(body) >= _LARGE_BODY or _openers(body) > MAX_NESTING:
        return None
    try:
        document = fast.parser_for(len(body)).parse(body, True)
    except (ValueError, RuntimeError):
        return None
    return document if type(document) is dict else None


def _openers(body: bytes) -> int:
    return len(body) - len(body.replace(b"[", b"").replace(b"{", b""))  # Faster than count.


def _parse_generally(body: bytes, decoder: json.JSONDecoder = _DECODER) -> dict[str, Any]:
    """The general parser: `json.loads`, within the nesting limit and with teaching errors."""
    if body.startswith(b"--"):
        raise InvalidInput(
            "the body is a multipart form, which is not read; with curl, use --data-binary @FILE "
            "in place of -F"
        )
    try:
        text = body.decode(json.detect_encoding(body))
        if len(text) > MAX_NESTING and text.count("[") + text.count("{") > MAX_NESTING:
            _check_nesting(text.encode())
        document = decoder.decode(text)
    except UnicodeDecodeError as error:
        raise InvalidInput(
            f"the body is not UTF-8 text (at byte {error.start}); send binary values as "
            '{"b64": "..."}, or as v2 binary data with an Inference-Header-Content-Length header'
        ) from None
    except json.JSONDecodeError as error:
        raise InvalidInput(_syntax_error(error)) from None
    except ValueError:
        raise InvalidInput("the body has an integer with thousands of digits") from None
    if type(document) is not dict:
        raise InvalidInput(f"the body must be a JSON object, got {describe(document)}")
    return document


def _check_nesting(text: bytes) -> None:
    """Runs before parsing, because the parser recurses on the C stack."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    steps = np.frombuffer(unescaped.translate(_DEPTH_STEPS, _ALL_BUT_NESTING), np.int8)
    in_string = np.logical_xor.accumulate(steps == 0)
    # Eight bits do: the depth passes the limit before it can wrap.
    if np.cumsum(steps[~in_string], dtype=np.int8).max(initial=0) > MAX_NESTING:
        raise InvalidInput(f"the JSON is nested deeper than the limit of {MAX_NESTING} levels")


def _syntax_error(error: json.JSONDecodeError) -> str:
    if not error.doc.strip():
        return "the body is empty; expected a JSON object"
    rest = error.doc[error.pos : error.pos + 20]
    message = (
        f"the body is not valid JSON: {error.msg.removesuffix(' at')} at line {error.lineno}, "
        f"column {error.colno}, {f'near {quote(rest)}' if rest else 'where it ends'}"
    )
    if rest.startswith(("'", "\u2018", "\u201c")):
        return f'{message}; JSON takes straight double quotes (")'
    if rest.lower().lstrip("-").startswith(("nan", "inf", "true", "false", "none")):
        return f"{message}; the spellings are NaN, Infinity, -Infinity, true, false and null"
    if rest.startswith("\0") or (error.msg == "Extra data" and not rest.strip().isprintable()):
        return f"{message}; binary data needs an Inference-Header-Content-Length header"
    return message


def is_list(value: object) -> bool:
    return type(value) is list or type(value) is ListBlock


def describe(value: object) -> str:
    """Name a JSON value in a few words, for the "got ..." of a message."""
    if isinstance(value, ListBlock):
        raise NeedsSlowPath
    if isinstance(value, list):
        return f"a list of {counted(len(value), 'item')}"
    if isinstance(value, dict):
        return f"an object with {listing(value)}" if value else "an empty object"
    if isinstance(value, str):
        return f"the string {quote(value)}"
    return shorten(json.dumps(value, default=str), 40)
