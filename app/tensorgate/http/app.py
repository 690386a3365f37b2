"""The FastAPI app, and the order of the layers in front of it."""

import json
import re
from importlib.metadata import version
from typing import Any, Self

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Lifespan

from tensorgate.api.api import Api
from tensorgate.errors import Fault, InternalError
from tensorgate.http import console
from tensorgate.http.errors import error_response, fault_response
from tensorgate.http.inference.handler import InferenceHandler
from tensorgate.http.inference.table import is_openai, local_path
from tensorgate.http.middleware import (
    OPEN_PATHS,
    AccessLog,
    IgnoreCase,
    InferenceRouter,
    RequireKey,
)
from tensorgate.http.routes import docs, kserve, openai, tfserving, triton
from tensorgate.http.routes.openapi import Routes
from tensorgate.http.routes.schemas import SCHEMAS, Schema
from tensorgate.telemetry import prometheus
from tensorgate.util.text import quote

_DESCRIPTION = (
    "Every model answers both KServe v2 and TensorFlow Serving's REST API. "
    "Text models also answer OpenAI's. "
    "The examples run against `tensorgate serve --demo`."
)
_BEARER = {"type": "http", "scheme": "bearer", "description": "If the server has API keys."}
_USUAL_ROUTES = (
    "models answer POST /v2/models/NAME/infer and POST /v1/models/NAME:predict, probes are at "
    "/v2/health/live and /v2/health/ready, the console is at /ui, and /docs lists the rest"
)


class HttpApp(FastAPI):
    """The routes alone. Serve `with_middleware` around it, or keys and CORS do not hold."""

    def __init__(self, api: Api, lifespan: Lifespan[Self] | None = None) -> None:
        super().__init__(
            title="Tensorgate",
            version=version("tensorgate"),
            description=_DESCRIPTION,
            openapi_tags=[{"name": "KServe v2"}, {"name": "TensorFlow Serving"}],  # Listed first.
            docs_url=None,
            redoc_url=None,
            redirect_slashes=False,
            lifespan=lifespan,
            # Ours cover every inference request; FastAPI's own would count some requests twice.
            telemetry={"tracing": False, "metrics": False, "logs": False},
        )
        self._api = api
        self._handler = handler = InferenceHandler(api)
        triton.add_routes(self.router, api.models, handler)
        kserve.add_routes(self.router, api, handler)
        tfserving.add_routes(self.router, api.models, handler)
        openai.add_routes(self.router, api.models, handler)
        docs.add_routes(self.router)
        console.add_routes(self.router, api.models)
        Routes(self.router, "Health").add(
            "GET", ["/metrics"], "Prometheus metrics", reply={"text/plain": {"type": "string"}}
        )(self._metrics)
        if path := api.settings.tfserving_metrics_path:
            self.add_api_route(path, self._metrics, include_in_schema=False)
        routes = [route for route in self.routes if isinstance(route, APIRoute)]
        self._own_operations = [(x.path_format, y.lower()) for x in routes for y in x.methods or ()]
        for route in routes:
            if route.methods == {"GET"}:  # FastAPI's GET routes do not take HEAD.
                self.head(route.path, include_in_schema=False)(route.endpoint)
        self.exception_handler(Fault)(_on_fault)
        self.exception_handler(HTTPException)(_on_unrouted)
        self.exception_handler(Exception)(_on_crash)

    async def _metrics(self, request: Request) -> Response:
        text = prometheus.render(await self._api.models.metrics())
        return Response(text, media_type=prometheus.CONTENT_TYPE)

    def with_middleware(self, app: ASGIApp) -> ASGIApp:
        """Innermost first. A layer that is not configured is left out, and costs nothing.

        The fast path skips these. So whatever every inference request needs belongs in `api/`.
        """
        settings = self._api.settings
        app = IgnoreCase(app)
        if settings.has_api_keys:
            app = RequireKey(app, self._api.keys)
        app = InferenceRouter(app, self._handler)
        if settings.cors_origins:
            app = CORSMiddleware(
                app,
                allow_origins=kserve.allowed_origins(settings),
                allow_methods=["POST", "GET", "HEAD"],
                allow_headers=["*"],
                expose_headers=[
                    "Inference-Header-Content-Length",
                    "Retry-After",
                    "Server-Timing",
                    "X-Model-Version",
                    "X-Request-ID",
                    "X-Truncated-Inputs",
                ],
            )
        return AccessLog(app) if settings.access_log else app

    def openapi(self) -> dict[str, Any]:
        """Ours, merged with what FastAPI makes of the routes that a program has added."""
        document = super().openapi()
        components = document.setdefault("components", {})
        if components.get("securitySchemes", {}).get("key") is _BEARER:  # FastAPI has cached it.
            return document
        theirs = components.get("schemas", {})
        # A program's own Error or Tensor keeps its name, and ours makes way.
        names = {name: f"Tensorgate{name}" if name in theirs else name for name in SCHEMAS}
        components["schemas"] = theirs | {names[x]: _renamed(SCHEMAS[x], names) for x in SCHEMAS}
        for path, method in self._own_operations:
            if operation := document["paths"].get(path, {}).get(method):
                responses = operation["responses"]
                if OPEN_PATHS.fullmatch(path):
                    operation["security"] = []
                elif "4XX" in responses:
                    responses["401"] = responses["4XX"] | {"description": "No valid API key came"}
                document["paths"][path][method] = _renamed(operation, names)
        components.setdefault("securitySchemes", {})["key"] = _BEARER
        document["security"] = [{}, {"key": []}]
        return document


def _renamed(schema: Schema, names: dict[str, str]) -> Schema:
    """A copy, whose references to our schemas use these names."""
    text = re.sub(r"(?<=#/components/schemas/)\w+", lambda x: names[x[0]], json.dumps(schema))
    return dict(json.loads(text))


async def _on_fault(request: Request, fault: Fault) -> Response:
    return fault_response(fault, is_openai(request.scope))


async def _on_crash(request: Request, error: Exception) -> Response:
    return fault_response(InternalError(), is_openai(request.scope))


async def _on_unrouted(request: Request, error: HTTPException) -> Response:
    path = local_path(request.scope)
    message = f"no route for {request.method} {quote(path)}; {_USUAL_ROUTES}"
    as_openai = is_openai(request.scope)
    if as_openai or not path.lower().startswith("/v1/"):
        response = error_response(error.status_code, message, as_openai)
        response.headers.update(error.headers or {})
        return response
    # TF-Serving answers any web page's OPTIONS, and gives 400 for all that it does not know.
    if request.method == "OPTIONS" and re.match("https?://", request.headers.get("origin", "")):
        return Response()
    return error_response(400, message)
