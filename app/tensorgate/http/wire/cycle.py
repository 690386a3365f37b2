"""One request and its reply on an HTTP/1.1 connection, as ASGI's `receive` and `send`."""

import asyncio
from http import HTTPStatus
from typing import TYPE_CHECKING
from urllib.parse import unquote

import httptools
from starlette.types import Message, Scope

from tensorgate.http.inference.response import Headers

if TYPE_CHECKING:
    from tensorgate.http.wire.connection import Connection
    from tensorgate.http.wire.fast_path import FastRequest

_MOST_UNREAD = 1 << 20
_LONGEST_COPY = 64 << 10
_LONGEST_SINGLE_WRITE = 1 << 20
_STATUS_LINES = {
    status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus
}


class Cycle:
    __slots__ = (
        *(
            "_chunks",
            "_connection",
            "_head",
            "_is_chunked",
            "_is_read",
            "_waiter",
            "_unread",
            "_url",
        ),
        *("expects_continue", "has_begun", "has_more_body", "headers", "is_over", "was_fast"),
        *("keep_alive", "scope", "fast"),
    )
    scope: Scope

    def __init__(
        self, connection: "Connection", url: bytes, headers: Headers, keep_alive: bool
    ) -> None:
        self.headers = headers
        self.keep_alive = keep_alive
        self.has_more_body = True
        self.has_begun = self.is_over = False
        self.fast: FastRequest | None = None
        """While it is set, the fast path has the request, and the app has not."""
        self._connection = connection
        self._url = url
        self._chunks: list[bytes] = []
        self._unread = 0
        self._waiter: asyncio.Future[None] | None = None

    @property
    def connection_scope(self) -> Scope:
        """The part of the ASGI scope that the connection's requests share, such as "client"."""
        return self._connection.scope

    def prepare_for_app(self, method: str, http_version: str) -> None:
        url = httptools.parse_url(self._url)
        path = url.path.decode("ascii")
        self.scope = {
            **self._connection.scope,
            "http_version": http_version,
            "method": method,
            "path": unquote(path) if "%" in path else path,
            "raw_path": url.path,
            "query_string": url.query or b"",
            "headers": self.headers,
        }
        self.expects_continue = dict(self.headers).get(b"expect", b"").lower() == b"100-continue"
        self.was_fast = self._is_read = self._is_chunked = False
        self._head = b""

    def leave_fast_path(self, progress: Scope, is_body_used: bool) -> None:
        self.fast = None
        if is_body_used:  # The app then gets it empty, in one message.
            self._chunks, self._unread = [], 0
        self.prepare_for_app("POST", "1.1")
        self.scope.update(progress)
        self.was_fast = True
        self._connection.wake()

    def reply_at_once(self, headers: bytes, body: bytes) -> bool:
        """For the fast path: a whole reply of status 200. False if that is no simple matter."""
        connection = self._connection
        is_simple = len(body) <= _LONGEST_SINGLE_WRITE and connection.has_room.is_set()
        if not is_simple or connection.transport.is_closing():
            return False
        (date,) = connection.server.default_headers
        connection.transport.write(
            b"HTTP/1.1 200 OK\r\ndate: %b\r\n%b\r\n\r\n%b" % (date[1], headers, body)
        )
        self.fast = None
        connection.move_on()
        return True

    def add_body(self, chunk: bytes) -> None:
        if not self.is_over:  # The rest of a body that was refused is dropped.
            self._chunks.append(chunk)
            self._unread += len(chunk)
            if not self.fast:
                if self._unread > _MOST_UNREAD:
                    self._connection.stop_reading()
                self.wake()

    def end_body(self) -> None:
        self.has_more_body = False
        if self.fast:
            # Later in this turn of the loop: the caches stay warm if all parsing comes first.
            self._connection.loop.call_soon(self.fast.submit, b"".join(self._chunks))
        else:
            self.wake()

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def receive(self) -> Message:
        # After the body, the only news is that the exchange is over.
        while (self.has_more_body or self._is_read) and not (self._chunks or self.is_over):
            if self.expects_continue and not self.has_begun:
                self.expects_continue = False
                self._connection.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._connection.read_on()
            self._waiter = self._connection.loop.create_future()
            await self._waiter
        if self.is_over:
            return {"type": "http.disconnect"}
        if self._chunks and len(self._chunks[0]) > _LONGEST_COPY:
            body = self._chunks.pop(0)
        else:
            body, self._chunks = b"".join(self._chunks), []
        self._unread -= len(body)
        self._is_read = not (self.has_more_body or self._chunks)
        return {"type": "http.request", "body": body, "more_body": not self._is_read}

    async def send(self, message: Message) -> None:
        connection = self._connection
        if not connection.has_room.is_set():
            await connection.has_room.wait()
        if self.is_over or connection.transport.is_closing():
            return
        if not self.has_begun:
            self._begin(message)
            if not self._is_chunked:
                return  # The head leaves with the body: one system call, and one packet.
        body = message.get("body", b"")
        is_last = message["type"] == "http.response.body" and not message.get("more_body")
        if self.scope["method"] == "HEAD":
            body = b""
        elif self._is_chunked:
            body = (body and b"%x\r\n%b\r\n" % (len(body), body)) + b"0\r\n\r\n" * is_last
        if len(body) > _LONGEST_COPY:
            connection.transport.writelines([self._head, body])
        else:
            connection.transport.write(self._head + body)
        self._head = b""
        if is_last:
            self.is_over = True
            self.wake()

    def _begin(self, message: Message) -> None:
        status, headers = message["status"], message.get("headers", ())
        self.has_begun = True
        lines = [_STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status]
        has_length = False
        for name, value in (*self._connection.server.default_headers, *headers):
            if name == b"connection":
                self.keep_alive = self.keep_alive and value != b"close"
            else:
                has_length = has_length or name == b"content-length"
                lines.append(b"%b: %b\r\n" % (name, value))
        if not has_length and self.scope["http_version"] == "1.1":
            self._is_chunked = True
            lines.append(b"transfer-encoding: chunked\r\n")
        # A client that was never told to continue may or may not send its body.
        if self.expects_continue and self.has_more_body:
            self.keep_alive = False
        lines.append(b"\r\n" if self.keep_alive else b"connection: close\r\n\r\n")
        self._head = b"".join(lines)
        if self._head.count(b"\n") != len(lines) + (not self.keep_alive):
            raise ValueError("a reply's header has a line break")
