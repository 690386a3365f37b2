"""Serves a folder from the Hugging Face Hub, or one that `save_pretrained` wrote."""

import pkgutil
from collections.abc import Sequence
from dataclasses import replace

import torch

from tensorgate.contract import Batching, Description, Outcome, Request, Tensors
from tensorgate.runtimes.base import ModelSource, Runtime
from tensorgate.runtimes.text.folder import Folder
from tensorgate.runtimes.text.generation import Generation
from tensorgate.runtimes.text.pretrained import Pretrained
from tensorgate.runtimes.text.rows import CallLimits, RowBatcher, RowTask
from tensorgate.runtimes.text.signatures import TEXT_SIGNATURE

_CPU_LIMITS = CallLimits(padding=48, size=1024)
# By name, as each takes seconds to import.
_ROW_TASKS = {
    "embedding": "sentences:embedding",
    "reranking": "sentences:reranking",
    "text-classification": "pipelines:text_classification",
    "token-classification": "pipelines:TokenClassification",
    "zero-shot-classification": "pipelines:ZeroShot",
    "question-answering": "pipelines:QuestionAnswering",
    "image-classification": "images:ImageClassification",
}


class TransformersRuntime(Runtime):
    """A Hugging Face model that does the task which its folder states."""

    def __init__(self, source: ModelSource) -> None:
        folder = Folder(source.file.parent, source)
        name, files = folder.task(), Pretrained(folder)
        description = Description("transformers", {}, device=str(files.device))
        self._model: Generation | RowBatcher
        if name == "text-generation":
            self._model = Generation(files)
            description = replace(description, streams=True)
        else:
            task: RowTask = pkgutil.resolve_name(f"{__package__}.{_ROW_TASKS[name]}")(files)
            self._model = RowBatcher(task, source, description.device, _CPU_LIMITS)
            description = replace(
                description,
                batching=Batching(self._model.signature.listed_rows, mode="listed"),
                classes=task.classes,
                class_labels={"scores": task.classes} if task.classes else {},
            )
        signature = self._model.signature
        if image := signature.inputs.get("image"):  # This marks it as an input for image files.
            signature = replace(signature, variants={image.name: [replace(image)]})
        # The second name works whether a folder is served from its weights or its ONNX export.
        named = {x: replace(signature, name=x) for x in (signature.name, TEXT_SIGNATURE)}
        self.description = replace(description, signatures=named)

    def run(self, request: Request) -> Tensors:
        with torch.inference_mode():
            return self._model.run(request)

    def run_listed(self, requests: Sequence[Request]) -> list[Outcome]:
        assert isinstance(self._model, RowBatcher)
        with torch.inference_mode():
            return self._model.run_listed(requests)
