"""Runs the app on uvicorn, in this process or in several workers, and shuts it down in order."""

import asyncio
import contextlib
import gc
import ipaddress
import logging
import os
import signal
import socket
import ssl
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping

import uvicorn
import uvloop
from starlette.types import Receive, Scope, Send

from tensorgate.allocator import reuse_large_buffers
from tensorgate.config.settings import Settings
from tensorgate.contract import Description
from tensorgate.engine.engine import Service
from tensorgate.errors import ConfigError, Unavailable
from tensorgate.http.app import Api
from tensorgate.http.errors import error_response
from tensorgate.http.wire.acceptor import Acceptor, Board
from tensorgate.http.wire.connection import Connection
from tensorgate.http.wire.fast_path import Express
from tensorgate.lifecycle.controller import Controller
from tensorgate.repository.scan import Source
from tensorgate.server.supervisor import Supervisor

log = logging.getLogger("tensorgate")

Announce = Callable[[str, Mapping[str, Description], int], None]
"""Takes the URL, the models that are served, and how many versions failed."""

_WORKER_MODULE = "tensorgate.server.worker"
_BACKLOG = 2048
_LAST_WORDS_S = 5.0


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # They are ours: readiness must turn false before the port closes.


class Front:
    """One process's HTTP server."""

    def __init__(self, settings: Settings) -> None:
        self.service = Service(settings)
        self._api = api = Api(self.service)
        self._app = api.with_gateway(api)
        self._metrics_ports: set[int] = set()
        self._lanes: dict[int, Express] = {}
        constants = {"patience_s": settings.client_timeout_s, "lanes": self._lanes}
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
            backlog=_BACKLOG,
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
        self, listeners: list[socket.socket], board: Board | None = None
    ) -> AsyncIterator[None]:
        """On the way out: turn unready, stop accepting, and let requests in flight finish.

        Any listener after the first is for the metrics alone. Several workers share a `board`.
        """
        self._metrics_ports = {listener.getsockname()[1] for listener in listeners[1:]}
        if express := self._api.express():
            self._lanes[listeners[0].getsockname()[1]] = express
        settings = self.service.settings
        connections = self._uvicorn.server_state.connections
        acceptor = board and Acceptor(listeners[0], board, connections, self._adopt)
        running = asyncio.create_task(self._uvicorn.serve(listeners[1:] if board else listeners))
        try:
            yield
        finally:
            was_ready, self.service.is_draining = self.service.is_ready, True
            if was_ready and not self.service.is_stuck:
                await asyncio.sleep(settings.drain_delay_s)
            if acceptor:
                acceptor.close()
            self._uvicorn.should_exit = True
            await asyncio.wait([running], timeout=settings.shutdown_timeout_s)
            self._api.inference.exchanges.interrupt_all(Unavailable("the server is shutting down"))
            await running


def stop_on_signals() -> asyncio.Event:
    stop = asyncio.Event()

    def on_interrupt() -> None:
        if stop.is_set():  # A second Ctrl-C means now.
            os._exit(128 + signal.SIGINT)
        stop.set()

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(signal.SIGINT, on_interrupt)
    return stop


def run_to_the_end(work: Callable[[], Awaitable[None]]) -> None:
    async def main() -> None:
        try:
            await work()
        except BaseException:
            _end_soon(1)
            raise
        _end_soon(0)

    uvloop.run(main())


def _end_soon(status: int) -> None:
    """Threads that a model left running must not keep the process from ending."""
    timer = threading.Timer(_LAST_WORDS_S, os._exit, [status])
    timer.daemon = True
    timer.start()


def serve(settings: Settings, source: Source, announce: Announce) -> None:
    """Return after a clean shutdown. Raises ConfigError if the server cannot start."""
    front = Front(settings)  # With several workers, only to find a wrong setting before they do.
    listeners = [_listen(settings.host, settings.http_port, "--host and --http-port")]
    if settings.metrics_port is not None:
        metrics_host = settings.metrics_host or settings.host
        listeners.append(_listen(metrics_host, settings.metrics_port, "--metrics-port"))
        log.info("metrics are also on port %d", listeners[1].getsockname()[1])
    address, port = listeners[0].getsockname()[:2]
    host = f"[{address}]" if ":" in address else address
    url = f"{'https' if settings.tls_cert_file else 'http'}://{host}:{port}"
    log.info("listening on %s", url)
    if not ipaddress.ip_address(address).is_loopback and not settings.has_api_keys:
        log.warning("anyone who can reach %s may use the models, as no API keys are set", url)

    async def main() -> None:
        stop = stop_on_signals()
        async with contextlib.AsyncExitStack() as stack:
            if settings.workers > 1:
                supervisor = Supervisor(settings, source, listeners, _WORKER_MODULE)
                controller, start = supervisor.controller, supervisor.start
                stack.push_async_callback(supervisor.close)
            else:
                controller = Controller(settings, source, front.service)
                start = controller.start
                front.service.open(controller)
                stack.push_async_callback(front.service.close)
                stack.push_async_callback(controller.close)
                await stack.enter_async_context(front.serving(listeners))
            if await unless_stopped(start(), stop):
                reconciler = controller.reconciler
                announce(url, reconciler.served(), len(reconciler.failures()))
                await stop.wait()
            log.info("shutting down")

    run_to_the_end(main)


async def unless_stopped(work: Awaitable[object], stop: asyncio.Event) -> bool:
    """Whether `work` finished before `stop` was set; if not, it is cancelled."""
    working, stopping = asyncio.ensure_future(work), asyncio.ensure_future(stop.wait())
    done, pending = await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    if working in done:
        working.result()
    return not stop.is_set()


def _listen(host: str, port: int, flags: str) -> socket.socket:
    host = host.strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot listen on {host} port {port}: {error}; see {flags}") from None
