"""The tasks that both ONNX Runtime and PyTorch do, less the call to the network."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorgate.runtimes.text import signatures
from tensorgate.runtimes.text.folder import Folder
from tensorgate.runtimes.text.rows import Cells, Row, RowTask, bad_parameter
from tensorgate.runtimes.text.tokens import Fitter
from tensorgate.tensors.datatypes import Array
from tensorgate.tensors.spec import TensorSpec
from tensorgate.util.text import listing

Network: TypeAlias = Callable[[Sequence[Row]], Array]


class Embedding(RowTask):
    """A vector for each text. A row's group is its prompt."""

    task = signatures.EMBEDDING
    example = {"text": [b"A cat sits on the mat."]}
    parameters = ("prompt_name",)

    def __init__(self, folder: Folder, fitter: Fitter, network: Network) -> None:
        self._fitter, self._network = fitter, network
        # sentence-transformers gives every model these two, empty if the folder has none.
        self._prompts = {"query": "", "document": ""} | (
            folder.sentence_config.get("prompts") or {}
        )
        self._usual_prompt_name = folder.sentence_config.get("default_prompt_name")
        size = network([fitter.row(["a"], "a first text")]).shape[1]
        self.more_outputs = TensorSpec("embedding", "FP32", [-1, size]), signatures.TOKENS

    def prepare(self, cells: Cells) -> Row:
        name = cells.request.parameters.get("prompt_name", self._usual_prompt_name)
        if name is not None and not (isinstance(name, str) and name in self._prompts):
            raise bad_parameter("prompt_name", f"one of {listing(self._prompts)}", name)
        prompt = self._prompts.get(name) or ""
        row = self._fitter.row([cells.text("text")], cells.where("text"), prompt)
        row.group = prompt
        return row

    def compute(self, rows: Sequence[Row]) -> Mapping[str, Any]:
        return {"embedding": self._network(rows)}


class Reranking(RowTask):
    """A score for each pair of a query and a document."""

    task = signatures.RERANKING
    example = {"query": [b"Where is Paris?"], "document": [b"Paris is the capital of France."]}
    more_outputs = (signatures.TOKENS,)

    def __init__(self, fitter: Fitter, network: Network, prompt: str = "") -> None:
        self._fitter, self._network, self._prompt = fitter, network, prompt

    def prepare(self, cells: Cells) -> Row:
        pair = cells.text("query"), cells.text("document")
        return self._fitter.row(pair, f"{cells.where('document')} with its query", self._prompt)

    def compute(self, rows: Sequence[Row]) -> Mapping[str, Any]:
        return {"score": self._network(rows).reshape(len(rows))}


class Classification(RowTask):
    """The best label for each row, from a network that gives logits."""

    def __init__(self, folder: Folder, network: Network) -> None:
        self._network, self._problem = network, folder.config.get("problem_type")
        self.classes = folder.labels
        self.more_outputs = (TensorSpec("scores", "FP32", [-1, len(self.classes)]),)

    def compute(self, rows: Sequence[Row]) -> Mapping[str, Any]:
        scores = self._network(rows)
        if self._problem != "regression":
            are_independent = self._problem == "multi_label_classification" or scores.shape[1] == 1
            scores = sigmoid(scores) if are_independent else softmax(scores)
        return best_of(scores, self.classes)


class TextClassification(Classification):
    """The class of each text, or of each pair of texts."""

    task = signatures.TEXT_CLASSIFICATION
    example = {"text": [b"I loved this film."]}
    more_inputs = (TensorSpec("text_pair", "BYTES", [-1], optional=True),)

    def __init__(self, folder: Folder, fitter: Fitter, network: Network) -> None:
        super().__init__(folder, network)
        self._fitter = fitter

    def prepare(self, cells: Cells) -> Row:
        texts = [cells.text(name) for name in ("text", "text_pair") if name in cells.request.inputs]
        return self._fitter.row(texts, cells.where("text"))


def best_of(scores: Array, labels: Sequence[str]) -> dict[str, Any]:
    best = [labels[index] for index in scores.argmax(axis=1)]
    return {"label": best, "score": scores.max(axis=1), "scores": scores}


def sigmoid(logits: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def softmax(logits: Array) -> Array:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))
