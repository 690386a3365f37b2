"""The ASGI layers in front of FastAPI's routes."""

import re
from time import monotonic

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorgate.api.auth import Keys
from tensorgate.api.caller import request_id
from tensorgate.errors import Unauthorized
from tensorgate.http.errors import fault_response
from tensorgate.http.inference.handler import OBSERVED, InferenceHandler
from tensorgate.http.inference.table import (
    is_openai,
    local_path,
    match_route,
    with_fixed_words_lowered,
)
from tensorgate.telemetry import logs

OPEN_PATHS = re.compile(
    r"/|/ping|/v2/health/(live|ready)|/v2/models/[^/]+(/versions/[^/]+)?/ready"
    r"|/openapi\.json|/docs(/[^/]+)?|/ui/?|/ui/static(/[a-z]+)?/[^/]+"
)
"""What needs no key: the probes, and the pages that hold no data."""


class InferenceRouter:
    """Takes inference requests straight to their handler.

    FastAPI's routing costs more than all the rest of a small request.
    """

    def __init__(self, app: ASGIApp, handler: InferenceHandler) -> None:
        self._app = app
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST" and (match := match_route(local_path(scope))):
            await self._handler.handle(match, scope, receive, send)
        else:
            await self._app(scope, receive, send)


class IgnoreCase:
    """Lets TF-Serving's other routes match in any letter case, as its inference routes do."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            path = local_path(scope)
            scope["path"] = scope["path"].removesuffix(path) + with_fixed_words_lowered(path)
        await self._app(scope, receive, send)


class RequireKey:
    """Refuses a request with no valid key. Inference calls check theirs in the API."""

    def __init__(self, app: ASGIApp, keys: Keys) -> None:
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and not _is_open(scope):
            try:
                self._keys.check_caller(dict(scope["headers"]))
            except Unauthorized as fault:
                app = fault_response(fault, is_openai(scope))
        await app(scope, receive, send)


def _is_open(scope: Scope) -> bool:
    return scope["method"] in ("GET", "HEAD") and bool(OPEN_PATHS.fullmatch(local_path(scope)))


class AccessLog:
    """Logs a line for each request that is not an inference call. Those log their own."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started_at, status = monotonic(), 500

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            if scope["type"] == "http" and OBSERVED not in scope:
                ms, client = (monotonic() - started_at) * 1000, (scope.get("client") or [None])[0]
                identity = request_id(dict(scope["headers"])).decode()
                logs.access(scope["method"], scope["path"], status, ms, client, identity)
