"""The signature of each task. Any model that has one does that task, whatever runs it.

The tensors here are the least that a model must declare; docs/text.md has the rest.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensorgate.contract import DEFAULT_SIGNATURE, Description, Signature, Tensors
from tensorgate.runtimes.base import Outputs
from tensorgate.tensors.spec import TensorSpec

TEXT_SIGNATURE = "text"
"""The name of the signature that takes text, where the default one may take token ids."""

TRUNCATED = "truncated"
"""The response parameter that counts the rows whose text was cut. It is absent if none was."""


@dataclass(frozen=True, slots=True)
class Task:
    """The inputs that a task's callers send, and the outputs that they count on."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    def find(self, description: Description) -> Signature | None:
        """The model's signature for this task; the default one if several fit."""
        found = [x for x in description.signatures.values() if self.fits(x)]
        return min(found, key=lambda x: x.name != DEFAULT_SIGNATURE, default=None)

    def fits(self, signature: Signature) -> bool:
        return (
            _are_declared(self.inputs, signature.inputs)
            and _are_declared(self.outputs, signature.outputs)
            and not signature.missing([spec.name for spec in self.inputs])
        )


def _are_declared(wanted: Sequence[TensorSpec], declared: Mapping[str, TensorSpec]) -> bool:
    def form(spec: TensorSpec) -> tuple[str, int | None]:
        return spec.datatype, None if spec.shape is None else len(spec.shape)

    return all(x.name in declared and form(declared[x.name]) == form(x) for x in wanted)


def _strings(*names: str) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(name, "BYTES", [-1]) for name in names)


_SCORE = TensorSpec("score", "FP32", [-1])
_CLASS = (*_strings("label"), _SCORE)
_PIECE = TensorSpec("text", "BYTES", [1])

EMBEDDING = Task(_strings("text"), (TensorSpec("embedding", "FP32", [-1, -1]),))
RERANKING = Task(_strings("query", "document"), (_SCORE,))
TEXT_CLASSIFICATION = Task(_strings("text"), _CLASS)
TOKEN_CLASSIFICATION = Task(_strings("text"), _strings("entities"))
ZERO_SHOT = Task((*_strings("text"), TensorSpec("labels", "BYTES", [-1, -1])), _CLASS)
QUESTION_ANSWERING = Task(_strings("question", "context"), (*_strings("answer"), _SCORE))
IMAGE_CLASSIFICATION = Task(_strings("image"), _CLASS)
COMPLETION = Task((TensorSpec("prompt", "BYTES", [1]),), (_PIECE,))
CHAT = Task((TensorSpec("messages", "BYTES", [-1, 2]),), (_PIECE,))
"""Each row is a role and its content. A model that also completes makes both inputs optional."""

TOKENS = TensorSpec("tokens", "INT32", [-1])
"""An output that embedding and reranking models may add: how many tokens each row took."""

GENERATION_ENDING = (
    TensorSpec("finish_reason", "BYTES", [1], optional=True),
    TensorSpec("prompt_tokens", "INT32", [1], optional=True),
    TensorSpec("completion_tokens", "INT32", [1], optional=True),
)
"""Outputs that a generating model may add. The last value that it sends of each one counts."""


def generates(signature: Signature) -> bool:
    return COMPLETION.fits(signature) or CHAT.fits(signature)


def whole_answer(responses: Sequence[Tensors]) -> Tensors:
    """Join the responses of one generation."""
    whole = Outputs({}, {})
    for response in responses:
        whole.update(response)
        whole.parameters.update(getattr(response, "parameters", {}))
    if pieces := [x["text"] for x in responses if "text" in x]:
        whole["text"] = pieces[0].copy()
        whole["text"].fill(b"".join(text for piece in pieces for text in piece.flat))
    return whole if whole.parameters else dict(whole)
