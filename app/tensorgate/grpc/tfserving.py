"""TF-Serving's `PredictionService` and `ModelService`."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from google.protobuf import json_format, text_format

from tensorgate.api.caller import Endpoint
from tensorgate.contract import Address
from tensorgate.errors import InvalidInput, NotFound
from tensorgate.grpc.methods import Methods
from tensorgate.grpc.rpc import Rpc
from tensorgate.protocols.messages import Message, message_class
from tensorgate.protocols.protobuf import WEIGHT, Encoded
from tensorgate.protocols.tfserving import grpc as codec
from tensorgate.protocols.tfserving.metadata import model_status, signature_defs
from tensorgate.util.text import listing

log = logging.getLogger("tensorgate")

_PREDICTION = "tensorflow.serving.PredictionService"
_MODELS = "tensorflow.serving.ModelService"
STREAM_ADVICE = "call it with inference.GRPCInferenceService/ModelStreamInfer"
_SIGNATURE_DEF = "signature_def"
_TASK = Endpoint(codec.decode_task, "tfserving-grpc", "multi_inference", STREAM_ADVICE, WEIGHT)


def register(methods: Methods) -> None:
    services = _Services(methods)
    as_content = methods.api.settings.tfserving_tensor_content
    decoders: dict[str, Any] = {
        "Predict": partial(codec.decode_predict, as_content=as_content),
        "Classify": partial(codec.decode_examples, method=codec.CLASSIFY),
        "Regress": partial(codec.decode_examples, method=codec.REGRESS),
    }
    for name, decode in decoders.items():
        endpoint = Endpoint(decode, "tfserving-grpc", name.lower(), STREAM_ADVICE, WEIGHT)
        methods.inference(f"{_PREDICTION}/{name}", endpoint, services.locate)
    methods.unary(f"{_PREDICTION}/MultiInference", services.multi_inference)
    methods.plain(f"{_PREDICTION}/GetModelMetadata", services.metadata)
    methods.plain(f"{_MODELS}/GetModelStatus", services.status)
    methods.plain(f"{_MODELS}/HandleReloadConfigRequest", services.reload_config)


class _Services:
    def __init__(self, methods: Methods) -> None:
        self._models = methods.api.models
        self._max_size = int(methods.api.settings.max_body_size)

    def locate(self, data: bytes, reserve: Callable[[int], None]) -> tuple[Address, Encoded]:
        return codec.read_address(data), Encoded(data, self._max_size, reserve)

    async def multi_inference(self, rpc: Rpc) -> bytes:
        """Each task is a call of its own, to the version that answered the first."""
        data: bytes | None = None
        done: list[codec.TaskReply] = []

        def locate(data: bytes, reserve: Callable[[int], None]) -> tuple[Address, codec.Tasks]:
            address, tasks = (done[-1].address, done[-1].left) if done else codec.read_tasks(data)
            return address, codec.Tasks(Encoded(data, self._max_size, reserve), tasks)

        while not done or done[-1].left:
            try:
                with rpc.begin(_TASK) as call:
                    data = data or await rpc.only_request()
                    await rpc.accept(call, data, locate)
                    done.append(await call.result())
            except NotFound:
                if not done or self._models.is_model_ready(done[-1].address):
                    raise
                done.clear()  # That version has been replaced, so all run on its successor.
        return b"".join(reply.data for reply in done)

    async def metadata(self, request: Message, rpc: Rpc) -> Message:
        if (asked := set(request.metadata_field)) != {_SIGNATURE_DEF}:
            raise InvalidInput(f"metadata_field must be {_SIGNATURE_DEF!r}, got {listing(asked)}")
        model = await self._models.load_and_describe(
            codec.read_address(request.SerializeToString())
        )
        signatures = json_format.ParseDict(
            {_SIGNATURE_DEF: signature_defs(model.description)},
            message_class("tensorflow.serving.SignatureDefMap")(),
            ignore_unknown_fields=True,
        )
        spec = {"name": model.name, "version": {"value": model.version}}
        reply = message_class("tensorflow.serving.GetModelMetadataResponse")(model_spec=spec)
        reply.metadata[_SIGNATURE_DEF].Pack(signatures)
        return reply

    async def status(self, request: Message, rpc: Rpc) -> Message:
        address = codec.read_address(request.SerializeToString())._replace(label=None)
        reply = message_class("tensorflow.serving.GetModelStatusResponse")()
        return json_format.ParseDict(model_status(await self._models.statuses(address)), reply)

    async def reload_config(self, request: Message, rpc: Rpc) -> dict[str, Any]:
        if not request.config.HasField("model_config_list"):
            raise InvalidInput("the request's config needs a model_config_list")
        # As text, it is what a model config file holds, and is read by the same rules.
        make_text = partial(text_format.MessageToString, request.config)
        await self._models.replace_config(rpc.caller.headers, make_text)
        if request.metric_names:
            log.warning("a config reload asked for metric_names, which are not reported")
        return {"status": {}}
