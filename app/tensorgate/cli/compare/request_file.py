"""Reads the requests to replay: one JSON object a line, recorded or written by hand."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tensorgate.errors import ConfigError
from tensorgate.tensors.json import b64
from tensorgate.util.text import read_utf8, shorten, unknown

_KEYS = ("path", "body", "body_b64", "headers", "method")
_FORM = '{"path": "/v1/models/NAME:predict", "body": {...}}'
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t -~\x80-\xff]*")
_SET_WHEN_SENDING = ("content-length", "transfer-encoding", "host")


@dataclass(frozen=True, slots=True)
class SavedRequest:
    """One request from a file of them."""

    line: int
    method: str
    path: str
    headers: dict[str, str]
    body: bytes | None


def read_requests(file: Path) -> list[SavedRequest]:
    """All of them, so that a mistake on the last line is known before any is sent."""
    requests = []
    for number, line in enumerate(read_utf8(file).split("\n"), 1):
        try:
            if line.strip():
                requests.append(_request(number, json.loads(line)))
        except json.JSONDecodeError as error:
            raise ConfigError(
                f"{file}:{number}: not JSON ({error.msg}, at column {error.colno}); each "
                f"request takes one line, as in {_FORM}"
            ) from None
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{file}:{number}: {error}") from None
    if not requests:
        raise ConfigError(f"{file} has no requests; write one a line, as in {_FORM}")
    return requests


def _request(number: int, entry: Any) -> SavedRequest:
    if not isinstance(entry, dict) or entry.keys() & {"instances", "inputs"}:
        raise ValueError(f"expected a line such as {_FORM}")
    for key in entry.keys() - _KEYS:
        raise ValueError(unknown("key", key, _KEYS, "a request"))
    path, body = entry.get("path"), _body(entry)
    if not isinstance(path, str) or not path.startswith("/"):
        raise ValueError(f'"path" must start with /, as in {_FORM}; got {shorten(repr(path))}')
    method = entry.get("method", "GET" if body is None else "POST")
    if not isinstance(method, str) or method.upper() not in ("GET", "POST"):
        raise ValueError(f'"method" must be "GET" or "POST", got {shorten(repr(method))}')
    path = quote(path, safe="%/:?=&+,;@")
    return SavedRequest(number, method.upper(), path, _headers(entry.get("headers", {})), body)


def _body(entry: dict[str, Any]) -> bytes | None:
    body, encoded = entry.get("body"), entry.get("body_b64")
    if encoded is None:
        if body is None:
            return None
        return (body if isinstance(body, str) else json.dumps(body)).encode()
    if body is not None:
        raise ValueError('give either "body" or "body_b64"')
    try:
        return b64.decode(encoded if isinstance(encoded, str) else "?")
    except ValueError:
        raise ValueError('"body_b64" must be a string of base64') from None


def _headers(given: Any) -> dict[str, str]:
    if not isinstance(given, dict):
        raise ValueError('"headers" must be an object of names and values')
    for name, value in given.items():
        is_text = type(value) in (str, int) and _HEADER_VALUE.fullmatch(str(value))
        if not (is_text and _HEADER_NAME.fullmatch(name)):
            raise ValueError(f"header {shorten(name)!r} has a name or value that HTTP forbids")
    lowered = {name.lower(): str(value) for name, value in given.items()}
    return {name: value for name, value in lowered.items() if name not in _SET_WHEN_SENDING}
