"""What a runtime is given, and what it must provide."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from tensorgate.inference import Description, Request, Tensors
from tensorgate.model_config import ModelConfig

CallModel: TypeAlias = Callable[[str, Tensors], Tensors]
"""Calls another model by name, and blocks until it answers."""


@dataclass(frozen=True, slots=True)
class ModelSource:
    file: Path
    config: ModelConfig
    threads: int
    """How many native threads this instance should use."""


class Runtime(ABC):
    """One loaded copy of a model. The constructor loads it; calls come one at a time."""

    description: Description
    is_async = False

    @abstractmethod
    def __init__(self, source: ModelSource) -> None: ...

    @abstractmethod
    def run(self, request: Request, call_model: CallModel) -> Tensors | Awaitable[Tensors]:
        """Answer a checked request with arrays that nothing else will write to."""

    async def start(self) -> None:  # noqa: B027
        """The rest of loading, on the event loop of a runtime that `is_async`."""

    async def close(self) -> None:  # noqa: B027
        """Release what dropping the object would not. Runs after a failed `start` too."""
