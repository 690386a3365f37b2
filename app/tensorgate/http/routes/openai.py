"""OpenAI's routes. Under /v1 the list of models is shared with TF-Serving's API."""

from fastapi import APIRouter, Request, Response

from tensorgate.api.models import ModelsApi
from tensorgate.contract import Address
from tensorgate.errors import NotFound
from tensorgate.http.inference import table
from tensorgate.http.inference.handler import InferenceHandler
from tensorgate.http.routes.openapi import Routes, json_response
from tensorgate.http.routes.schemas import ref
from tensorgate.protocols.openai import documents
from tensorgate.util.text import quote

_GENERATED = {"application/json": ref("Completion"), "text/event-stream": {"type": "string"}}


def add_routes(router: APIRouter, models: ModelsApi, handler: InferenceHandler) -> None:
    routes = Routes(router, "OpenAI (needs a text model)", error="OpenAiError")

    for route, summary, body, reply in (
        (table.EMBEDDINGS, "Embed texts", "EmbeddingsRequest", "EmbeddingsReply"),
        (table.RERANK, "Sort documents by relevance", "RerankRequest", "RerankReply"),
        (table.CHAT, "Write a chat's next message", "ChatRequest", _GENERATED),
        (table.COMPLETIONS, "Continue a prompt", "CompletionRequest", _GENERATED),
    ):
        routes.add_inference(route, handler, summary, body=body, reply=reply)

    @routes.add("GET", ["/openai/v1/models"], "The text models", reply="OpenAiModels")
    async def names(request: Request) -> Response:
        return json_response(documents.model_list(models.names_that(documents.answers_a_route)))

    @routes.add("GET", ["/openai/v1/models/{name:path}"], "One text model", reply="OpenAiModel")
    async def one(request: Request) -> Response:
        name = models.served_name(request.path_params["name"])
        model = await models.load_and_describe(Address(name))
        if not documents.answers_a_route(model.description):
            raise NotFound(f"model {quote(model.name)} answers none of OpenAI's routes")
        return json_response(documents.model(model.name))
