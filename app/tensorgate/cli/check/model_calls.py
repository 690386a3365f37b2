"""Watches the calls that models make to each other."""

import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from time import monotonic

from tensorgate.cli.check.loader import Loader
from tensorgate.cli.check.messages import Called
from tensorgate.contract import Address, Description, Request, Tensors
from tensorgate.engine.engine import Engine
from tensorgate.engine.instances.services import ModelCalls
from tensorgate.engine.routing import StillLoading
from tensorgate.engine.stream import Stream
from tensorgate.errors import DeadlineExceeded, Fault


class WatchedCalls:
    """A `ModelCalls` that notes failures, and pauses a load that needs another model loaded."""

    def __init__(
        self, calls: ModelCalls, engine: Engine, loader: Loader, announce: Callable[[Called], None]
    ) -> None:
        self.failures: list[tuple[Address, Fault]] = []
        self._calls = calls
        self._engine = engine
        self._loader = loader
        self._announce = announce
        self._callers: Counter[str] = Counter()

    async def infer(self, caller: str, address: Address, request: Request) -> Tensors:
        async with self._watch(caller, address):
            self._announce_call(address)
            return await self._calls.infer(caller, address, request)

    async def open_stream(
        self, caller: str, address: Address, request: Request, is_bounded: bool
    ) -> Stream:
        async with self._watch(caller, address):
            self._announce_call(address)
            return await self._calls.open_stream(caller, address, request, is_bounded)

    async def describe(self, caller: str, address: Address, deadline: float) -> Description:
        async with self._watch(caller, address):
            return await self._calls.describe(caller, address, deadline)

    def waiting(
        self, caller: str, address: Address, deadline: float
    ) -> AbstractAsyncContextManager[object]:
        return self._calls.waiting(caller, address, deadline)

    @contextlib.asynccontextmanager
    async def _watch(self, caller: str, address: Address) -> AsyncIterator[None]:
        self._callers[caller] += 1
        try:
            # The load that waits may be this caller's, or one further up the chain of calls.
            loading = self._loader.current
            if loading and self._callers[loading.name] and self._is_loading(address):
                async with self._loader.paused(loading):
                    await self._wait_for_load(caller, address)
            yield
        except Fault as fault:
            self.failures.append((address, fault.reworded(str(fault))))
            raise
        finally:
            self._callers[caller] -= 1

    async def _wait_for_load(self, caller: str, address: Address) -> None:
        while True:
            deadline = monotonic() + self._engine.settings.load_timeout_s
            try:
                await self._calls.describe(caller, address, deadline)
                return
            except DeadlineExceeded:
                if not self._loader.current:  # Else it may only be waiting for its turn.
                    raise

    def _announce_call(self, address: Address) -> None:
        with contextlib.suppress(Fault):
            if self._engine.find(address).spec.config.execution != "process":
                self._announce(Called(address.name))

    def _is_loading(self, address: Address) -> bool:
        try:
            self._engine.find(address)
        except Fault as fault:
            return isinstance(fault, StillLoading)
        return False
