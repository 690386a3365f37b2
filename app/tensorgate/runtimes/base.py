"""What a runtime is given, and what it must provide."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tensorgate.config.model_toml import ModelConfig
from tensorgate.contract import Description, Outcome, Request, Tensors
from tensorgate.runtimes.server_client import ServerClient
from tensorgate.runtimes.triton.config import TritonModel


@dataclass(frozen=True, slots=True)
class ModelSource:
    name: str
    version: int
    file: Path
    model_folder: Path
    config: ModelConfig
    triton: TritonModel | None
    server: ServerClient
    instance: int
    """Which of the version's instances this is, from 0."""

    threads: int
    """How many native threads this instance should use."""

    refuses_pickles: bool


class Runtime(ABC):
    """One loaded copy of a model. The constructor and `start` load it."""

    description: Description
    warmups: Iterable[tuple[str, Request]] = ()
    """Requests that came with the model and must pass, each with a name for its error."""

    is_async = False
    overlaps = False
    """Calls come one at a time, unless this is set and the instance is inline."""

    @abstractmethod
    def __init__(self, source: ModelSource) -> None: ...

    @abstractmethod
    def run(self, request: Request) -> Tensors | Awaitable[Tensors]:
        """Answer a checked request with arrays that nothing else will write to.

        A model that streams sends its responses through `ModelSource.server`, and returns none.
        """

    def run_listed(self, requests: Sequence[Request]) -> list[Outcome]:
        """Answer several in one call. Only for a runtime whose batching mode is "listed"."""
        raise NotImplementedError

    async def start(self) -> None:  # noqa: B027
        """The rest of loading, on the event loop of a runtime that `is_async`."""

    async def close(self) -> None:  # noqa: B027
        """Release what dropping the object would not. Runs after a failed `start` too."""
