"""The gRPC server of one process: grpcio's, on the process's event loop."""

import asyncio
import math

import grpc

from tensorgate.api.api import Api
from tensorgate.errors import ConfigError
from tensorgate.grpc import health, kserve, mindspore, tfserving
from tensorgate.grpc.methods import Methods

_SERVICES = [
    health,
    kserve,
    mindspore,
    tfserving,
]
_LARGEST_MESSAGE = 2**31 - 1


class GrpcServer:
    """One process's gRPC server. Call `start`, `stop_accepting` and `drained` in that order."""

    def __init__(self, api: Api) -> None:
        self._settings = api.settings
        self._methods = Methods(api)
        for service in _SERVICES:
            service.register(self._methods)

    async def start(self, address: str) -> None:
        settings = self._settings
        options = {
            "grpc.so_reuseport": int(settings.workers > 1),
            "grpc.max_receive_message_length": min(int(settings.max_body_size), _LARGEST_MESSAGE),
        }
        self._server = server = grpc.aio.server(options=list(options.items()))
        for name, handlers in self._methods.handlers.items():
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])
        try:
            server.add_insecure_port(address)
        except RuntimeError:
            raise ConfigError(f"cannot listen on {address}; see --grpc-port") from None
        await server.start()

    def stop_accepting(self) -> None:
        self._methods.shutdown.begin()
        grace_s = math.ceil(self._settings.shutdown_timeout_s) + 2
        self._stopping = asyncio.create_task(self._server.stop(grace_s))

    async def drained(self) -> None:
        await asyncio.shield(self._stopping)
