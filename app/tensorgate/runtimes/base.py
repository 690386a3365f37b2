"""What a runtime is given, and what it must provide."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorgate.config.model_toml import ModelConfig
from tensorgate.contract import Description, Outcome, Request, Tensors
from tensorgate.runtimes.format import Manifest
from tensorgate.runtimes.server_client import ServerClient
from tensorgate.tensors.datatypes import Array

holds_one_model = threading.Event()
"""Set in a process that holds one model and nothing else, where a runtime may change more."""


@dataclass(frozen=True, slots=True)
class ModelSource:
    """What a runtime needs to load one copy of a model."""

    name: str
    version: int
    file: Path
    model_folder: Path
    config: ModelConfig
    manifest: Manifest
    server: ServerClient
    instance: int
    """Which of the version's instances this is, from 0."""

    threads: int
    """How many native threads this instance should use."""

    refuses_pickles: bool
    trusts_hub_code: bool = False


class Outputs(dict[str, Array]):
    """Tensors that come with a response's parameters, which must be plain JSON values."""

    def __init__(self, tensors: Tensors, parameters: dict[str, Any]) -> None:
        super().__init__(tensors)
        self.parameters = parameters


class Runtime(ABC):
    """One loaded copy of a model. It needs no locks, as only one of its methods runs at a time.

    The order is: the constructor, `start`, `run` for each warm-up, `run` or `run_listed` for each
    call, and `close`. `description` must be set when `start` returns. If the constructor raises,
    `close` is not called. From the constructor to the last warm-up, no other model in the process
    is loading, except while this one waits for the server.

    Under "thread" and "process", one thread makes all of these calls. Under "inline", calls run on
    the server's event loop and the constructor runs on another thread; so do `start`, the warm-ups
    and `close`, unless the runtime `is_async`.
    """

    description: Description
    warmups: Iterable[tuple[str, Request]] = ()
    """Requests that came with the model and must pass, each with a name for its error."""

    is_async = False
    """Whether its methods need an event loop. That loop keeps running between calls."""

    checks_outputs = False
    """Whether its outputs are sure to have their declared shapes."""

    overlaps = False
    """Whether several calls of `run` may be under way on its event loop, and be cancelled."""

    may_share_outputs = False
    """Set from outside while a call's outputs are copied before the model runs again. The runtime
    may then answer with the model's own arrays."""

    @abstractmethod
    def __init__(self, source: ModelSource) -> None: ...

    @abstractmethod
    def run(self, request: Request) -> Tensors | Awaitable[Tensors]:
        """Answer a checked request with arrays that nothing else will write to.

        A model that streams sends its responses through `ModelSource.server`, and returns none.
        """

    def run_listed(self, requests: Sequence[Request]) -> list[Outcome]:
        """Answer several in one call. Only for batching mode "listed", or `listed_rows`."""
        raise NotImplementedError

    async def start(self) -> None:  # noqa: B027
        """The rest of loading, on the event loop of a runtime that `is_async`."""

    async def close(self) -> None:  # noqa: B027
        """Release what dropping the object would not. Runs after a failed `start` too."""
