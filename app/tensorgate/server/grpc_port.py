"""Finds the port for gRPC. grpcio binds its own sockets, so this only keeps the port for it."""

import socket

from tensorgate.config.settings import Settings
from tensorgate.errors import ConfigError


def reserve_port(settings: Settings) -> socket.socket | None:
    """A socket that is bound to the port but does not listen. Keep it open while serving."""
    if settings.grpc_port is None:
        return None
    host = (settings.grpc_host or settings.host).strip("[]")
    held = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        held.bind((host, settings.grpc_port))
    except (OSError, ValueError) as error:
        held.close()
        raise ConfigError(
            f"cannot listen on {host} port {settings.grpc_port}: {error}; see --grpc-port"
        ) from None
    if settings.workers > 1:
        # Only after the bind, which would otherwise share another gRPC server's port.
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    return held
