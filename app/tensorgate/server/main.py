"""Runs the app on uvicorn, in this process or in several workers, and shuts it down in order."""

import asyncio
import contextlib
import gc
import ipaddress
import logging
import socket
from collections.abc import AsyncIterator, Callable, Mapping

from tensorgate.config.settings import Settings
from tensorgate.contract import Description
from tensorgate.engine.engine import Engine
from tensorgate.errors import ConfigError, Unavailable
from tensorgate.http.app import Api
from tensorgate.http.wire.acceptor import ConnectionCounts
from tensorgate.http.wire.server import BACKLOG, HttpServer
from tensorgate.lifecycle.controller import Controller
from tensorgate.repository.scan import Source
from tensorgate.server.signals import run_to_the_end, stop_on_signals, unless_stopped
from tensorgate.server.supervisor import Supervisor
from tensorgate.util.host import reuse_large_buffers

log = logging.getLogger("tensorgate")

Announce = Callable[[str, Mapping[str, Description], int], None]
"""Takes the URL, the models that are served, and how many versions failed."""

_WORKER_MODULE = "tensorgate.server.worker"


class Front:
    def __init__(self, settings: Settings) -> None:
        self.engine = Engine(settings)
        self._api = api = Api(self.engine)
        self._http = HttpServer(settings, api.with_middleware(api), api.express())
        reuse_large_buffers()
        gc.freeze()  # What is imported by now lives for ever, so collections need not visit it.

    @contextlib.asynccontextmanager
    async def serving(
        self, listeners: list[socket.socket], counts: ConnectionCounts | None = None
    ) -> AsyncIterator[None]:
        settings = self.engine.settings
        self._http.start(listeners, counts)
        try:
            yield
        finally:
            was_ready, self.engine.is_draining = self.engine.is_ready, True
            if was_ready and not self.engine.is_stuck:
                await asyncio.sleep(settings.drain_delay_s)
            self._http.stop_accepting()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._http.drained(), settings.shutdown_timeout_s)
            self._api.inference.exchanges.interrupt_all(Unavailable("the server is shutting down"))
            await self._http.drained()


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
                controller = Controller(settings, source, front.engine)
                start = controller.start
                front.engine.open(controller)
                stack.push_async_callback(front.engine.close)
                stack.push_async_callback(controller.close)
                await stack.enter_async_context(front.serving(listeners))
            if await unless_stopped(start(), stop):
                reconciler = controller.reconciler
                announce(url, reconciler.served(), len(reconciler.failures()))
                await stop.wait()
            log.info("shutting down")

    run_to_the_end(main)


def _listen(host: str, port: int, flags: str) -> socket.socket:
    host = host.strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot listen on {host} port {port}: {error}; see {flags}") from None
