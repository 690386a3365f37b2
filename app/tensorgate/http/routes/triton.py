"""Triton's extensions to v2: generate, config and statistics; and a clear no to the others."""

from fastapi import APIRouter, Request, Response

from tensorgate.api.models import ModelsApi
from tensorgate.errors import InvalidInput
from tensorgate.http.inference.handler import InferenceHandler
from tensorgate.http.inference.table import V2_GENERATE, V2_GENERATE_STREAM, V2_MODEL
from tensorgate.http.routes.openapi import Routes, address_in, json_response
from tensorgate.http.routes.schemas import ref
from tensorgate.protocols.kserve import metadata

_GENERATE_EXAMPLES = {"One flower": {"measurements": [5.1, 3.5, 1.4, 0.2]}}
_NOT_SUPPORTED = {
    "/v2/cudasharedmemory/{rest:path}": "CUDA shared memory is not supported; send binary tensors",
    "/v2/trace/setting": "trace settings are not supported; see --tracing",
    "/v2/models/{name}/trace/setting": "trace settings are not supported; see --tracing",
    "/v2/logging": "log settings are not supported; see --log-level",
}


def add_routes(router: APIRouter, models: ModelsApi, handler: InferenceHandler) -> None:
    """Before v2's own, where /v2/models/stats would be taken for a model."""
    routes = Routes(router, "Triton's extensions")

    def under_models(tail: str) -> list[str]:
        return [f"{path}/{tail}" for path in V2_MODEL]

    routes.add_inference(
        V2_GENERATE,
        handler,
        "Run a model on one flat object",
        body="GenerateRequest",
        reply="GenerateReply",
        examples=_GENERATE_EXAMPLES,
    )
    routes.add_inference(
        V2_GENERATE_STREAM,
        handler,
        "The same, with an event for each response",
        body="GenerateRequest",
        reply={"text/event-stream": ref("GenerateEvent")},
        examples=_GENERATE_EXAMPLES,
    )

    @routes.add("GET", under_models("config"), "A model's config", reply="TritonConfig")
    async def config(request: Request) -> Response:
        model = await models.load_and_describe(address_in(request))
        return json_response(metadata.model_config(model.name, model.description, model.config))

    paths = ["/v2/models/stats", *under_models("stats")]

    @routes.add("GET", paths, "Counts since each version was loaded", reply="Statistics")
    async def statistics(request: Request) -> Response:
        rows = await models.statistics(address_in(request) if request.path_params else None)
        return json_response(metadata.model_statistics(rows))

    for path, reason in _NOT_SUPPORTED.items():
        _refuse(router, path, reason)


def _refuse(router: APIRouter, path: str, reason: str) -> None:
    @router.api_route(path, methods=["GET", "POST"], include_in_schema=False)
    async def endpoint() -> None:
        raise InvalidInput(reason)
