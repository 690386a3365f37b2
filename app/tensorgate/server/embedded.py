"""`create_app`: the server as an ASGI app, for another program to mount or run."""

import contextlib
import os
from collections.abc import AsyncIterator
from typing import Any

from starlette.types import Receive, Scope, Send

from tensorgate.config.settings import read_settings
from tensorgate.engine.engine import Engine
from tensorgate.errors import ConfigError
from tensorgate.http.app import HttpApp
from tensorgate.http.errors import error_response
from tensorgate.repository.scan import Repository
from tensorgate.server.server import Server

_COMMAND_ONLY = {
    *("host", "http_port", "workers", "tls_cert_file", "tls_key_file", "keep_alive_s"),
    *("drain_delay_s", "log_level", "log_format", "metrics_port", "metrics_host"),
    *("max_connections", "allow_http"),
}


class App(HttpApp):
    """What `create_app` returns. It loads its models in its lifespan."""

    def __init__(self, server: Server) -> None:
        self._repository = Repository(server.settings)
        super().__init__(server.api, self.lifespan)
        self._server = server
        self._is_running = False
        # Innermost, so that middleware which the user adds sees every request.
        self.add_middleware(self.with_middleware)

    @contextlib.asynccontextmanager
    async def lifespan(self, parent: object = None) -> AsyncIterator[None]:
        """Starlette runs no mounted app's lifespan, so a parent app enters this one in its own."""
        async with self._server.run(self._repository) as controller:
            await controller.start()
            self._is_running = True
            try:
                yield
            finally:
                self._is_running = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not self._is_running:
            message = (
                "the app's lifespan is not running: give a parent app lifespan=app.lifespan, or "
                "use TestClient in a with block"
            )
            await error_response(503, message)(scope, receive, send)
        else:
            await super().__call__(scope, receive, send)


def create_app(path: str | os.PathLike[str] | None = None, **settings: Any) -> App:
    """Return a FastAPI app that serves `path`, to mount in another app or to test in process.

    `settings` are the command's, by their Python names. Raises ValueError if one is wrong, as does
    the app's lifespan if models are found and none loads.
    """
    if grpc := sorted(name for name in settings if name.startswith("grpc_")):
        raise ConfigError(f"{grpc[0]}: an ASGI app cannot serve gRPC; use tensorgate serve")
    if foreign := sorted(settings.keys() & _COMMAND_ONLY):
        raise ConfigError(
            f"{foreign[0]} belongs to whichever server runs this app, not to create_app"
        )
    chosen = read_settings(**settings, **({} if path is None else {"path": path}), workers=1)
    return App(Server(Engine(chosen)))
