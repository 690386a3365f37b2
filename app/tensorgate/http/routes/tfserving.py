"""TensorFlow Serving's REST API: status, metadata, predict, classify and regress.

KServe's v1 protocol is the same but for two replies, which `kserve_status` provides.
"""

from fastapi import APIRouter, Request, Response

from tensorgate.api.models import ModelsApi
from tensorgate.errors import InvalidInput
from tensorgate.http.inference.handler import InferenceHandler
from tensorgate.http.inference.table import (
    INVOCATIONS,
    TF_CLASSIFY,
    TF_MODEL,
    TF_PREDICT,
    TF_PREDICT_ONLY_MODEL,
    TF_REGRESS,
    local_path,
    match_route,
)
from tensorgate.http.routes.openapi import Routes, address_in, json_response
from tensorgate.http.routes.schemas import TABLES, ref
from tensorgate.protocols.openai import documents
from tensorgate.protocols.tfserving import metadata

_FLOWERS = [[5.1, 3.5, 1.4, 0.2], [6.7, 3.0, 5.2, 2.3]]
_PREDICT_EXAMPLES = {
    "Rows": {"instances": _FLOWERS},
    "Columns": {"inputs": {"measurements": _FLOWERS}},
}


def add_routes(router: APIRouter, models: ModelsApi, handler: InferenceHandler) -> None:
    routes = Routes(router, "TensorFlow Serving")

    @routes.add("GET", ["/v1/models"], "The models that are served", reply="ModelList")
    async def names(request: Request) -> Response:
        text_models = models.names_that(documents.answers_a_route)
        for_openai = documents.model_list(text_models) if text_models else {}
        return json_response({"models": models.served_names(), **for_openai})

    @routes.add("GET", TF_MODEL, "The state of each version", reply="ModelStatus")
    async def status(request: Request) -> Response:
        if match_route(local_path(request.scope)):
            raise InvalidInput("this route takes POST, with a JSON body")
        address = address_in(request)
        document = metadata.model_status(await models.statuses(address))
        if models.settings.kserve_status:
            document |= {"name": address.name, "ready": await models.probe(address)}
        return json_response(document)

    if models.settings.kserve_status:

        @router.get("/", include_in_schema=False)
        async def alive() -> Response:
            if problem := models.why_not_live():
                return json_response({"status": "stuck", "error": problem}, 503)
            return json_response({"status": "alive"})

    paths = [f"{path}/metadata" for path in TF_MODEL]

    @routes.add("GET", paths, "A model's signatures", reply="SignatureMetadata")
    async def signatures(request: Request) -> Response:
        model = await models.load_and_describe(address_in(request))
        return json_response(metadata.model_metadata(model.name, model.version, model.description))

    bodies = {
        "body": {"application/json": ref("PredictRequest"), **TABLES},
        "reply": {"application/json": ref("PredictReply"), **TABLES},
    }
    routes.add_inference(TF_PREDICT, handler, "Run a model", examples=_PREDICT_EXAMPLES, **bodies)
    summary = "Run the only model, on a server that has just one"
    routes.add_inference(TF_PREDICT_ONLY_MODEL, handler, summary, **bodies)
    summary = "Run the only model, as MLflow's server does"
    Routes(router, "MLflow").add_inference(
        INVOCATIONS, handler, summary, body=bodies["body"], reply="PredictReply"
    )
    for route in (TF_CLASSIFY, TF_REGRESS):
        summary = f"Run a {route.endpoint.verb} signature on tf.Example records"
        routes.add_inference(route, handler, summary, body="ExamplesRequest", reply="ExamplesReply")
