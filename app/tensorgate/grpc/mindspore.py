"""MindSpore's `ms_serving.MSService`, whose requests name no model."""

from collections.abc import Callable

from tensorgate.api.caller import Endpoint
from tensorgate.contract import Address
from tensorgate.errors import Code, InvalidInput
from tensorgate.grpc.methods import Methods
from tensorgate.grpc.rpc import Rpc
from tensorgate.grpc.tfserving import STREAM_ADVICE
from tensorgate.protocols.messages import Message
from tensorgate.protocols.mindspore.predict import decode
from tensorgate.protocols.protobuf import WEIGHT
from tensorgate.util.text import listing

_PREDICT = Endpoint(decode, "mindspore-grpc", "predict", STREAM_ADVICE, WEIGHT)


def register(methods: Methods) -> None:
    api = methods.api

    def locate(data: bytes, reserve: Callable[[int], None]) -> tuple[Address, bytes]:
        chosen = api.settings.mindspore_model
        names = [chosen] if chosen else api.models.served_names(must_be_all=True)
        if len(names) != 1:
            raise InvalidInput(
                f"a MindSpore request names no model, and the server has {listing(names)}; "
                "start it with --mindspore-model NAME",
                code=Code.FAILED_PRECONDITION,
            )
        return Address(names[0]), data

    async def predict(rpc: Rpc) -> bytes:
        with rpc.begin(_PREDICT) as call:
            if not (data := await rpc.only_request()):
                return b""
            await rpc.accept(call, data, locate)
            return await call.result()

    async def test(request: Message, rpc: Rpc) -> bytes:
        return b""

    methods.unary("ms_serving.MSService/Predict", predict)
    methods.plain("ms_serving.MSService/Test", test)
