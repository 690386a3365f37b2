"""Turns one connection's bytes into requests, with httptools. The event loop owns it."""

import logging
from collections.abc import Callable
from typing import Any, TypeAlias

import httptools

from tensorgate.errors import InternalError
from tensorgate.http.inference.response import Headers
from tensorgate.http.wire.cycle import Cycle, RequestLine

log = logging.getLogger("tensorgate")

Refusal: TypeAlias = tuple[int, str]
Begin: TypeAlias = Callable[[RequestLine, Headers, bool], Cycle]
"""Takes a request's head, and whether its client wants to keep the connection."""

_MAX_HEAD = 64 << 10
_HEAD_TOO_LONG = 400, f"the request's headers are past {_MAX_HEAD} bytes"
NOT_HTTP = 400, "the request is not valid HTTP/1.1"
OUR_FAILURE = 500, str(InternalError())


class _HeadTooLong(Exception):
    """Stops httptools from inside one of its callbacks."""


class RequestParser:
    """Begins a cycle for each request's head, and gives it its body."""

    _parser: Any

    def __init__(self, begin: Begin) -> None:
        self.arriving: Cycle | None = None
        """The request whose body is not yet complete."""
        self.url = b""
        """Set from the start of a request's target to the end of its body."""
        self.head_size = 0
        """The bytes since the last head or piece of a body. It goes on counting after `stop`."""
        self.is_running = True
        self._begin: Any = begin
        self._headers: Headers = []
        self._restart()

    def stop(self) -> None:
        """Take no more requests. This also ends the reference cycles through the callbacks."""
        self.is_running = False
        self._begin = self._parser = None

    def feed(self, data: bytes | memoryview) -> Refusal | None:
        self.head_size += len(data)
        try:
            while data and self.is_running:
                try:
                    self._parser.feed_data(data)
                    return _HEAD_TOO_LONG if self.head_size > _MAX_HEAD else None
                except httptools.HttpParserUpgrade as offer:
                    data = data[offer.args[0] :]
                    self._decline_upgrade()
        except httptools.HttpParserCallbackError as error:
            if isinstance(error.__context__, _HeadTooLong):
                return _HEAD_TOO_LONG
            log.error("a request failed", exc_info=error.__context__)
            return OUR_FAILURE
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):  # The latter is CONNECT.
            return NOT_HTTP
        return None

    def skip_body(self) -> None:
        """The rest of the arriving body was read past httptools, which still waits for it."""
        if self.is_running:
            self._restart()
            self.on_message_complete()

    def _restart(self) -> None:
        self._parser = httptools.HttpRequestParser(self)
        # Or what follows a request with "connection: close" would count as an error.
        self._parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def _decline_upgrade(self) -> None:
        """Some clients offer h2c unasked. httptools stops at that, so start it again without."""
        version = self._parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self._parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % header for header in self._headers if header[0] != b"upgrade"]
        self.url, self._headers = b"", []
        self._restart()
        self._parser.feed_data(b"\r\n".join([*lines, b"", b""]))

    # The callbacks of httptools.

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        parser, url = self._parser, self.url
        if self.head_size > _MAX_HEAD:  # That count includes whatever came with the head.
            size = len(url) + sum(len(name) + len(value) + 4 for name, value in self._headers)
            if size > _MAX_HEAD:
                raise _HeadTooLong
        if not parser.should_upgrade():
            line = parser.get_method(), url, parser.get_http_version()
            self.arriving = self._begin(line, self._headers, parser.should_keep_alive())
            self._headers, self.head_size = [], 0

    def on_body(self, body: bytes) -> None:
        self.head_size = 0
        if self.arriving:
            self.arriving.add_body(body)

    def on_message_complete(self) -> None:
        if cycle := self.arriving:
            self.arriving, self.url, self._headers = None, b"", []
            cycle.end_body()
