"""TensorFlow Serving's REST API: status, metadata, predict, classify and regress.

KServe's v1 protocol is the same but for two replies, which `kserve_status` provides.
"""

from fastapi import APIRouter, Request, Response

from tensorgate.contract import Address
from tensorgate.engine.engine import Engine
from tensorgate.engine.routing import StillLoading
from tensorgate.errors import InvalidInput
from tensorgate.http.inference.handler import (
    TF_CLASSIFY,
    TF_PREDICT,
    TF_REGRESS,
    Dialect,
    Inference,
)
from tensorgate.http.routes.kserve import STUCK, is_live
from tensorgate.http.routes.openapi import (
    Endpoint,
    InferenceResponse,
    Routes,
    address_in,
    json_response,
)
from tensorgate.protocols.tfserving import metadata as tf_metadata
from tensorgate.util.text import listing

_MODEL = [f"/v1/models/{{name}}{tail}" for tail in ("", "/versions/{version}", "/labels/{label}")]
_FLOWERS = [[5.1, 3.5, 1.4, 0.2], [6.7, 3.0, 5.2, 2.3]]
_PREDICT_EXAMPLES = {
    "Rows": {"instances": _FLOWERS},
    "Columns": {"inputs": {"measurements": _FLOWERS}},
}


def add_routes(router: APIRouter, engine: Engine, inference: Inference) -> None:
    routes = Routes(router, "TensorFlow Serving")

    def run(dialect: Dialect) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            return InferenceResponse(inference, dialect, lambda: address_in(request))

        return endpoint

    def only_model() -> Address:
        names = engine.table.served_names()
        if not engine.table.is_complete:
            raise StillLoading
        if len(names) != 1:
            raise InvalidInput(
                f"name the model, as in /v1/models/NAME:predict; the server has {listing(names)}"
            )
        return Address(names[0])

    @routes.add("GET", ["/v1/models"], "The models that are served", reply="ModelList")
    async def models(request: Request) -> Response:
        return json_response({"models": engine.table.served_names()})

    @routes.add("GET", _MODEL, "The state of each version", reply="ModelStatus")
    async def status(request: Request) -> Response:
        if request.scope["path"].endswith((":predict", ":classify", ":regress")):
            raise InvalidInput("this route takes POST, with a JSON body")
        address = address_in(request)
        document = tf_metadata.model_status(engine.table.statuses(address))
        if engine.settings.kserve_status:
            document |= {"name": address.name, "ready": engine.is_model_ready(address)}
        return json_response(document)

    if engine.settings.kserve_status:

        @router.get("/", include_in_schema=False)
        async def alive() -> Response:
            if is_live(engine):
                return json_response({"status": "alive"})
            return json_response({"status": "stuck", "error": STUCK}, 503)

    paths = [f"{path}/metadata" for path in _MODEL]

    @routes.add("GET", paths, "A model's signatures", reply="SignatureMetadata")
    async def metadata(request: Request) -> Response:
        version = engine.find(address_in(request))
        spec = version.spec
        return json_response(
            tf_metadata.model_metadata(spec.name, spec.version, version.description)
        )

    routes.add(
        "POST",
        [f"{path}:predict" for path in _MODEL],
        "Run a model",
        body="PredictRequest",
        reply="PredictReply",
        examples=_PREDICT_EXAMPLES,
    )(run(TF_PREDICT))

    @routes.add(
        "POST",
        ["/v1/models:predict"],
        "Run the only model, on a server that has just one",
        body="PredictRequest",
        reply="PredictReply",
    )
    async def predict_only_model(request: Request) -> Response:
        return InferenceResponse(inference, TF_PREDICT, only_model)

    for dialect in (TF_CLASSIFY, TF_REGRESS):
        routes.add(
            "POST",
            [f"{path}:{dialect.verb}" for path in _MODEL],
            f"Run a {dialect.verb} signature on tf.Example records",
            body="ExamplesRequest",
            reply="ExamplesReply",
        )(run(dialect))
