"""uvicorn's HTTP connection, with the limits that it lacks.

As it comes, a client may connect and say nothing, send headers without end, go on sending a body
that was refused, or never read its reply; and a request that offers HTTP/2 loses its body. This
leans on uvicorn's internals; tests pin each difference.
"""

import asyncio
from typing import ClassVar

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_LONGEST_HEAD = 64 << 10
_LOOKS = 4  # in each `patience_s`


class Connection(HttpToolsProtocol):
    patience_s: ClassVar[float]

    _head_size = 0  # Trailers count too: uvicorn keeps them as it keeps headers.
    _last_unsent = 0
    _looks_without_progress = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._look()

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        cycle = self.cycle
        self._head_size += len(data)
        self._unset_keepalive_if_required()
        unread: bytes | memoryview = data
        try:
            while unread:
                try:
                    self.parser.feed_data(unread)
                    break
                except httptools.HttpParserUpgrade as offer:
                    unread = memoryview(unread)[offer.args[0] :]
                    self._decline_upgrade()
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):  # The latter is CONNECT.
            self.send_400_response("The request is not valid HTTP/1.1.")
        if self.cycle is not cycle:
            self._head_size = self._looks_without_progress = 0
        elif self._head_size > _LONGEST_HEAD and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are past {_LONGEST_HEAD} bytes.")

    def _should_upgrade(self) -> bool:
        return True  # So that uvicorn starts no request from a head that offers an upgrade.

    def _decline_upgrade(self) -> None:
        """Some clients offer h2c unasked. The parser stops at that, so start it again without."""
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn's has.
        self.parser.feed_data(b"\r\n".join([*lines, b"", b""]))

    def on_body(self, body: bytes) -> None:
        self._head_size = 0
        super().on_body(body)

    def resume_writing(self) -> None:
        # A reply sent in slices can have the same amount unsent at every look, and yet be moving.
        self._looks_without_progress = 0
        super().resume_writing()

    def _look(self) -> None:
        """Close the connection if it has waited on the client, and seen nothing move, for long."""
        unsent = self.transport.get_write_buffer_size()
        is_being_served = self.cycle is not None and not self.cycle.response_complete
        is_idle = self.timeout_keep_alive_task is not None
        if unsent != self._last_unsent or (not unsent and (is_being_served or is_idle)):
            self._last_unsent, self._looks_without_progress = unsent, 0
        else:
            self._looks_without_progress += 1
        if self._looks_without_progress > _LOOKS:
            self.transport.abort()
        self._next_look = self.loop.call_later(self.patience_s / _LOOKS, self._look)
