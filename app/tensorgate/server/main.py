"""The serving commands' process: opens the ports, and serves on them or starts workers."""

import contextlib
import gc
import ipaddress
import logging
import socket
from collections.abc import Awaitable, Callable, Mapping

from tensorgate.config.settings import Settings
from tensorgate.contract import Description
from tensorgate.engine.engine import Engine
from tensorgate.errors import ConfigError
from tensorgate.http.app import HttpApp
from tensorgate.http.wire.acceptor import ConnectionCounts
from tensorgate.http.wire.fast_path import FastPath
from tensorgate.http.wire.server import BACKLOG, HttpServer
from tensorgate.repository.catalog import Source
from tensorgate.server.grpc_port import reserve_port
from tensorgate.server.server import Server
from tensorgate.server.signals import run_to_the_end, stop_on_signals, unless_stopped
from tensorgate.server.supervisor import Supervisor
from tensorgate.util.host import reuse_large_buffers
from tensorgate.util.text import how_to_install

log = logging.getLogger("tensorgate")

Announce = Callable[[str, Mapping[str, Description], int], None]
"""Takes the URL (empty with no HTTP), the models that are served, and how many versions failed."""

StartTransports = Callable[[list[socket.socket], ConnectionCounts | None, str], Awaitable[None]]
"""Takes HTTP's listeners, the workers' counts of connections, and gRPC's address."""

_WORKER_MODULE = "tensorgate.server.worker"


def prepare(settings: Settings, worker_index: int = 0) -> tuple[Server, StartTransports]:
    """Make this process's server and its transports. Raises ConfigError if a setting is wrong."""
    server = Server(Engine(settings))
    app = HttpApp(server.api)
    http = HttpServer(settings, app.with_middleware(app), FastPath(server.api))
    grpc = None
    if settings.has_grpc:
        try:
            from tensorgate.grpc.server import GrpcServer
        except ModuleNotFoundError as error:
            raise ConfigError(f"gRPC needs {error.name}; {how_to_install('grpc')}") from None
        grpc = GrpcServer(server.api, None if worker_index else settings.grpc_socket)

    async def start(
        listeners: list[socket.socket], counts: ConnectionCounts | None, grpc_address: str
    ) -> None:
        http.start(listeners, counts)
        server.transports.append(http)
        if grpc and (grpc_address or grpc.socket_path):
            await grpc.start(grpc_address)
            server.transports.append(grpc)

    reuse_large_buffers()
    gc.freeze()  # What is imported by now lives for ever, so collections need not visit it.
    return server, start


def serve(settings: Settings, source: Source, announce: Announce) -> None:
    """Return after a clean shutdown. Raises ConfigError if the server cannot start."""
    # With several workers, this is only to find a wrong setting first.
    server, start_transports = prepare(settings)
    listeners, url = [], ""
    if settings.allow_http:
        listeners.append(_listen(settings.host, settings.http_port, "--host and --http-port"))
        url = f"{'https' if settings.tls_cert_file else 'http'}://{_address_of(listeners[0])}"
    if settings.metrics_port is not None:
        metrics_host = settings.metrics_host or settings.host
        listeners.append(_listen(metrics_host, settings.metrics_port, "--metrics-port"))
        log.info("metrics are also on port %d", listeners[-1].getsockname()[1])
    grpc_port = reserve_port(settings)
    grpc_address = _address_of(grpc_port) if grpc_port else ""
    if grpc_port:
        log.info("gRPC is on %s", grpc_address)
        _warn_if_open(
            grpc_port, grpc_address, settings.has_api_keys or bool(settings.grpc_tls_client_ca)
        )
    _warn_of_recording(settings)
    if url:
        log.info("listening on %s", url)
        _warn_if_open(listeners[0], url, settings.has_api_keys)

    async def main() -> None:
        stop = stop_on_signals()
        async with contextlib.AsyncExitStack() as stack:
            if settings.workers > 1:
                supervisor = Supervisor(settings, source, listeners, grpc_address, _WORKER_MODULE)
                controller, start = supervisor.controller, supervisor.start
                stack.push_async_callback(supervisor.close)
            else:
                controller = await stack.enter_async_context(server.run(source))
                start = controller.start
                if grpc_port:
                    grpc_port.close()  # So that grpcio can have the port to itself.
                await start_transports(listeners, None, grpc_address)
            if await unless_stopped(start(), stop):
                reconciler = controller.reconciler
                announce(url, reconciler.served(), len(reconciler.failures()))
                await stop.wait()
            log.info("shutting down")

    run_to_the_end(main)


def _warn_of_recording(settings: Settings) -> None:
    if settings.has_grpc and settings.record_requests:
        log.warning("record_requests keeps HTTP requests only; log_predictions keeps gRPC too")
    if settings.record_fraction < 1 and not settings.record_requests:
        log.warning("record_fraction has no effect without record_requests")
    if settings.record_max_size and not (settings.record_requests or settings.log_predictions):
        log.warning("record_max_size has no effect without record_requests or log_predictions")


def _warn_if_open(bound: socket.socket, name: str, is_guarded: bool) -> None:
    if not is_guarded and not ipaddress.ip_address(bound.getsockname()[0]).is_loopback:
        log.warning("anyone who can reach %s may use the models, as no API keys are set", name)


def _address_of(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _listen(host: str, port: int, flags: str) -> socket.socket:
    host = host.strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot listen on {host} port {port}: {error}; see {flags}") from None
