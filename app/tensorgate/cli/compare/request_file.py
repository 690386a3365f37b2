"""Reads the requests to replay: one JSON object a line, recorded, logged or written by hand."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click

from tensorgate.cli.compare.predictions import is_prediction, replayed
from tensorgate.errors import ConfigError, Fault
from tensorgate.tensors.json import b64
from tensorgate.util.text import counted, shorten, unknown

_KEYS = ("path", "body", "body_b64", "headers", "method")
_FORM = '{"path": "/v1/models/NAME:predict", "body": {...}}'
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t -~\x80-\xff]*")
_LOG_LINE_START, _LOG_LINE_ENDS = b'{"time"', (b"\n", b"]}")
_SET_WHEN_SENDING = ("content-length", "transfer-encoding", "host")


@dataclass(frozen=True, slots=True)
class SavedRequest:
    """One request from a file of them."""

    line: int
    method: str
    path: str
    headers: dict[str, str]
    body: bytes | None
    file: str = ""
    """The file's name, if it is one of a folder's."""

    is_logged: bool = False
    """Whether it was made from a line of the prediction log."""

    @property
    def sent_headers(self) -> dict[str, str]:
        """With a routing key, two servers that split traffic alike choose the same version."""
        return {"x-routing-key": str(self.line), **self.headers}

    @property
    def where(self) -> str:
        return f"line {self.line}" + (self.file and f" of {self.file}")


def read_requests(path: Path) -> list[SavedRequest]:
    """All of a file's or a folder's, so that a mistake at the end is known before any is sent."""
    found: list[SavedRequest | None] = []
    if not path.is_dir():
        found += _read_file(path)
    else:
        for file in sorted(path.glob("*.jsonl")):
            try:
                found += [x and replace(x, file=file.name) for x in _read_file(file)]
            except ConfigError:
                if file.exists():  # Otherwise a server has just deleted it, to make room.
                    raise
    requests = list(filter(None, found))
    if skipped := len(found) - len(requests):
        click.echo(f"Skipping {counted(skipped, 'logged request')} with no inputs", err=True)
    if not requests:
        raise ConfigError(f"{path} has no requests; write one a line, as in {_FORM}")
    return requests


def _read_file(file: Path) -> Iterator[SavedRequest | None]:
    """None stands for a logged request that cannot be sent again."""
    try:
        with file.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if line.startswith(_LOG_LINE_START) and not line.endswith(_LOG_LINE_ENDS):
                    return  # A server is writing it.
                if (text := line.decode("utf-8-sig")).strip():
                    yield _request(number, json.loads(text.rstrip()))
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{file}:{number}: not UTF-8; save it as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{file}:{number}: not JSON ({error.msg}, at column {error.colno}); each "
            f"request takes one line, as in {_FORM}"
        ) from None
    except (ValueError, RecursionError, Fault) as error:
        raise ConfigError(f"{file}:{number}: {error}") from None


def _request(number: int, entry: Any) -> SavedRequest | None:
    if is_prediction(entry):
        message = replayed(entry)
        return SavedRequest(number, "POST", *message, is_logged=True) if message else None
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
