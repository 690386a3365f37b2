"""KServe v2: health, metadata, inference and the repository."""

import asyncio
import contextlib
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.requests import ClientDisconnect

from tensorgate.api.auth import Keys
from tensorgate.engine.engine import Engine
from tensorgate.errors import Fault, HungUp, InvalidInput, TooLarge, UploadTimeout
from tensorgate.http.inference.handler import V2_INFER, Inference
from tensorgate.http.routes.openapi import InferenceResponse, Routes, address_in, json_response
from tensorgate.http.routes.schemas import ref
from tensorgate.protocols.kserve import metadata as v2_metadata
from tensorgate.protocols.kserve.request import member
from tensorgate.tensors.json.document import parse_object
from tensorgate.util.text import quote

MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
STUCK = "a model's thread is stuck"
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


def add_routes(router: APIRouter, engine: Engine, inference: Inference, keys: Keys) -> None:
    _add_health(Routes(router, "Health"), engine)
    _add_models(Routes(router, "KServe v2"), engine, inference)
    _add_repository(Routes(router, "Repository"), engine, keys)


def is_live(engine: Engine) -> bool:
    """With several workers a stuck one is replaced, and the server as a whole is fine."""
    return not engine.is_stuck or engine.settings.workers > 1


def _add_health(routes: Routes, engine: Engine) -> None:
    @routes.add("GET", ["/v2/health/live"], "Whether the server is alive", reply="Live")
    async def live(request: Request) -> Response:
        if is_live(engine):
            return json_response({"live": True})
        return json_response({"live": False, "error": STUCK}, 503)

    @routes.add("GET", ["/v2/health/ready"], "Whether it takes traffic", reply="Ready")
    async def ready(request: Request) -> Response:
        if engine.is_ready:
            return json_response({"ready": True})
        reason = "short of a model" if engine.table.is_complete else "loading its models"
        reason = "shutting down" if engine.is_draining else reason
        return json_response({"ready": False, "error": f"the server is {reason}"}, 503)

    paths = [f"{path}/ready" for path in MODEL_PATHS]

    @routes.add("GET", paths, "Whether a model takes traffic", reply="Ready")
    async def model_ready(request: Request) -> Response:
        name = request.path_params["name"]
        with contextlib.suppress(Fault):
            if engine.is_model_ready(address_in(request)):
                return json_response({"name": name, "ready": True})
        # No reason and no other names, because probes need no key.
        error = f"model {quote(name)} is not ready"
        status = 400 if name in engine.table.views else 404
        return json_response({"name": name, "ready": False, "error": error}, status)


def _add_models(routes: Routes, engine: Engine, inference: Inference) -> None:
    @routes.add("GET", ["/v2"], "Server metadata", reply="ServerMetadata")
    async def server_metadata(request: Request) -> Response:
        about = {"name": "tensorgate", "version": version("tensorgate")}
        return json_response({**about, "extensions": v2_metadata.EXTENSIONS})

    @routes.add("GET", MODEL_PATHS, "Model metadata", reply="ModelMetadata")
    async def model_metadata(request: Request) -> Response:
        address = address_in(request)
        description = engine.find(address).description
        served = engine.table.view(address.name).serving
        versions = [number for number in served if address.version in (None, number)]
        return json_response(v2_metadata.model_metadata(address.name, versions, description))

    @routes.add(
        "POST",
        [f"{path}/infer" for path in MODEL_PATHS],
        "Run a model",
        body={
            "application/json": ref("InferRequest"),
            "application/octet-stream": _JSON_THEN_BINARY,
        },
        reply={
            "application/json": ref("InferReply"),
            "application/octet-stream": _JSON_THEN_BINARY,
        },
        examples={
            "All outputs": {"inputs": [_FLOWERS]},
            "One output": {"id": "42", "inputs": [_FLOWERS], "outputs": [{"name": "species"}]},
        },
        headers=[_JSON_LENGTH],
    )
    async def infer(request: Request) -> Response:
        return InferenceResponse(inference, V2_INFER, lambda: address_in(request))


def _add_repository(routes: Routes, engine: Engine, keys: Keys) -> None:
    @routes.add(
        "POST",
        ["/v2/repository/index"],
        "Every version and its state",
        body="IndexRequest",
        reply="Index",
        examples={"All": {}, "Serving": {"ready": True}},
    )
    async def index(request: Request) -> Response:
        only_ready = member(await _small_body(request, engine), "ready", bool)
        statuses = dict.fromkeys(await engine.control.loadable_models(), ()) | {
            name: view.statuses for name, view in engine.table.views.items()
        }
        return json_response(v2_metadata.repository_index(statuses, bool(only_ready)))

    @routes.add("POST", ["/v2/repository/models/{name}/load"], "Load a model (explicit mode)")
    async def load(request: Request) -> Response:
        keys.check_admin(request.scope)
        if (await _small_body(request, engine)).get("parameters"):
            raise InvalidInput(
                "a config or files in a load request are not supported; put them in the repository"
            )
        await engine.control.load_model(request.path_params["name"])
        return Response()

    @routes.add("POST", ["/v2/repository/models/{name}/unload"], "Unload a model (explicit mode)")
    async def unload(request: Request) -> Response:
        keys.check_admin(request.scope)
        parameters = member(await _small_body(request, engine), "parameters", dict) or {}
        with_steps = bool(member(parameters, "unload_dependents", bool))
        await engine.control.unload_model(request.path_params["name"], with_steps)
        return Response()


async def _small_body(request: Request, engine: Engine) -> dict[str, Any]:
    body = b""
    try:
        async with asyncio.timeout(engine.settings.client_timeout_s):
            async for chunk in request.stream():
                body += chunk
                if len(body) > _LARGEST_SMALL_BODY:
                    raise TooLarge(f"this route takes up to {_LARGEST_SMALL_BODY} bytes")
    except TimeoutError:
        raise UploadTimeout("the body did not arrive in time") from None
    except ClientDisconnect:
        raise HungUp("the caller left during the upload") from None
    return parse_object(body) if body.strip() else {}
