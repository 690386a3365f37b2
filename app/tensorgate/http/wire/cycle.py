"""One request and its reply on an HTTP/1.1 connection, as ASGI's `receive` and `send`."""

import asyncio
from http import HTTPStatus
from typing import Protocol, TypeAlias
from urllib.parse import unquote

import httptools
from starlette.types import Message, Scope

from tensorgate.http.inference.body import SHORT_BODY, BodyParts
from tensorgate.http.inference.response import Headers, Parts
from tensorgate.http.wire.shared import SharedState

RequestLine: TypeAlias = tuple[bytes, bytes, str]
"""The method, the target and the version of HTTP."""

MAX_UNREAD = 1 << 20
_MAX_COPY = 32 << 10
_MAX_SINGLE_WRITE = 1 << 20
_REPLY_PREFIX = b"HTTP/1.1 "
_STATUS_LINES = {
    status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus
}


class CycleConnection(Protocol):
    """What a cycle uses of its connection."""

    loop: asyncio.AbstractEventLoop
    transport: asyncio.Transport
    scope: Scope
    shared: SharedState
    can_write: asyncio.Event

    def pause_reading(self) -> None: ...

    def resume_reading(self) -> None: ...

    def wake(self) -> None: ...

    def finish_request(self) -> None: ...


class FastHandler(Protocol):
    """What a cycle and its connection use of a request on the fast path."""

    def hold_body(self) -> None: ...

    def submit(self, data: bytes) -> None: ...

    def hand_over(self) -> None: ...


class Cycle:
    """One request and its reply. Either the fast path or the ASGI app answers it."""

    scope: Scope
    has_begun = False
    """The app has given the reply's status."""
    is_over = False
    """The reply is complete, or is no longer wanted."""
    was_fast = False
    parts: BodyParts | None = None
    """If set, the body goes here, and the messages of `receive` only tell that more has come."""
    unparsed_left = 0
    """Once a body is read past the parser, which would copy it: how much is still to come."""
    _expects_continue = _is_read = _is_chunked = False
    _head = b""
    _prefix_sent = 0
    _waiter: asyncio.Future[None] | None = None

    def __init__(
        self,
        connection: CycleConnection,
        request_line: RequestLine,
        headers: Headers,
        keep_alive: bool,
    ) -> None:
        self.headers = headers
        self.keep_alive = keep_alive
        self.has_more_body = True
        self.fast: FastHandler | None = None
        """While it is set, the fast path has the request, and the app has not."""
        self._connection = connection
        self._request_line = request_line
        self._chunks: list[bytes] = []
        self._unread = 0

    @property
    def connection_scope(self) -> Scope:
        """The part of the ASGI scope that the connection's requests share, such as "client"."""
        return self._connection.scope

    def prepare_for_app(self) -> bool:
        """Make the scope. False if the request's target is not a URL."""
        method, target, version = self._request_line
        try:
            url = httptools.parse_url(target)
            raw_path = url.path or b"/"
            path = raw_path.decode("ascii")
        except (httptools.HttpParserInvalidURLError, UnicodeDecodeError):
            return False
        self.scope = {
            **self._connection.scope,
            "http_version": version,
            "method": method.decode(),
            "path": unquote(path) if "%" in path else path,
            "raw_path": raw_path,
            "query_string": url.query or b"",
            "headers": self.headers,
        }
        headers = dict(self.headers)
        if version == "1.1":
            self._expects_continue = headers.get(b"expect", b"").lower() == b"100-continue"
        elif version != "1.0" or b"transfer-encoding" in headers:  # RFC 9112, section 6.1
            self.keep_alive = False
        return True

    def leave_fast_path(self, progress: Scope, is_body_used: bool) -> None:
        self.fast = None
        if is_body_used:  # The app then gets it empty, in one message.
            self._drop_body()
        self.prepare_for_app()
        self.scope.update(progress)
        self.was_fast = True
        self._connection.wake()

    def reply_at_once(self, headers: bytes, body: Parts, size: int) -> bool:
        """Send the fast path's whole reply, of status 200.

        False if the body is over 1 MiB, or the socket is full or closing.
        """
        connection = self._connection
        fits = size <= _MAX_SINGLE_WRITE and connection.can_write.is_set()
        if not fits or connection.transport.is_closing():
            return False
        if not self.keep_alive:
            headers += b"\r\nconnection: close"
        head = b"HTTP/1.1 200 OK\r\n%b%b\r\n\r\n" % (connection.shared.reply_headers, headers)
        self._write([head, *body], size)
        self.fast = None
        connection.finish_request()
        return True

    def send_a_byte_early(self) -> None:
        """Send one more of the bytes that every reply starts with, if any is left."""
        if self.fast:
            self.fast.hand_over()
        if not self.has_begun and self._prefix_sent < len(_REPLY_PREFIX):
            self._connection.transport.write(_REPLY_PREFIX[self._prefix_sent :][:1])
            self._prefix_sent += 1

    def abandon(self) -> None:
        """Tell the app that the caller has left."""
        if self.fast:
            self.fast.hand_over()
        self._end()

    def _end(self) -> None:
        self.is_over = True
        self._drop_body()
        self._wake()

    def _drop_body(self) -> None:
        self._chunks, self._unread, self.parts = [], 0, None

    def collect_body(self, parts: BodyParts) -> BodyParts:
        """Put the body in `parts` as it comes. Returns them, or those that it goes to already."""
        if self.parts is None and not self.is_over:
            for chunk in self._chunks:
                parts.add(chunk)
            self.parts, self._chunks = parts, []
        return self.parts or parts

    def next_buffer(self) -> memoryview:
        """Where the connection's next read goes, while the body is arriving."""
        if self.parts and (room := self.parts.room()):
            self.unparsed_left = len(room)
            return room[:MAX_UNREAD]
        return self._connection.shared.read_buffer[: self.unparsed_left or None]

    def add_unparsed(self, size: int) -> bool:
        """So much was read into `next_buffer`. Returns whether that was the last of the body."""
        self.unparsed_left -= size
        if self.parts:
            self.parts.size += size
            self._note_arrival(size)
        return not self.unparsed_left

    def add_body(self, chunk: bytes) -> None:
        if self.is_over:  # The rest of a body that was refused is dropped.
            return
        if self.parts:
            self.parts.add(chunk)
        else:
            self._chunks.append(chunk)
        self._note_arrival(len(chunk))

    def _note_arrival(self, size: int) -> None:
        self._unread += size
        if not self.fast:
            if self._unread > MAX_UNREAD:
                self._connection.pause_reading()
            self._wake()
        elif self._unread > SHORT_BODY:
            self.fast.hold_body()

    def end_body(self) -> None:
        self.has_more_body = False
        if self.fast:
            # Later in this turn of the loop: the caches stay warm if all parsing comes first.
            self._connection.loop.call_soon(self.fast.submit, b"".join(self._chunks))
        else:
            self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def receive(self) -> Message:
        # After the body, the only message left is the disconnect.
        while (self.has_more_body or self._is_read) and not (self._unread or self.is_over):
            if self._expects_continue and self.has_more_body and not self.has_begun:
                self._expects_continue = False
                self._connection.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._connection.resume_reading()
            self._waiter = self._connection.loop.create_future()
            await self._waiter
        if self.is_over:
            return {"type": "http.disconnect"}
        if self._chunks and len(self._chunks[0]) > _MAX_COPY:
            body = self._chunks.pop(0)
        else:
            body, self._chunks = b"".join(self._chunks), []
        self._unread = self._unread - len(body) if self._chunks else 0
        self._is_read = not (self.has_more_body or self._chunks)
        return {"type": "http.request", "body": body, "more_body": not self._is_read}

    async def send(self, message: Message) -> None:
        connection = self._connection
        self.parts = None  # A refused body has left the budget, so it must not wait for a reader.
        if not connection.can_write.is_set():
            await connection.can_write.wait()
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
        self._write([self._head, body], len(body))
        self._head = b""
        if is_last:
            self._end()

    def _write(self, pieces: Parts, body_size: int) -> None:
        if body_size > _MAX_COPY:
            self._connection.transport.writelines(pieces)
        else:
            self._connection.transport.write(b"".join(pieces))

    def _begin(self, message: Message) -> None:
        status, is_1_1 = message["status"], self.scope["http_version"] == "1.1"
        lines = []
        has_length = status in (204, 304)
        for name, value in message.get("headers", ()):
            if name == b"connection":
                self.keep_alive = self.keep_alive and value != b"close"
            else:
                has_length = has_length or name == b"content-length"
                lines.append(b"%b: %b\r\n" % (name, value))
        if not has_length and is_1_1:
            self._is_chunked = True
            lines.append(b"transfer-encoding: chunked\r\n")
        elif not has_length:  # HTTP/1.0 has no chunks, so closing marks the end.
            self.keep_alive = False
        # A client that was never told to continue may or may not send its body.
        if self._expects_continue and self.has_more_body:
            self.keep_alive = False
        if not self.keep_alive:
            lines.append(b"connection: close\r\n")
        elif not is_1_1:
            lines.append(b"connection: keep-alive\r\n")
        headers = b"".join(lines)
        if headers.count(b"\n") != len(lines):
            raise ValueError("a reply's header has a line break")
        head = reply_head(status, self._connection.shared.reply_headers + headers)
        self._head, self.has_begun = self.unsent_part(head), True

    def unsent_part(self, reply: bytes) -> bytes:
        return reply[self._prefix_sent :]


def reply_head(status: int, headers: bytes) -> bytes:
    return b"%b%b\r\n" % (_STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status, headers)
