"""How a model's calls to other models get from the engine up to the API."""

from contextlib import AbstractAsyncContextManager
from typing import Protocol

from tensorgate.contract import Address, Description, Request, Tensors
from tensorgate.engine.stream import Stream


class ModelCalls(Protocol):
    """`api.nested_calls` implements this. `caller` is the calling model's name."""

    async def infer(self, caller: str, address: Address, request: Request) -> Tensors: ...

    async def open_stream(
        self, caller: str, address: Address, request: Request, is_bounded: bool
    ) -> Stream: ...

    async def describe(self, caller: str, address: Address, deadline: float) -> Description: ...

    def waiting(
        self, caller: str, address: Address, deadline: float
    ) -> AbstractAsyncContextManager[object]: ...
