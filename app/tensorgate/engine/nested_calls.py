"""One model's calls to others. They share its deadline, and can never wait in a circle."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import replace
from time import monotonic
from typing import TYPE_CHECKING

from tensorgate.contract import Address, Description, Request, Signature, Tensors
from tensorgate.engine.stream import Stream
from tensorgate.errors import BadCall, DeadlineExceeded, InvalidInput, ModelFailure
from tensorgate.tensors.conform import conform
from tensorgate.tensors.datatypes import BY_DTYPE, DATATYPES, Array
from tensorgate.util.text import quote

if TYPE_CHECKING:
    from tensorgate.engine.engine import Engine


class NestedCalls:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._waits: Counter[tuple[str, str]] = Counter()

    async def infer(self, caller: str, address: Address, request: Request) -> Tensors:
        async with self.waiting(caller, address, _deadline(request)):
            version = await self._engine.find_when_loaded(address)
            request = _checked(request, version.description, address)
            *_, outputs = await self._engine.infer(address, version, request)
            return outputs

    async def open_stream(
        self, caller: str, address: Address, request: Request, is_bounded: bool
    ) -> Stream:
        async with self.waiting(caller, address, _deadline(request)):
            version = await self._engine.find_when_loaded(address)
            request = _checked(request, version.description, address)
            return await self._engine.open_stream(address, version, request, is_bounded)

    async def describe(self, caller: str, address: Address, deadline: float) -> Description:
        async with self.waiting(caller, address, deadline):
            return (await self._engine.find_when_loaded(address)).description

    @contextlib.asynccontextmanager
    async def waiting(self, caller: str, address: Address, deadline: float) -> AsyncIterator[None]:
        name = address.name
        if circle := self._path(name, caller):
            names = " -> ".join(map(quote, [caller, *circle]))
            raise ModelFailure(f"calling {quote(name)} would make models wait in a circle: {names}")
        self._waits[caller, name] += 1
        try:
            async with asyncio.timeout(deadline - monotonic()):
                yield
        except TimeoutError:
            raise DeadlineExceeded(f"time ran out in a call to model {quote(name)}") from None
        finally:
            self._waits -= Counter([(caller, name)])

    def _path(self, start: str, goal: str) -> list[str]:
        """The models through which `start` is waiting for `goal`, if it is."""
        if start == goal:
            return [goal]
        paths = (self._path(callee, goal) for caller, callee in self._waits if caller == start)
        return next(([start, *path] for path in paths if path), [])


def _deadline(request: Request) -> float:
    if request.timeout_s:
        request.deadline = min(request.deadline, monotonic() + request.timeout_s)
    return request.deadline


def _checked(request: Request, description: Description, address: Address) -> Request:
    """The arrays are copies, so the callee may write to them."""
    try:
        signature = description.signature(request.signature)
        inputs = {name: _copy(name, array, signature) for name, array in request.inputs.items()}
        outputs = request.outputs or signature.default_outputs
        request = replace(request, inputs=inputs, outputs=outputs)
        signature.check(request)
    except InvalidInput as fault:
        raise BadCall(f"calling {quote(address.name)}: {fault}") from None
    return request


def _copy(name: str, array: Array, signature: Signature) -> Array:
    if signature.table:
        return array.copy()
    spec = signature.variant(signature.input(name), BY_DTYPE[array.dtype].name)
    try:
        return conform(array, DATATYPES[spec.datatype])
    except ValueError as error:
        raise InvalidInput(f"input {quote(name)}: {error}") from None
