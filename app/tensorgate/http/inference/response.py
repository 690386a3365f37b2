"""Sends an inference reply: whole, or as server-sent events."""

from collections.abc import Mapping
from typing import TypeAlias

from starlette.types import Scope, Send

from tensorgate.api.caller import Caller
from tensorgate.errors import Fault
from tensorgate.http.errors import fault_response
from tensorgate.http.inference import compression
from tensorgate.http.inference.body import JSON_LENGTH_HEADER
from tensorgate.protocols.base import Reply

Headers: TypeAlias = list[tuple[bytes, bytes]]
Parts: TypeAlias = list[bytes | memoryview]

TAKES_VIEWS = "tensorgate.takes_views"
"""In the scope if `send` takes a memoryview for a body, which ASGI does not promise."""

_JSON = (b"content-type", b"application/json")
_BINARY = (b"content-type", b"application/octet-stream")
_EVENTS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the events back.
]
_SLICE = 256 << 10


def frame(reply: Reply) -> tuple[Headers, Parts]:
    if not reply.binary:
        return [(b"content-type", reply.media_type) if reply.media_type else _JSON], [reply.json]
    return [_BINARY, (JSON_LENGTH_HEADER, b"%d" % len(reply.json))], [reply.json, *reply.binary]


async def compressed(parts: Parts, headers: Headers, asked: Mapping[bytes, bytes]) -> Parts:
    """`asked` are the request's headers."""
    coding = compression.reply_coding(asked[b"accept-encoding"], asked.get(b"user-agent", b""))
    if coding is None:
        return parts
    headers += ((b"content-encoding", coding.encode()), (b"vary", b"accept-encoding"))
    return await compression.compress(parts, coding)


class Responder:
    """Sends the one HTTP response of a call. `end` comes last, whatever was sent before."""

    __slots__ = ("_as_openai", "_caller", "_has_begun", "_is_streaming", "_send", "_slice_as")

    def __init__(self, scope: Scope, send: Send, caller: Caller, as_openai: bool) -> None:
        self._as_openai = as_openai
        self._send = send
        self._slice_as = memoryview if TAKES_VIEWS in scope else bytes
        self._caller = caller
        self._has_begun = self._is_streaming = False

    async def send_whole(self, status: int, headers: Headers, parts: Parts) -> None:
        size, send = sum(map(len, parts)), self._send
        headers += ((b"content-length", b"%d" % size), *self._caller.reply_headers())
        self._has_begun = True
        await send({"type": "http.response.start", "status": status, "headers": headers})
        if size <= _SLICE:
            await send({"type": "http.response.body", "body": b"".join(parts)})
            return
        # One write would copy the whole reply once more, and under TLS hide a stalled reader.
        for part in parts:
            for start in range(0, len(part), _SLICE):
                body = self._slice_as(memoryview(part)[start : start + _SLICE])
                await send({"type": "http.response.body", "body": body, "more_body": True})
        await send({"type": "http.response.body", "body": b""})

    async def begin_events(self) -> None:
        self._has_begun = self._is_streaming = True
        headers = [*_EVENTS, *self._caller.reply_headers()]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def send_event(self, reply: Reply | Fault) -> None:
        json = (
            fault_response(reply, self._as_openai).body if isinstance(reply, Fault) else reply.json
        )
        event = b"".join((b"data: ", json, b"\n\n"))
        await self._send({"type": "http.response.body", "body": event, "more_body": True})

    async def end(self, fault: Fault | None) -> None:
        """A fault in the middle of a whole reply leaves it short, which closes the connection."""
        if self._is_streaming:
            if fault:
                await self.send_event(fault)
            await self._send({"type": "http.response.body", "body": b""})
        elif fault and not self._has_begun:
            response = fault_response(fault, self._as_openai)
            headers = [x for x in response.raw_headers if x[0] != b"content-length"]
            await self.send_whole(response.status_code, headers, [response.body])
