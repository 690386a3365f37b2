"""How a model reaches the server that runs it: from any thread, and from its own process."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, Concatenate, NamedTuple, ParamSpec, Protocol, TypeAlias, TypeVar

from tensorgate.contract import Address, Description, Outcome, Request, Tensors
from tensorgate.errors import Fault, ModelFailure, Reason
from tensorgate.telemetry import metrics

P = ParamSpec("P")
T = TypeVar("T")


class Order(NamedTuple):
    """Tells an instance whose calls overlap to start a call. With no requests, to cancel it."""

    call_id: int
    requests: list[Request]


class Services(Protocol):
    """What a model may ask of the server.

    Arguments go by position, and may be pickled. So they must hold nothing of the model's own
    classes; see `plain_text`.
    """

    async def infer(self, address: Address, request: Request, /) -> Tensors: ...

    async def describe(self, address: Address, /) -> Description:
        """Waits for a model that is loading."""

    async def open_stream(self, address: Address, request: Request, is_bounded: bool, /) -> int:
        """Return a handle. A bounded stream makes its model wait for the reader.

        Any other does so later, and never while the reader waits for a model.
        """

    async def next_response(self, handle: int, /) -> Tensors | None:
        """None after the last. A response that is a fault is raised."""

    async def close_stream(self, handle: int, /) -> None: ...

    async def respond(self, call_id: int, outcomes: list[Outcome], is_last: bool, /) -> bool:
        """False once the caller has left. A warm-up has no caller, and never leaves."""

    async def is_cancelled(self, call_id: int, /) -> bool: ...

    async def next_order(self) -> Order | None:
        """For the engine's own use, as is `end_call`. None when the instance is to unload."""

    async def end_call(self, call_id: int, outcomes: list[Outcome] | Fault, /) -> None: ...

    async def is_ready(self, address: Address, /) -> bool: ...

    async def report_readiness(self, is_ready: bool, /) -> None:
        """For a model with a check of its own: once as it loads, then whenever it is asked."""

    async def wait_for_probe(self) -> bool:
        """Returns when the model is to run that check. False once it is being unloaded."""

    async def load_model(self, name: str, /) -> None: ...

    async def unload_model(self, name: str, with_steps: bool, /) -> None: ...

    async def log_warning(self, message: str, /) -> None: ...

    async def measure(
        self,
        series: metrics.Series,
        labels: tuple[str, ...],
        change: metrics.Change,
        value: float,
        /,
    ) -> None: ...


Method: TypeAlias = Callable[Concatenate[Services, P], Awaitable[T]]


class ServerClient:
    """Calls the server's `Services`, as in `client.ask(Services.infer, address, request)`."""

    def __init__(
        self, submit: Callable[[str, tuple[object, ...]], Future[Any]], may_block: bool
    ) -> None:
        self._submit = submit
        self.may_block = may_block

    def ask(self, method: Method[P, T], *arguments: P.args, **named: P.kwargs) -> T:
        """Wait for the answer, or raise its fault."""
        if not self.may_block:
            raise ModelFailure(
                "an inline model would block the server here; make predict async, or use "
                'execution = "thread"',
                reason=Reason.CODE_ERROR,
            )
        return self.tell(method, *arguments, **named).result()

    async def ask_async(self, method: Method[P, T], *arguments: P.args, **named: P.kwargs) -> T:
        return await asyncio.wrap_future(self.tell(method, *arguments, **named))

    def tell(self, method: Method[P, T], *arguments: P.args, **named: P.kwargs) -> Future[T]:
        """Send the call, and do not wait."""
        return self._submit(method.__name__, arguments)


def plain_text(value: object, what: str) -> str:
    """An exact `str`. A subclass of the model's, such as an enum, does not exist in the server."""
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a str, got {type(value).__name__}")
    return str.__str__(value)
