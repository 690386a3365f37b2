"""The FastAPI app, and the layers that stand in front of it."""

import contextlib
import os
import re
from collections.abc import AsyncIterator
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Lifespan, Receive, Scope, Send

from tensorgate.api.auth import OPEN_PATHS, Keys, RequireKey
from tensorgate.api.capture import SampleRequests
from tensorgate.config.settings import read_settings
from tensorgate.engine.engine import Engine
from tensorgate.engine.statistics import by_version
from tensorgate.errors import ConfigError, Fault, InternalError
from tensorgate.http import console, docs
from tensorgate.http.errors import error_response, fault_response
from tensorgate.http.inference.handler import Inference
from tensorgate.http.middleware import AccessLog
from tensorgate.http.routes import kserve, tfserving, triton
from tensorgate.http.routes.openapi import Routes
from tensorgate.http.routes.schemas import SCHEMAS
from tensorgate.http.routes.table import local_path
from tensorgate.http.shortcut import Shortcut
from tensorgate.http.wire.fast_path import FastPath
from tensorgate.lifecycle.controller import Controller
from tensorgate.repository.scan import Repository
from tensorgate.telemetry import prometheus
from tensorgate.telemetry.compat_metrics import triton_samples
from tensorgate.util.text import quote

_DESCRIPTION = (
    "Every model answers both KServe v2 and TensorFlow Serving's REST API. "
    "The examples run against `tensorgate serve --demo`."
)
_USUAL_ROUTES = (
    "models answer POST /v2/models/NAME/infer and POST /v1/models/NAME:predict, probes are at "
    "/v2/health/live and /v2/health/ready, and /docs lists the rest"
)
_COMMAND_ONLY = {
    *("host", "http_port", "workers", "tls_cert_file", "tls_key_file", "keep_alive_s"),
    *("drain_delay_s", "log_level", "log_format", "metrics_port", "metrics_host"),
    "max_connections",
}


class Api(FastAPI):
    """The routes alone. Serve `with_middleware` around it, or keys and CORS do not hold."""

    def __init__(self, engine: Engine, lifespan: Lifespan["Api"] | None = None) -> None:
        super().__init__(
            title="Tensorgate",
            version=version("tensorgate"),
            description=_DESCRIPTION,
            docs_url=None,
            redoc_url=None,
            redirect_slashes=False,
            lifespan=lifespan,
            # Ours cover the shortcut too; FastAPI's own would count some requests twice.
            telemetry={"tracing": False, "metrics": False, "logs": False},
        )
        self.engine = engine
        self.inference = Inference(engine)
        self._keys = Keys(engine.settings)
        triton.add_routes(self.router, engine, self.inference)
        kserve.add_routes(self.router, engine, self.inference, self._keys)
        tfserving.add_routes(self.router, engine, self.inference)
        docs.add_routes(self.router)
        console.add_routes(self.router, engine)
        Routes(self.router, "Health").add(
            "GET", ["/metrics"], "Prometheus metrics", reply={"text/plain": {"type": "string"}}
        )(self._metrics)
        if path := engine.settings.tfserving_metrics_path:
            self.add_api_route(path, self._metrics, include_in_schema=False)
        self.exception_handler(Fault)(_on_fault)
        self.exception_handler(HTTPException)(_on_unrouted)
        self.exception_handler(Exception)(_on_crash)

    async def _metrics(self, request: Request) -> Response:
        totals = await self.engine.totals()
        if self.engine.settings.triton_metrics:
            totals |= triton_samples(by_version(totals, self.engine.table), totals)
        return Response(prometheus.render(totals), media_type=prometheus.CONTENT_TYPE)

    def with_middleware(self, app: ASGIApp) -> ASGIApp:
        """A layer that is not configured is left out, and costs nothing."""
        settings = self.engine.settings
        app = Shortcut(app, self.inference)
        if settings.record_requests:
            app = SampleRequests(app, settings)
        if settings.has_api_keys:
            app = RequireKey(app, self._keys, self.engine)
        if settings.cors_origins:
            app = CORSMiddleware(
                app,
                allow_origins=[origin.lower().rstrip("/") for origin in settings.cors_origins],
                allow_methods=["POST", "GET"],
                allow_headers=["*"],
                expose_headers=["Inference-Header-Content-Length", "Retry-After", "X-Request-ID"],
            )
        return AccessLog(app) if settings.access_log else app

    def express(self) -> FastPath | None:
        """None if one of the layers has to see every request."""
        settings, observer = self.engine.settings, self.inference.observer
        if settings.access_log or settings.record_requests or observer.tracer:
            return None
        return FastPath(self.engine, self._keys, observer)

    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        bearer = {"type": "http", "scheme": "bearer", "description": "If the server has API keys."}
        document["components"] = {"schemas": SCHEMAS, "securitySchemes": {"key": bearer}}
        document["security"] = [{}, {"key": []}]
        for path in filter(OPEN_PATHS.fullmatch, document["paths"]):
            document["paths"][path]["get"]["security"] = []
        return document


async def _on_fault(request: Request, fault: Fault) -> Response:
    return fault_response(fault)


async def _on_crash(request: Request, error: Exception) -> Response:
    return fault_response(InternalError())


async def _on_unrouted(request: Request, error: HTTPException) -> Response:
    path = local_path(request.scope)
    message = f"no route for {request.method} {quote(path)}; {_USUAL_ROUTES}"
    if not path.lower().startswith("/v1/"):
        response = error_response(error.status_code, message)
        response.headers.update(error.headers or {})
        return response
    # TF-Serving answers any web page's OPTIONS, and gives 400 for all that it does not know.
    if request.method == "OPTIONS" and re.match("https?://", request.headers.get("origin", "")):
        return Response()
    return error_response(400, message)


class App(Api):
    """What `create_app` returns. It loads its models in its lifespan."""

    def __init__(self, engine: Engine, repository: Repository) -> None:
        super().__init__(engine, self.lifespan)
        self._repository = repository
        self._is_running = False
        # Innermost, so that middleware which the user adds sees every request.
        self.add_middleware(self.with_middleware)

    @contextlib.asynccontextmanager
    async def lifespan(self, parent: object = None) -> AsyncIterator[None]:
        """Starlette runs no mounted app's lifespan, so a parent app enters this one in its own."""
        controller = Controller(self.engine.settings, self._repository, self.engine)
        self.engine.open(controller)
        try:
            await controller.start()
            self._is_running = True
            yield
        finally:
            self._is_running = False
            await controller.close()
            await self.engine.close()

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
    for name in settings.keys() & _COMMAND_ONLY:
        raise ConfigError(f"{name} belongs to whichever server runs this app, not to create_app")
    chosen = read_settings(**settings, **({} if path is None else {"path": path}), workers=1)
    return App(Engine(chosen), Repository(chosen))
