"""Sends an inference reply: whole, or as server-sent events."""

from typing import TypeAlias

from starlette.types import Send

from tensorgate.http.errors import error_response
from tensorgate.http.inference import compression
from tensorgate.http.inference.body import JSON_LENGTH_HEADER
from tensorgate.http.request_id import HEADER as REQUEST_ID_HEADER
from tensorgate.protocols.base import Reply

Headers: TypeAlias = list[tuple[bytes, bytes]]
Parts: TypeAlias = list[bytes | memoryview]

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
        return [_JSON], [reply.json]
    return [_BINARY, (JSON_LENGTH_HEADER, b"%d" % len(reply.json))], [reply.json, *reply.binary]


def frame_error(status: int, message: str) -> tuple[Headers, Parts]:
    response = error_response(status, message)
    return [x for x in response.raw_headers if x[0] != b"content-length"], [response.body]


async def compressed(parts: Parts, headers: Headers, accept_encoding: bytes) -> Parts:
    coding = compression.reply_coding(accept_encoding)
    if coding is None:
        return parts
    headers.append((b"content-encoding", coding.encode()))
    return await compression.compress(parts, coding)


async def send_reply(
    status: int, headers: Headers, parts: Parts, request_id: bytes, send: Send
) -> None:
    size = sum(map(len, parts))
    headers += ((b"content-length", b"%d" % size), (REQUEST_ID_HEADER, request_id))
    await send({"type": "http.response.start", "status": status, "headers": headers})
    if size <= _SLICE:
        await send({"type": "http.response.body", "body": b"".join(parts)})
        return
    # One write would copy the whole reply once more, and under TLS hide a stalled reader.
    for part in parts:
        for start in range(0, len(part), _SLICE):
            body = bytes(part[start : start + _SLICE])
            await send({"type": "http.response.body", "body": body, "more_body": True})
    await send({"type": "http.response.body", "body": b""})


class EventStream:
    def __init__(self, send: Send, request_id: bytes) -> None:
        self.is_complete = False
        self._send = send
        self._headers = [*_EVENTS, (REQUEST_ID_HEADER, request_id)]

    async def begin(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": self._headers})

    async def send(self, json: bytes | memoryview) -> None:
        event = b"".join((b"data: ", json, b"\n\n"))
        await self._send({"type": "http.response.body", "body": event, "more_body": True})

    async def send_error(self, message: str) -> None:
        await self.send(error_response(500, message).body)

    async def end(self, error: str | None) -> None:
        if error:
            await self.send_error(error)
        await self._send({"type": "http.response.body", "body": b""})
