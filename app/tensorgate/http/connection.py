"""uvicorn's HTTP connection, with the limits that it lacks.

As it comes, a client may connect and say nothing, send headers without end, go on sending a body
that was refused, or never read its reply. This leans on uvicorn's internals; tests pin each limit.
"""

import asyncio
from typing import ClassVar

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_LONGEST_HEAD = 64 << 10
_LOOKS = 4  # in each `patience_s`


class Connection(HttpToolsProtocol):
    patience_s: ClassVar[float]

    _head_size = 0
    _last_sight: object = None
    _looks_without_progress = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._look()

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        self._last_sight = None
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        cycle = self.cycle
        super().data_received(data)
        if self.cycle is not cycle:
            self._head_size = 0
        elif self.scope is not None and "method" not in self.scope:  # The head is not complete.
            self._head_size += len(data)
            if self._head_size > _LONGEST_HEAD and not self.transport.is_closing():
                self.send_400_response(f"The request's headers are past {_LONGEST_HEAD} bytes.")

    def _look(self) -> None:
        """Close the connection if it has waited on the client, and seen nothing move, for long."""
        unsent = self.transport.get_write_buffer_size()
        is_being_served = self.cycle is not None and not self.cycle.response_complete
        is_idle = self.timeout_keep_alive_task is not None
        sight = (id(self.cycle), unsent)
        if sight != self._last_sight or (not unsent and (is_being_served or is_idle)):
            self._last_sight, self._looks_without_progress = sight, 0
        else:
            self._looks_without_progress += 1
        if self._looks_without_progress >= _LOOKS:
            self.transport.abort()
        self._next_look = self.loop.call_later(self.patience_s / _LOOKS, self._look)
