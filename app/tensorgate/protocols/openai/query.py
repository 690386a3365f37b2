"""What all requests of this dialect share. Each names its model in its body.

So the body is read before the model is known, into a `Query`. Once the model has been found,
`Query.bind` completes the request for it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

import numpy as np

from tensorgate.contract import Description, Request, Response
from tensorgate.errors import ModelFailure, Reason
from tensorgate.protocols.base import Body, Reply
from tensorgate.protocols.openai.members import Members, refusal
from tensorgate.runtimes.text.signatures import TEXT_SIGNATURE, Task
from tensorgate.tensors.datatypes import Array
from tensorgate.tensors.json.document import read_document
from tensorgate.tensors.spec import TensorSpec
from tensorgate.util.text import quote

# These describe the caller, and change no answer at OpenAI either.
_LABELS = ("user", "safety_identifier", "prompt_cache_key", "metadata")


class Query(ABC):
    """One request, read from its body. It also encodes the replies."""

    task: ClassVar[Task]
    extra_outputs: ClassVar[tuple[TensorSpec, ...]]
    """Used if the model declares them."""

    harmless: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    """For options that we lack, the values that ask for nothing."""

    streams = False

    def __init__(self, document: dict[str, Any]) -> None:
        members = Members(document)
        self.model: str = members.take("model", str) or ""
        self.request = Request({}, ())
        self._read(members)
        for name in _LABELS:
            members.pop(name)
        members.close(self.harmless)

    @classmethod
    def read(cls, body: Body) -> Self:
        return read_document(body.json, cls)

    def bind(self, description: Description) -> Self:
        if (signature := self.task.find(description)) is None:
            problem = f"{quote(self.model)} does not answer this route, which needs {self.needs()}"
            cause = description.unusable.get(TEXT_SIGNATURE)
            raise refusal("model", f"{problem}; {cause}" if cause else problem)
        wanted = (*self.task.outputs, *self.extra_outputs)
        self.request.signature = signature.name
        self.request.outputs = tuple(x.name for x in wanted if x.name in signature.outputs)
        signature.check(self.request)
        return self

    @classmethod
    def needs(cls) -> str:
        return f"a model that takes {_shown(cls.task.inputs)} and gives {_shown(cls.task.outputs)}"

    @abstractmethod
    def _read(self, members: Members) -> None:
        """Take the route's own members, and set the request's inputs and parameters."""

    @abstractmethod
    def reply(self, response: Response) -> Reply: ...

    def last_events(self) -> list[Reply]:
        """What follows the model's last response, in a query that `streams`."""
        raise NotImplementedError

    def _rows(self, response: Response) -> Array:
        """The task's output, which must have finite numbers for each row that went in."""
        name, sent = self.task.outputs[0].name, len(next(iter(self.request.inputs.values())))
        rows = response.outputs.get(name, np.empty(0))
        if len(rows) == sent and np.isfinite(rows).all():
            return rows
        problem = "NaN or infinity" if len(rows) == sent else f"{len(rows)} rows for {sent} texts"
        raise ModelFailure(
            f"model {quote(response.model)} failed: output {quote(name)} has {problem}",
            reason=Reason.BROKE_CONTRACT,
        )


def total(outputs: Mapping[str, Array], name: str) -> int:
    """A count of tokens; 0 if the model gives none."""
    return int(outputs[name].sum()) if name in outputs else 0


def _shown(specs: Iterable[TensorSpec]) -> str:
    return " and ".join(f"{quote(x.name)} ({x.datatype} {list(x.shape or ())})" for x in specs)
