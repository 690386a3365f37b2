"""Chooses the client for a server's URL."""

from tensorgate.cli.compare.client import Client, HttpClient
from tensorgate.errors import ConfigError
from tensorgate.util.text import how_to_install


def client_for(side: str, url: str, timeout_s: float) -> Client:
    if not url.startswith(("grpc://", "grpcs://")):
        return HttpClient(side, url, timeout_s)
    try:
        from tensorgate.cli.compare.grpc_client import GrpcClient
    except ImportError:
        raise ConfigError(
            f"a gRPC address needs the grpc extra; {how_to_install('grpc')}"
        ) from None
    return GrpcClient(side, url, timeout_s)
