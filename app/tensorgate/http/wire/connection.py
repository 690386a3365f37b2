"""One HTTP/1.1 connection, parsed by httptools. uvicorn accepts it and tells it when to shut down.

This stands in for uvicorn's own, which spends a task, a timer and two writes on each request, and
lets a client connect and say nothing, send headers without end, or never read its reply.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Mapping
from typing import Any, ClassVar, cast

import httptools
from starlette.types import Scope
from uvicorn import Config
from uvicorn.server import ServerState

from tensorgate.http.errors import error_response
from tensorgate.http.wire.cycle import Cycle
from tensorgate.http.wire.fast_path import FastPath

log = logging.getLogger("tensorgate")

_LONGEST_HEAD = 64 << 10
_LOOKS = 4  # in the shorter of the two times that a client is given
_REFUSAL = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\ncontent-length: %d\r\n"
    b"connection: close\r\n\r\n%b"
)
_GONE = ("", 0)  # The address of a socket that was reset before we could ask.
_ASGI = {"version": "3.0", "spec_version": "2.3"}


class Connection(asyncio.Protocol):
    patience_s: ClassVar[float]
    """How long a client may stall in the middle of a request or a reply."""

    fast_paths: ClassVar[Mapping[int, FastPath]]
    """the fast path of each port that has one."""

    def __init__(self, config: Config, server_state: ServerState, **_: object) -> None:
        self.server = server_state
        self.loop = asyncio.get_running_loop()
        self.has_room = asyncio.Event()
        self.has_room.set()
        self._app = config.loaded_app
        self._keep_alive_s = config.timeout_keep_alive
        self._parser: Any = self._new_parser()
        self._url = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._head_size = 0  # Trailers count too.
        self._arriving: Cycle | None = None
        self._unanswered: deque[Cycle] = deque()  # Several only if the client pipelines.
        self._arrival: asyncio.Future[None] | None = None
        self._is_reading = True
        self._is_idle = False
        self._last_unsent = 0
        self._stalled_s = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.scope: Scope = {
            "type": "http",
            "asgi": _ASGI,
            "scheme": "https" if transport.get_extra_info("sslcontext") else "http",
            "server": (transport.get_extra_info("sockname") or _GONE)[:2],
            "client": (transport.get_extra_info("peername") or _GONE)[:2],
            "root_path": "",
        }
        self._fast_path = self.fast_paths.get(self.scope["server"][1])
        self.server.connections.add(self)  # type: ignore[arg-type]
        task = self.loop.create_task(self._answer_in_turn())
        self.server.tasks.add(task)
        task.add_done_callback(self.server.tasks.discard)
        self._look(0)

    def connection_lost(self, exc: Exception | None) -> None:
        self.server.connections.discard(self)
        self._next_look.cancel()
        self._parser = self._arriving = None
        for cycle in self._unanswered:
            if cycle.fast:
                cycle.fast.hand_over()
            cycle.is_over = True
            cycle.wake()
        self.has_room.set()
        self.wake()

    def shutdown(self) -> None:
        """Close now, or after the reply that is under way."""
        if self._unanswered:
            cycle = self._unanswered[0]
            cycle.keep_alive = False
            if cycle.fast:  # The fast path can neither close a connection nor be interrupted.
                cycle.fast.hand_over()
        else:
            self.transport.close()

    def pause_writing(self) -> None:
        self.has_room.clear()

    def resume_writing(self) -> None:
        # A reply sent in slices can have the same amount unsent at every look, and yet be moving.
        self._stalled_s = 0
        self.has_room.set()

    def stop_reading(self) -> None:
        if self._is_reading and not self.transport.is_closing():
            self._is_reading = False
            self.transport.pause_reading()

    def read_on(self) -> None:
        """Also after a whole body, to notice a hang-up; but not past a pipelined request."""
        if not self._is_reading and len(self._unanswered) <= 1 and not self.transport.is_closing():
            self._is_reading = True
            self.transport.resume_reading()

    def data_received(self, data: bytes) -> None:
        self._head_size += len(data)
        if self._is_idle:
            self._is_idle, self._stalled_s = False, 0
        unread: bytes | memoryview = data
        try:
            while unread:
                try:
                    self._parser.feed_data(unread)
                    break
                except httptools.HttpParserUpgrade as offer:
                    unread = memoryview(unread)[offer.args[0] :]
                    self._decline_upgrade()
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):  # The latter is CONNECT.
            self._refuse("the request is not valid HTTP/1.1")
        if self._head_size > _LONGEST_HEAD:
            self._refuse(f"the request's headers are past {_LONGEST_HEAD} bytes")

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        parser = self._parser
        if parser.should_upgrade():
            return
        method, version = parser.get_method(), parser.get_http_version()
        keep_alive = version == "1.1" and parser.should_keep_alive()
        cycle = Cycle(self, self._url, self._headers, keep_alive)
        if self._unanswered:
            self.stop_reading()
        elif self._fast_path and keep_alive and method == b"POST":
            cycle.fast = self._fast_path.admit(cycle, self._url)
        if not cycle.fast:
            cycle.prepare_for_app(method.decode(), version)
            self.wake()
        self._arriving, self._headers, self._head_size = cycle, [], 0
        self._unanswered.append(cycle)

    def on_body(self, body: bytes) -> None:
        self._head_size = 0
        if self._arriving:
            self._arriving.add_body(body)

    def on_message_complete(self) -> None:
        if cycle := self._arriving:
            self._arriving, self._url, self._headers = None, b"", []
            self._is_idle = not self._unanswered
            cycle.end_body()

    def _new_parser(self) -> httptools.HttpRequestParser:
        parser = httptools.HttpRequestParser(self)
        # Or what follows a request with "connection: close" would cost that request its reply.
        parser.set_dangerous_leniencies(lenient_data_after_close=True)
        return parser

    def _decline_upgrade(self) -> None:
        """Some clients offer h2c unasked. The parser stops at that, so start it again without."""
        version = self._parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self._parser.get_method(), self._url, version)]
        lines += [b"%b: %b" % header for header in self._headers if header[0] != b"upgrade"]
        self._parser, self._url, self._headers = self._new_parser(), b"", []
        self._parser.feed_data(b"\r\n".join([*lines, b"", b""]))

    def wake(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    async def _answer_in_turn(self) -> None:
        while True:
            cycle = self._unanswered[0] if self._unanswered else None
            # What the fast path began must be ended: its job withdrawn, and the request counted.
            if self.transport.is_closing() and not (cycle and (cycle.fast or cycle.was_fast)):
                return
            if cycle is None or cycle.fast:
                del cycle  # It holds its body.
                self._arrival = self.loop.create_future()
                await self._arrival
                continue
            try:
                await self._app(cycle.scope, cycle.receive, cycle.send)
            except Exception:
                log.exception("a request failed")
            if not (cycle.is_over and cycle.keep_alive):
                self.transport.close()
            self.move_on()

    def move_on(self) -> None:
        """The oldest request has its reply."""
        self._unanswered.popleft()
        self._stalled_s = 0
        if self._unanswered:
            self.wake()
        else:
            self._is_idle = not (self._arriving or self._url)
            if not self._is_reading:
                self.read_on()

    def _refuse(self, message: str) -> None:
        if not self.transport.is_closing():
            if not (self._unanswered and self._unanswered[0].has_begun):
                body = error_response(400, message).body
                self.transport.write(_REFUSAL % (len(body), body))
            self.transport.close()

    def _look(self, elapsed_s: float) -> None:
        """Close the connection if it has waited on the client, and seen nothing move, for long."""
        unsent = self.transport.get_write_buffer_size()
        if unsent != self._last_unsent or (self._unanswered and not unsent):
            self._last_unsent, self._stalled_s = unsent, 0
        else:
            self._stalled_s += elapsed_s
        allowed_s = self._keep_alive_s if self._is_idle and not unsent else self.patience_s
        if self._stalled_s > allowed_s:
            self.transport.abort()
        every_s = min(self.patience_s, self._keep_alive_s) / _LOOKS
        self._next_look = self.loop.call_later(every_s, self._look, every_s)
