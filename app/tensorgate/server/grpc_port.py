"""Keeps a port for gRPC. grpcio cannot take over a socket, so each worker binds its own."""

import logging
import socket

from tensorgate.config.settings import Settings
from tensorgate.errors import ConfigError

log = logging.getLogger("tensorgate")


def reserve_port(settings: Settings) -> socket.socket | None:
    """A socket that is bound to the port and does not listen. Only our workers can share it."""
    if settings.grpc_port is None:
        return None
    host = (settings.grpc_host or settings.host).strip("[]")
    held = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # For a restart.
    try:
        held.bind((host, settings.grpc_port))
    except (OSError, ValueError) as error:
        held.close()
        problem = f"cannot listen on {host} port {settings.grpc_port} for gRPC: {error}"
        if not (settings.grpc_optional and settings.allow_http):
            raise ConfigError(f"{problem}; see --grpc-port") from None
        log.warning("%s; going on without that port", problem)
        return None
    # Only after the bind, which would otherwise share another gRPC server's port.
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    return held
