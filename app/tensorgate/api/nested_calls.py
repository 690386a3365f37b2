"""One model's calls to others. They share its deadline, and can never wait in a circle."""

import contextlib
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

from tensorgate.api.call.call import Call
from tensorgate.api.caller import Endpoint
from tensorgate.api.inference import InferenceApi
from tensorgate.contract import Address, Description, Request, Response, Tensors
from tensorgate.engine.stream import Stream
from tensorgate.errors import BadCall, InvalidInput, ModelFailure
from tensorgate.util.text import quote


@dataclass(slots=True)
class LocalRequest:
    """A request made of values in memory. Its reply is the response as it is."""

    request: Request

    def reply(self, response: Response) -> Response:
        return response


def _bind(message: tuple[Address, Request], description: Description) -> LocalRequest:
    """The arrays are copies, so the callee may write to them."""
    address, request = message
    try:
        signature = description.signature(request.signature)
        outputs = tuple(signature.output(name).name for name in request.outputs)
        inputs = signature.bind(request.inputs)
    except InvalidInput as fault:
        raise BadCall(f"calling {quote(address.name)}: {fault}") from None
    return LocalRequest(
        replace(request, inputs=inputs, outputs=outputs or signature.default_outputs)
    )


_NESTED = Endpoint(
    _bind, stream_advice="call it in BLS with decoupled=True, or with stream() in process"
)


class NestedCalls:
    """Runs the calls that come from inside the process. `caller` is the calling model's name."""

    def __init__(self, api: InferenceApi) -> None:
        self._api = api
        self._waits: Counter[tuple[str, str]] = Counter()

    async def infer(self, caller: str, address: Address, request: Request) -> Tensors:
        async with self.waiting(caller, address, request.deadline) as call:
            await self._api.engine.find_when_loaded(address)
            call.routing_key = request.routing_key
            call.accept(address, (address, request))
            return (await call.result()).outputs

    async def open_stream(
        self, caller: str, address: Address, request: Request, is_bounded: bool
    ) -> Stream:
        async with self.waiting(caller, address, request.deadline) as call:
            await self._api.engine.find_when_loaded(address)
            call.routing_key = request.routing_key
            call.accept(address, (address, request))
            return await call.open_stream(is_bounded)

    async def describe(self, caller: str, address: Address, deadline: float) -> Description:
        async with self.waiting(caller, address, deadline):
            return (await self._api.engine.find_when_loaded(address)).description

    @contextlib.asynccontextmanager
    async def waiting(
        self, caller: str, address: Address, deadline: float
    ) -> AsyncIterator[Call[tuple[Address, Request], Response]]:
        """Note that `caller` waits for the model at `address`, until `deadline` at most."""
        name = address.name
        if circle := self._path(name, caller):
            names = " -> ".join(map(quote, [caller, *circle]))
            raise ModelFailure(f"calling {quote(name)} would make models wait in a circle: {names}")
        self._waits[caller, name] += 1
        answered = None
        try:
            with self._api.begin_local(_NESTED, name, deadline) as call:
                yield call
            answered = Address(call.model, call.queued_version)
        finally:
            self._api.cache.note_call(caller, address, answered)
            self._waits -= Counter([(caller, name)])

    def _path(self, start: str, goal: str) -> list[str]:
        """The models through which `start` is waiting for `goal`, if it is."""
        if start == goal:
            return [goal]
        paths = (self._path(callee, goal) for caller, callee in self._waits if caller == start)
        return next(([start, *path] for path in paths if path), [])
