"""The gRPC server of one process: grpcio's, on the process's event loop."""

import asyncio
from pathlib import Path
from urllib.parse import quote

import grpc

from tensorgate.api.api import Api
from tensorgate.errors import ConfigError
from tensorgate.grpc import health, kserve, mindspore, reflection, tfserving
from tensorgate.grpc.methods import Methods
from tensorgate.grpc.options import server_credentials, server_options
from tensorgate.ipc.forks import close_in_forks

_SERVICES = [
    health,
    kserve,
    mindspore,
    tfserving,
    reflection,
]


class GrpcServer:
    """One process's gRPC server. Call `start`, `stop_accepting` and `drained` in that order."""

    def __init__(self, api: Api, socket_path: Path | None) -> None:
        self.socket_path = socket_path
        self._settings = api.settings
        self._credentials = server_credentials(api.settings)
        self._methods = Methods(api)
        for service in _SERVICES:
            service.register(self._methods)

    async def start(self, address: str) -> None:
        """`address` is HOST:PORT, or empty for the UNIX socket alone."""
        self._server = server = grpc.aio.server(options=server_options(self._settings))
        for name, handlers in self._methods.handlers.items():
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])
        if address:
            close_in_forks(self._listen(address))
        if self.socket_path:
            self._listen(f"unix:{quote(str(self.socket_path))}")
        await server.start()

    def _listen(self, address: str) -> int:
        try:
            if self._credentials:
                return int(self._server.add_secure_port(address, self._credentials))
            return int(self._server.add_insecure_port(address))
        except RuntimeError:  # grpcio has logged the cause, and does not pass it on.
            hint = "; check its TLS certificates and key" if self._credentials else ""
            raise ConfigError(f"gRPC cannot listen on {address}{hint}") from None

    def stop_accepting(self) -> None:
        grace_s = self._settings.shutdown_timeout_s + 2  # The API ends the calls before that.
        self._stopping = asyncio.create_task(self._methods.shutdown.run(self._server, grace_s))

    async def drained(self) -> None:
        await asyncio.shield(self._stopping)
