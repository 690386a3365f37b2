"""Turns the settings into grpcio's options and credentials."""

from pathlib import Path
from typing import Any

import grpc
from pydantic import SecretStr

from tensorgate.config.settings import Settings
from tensorgate.util.text import read_utf8

_LARGEST_VALUE = 2**31 - 1
_LARGEST_BURST = 2**16


def server_options(settings: Settings) -> list[tuple[str, int | str]]:
    options: dict[str, int | str] = {
        "grpc.so_reuseport": int(settings.workers > 1),
        "grpc.max_receive_message_length": min(int(settings.max_body_size), _LARGEST_VALUE),
        "grpc.server_handshake_timeout_ms": max(1, int(settings.client_timeout_s * 1000)),
        # By default, grpcio starts to cancel calls once 1,000 are waiting for the event loop.
        "grpc.server.max_pending_requests": _LARGEST_BURST,
        "grpc.server.max_pending_requests_hard_limit": _LARGEST_BURST,
    }
    if settings.max_connections:
        limit = min(settings.max_connections, _LARGEST_VALUE)
        options["grpc.max_allowed_incoming_connections"] = limit
    for option in settings.grpc_options:
        name, _, value = option.partition("=")
        try:
            options[name] = min(int(value), _LARGEST_VALUE)
        except ValueError:
            options[name] = value
    return list(options.items())


def server_credentials(settings: Settings) -> Any:
    """None if there is no TLS. Raises ConfigError if a file cannot be read."""
    if settings.grpc_tls_cert:
        chain, key = _pem(settings.grpc_tls_cert), _pem(settings.grpc_tls_key)
    else:
        chain, key = _pem(settings.tls_cert_file), _pem(settings.tls_key_file)
    if chain is None:
        return None
    authority = _pem(settings.grpc_tls_client_ca)
    return grpc.ssl_server_credentials([(key or chain, chain)], authority, authority is not None)


def _pem(source: SecretStr | Path | None) -> bytes | None:
    if isinstance(source, SecretStr):
        if "-----BEGIN" in (text := source.get_secret_value()):
            return text.encode()
        source = Path(text).expanduser()
    return read_utf8(source).encode() if source else None
