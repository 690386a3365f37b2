"""The HTTP server of one process: uvicorn, hosting our connections."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from tensorgate.config.settings import Settings
from tensorgate.errors import ConfigError
from tensorgate.http.errors import error_response
from tensorgate.http.wire.acceptor import Acceptor, ConnectionCounts
from tensorgate.http.wire.connection import Connection
from tensorgate.http.wire.fast_path import FastPath

BACKLOG = 2048


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # They are ours: readiness must turn false before the port closes.


class HttpServer:
    """One process's HTTP server."""

    def __init__(self, settings: Settings, app: ASGIApp, fast_path: FastPath | None) -> None:
        self._app, self._fast_path = app, fast_path
        self._metrics_ports: set[int] = set()
        self._fast_paths: dict[int, FastPath] = {}
        constants = {"patience_s": settings.client_timeout_s, "fast_paths": self._fast_paths}
        self._connection_class = type("Connection", (Connection,), constants)
        config = uvicorn.Config(
            self._by_port if settings.metrics_port is not None else self._app,
            http=self._connection_class,
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=settings.keep_alive_s,  # type: ignore[arg-type]
            timeout_graceful_shutdown=int(settings.shutdown_timeout_s) + 2,
            ssl_certfile=settings.tls_cert_file,
            ssl_keyfile=settings.tls_key_file,
        )
        try:
            config.load()
        except (OSError, ssl.SSLError) as error:
            files = " and ".join(map(str, filter(None, (config.ssl_certfile, config.ssl_keyfile))))
            raise ConfigError(f"cannot use {files} for TLS: {error}") from None
        self._uvicorn = _Uvicorn(config)

    async def _by_port(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The metrics port may be open to a network that must not reach the models."""
        is_stray = scope["server"][1] in self._metrics_ports and scope["path"] != "/metrics"
        app = error_response(404, "this port serves only /metrics") if is_stray else self._app
        await app(scope, receive, send)

    async def _adopt(self, accepted: socket.socket) -> None:
        config, state = self._uvicorn.config, self._uvicorn.server_state
        await asyncio.get_running_loop().connect_accepted_socket(
            lambda: self._connection_class(config, state), accepted, ssl=config.ssl
        )

    def start(self, listeners: list[socket.socket], counts: ConnectionCounts | None) -> None:
        """Any listener after the first is for the metrics alone. Several workers share `counts`."""
        self._metrics_ports = {listener.getsockname()[1] for listener in listeners[1:]}
        if self._fast_path:
            self._fast_paths[listeners[0].getsockname()[1]] = self._fast_path
        connections = self._uvicorn.server_state.connections
        self._acceptor = counts and Acceptor(listeners[0], counts, connections, self._adopt)
        self._running = asyncio.create_task(
            self._uvicorn.serve(listeners[1:] if counts else listeners)
        )

    def stop_accepting(self) -> None:
        """Close the ports and the idle connections. The others close after their replies."""
        if self._acceptor:
            self._acceptor.close()
        self._uvicorn.should_exit = True

    async def drained(self) -> None:
        """Return once every connection has closed. The wait may be cancelled and begun again."""
        await asyncio.shield(self._running)
