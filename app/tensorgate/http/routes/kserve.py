"""KServe v2: health, metadata, inference, the repository and shared memory."""

import asyncio
import contextlib
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.requests import ClientDisconnect

from tensorgate.api.api import Api
from tensorgate.api.caller import Headers
from tensorgate.api.models import ModelsApi
from tensorgate.config.settings import Settings
from tensorgate.errors import Fault, Forbidden, HungUp, InvalidInput, TooLarge, UploadTimeout
from tensorgate.http.inference.handler import InferenceHandler
from tensorgate.http.inference.table import V2_INFER, V2_MODEL
from tensorgate.http.routes.openapi import Routes, address_in, json_response
from tensorgate.http.routes.schemas import TABLES, ref
from tensorgate.protocols.kserve import metadata
from tensorgate.protocols.kserve.request import member
from tensorgate.tensors.json.document import parse_object
from tensorgate.util.text import quote

_LARGEST_SMALL_BODY = 64 << 10
_JSON_THEN_BINARY = {"type": "string", "format": "binary"}
_JSON_LENGTH = {
    "name": "Inference-Header-Content-Length",
    "in": "header",
    "description": "With binary data: the JSON's length in bytes, or 0 for one raw input.",
    "schema": {"type": "integer", "minimum": 0},
}
_FLOWERS = {
    "name": "measurements",
    "datatype": "FP32",
    "shape": [2, 4],
    "data": [5.1, 3.5, 1.4, 0.2, 6.7, 3.0, 5.2, 2.3],
}


def add_routes(router: APIRouter, api: Api, handler: InferenceHandler) -> None:
    _add_health(Routes(router, "Health"), api.models)
    _add_models(Routes(router, "KServe v2"), api.models, handler)
    _add_repository(Routes(router, "Repository"), api)
    _add_shared_memory(Routes(router, "Shared memory", api.shared_memory.is_on), api)


def _add_health(routes: Routes, models: ModelsApi) -> None:
    @routes.add("GET", ["/v2/health/live"], "Whether the server is alive", reply="Live")
    async def live(request: Request) -> Response:
        return _verdict("live", models.why_not_live())

    @routes.add("GET", ["/v2/health/ready", "/ping"], "Whether it takes traffic", reply="Ready")
    async def ready(request: Request) -> Response:
        await models.check_readiness()
        return _verdict("ready", models.why_not_ready())

    paths = [f"{path}/ready" for path in V2_MODEL]

    @routes.add("GET", paths, "Whether a model takes traffic", reply="Ready")
    async def model_ready(request: Request) -> Response:
        name = request.path_params["name"]
        with contextlib.suppress(Fault):
            if await models.probe(address_in(request)):
                return json_response({"name": name, "ready": True})
        # No reason and no other names, because probes need no key.
        error = f"model {quote(name)} is not ready"
        status = 400 if models.is_known(name) else 404
        return json_response({"name": name, "ready": False, "error": error}, status)


def _verdict(key: str, problem: str) -> Response:
    if problem:
        return json_response({key: False, "error": problem}, 503)
    return json_response({key: True})


def _add_models(routes: Routes, models: ModelsApi, handler: InferenceHandler) -> None:
    @routes.add("GET", ["/v2"], "Server metadata", reply="ServerMetadata")
    async def server_metadata(request: Request) -> Response:
        about = {"name": "tensorgate", "version": version("tensorgate")}
        return json_response({**about, "extensions": metadata.extensions(models.settings)})

    @routes.add("GET", V2_MODEL, "Model metadata", reply="ModelMetadata")
    async def model_metadata(request: Request) -> Response:
        model = await models.load_and_describe(address_in(request))
        return json_response(metadata.model_metadata(model.name, model.versions, model.description))

    routes.add_inference(
        V2_INFER,
        handler,
        "Run a model",
        body={
            "application/json": ref("InferRequest"),
            "application/octet-stream": _JSON_THEN_BINARY,
            **TABLES,
        },
        reply={
            "application/json": ref("InferReply"),
            "application/octet-stream": _JSON_THEN_BINARY,
            **TABLES,
        },
        examples={
            "All outputs": {"inputs": [_FLOWERS]},
            "One output": {"id": "42", "inputs": [_FLOWERS], "outputs": [{"name": "species"}]},
        },
        headers=[_JSON_LENGTH],
    )


def _add_repository(routes: Routes, api: Api) -> None:
    @routes.add(
        "POST",
        ["/v2/repository/index"],
        "Every version and its state",
        body="IndexRequest",
        reply="Index",
        examples={"All": {}, "Serving": {"ready": True}},
    )
    async def index(request: Request) -> Response:
        only_ready = member(await _small_body(request, api), "ready", bool)
        statuses = await api.models.index()
        return json_response(metadata.repository_index(statuses, bool(only_ready)))

    @routes.add("POST", ["/v2/repository/models/{name}/load"], "Load a model (explicit mode)")
    async def load(request: Request) -> Response:
        headers = _admin_headers(request, api)
        if (await _small_body(request, api)).get("parameters"):
            raise InvalidInput(
                "a config or files in a load request are not supported; put them in the repository"
            )
        await api.models.load(headers, request.path_params["name"])
        return Response()

    @routes.add("POST", ["/v2/repository/models/{name}/unload"], "Unload a model (explicit mode)")
    async def unload(request: Request) -> Response:
        headers = _admin_headers(request, api)
        parameters = member(await _small_body(request, api), "parameters", dict) or {}
        with_steps = bool(member(parameters, "unload_dependents", bool))
        await api.models.unload(headers, request.path_params["name"], with_steps)
        return Response()


def _add_shared_memory(routes: Routes, api: Api) -> None:
    memory = api.shared_memory
    every, one = "/v2/systemsharedmemory", "/v2/systemsharedmemory/region/{region}"

    @routes.add("GET", [f"{every}/status", f"{one}/status"], "Registered regions", reply="Regions")
    async def status(request: Request) -> Response:
        return json_response(memory.status(request.path_params.get("region", "")))

    @routes.add(
        "POST",
        [f"{one}/register"],
        "Register a region",
        body="RegisterRequest",
    )
    async def register(request: Request) -> Response:
        memory.check_allowed()
        _check_origin(request, api, "register shared memory")
        body = await _small_body(request, api)
        offset, size = (member(body, name, int) or 0 for name in ("offset", "byte_size"))
        key = member(body, "key", str) or ""
        await memory.register(request.path_params["region"], key, offset, size)
        return Response()

    @routes.add("POST", [f"{every}/unregister", f"{one}/unregister"], "Unregister regions")
    async def unregister(request: Request) -> Response:
        _check_origin(request, api, "unregister shared memory")
        await memory.unregister(request.path_params.get("region", ""))
        return Response()


def _admin_headers(request: Request, api: Api) -> Headers:
    """Refuse, before its body is read, a request that may not load or unload."""
    headers = dict(request.scope["headers"])
    api.keys.check_admin(headers)
    _check_origin(request, api, "load or unload models")
    return headers


def _check_origin(request: Request, api: Api, action: str) -> None:
    # A browser posts a form for any page, with no preflight. It never adds a key by itself.
    origin = request.headers.get("origin", "").lower()
    has_key = api.keys.are_configured and "authorization" in request.headers
    if origin and not has_key and not _is_trusted(origin, request, api):
        raise Forbidden(
            f"a page from {quote(origin)} may not {action}; to allow it, name that origin in "
            "--cors-origins"
        )


def _is_trusted(origin: str, request: Request, api: Api) -> bool:
    # Behind a proxy that changes the host, only the browser knows that the origin is ours.
    return (
        request.headers.get("sec-fetch-site") == "same-origin"
        or origin.partition("://")[2] == request.headers.get("host", "").lower()
        or origin in allowed_origins(api.settings)
    )


def allowed_origins(settings: Settings) -> list[str]:
    return [origin.lower().rstrip("/") for origin in settings.cors_origins]


async def _small_body(request: Request, api: Api) -> dict[str, Any]:
    body = b""
    try:
        async with asyncio.timeout(api.settings.client_timeout_s):
            async for chunk in request.stream():
                body += chunk
                if len(body) > _LARGEST_SMALL_BODY:
                    raise TooLarge(f"this route takes up to {_LARGEST_SMALL_BODY} bytes")
    except TimeoutError:
        raise UploadTimeout("the body did not arrive in time") from None
    except ClientDisconnect:
        raise HungUp("the caller left during the upload") from None
    return parse_object(body) if body.strip() else {}
