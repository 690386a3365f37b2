"""The base class for Python models, and the context of one call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorgate.tensors.spec import TensorSpec


@dataclass(frozen=True, slots=True)
class Context:
    """The optional second argument of `Model.predict`."""

    id: str
    """The v2 request's `id`; empty if it had none, or in a batch of several ids."""

    parameters: dict[str, Any]
    """The v2 request's `parameters`, less those that are meant for the server."""

    outputs: list[str]
    """The names of the outputs that the caller wants. The others may be left out."""

    infer: Callable[..., Any]
    """`infer(model, inputs)` calls another model and returns its outputs by name.

    `version=` names a version or a label. In an `async def predict`, await it.
    """


class Model:
    """Subclass this in a `model.py`, declare `inputs` and `outputs`, and define `predict`.

    `predict(self, inputs)` takes a dict of NumPy arrays that have been checked against `inputs`,
    and returns a dict of arrays, lists or scalars. It may be async, and may take a `Context` as a
    second argument. If it yields, each dict is one response of a stream.

    One instance gets one call at a time, unless `predict` is async and `max_concurrency` is set.
    """

    inputs: Sequence[TensorSpec] = ()
    outputs: Sequence[TensorSpec] = ()

    path: Path
    """The version's folder."""

    file: Path
    """The model's file, in a class that a plug-in's entry point names."""

    parameters: dict[str, Any]
    """The `[parameters]` table of `model.toml`."""

    predict: Callable[..., Any]

    def load(self) -> Any:
        """Runs once, before any request. It may set `inputs` and `outputs`."""

    def unload(self) -> Any:
        """Runs once, after the last request."""
