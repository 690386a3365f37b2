"""The HTTP server of one process: uvicorn, hosting our connections."""

import asyncio
import contextlib
import gc
import socket
import ssl
from collections.abc import AsyncIterator, Iterator

import uvicorn
from starlette.types import Receive, Scope, Send

from tensorgate.config.settings import Settings
from tensorgate.engine.engine import Engine
from tensorgate.errors import ConfigError, Unavailable
from tensorgate.http.app import Api
from tensorgate.http.errors import error_response
from tensorgate.http.wire.acceptor import Acceptor, ConnectionCounts
from tensorgate.http.wire.connection import Connection
from tensorgate.http.wire.fast_path import FastPath
from tensorgate.util.host import reuse_large_buffers

BACKLOG = 2048


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # They are ours: readiness must turn false before the port closes.


class HttpServer:
    """One process's HTTP server."""

    def __init__(self, settings: Settings) -> None:
        self.engine = Engine(settings)
        self._api = api = Api(self.engine)
        self._app = api.with_middleware(api)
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
        reuse_large_buffers()
        gc.freeze()  # What is imported by now lives for ever, so collections need not visit it.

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

    @contextlib.asynccontextmanager
    async def serving(
        self, listeners: list[socket.socket], counts: ConnectionCounts | None = None
    ) -> AsyncIterator[None]:
        """On the way out: turn unready, stop accepting, and let requests in flight finish.

        Any listener after the first is for the metrics alone. Several workers share a `counts`.
        """
        self._metrics_ports = {listener.getsockname()[1] for listener in listeners[1:]}
        if express := self._api.express():
            self._fast_paths[listeners[0].getsockname()[1]] = express
        settings = self.engine.settings
        connections = self._uvicorn.server_state.connections
        acceptor = counts and Acceptor(listeners[0], counts, connections, self._adopt)
        running = asyncio.create_task(self._uvicorn.serve(listeners[1:] if counts else listeners))
        try:
            yield
        finally:
            was_ready, self.engine.is_draining = self.engine.is_ready, True
            if was_ready and not self.engine.is_stuck:
                await asyncio.sleep(settings.drain_delay_s)
            if acceptor:
                acceptor.close()
            self._uvicorn.should_exit = True
            await asyncio.wait([running], timeout=settings.shutdown_timeout_s)
            self._api.inference.exchanges.interrupt_all(Unavailable("the server is shutting down"))
            await running
