"""One HTTP/1.1 connection. The event loop owns it.

This replaces uvicorn's own, which spends a task, a timer and two writes on each request, and
lets a client connect and say nothing, send headers without end, or never read its reply.
"""

import asyncio
import contextlib
import logging
import socket
from collections import deque
from time import monotonic
from typing import cast

from starlette.types import ASGIApp, Scope

from tensorgate.http.errors import error_response
from tensorgate.http.inference.body import COLLECT_BODY
from tensorgate.http.inference.response import TAKES_VIEWS, Headers
from tensorgate.http.wire.cycle import MAX_UNREAD, Cycle, RequestLine, reply_head
from tensorgate.http.wire.fast_path import FastPath
from tensorgate.http.wire.parser import NOT_HTTP, OUR_FAILURE, Refusal, RequestParser
from tensorgate.http.wire.shared import SharedState

log = logging.getLogger("tensorgate")

_MAX_PIPELINED = 1024
_CHECKS_PER_TIMEOUT = 4
_RESET_CHECK_S = 0.05
_TLS_LINGER_S = 2.0
_SHUTDOWN_LINGER_S = 0.5
_REFUSAL_HEADERS = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n"
_NO_ADDRESS = ("", 0)  # The socket was reset before we could ask.
_ASGI = {"version": "3.0", "spec_version": "2.3"}


class Connection(asyncio.Protocol):
    """An accepted socket, from its TLS handshake to its close. Replies go out in request order."""

    transport: asyncio.Transport
    scope: Scope

    def __init__(
        self, accepted: socket.socket, shared: SharedState, app: ASGIApp, fast_path: FastPath | None
    ) -> None:
        self.shared = shared
        self.loop = asyncio.get_running_loop()
        self.can_write = asyncio.Event()
        self.can_write.set()
        self._socket = accepted
        self._app = app
        self._fast_path = fast_path
        self._parser = RequestParser(self._begin_request)
        self._pipelined_size = 0
        self._unanswered: deque[Cycle] = deque()  # Several only if the client pipelines.
        self._refusal: Refusal | None = None  # Sent after the replies that are due.
        self._waiter: asyncio.Future[None] | None = None
        self._is_open = self._is_idle = self._is_stopping = self._has_eof = False
        self._is_reading = True
        self._last_reply_at = monotonic()
        self._last_unsent = 0
        self._stalled_s = 0.0

    async def run(self) -> None:
        """Return when the connection has closed, and the app has ended its request."""
        tls = self.shared.tls
        try:
            await self.loop.connect_accepted_socket(
                lambda: self,
                self._socket,
                ssl=tls,
                ssl_handshake_timeout=self.shared.client_timeout_s if tls else None,
            )
        except OSError:  # Such as a failed TLS handshake.
            self._parser.stop()
            return
        while self._is_open or self._unanswered:
            if self._unanswered and not self._unanswered[0].fast:
                await self._answer(self._unanswered[0])
                if self._unanswered:  # A long pipeline must not keep the loop to itself.
                    await asyncio.sleep(0)
            else:
                self._waiter = self.loop.create_future()
                await self._waiter
        # uvloop's TLS never drops our `get_buffer`, and that cycle would hold its buffers.
        vars(self).pop("transport", None)

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    # What the server asks of a connection.

    def idle_since(self) -> float | None:
        """None while a request awaits its reply, or a reply its reader."""
        if self._unanswered or (self._is_open and self.transport.get_write_buffer_size()):
            return None
        return self._last_reply_at

    def close(self) -> None:
        """Close once what has been written is sent."""
        self._parser.stop()
        if self._is_open:
            is_flushed = not self.transport.get_write_buffer_size()
            self.transport.close()
            if not (self.shared.tls and is_flushed):
                return
        # TLS would wait for the client's handshake or close_notify. The end of input stops that.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def shutdown(self) -> None:
        """Close now, or after the reply that is under way."""
        self._is_stopping = True
        if self._unanswered:
            cycle = self._unanswered[0]
            cycle.keep_alive = False
            if cycle.fast:  # The fast path cannot be interrupted.
                cycle.fast.hand_over()
        elif self._parser.arriving or not self._parser.is_running:
            # A refused body may still be coming.
            self._parser.stop()
            self.loop.call_later(_SHUTDOWN_LINGER_S, self.close)
        else:
            self.close()

    # The transport's callbacks, and flow control.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.scope = {
            "type": "http",
            "asgi": _ASGI,
            "scheme": "https" if self.shared.tls else "http",
            "server": (transport.get_extra_info("sockname") or _NO_ADDRESS)[:2],
            "client": (transport.get_extra_info("peername") or _NO_ADDRESS)[:2],
            "root_path": "",
            TAKES_VIEWS: True,
        }
        self._is_open = True
        self._check_timeout(0)
        if not self._parser.is_running:
            self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._is_open:
            self._next_check.cancel()
        self._is_open = False
        self._parser.stop()
        self._parser.arriving = None
        if self._unanswered:  # The oldest may have a job to withdraw, and must be counted.
            self._unanswered[0].abandon()
        self.can_write.set()
        self.wake()

    def eof_received(self) -> bool:
        """Return whether to stay open. asyncio's TLS cannot."""
        self._has_eof = True
        if self.shared.tls or not self._unanswered:
            return False
        if self._parser.is_running and self._unanswered[0].has_more_body:  # The upload was cut off.
            return False
        self._stop_parsing(self._refusal)
        self.loop.call_later(_RESET_CHECK_S, self._check_for_reset)
        return True

    def _check_for_reset(self) -> None:
        """A hang-up looks like a half-close until we send: a closed socket answers with a reset."""
        if self._unanswered and not self.transport.is_closing():
            self._unanswered[0].send_a_byte_early()
            if self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                self.transport.abort()
            self.loop.call_later(_RESET_CHECK_S, self._check_for_reset)

    def pause_writing(self) -> None:
        self.can_write.clear()

    def resume_writing(self) -> None:
        # A reply sent in slices can have the same amount unsent at every check, and yet be moving.
        self._stalled_s = 0
        self.can_write.set()

    def pause_reading(self) -> None:
        if self._is_reading and not self.transport.is_closing():
            self._is_reading = False
            self.transport.pause_reading()

    def resume_reading(self) -> None:
        """Also called after a whole body, to notice a hang-up."""
        if not (self._is_reading or self._is_pipeline_full() or self.transport.is_closing()):
            self._is_reading = True
            self.transport.resume_reading()

    def _is_pipeline_full(self) -> bool:
        return self._pipelined_size > MAX_UNREAD or len(self._unanswered) > _MAX_PIPELINED

    def next_buffer(self) -> memoryview:
        arriving = self._parser.arriving
        return arriving.next_buffer() if arriving else self.shared.read_buffer

    def data_received(self, data: bytes) -> None:
        self.take(data, len(data))
        if (arriving := self._parser.arriving) and arriving.parts:
            self.transport.set_protocol(_BufferedReads(self))

    def take(self, data: bytes | memoryview, size: int) -> None:
        """`data` is unused if these bytes were read straight into a body's parts."""
        parser, arriving = self._parser, self._parser.arriving
        if self._is_idle:
            self._is_idle, self._stalled_s = False, 0
        if arriving and arriving.unparsed_left:
            if arriving.add_unparsed(size):
                parser.skip_body()
        elif refusal := parser.feed(data):
            self._stop_parsing(refusal)
        if not parser.is_running:
            return
        if len(self._unanswered) > 1:
            self._pipelined_size += size
            if self._is_pipeline_full():
                self.pause_reading()
        elif arriving and not self._unanswered:  # A refused body may have ended.
            self._is_idle = not parser.url

    def _begin_request(self, line: RequestLine, headers: Headers, keep_alive: bool) -> Cycle:
        method, url, version = line
        keep_alive = keep_alive and self.shared.has_room
        cycle = Cycle(self, line, headers, keep_alive)
        if not self._unanswered:
            # Only the app's replies can say "connection: keep-alive", which HTTP/1.0 needs.
            if self._fast_path and method == b"POST" and (version == "1.1" or not keep_alive):
                cycle.fast = self._fast_path.admit(cycle, url)
            if not cycle.fast:
                self.wake()
        self._unanswered.append(cycle)
        return cycle

    # Answering and closing.

    async def _answer(self, cycle: Cycle) -> None:
        refusal = None
        if cycle.was_fast or (not cycle.is_over and cycle.prepare_for_app()):
            scope = {**cycle.scope, COLLECT_BODY: cycle.collect_body}
            try:
                await self._app(scope, cycle.receive, cycle.send)
            except Exception:
                log.exception("a request failed")
                refusal = OUR_FAILURE
        elif not cycle.is_over:
            refusal = NOT_HTTP
        if not cycle.has_begun:
            self._end(cycle.unsent_part(self._render(refusal or self._refusal or OUR_FAILURE)))
        elif cycle.is_over and self._is_open:
            self.finish_request()
        else:
            self._end(b"")

    def finish_request(self) -> None:
        """The oldest request has its whole reply."""
        if not self._unanswered[0].keep_alive:
            self._end(b"")
            return
        self._unanswered.popleft()
        self._last_reply_at, self._stalled_s = monotonic(), 0
        if len(self._unanswered) <= 1:
            self._pipelined_size = 0
        if self._unanswered:
            self.wake()
        elif not self._parser.is_running:
            self._end(self._render(self._refusal))
        else:
            self._is_idle = not self._parser.url
            if not self._is_reading:
                self.resume_reading()

    def _stop_parsing(self, refusal: Refusal | None) -> None:
        """Take no more requests. The complete ones get their replies, and then comes `refusal`."""
        self._parser.stop()
        self._refusal = refusal
        if (broken := self._parser.arriving) and broken.has_begun:  # One reply is enough for it.
            self._refusal = None
        elif broken and broken is self._unanswered[0]:
            broken.abandon()
        elif broken:
            self._unanswered.pop()
            self._parser.arriving = None
        if not self._unanswered:
            self._end(self._render(self._refusal))

    def _render(self, refusal: Refusal | None) -> bytes:
        if refusal is None:
            return b""
        body = error_response(*refusal).body
        headers = self.shared.reply_headers + _REFUSAL_HEADERS % len(body)
        return reply_head(refusal[0], headers) + body

    def _end(self, last_reply: bytes) -> None:
        """Close in stages if the client may still be sending (RFC 9112, section 9.6).

        A socket that is closed with unread input is reset, and the client can lose the reply. So
        discard the input until the client closes, or `_check_timeout` does.
        """
        may_be_sending = (
            last_reply
            or self._parser.head_size
            or self._parser.url
            or len(self._unanswered) > 1
            or not self._is_reading
        )
        if self._unanswered:
            self._unanswered[0].abandon()
        self._unanswered.clear()
        self._parser.stop()
        self._parser.arriving = None
        self._last_reply_at, self._stalled_s, self._is_idle = monotonic(), 0, False
        self._pipelined_size = 0
        if not self._is_open or self.transport.is_closing():
            return
        self.transport.write(last_reply)
        if self._has_eof or not may_be_sending:
            self.close()
            return
        self.resume_reading()
        if self._is_stopping:
            self.loop.call_later(_SHUTDOWN_LINGER_S, self.close)
        if self.shared.tls:  # It cannot close one direction, and the client may wait for the end.
            self._close_when_silent(None)
        elif not self.transport.is_closing():
            self.transport.write_eof()

    def _close_when_silent(self, received_before: int | None) -> None:
        if self._parser.head_size == received_before:
            self.close()
        elif self._is_open:
            self.loop.call_later(_TLS_LINGER_S, self._close_when_silent, self._parser.head_size)

    def _check_timeout(self, elapsed_s: float) -> None:
        """Close the connection if it has waited too long for a client that makes no progress."""
        shared, unsent = self.shared, self.transport.get_write_buffer_size()
        if unsent != self._last_unsent or (self._unanswered and not unsent):
            self._last_unsent, self._stalled_s = unsent, 0
        else:
            self._stalled_s += elapsed_s
        allowed_s = shared.keep_alive_s if self._is_idle and not unsent else shared.client_timeout_s
        if self._stalled_s > allowed_s:
            self.transport.abort()
        every_s = min(shared.client_timeout_s, shared.keep_alive_s) / _CHECKS_PER_TIMEOUT
        self._next_check = self.loop.call_later(every_s, self._check_timeout, every_s)


class _BufferedReads(asyncio.BufferedProtocol):
    """A connection's protocol from its first long body on, which it reads with no copy.

    Not from the start, as this kind of protocol makes a small request about 4% slower.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._connection.next_buffer()

    def buffer_updated(self, nbytes: int) -> None:
        self._connection.take(self._connection.shared.read_buffer[:nbytes], nbytes)

    def eof_received(self) -> bool:
        return self._connection.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._connection.connection_lost(exc)

    def pause_writing(self) -> None:
        self._connection.pause_writing()

    def resume_writing(self) -> None:
        self._connection.resume_writing()
