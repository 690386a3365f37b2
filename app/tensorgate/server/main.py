"""The serving commands' process: opens the ports, and serves on them or starts workers."""

import contextlib
import gc
import ipaddress
import logging
import socket
from collections.abc import Callable, Mapping

from tensorgate.config.settings import Settings
from tensorgate.contract import Description
from tensorgate.engine.engine import Engine
from tensorgate.errors import ConfigError
from tensorgate.http.app import HttpApp
from tensorgate.http.wire.fast_path import FastPath
from tensorgate.http.wire.server import BACKLOG, HttpServer
from tensorgate.repository.scan import Source
from tensorgate.server.server import Server
from tensorgate.server.signals import run_to_the_end, stop_on_signals, unless_stopped
from tensorgate.server.supervisor import Supervisor
from tensorgate.util.host import reuse_large_buffers

log = logging.getLogger("tensorgate")

Announce = Callable[[str, Mapping[str, Description], int], None]
"""Takes the URL, the models that are served, and how many versions failed."""

_WORKER_MODULE = "tensorgate.server.worker"


def prepare(settings: Settings) -> tuple[Server, HttpServer]:
    """Make this process's server and its transport. Raises ConfigError if a setting is wrong."""
    server = Server(Engine(settings))
    app = HttpApp(server.api)
    http = HttpServer(settings, app.with_middleware(app), FastPath(server.api))
    reuse_large_buffers()
    gc.freeze()  # What is imported by now lives for ever, so collections need not visit it.
    return server, http


def serve(settings: Settings, source: Source, announce: Announce) -> None:
    """Return after a clean shutdown. Raises ConfigError if the server cannot start."""
    server, http = prepare(settings)  # With several workers, to find a wrong setting first.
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
                controller = await stack.enter_async_context(server.run(source))
                start = controller.start
                http.start(listeners, None)
                server.transports.append(http)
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
