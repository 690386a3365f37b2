"""From a request's bytes to its JSON document.

A list in a document may not be parsed yet: it is then a `ListBlock` or a `LongList`. Code outside
this package needs neither name. It passes values to the reader, and to the functions here.
"""

import gc
import json
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from tensorgate.errors import InvalidInput
from tensorgate.tensors.json import fast
from tensorgate.tensors.json.fast import ListBlock, NeedsSlowPath
from tensorgate.tensors.json.slices import BadSyntax, LongList, Scanner
from tensorgate.tensors.limits import MAX_NESTING, SLICE_BYTES, check_nesting
from tensorgate.util.text import counted, listing, quote, shorten

T = TypeVar("T")

_DECODER = json.JSONDecoder()
_LONGEST_PLAIN = 1 << 20
_LIKE_CSV = re.compile(rb"[^{[\n,;]{1,200}[,;]")
_FORM = (
    "the body is a multipart form, which is not read; with curl, use --data-binary @FILE "
    "in place of -F"
)


def read_document(body: bytes, interpret: Callable[[dict[str, Any]], T]) -> T:
    """Parse a JSON object and return what `interpret` makes of it.

    `interpret` may run twice, so it must have no side effects. Its result must not hold a list
    of the document unless that came from `each`.
    """
    if len(body) >= fast.SHORTEST_BLOCK:
        try:
            return fast.read(body, interpret)
        except NeedsSlowPath:
            pass
    if document := _parse_if_plain(body):
        return interpret(document)
    if len(body) <= SLICE_BYTES:
        return interpret(parse_object(body))
    # JSON has no cycles, and searching all the new lists for them costs more than parsing.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return _read_in_slices(body, interpret)
    finally:
        if was_collecting:
            gc.enable()


def _read_in_slices(body: bytes, interpret: Callable[[dict[str, Any]], T]) -> T:
    try:
        if (encoding := json.detect_encoding(body)) != "utf-8":
            body = body.decode(encoding).encode()
        scanner = Scanner(body)
        result = interpret(_as_object(scanner.document()))
        scanner.check_unread_lists()
    except UnicodeDecodeError as error:
        raise _not_text(body, error) from None
    except BadSyntax as error:
        raise _not_json(body, *error.args) from None
    return result


def _parse_if_plain(body: bytes) -> dict[str, Any] | None:
    # The general parser must measure deep nesting.
    if len(body) >= _LONGEST_PLAIN or _openers(body) > MAX_NESTING:
        return None
    try:
        document = fast.parse_plain(body)
    except ValueError:
        return None
    return document if type(document) is dict else None


def _openers(body: bytes) -> int:
    return len(body) - len(body.replace(b"[", b"").replace(b"{", b""))  # Faster than count.


def parse_object(body: bytes) -> dict[str, Any]:
    """Parse a short body whole: `json.loads`, within the nesting limit, with helpful errors."""
    try:
        text = body.decode(json.detect_encoding(body))
        check_nesting(text)
        return _as_object(_DECODER.decode(text))
    except UnicodeDecodeError as error:
        raise _not_text(body, error) from None
    except json.JSONDecodeError as error:
        raise _not_json(text.encode(), error.msg, len(text[: error.pos].encode())) from None
    except ValueError:
        raise InvalidInput("the body has an integer with thousands of digits") from None


def _as_object(document: object) -> dict[str, Any]:
    if type(document) is not dict:
        raise InvalidInput(f"the body must be a JSON object, got {describe(document)}")
    return document


def _not_text(body: bytes, error: UnicodeDecodeError) -> InvalidInput:
    if body.startswith(b"--"):
        return InvalidInput(_FORM)
    return InvalidInput(
        f"the body is not UTF-8 text (at byte {error.start}); send binary values as "
        '{"b64": "..."}, or as v2 binary data with an Inference-Header-Content-Length header'
    )


def _not_json(body: bytes, problem: str, position: int) -> InvalidInput:
    if body.startswith(b"--"):
        return InvalidInput(_FORM)
    if not body or body.isspace():
        return InvalidInput("the body is empty; expected a JSON object")
    if problem.startswith("Expecting") and not body[position:].strip():
        problem = "it is cut short, or a closing } or ] is missing,"
    line = body.count(b"\n", 0, position) + 1
    before = body[body.rfind(b"\n", 0, position) + 1 : position].decode(errors="ignore")
    rest = body[position : position + 80].decode(errors="replace")[:20]
    message = (
        f"the body is not valid JSON: {problem.removesuffix(' at')} at line {line}, "
        f"column {len(before) + 1}, {f'near {quote(rest)}' if rest else 'where it ends'}"
    )
    if _LIKE_CSV.match(body):
        message += "; :predict and infer take a table with Content-Type: text/csv"
    elif rest.startswith(("'", "\u2018", "\u201c")):
        message += '; JSON takes straight double quotes (")'
    elif rest.lower().lstrip("-").startswith(("nan", "inf", "true", "false", "none")):
        message += "; the spellings are NaN, Infinity, -Infinity, true, false and null"
    elif rest.startswith("\0") or (
        problem == "Extra data" and ("\ufffd" in rest or not rest.strip().isprintable())
    ):
        message += "; binary data needs an Inference-Header-Content-Length header"
    return InvalidInput(message)


def is_unparsed(value: object) -> bool:
    return type(value) is ListBlock or type(value) is LongList


def is_list(value: object) -> bool:
    return type(value) is list or is_unparsed(value)


def each(items: Any) -> Iterable[Any]:
    """The items of a value for which `is_list` holds."""
    if type(items) is ListBlock:
        raise NeedsSlowPath
    found: Iterable[Any] = items
    return found


def first(value: object) -> Any:
    """A list's first item. None for any other value, and perhaps for a list that is a tensor."""
    return next(iter(value), None) if isinstance(value, list | LongList) else None


def describe(value: object) -> str:
    """Name a JSON value in a few words, for the "got ..." of a message."""
    if is_unparsed(value):
        return "a long list"
    if isinstance(value, list):
        return f"a list of {counted(len(value), 'item')}"
    if isinstance(value, dict):
        return f"an object with {listing(value)}" if value else "an empty object"
    if isinstance(value, str):
        return f"the string {quote(value)}"
    return shorten(json.dumps(value, default=str), 40)
