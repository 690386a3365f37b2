"""One model under test, with the server's own scheduler and runtimes but no port.

Every instance gets a process, so that a crash or a hang costs only the call that caused it.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from time import monotonic

from tensorgate.config.settings import Settings
from tensorgate.contract import Address, Description, Outcome, Request
from tensorgate.engine.engine import Engine
from tensorgate.engine.version import Version
from tensorgate.errors import DeadlineExceeded, Fault, LoadFailure, NotFound
from tensorgate.repository.wanted import VersionSpec, Wanted
from tensorgate.server.server import Server
from tensorgate.util.text import quote, unknown

_MOST_RESPONSES = 16
_PATIENCE_WITH_A_HANG_S = 0.1
_A_DAY_S = 86_400


class Bench(Engine):
    """It is its own controller's source, and loads other models only when they are called."""

    def __init__(self, settings: Settings, found: dict[str, Wanted]) -> None:
        super().__init__(settings)
        self.traces: dict[Address, str] = {}
        """Of the versions that failed to load."""

        self._found = found
        self._timeouts_s: dict[str, float] = {}
        self._ended_loads = 0
        self._server = Server(self)

    def scan(self) -> dict[str, Wanted]:
        return self._found

    @contextlib.asynccontextmanager
    async def holding(self, name: str) -> AsyncIterator[None]:
        """Enter once each version that `serve` would try has loaded or failed."""
        async with self._server.run(self) as self._controller:
            await self.settle(ready=True)
            self._controller.reconciler.want(name, self._found[name])
            await self._controller.reconciler.settled()
            yield

    async def load(self, load_id: int, spec: VersionSpec) -> Description:
        self._timeouts_s[spec.name] = spec.config.timeout_s or self.settings.timeout_s
        # `call` keeps the time, as only it knows how much went on loading other models.
        config = spec.config.model_copy(update={"execution": "process", "timeout_s": _A_DAY_S})
        try:
            return await super().load(load_id, replace(spec, config=config))
        except LoadFailure as failure:
            self.traces[Address(spec.name, spec.version)] = failure.trace
            raise
        finally:
            self._ended_loads += 1

    def find(self, address: Address) -> Version:
        if address.name not in self._found:
            raise NotFound(unknown("model", address.name, self._found, "the repository"))
        self._controller.reconciler.want(address.name, self._found[address.name])
        return super().find(address)

    async def call(self, address: Address, request: Request) -> Outcome:
        """A version that does not answer in time is stopped."""
        version, timeout_s = self.find(address), self._timeouts_s[address.name]
        request.deadline = monotonic() + version.timeout_s
        work = asyncio.create_task(self._outcome(address, version, request))
        ended_loads = None
        # The time starts afresh after the load of a model that this one calls.
        while ended_loads != (ended_loads := self._ended_loads):
            await asyncio.wait([work], timeout=timeout_s)
            if work.done():
                return work.result()
            await self._controller.reconciler.settled()
        work.cancel()
        await version.stop(_PATIENCE_WITH_A_HANG_S)
        message = f"model {quote(address.name)} did not answer within {timeout_s:g} s"
        return DeadlineExceeded(message)

    async def _outcome(self, address: Address, version: Version, request: Request) -> Outcome:
        try:
            if version.description.streams:
                return await self._read_stream(address, request)
            return await self.nested_calls.infer("", address, request)
        except Fault as fault:
            return fault

    async def _read_stream(self, address: Address, request: Request) -> Outcome:
        """The last of its first few responses."""
        last: Outcome = {}
        with contextlib.closing(
            await self.nested_calls.open_stream("", address, request, True)
        ) as stream:
            for _ in range(_MOST_RESPONSES):
                if isinstance(last, Fault) or (outcome := await stream.get()) is None:
                    break
                last = outcome
        return last

    async def call_together(self, address: Address, requests: list[Request]) -> list[Outcome]:
        """The queue holds these requests of one row until they fill a batch."""
        queue = self.find(address).queue
        usual = queue.max_rows, queue.delay_s
        queue.max_rows, queue.delay_s = len(requests), _A_DAY_S
        try:
            return await asyncio.gather(*(self.call(address, request) for request in requests))
        finally:
            queue.max_rows, queue.delay_s = usual
