"""The HTTP server of one process: uvicorn, hosting our connections.

uvicorn loads the TLS files, keeps the headers of every reply current, and drains the connections at
shutdown. This is the only module that relies on its internals.
"""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Iterator
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from tensorgate.config.settings import Settings
from tensorgate.errors import ConfigError
from tensorgate.http.errors import error_response
from tensorgate.http.wire.acceptor import Acceptor, ConnectionCounts, connection_limit
from tensorgate.http.wire.connection import Connection
from tensorgate.http.wire.fast_path import FastPath
from tensorgate.http.wire.shared import SharedState

BACKLOG = 2048


class _Uvicorn(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, shared: SharedState) -> None:
        super().__init__(config)
        self._shared = shared

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # They are ours: readiness must turn false before the port closes.

    async def on_tick(self, counter: int) -> bool:
        should_exit = await super().on_tick(counter)
        headers = self.server_state.default_headers
        self._shared.reply_headers = b"".join(b"%b: %b\r\n" % header for header in headers)
        return should_exit

    async def host(self, acceptor: Acceptor) -> None:
        """At its end, uvicorn calls `shutdown` on each connection and waits for the tasks."""
        self.server_state.connections = cast(Any, acceptor.connections)
        self.server_state.tasks = acceptor.tasks
        await self.serve(sockets=[])


class HttpServer:
    """One process's HTTP server. Call `start`, `stop_accepting` and `drained` in that order."""

    def __init__(self, settings: Settings, app: ASGIApp, fast_path: FastPath | None) -> None:
        self._settings, self._app, self._fast_path = settings, app, fast_path
        config = uvicorn.Config(
            app,
            interface="asgi3",
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=int(settings.shutdown_timeout_s) + 2,
            ssl_certfile=settings.tls_cert_file,
            ssl_keyfile=settings.tls_key_file,
        )
        try:
            config.load()
        except (OSError, ssl.SSLError) as error:
            files = " and ".join(map(str, filter(None, (config.ssl_certfile, config.ssl_keyfile))))
            raise ConfigError(f"cannot use {files} for TLS: {error}") from None
        self._shared = SharedState(settings.client_timeout_s, settings.keep_alive_s, config.ssl)
        self._uvicorn = _Uvicorn(config, self._shared)

    def start(self, listeners: list[socket.socket], counts: ConnectionCounts | None) -> None:
        """The listeners are HTTP's and the metrics', if open. Several workers share `counts`."""
        shared = self._shared
        for_all = partial(Connection, shared=shared, app=self._app, fast_path=self._fast_path)
        for_metrics = partial(Connection, shared=shared, app=self._only_metrics, fast_path=None)
        factories = dict.fromkeys(listeners, for_metrics)
        if self._settings.allow_http:
            factories[listeners[0]] = for_all
        limit = connection_limit(self._settings.max_connections)
        self._acceptor = Acceptor(factories, limit, shared, counts)
        self._running = asyncio.create_task(self._uvicorn.host(self._acceptor))

    async def _only_metrics(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The metrics port may be open to a network that must not reach the models."""
        is_allowed = scope["path"] == "/metrics"
        app = self._app if is_allowed else error_response(404, "this port serves only /metrics")
        await app(scope, receive, send)

    def stop_accepting(self) -> None:
        """Close the ports and the idle connections. The others close after their replies."""
        self._acceptor.close()
        self._uvicorn.should_exit = True

    async def drained(self) -> None:
        """Return once every connection has closed. The wait may be cancelled and begun again."""
        if self._acceptor.connections:  # uvicorn takes up to 0.2 s even if there are none.
            await asyncio.shield(self._running)
