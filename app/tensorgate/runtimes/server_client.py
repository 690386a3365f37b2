"""How a model reaches the server that runs it: from any thread, and from its own process."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Literal, TypeAlias

from tensorgate.errors import ModelFailure

Method: TypeAlias = Literal[
    "infer",
    "describe",
    "open_stream",
    "next_response",
    "close_stream",
    "respond",
    "is_cancelled",
    "is_ready",
    "load_model",
    "unload_model",
    "measure",
]
"""Each is a method of the server's `ModelServices`, which says what it takes and gives."""


class ServerClient:
    def __init__(
        self, submit: Callable[[Method, tuple[object, ...]], Future[Any]], may_block: bool
    ) -> None:
        self._submit = submit
        self.may_block = may_block

    def ask(self, method: Method, *arguments: object) -> Any:
        """Wait for the answer, or raise its fault."""
        if not self.may_block:
            raise ModelFailure(
                "an inline model would block the server here; make predict async, or use "
                'execution = "thread"'
            )
        return self._submit(method, arguments).result()

    async def ask_async(self, method: Method, *arguments: object) -> Any:
        return await asyncio.wrap_future(self._submit(method, arguments))

    def tell(self, method: Method, *arguments: object) -> None:
        self._submit(method, arguments)
