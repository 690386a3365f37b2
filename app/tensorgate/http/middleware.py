"""One log line for each request."""

import logging
from time import monotonic

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorgate.http.request_id import request_id
from tensorgate.telemetry.logs import fields
from tensorgate.util.text import shorten

log = logging.getLogger("tensorgate.access")


class AccessLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started_at, status = monotonic(), 500
        identity = request_id(scope, dict(scope["headers"])).decode()

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            extra = fields(
                method=scope["method"],
                path=shorten(scope["path"], 300),
                status=status,
                ms=round((monotonic() - started_at) * 1000, 2),
                client=(scope.get("client") or [None])[0],
                request_id=identity,
            )
            log.info("request", extra=extra)
