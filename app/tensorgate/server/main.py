"""Runs the app on uvicorn, in this process or in several workers, and shuts it down in order."""

import asyncio
import contextlib
import ipaddress
import logging
import os
import signal
import socket
import threading
from collections.abc import Awaitable, Callable, Mapping

import uvloop

from tensorgate.config.settings import Settings
from tensorgate.contract import Description
from tensorgate.errors import ConfigError
from tensorgate.http.wire.server import BACKLOG, HttpServer
from tensorgate.lifecycle.controller import Controller
from tensorgate.repository.scan import Source
from tensorgate.server.supervisor import Supervisor

log = logging.getLogger("tensorgate")

Announce = Callable[[str, Mapping[str, Description], int], None]
"""Takes the URL, the models that are served, and how many versions failed."""

_WORKER_MODULE = "tensorgate.server.worker"
_EXIT_GRACE_S = 5.0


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
    timer = threading.Timer(_EXIT_GRACE_S, os._exit, [status])
    timer.daemon = True
    timer.start()


def serve(settings: Settings, source: Source, announce: Announce) -> None:
    """Return after a clean shutdown. Raises ConfigError if the server cannot start."""
    front = HttpServer(
        settings
    )  # With several workers, only to find a wrong setting before they do.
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
            (host, port), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot listen on {host} port {port}: {error}; see {flags}") from None
