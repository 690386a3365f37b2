"""Embeddings and reranking, with sentence-transformers."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling
from sentence_transformers.util import batch_to_device

from tensorgate.errors import LoadFailure
from tensorgate.runtimes.text import tasks
from tensorgate.runtimes.text.pretrained import Pretrained, as_array
from tensorgate.runtimes.text.rows import Row
from tensorgate.tensors.datatypes import Array


def embedding(files: Pretrained) -> tasks.Embedding:
    model = _load(SentenceTransformer, files)
    modes, normalizes = files.folder.pooling()
    for name, module in list(model.named_children()):
        if isinstance(module, Pooling):
            setattr(model, name, Pooling(module.embedding_dimension, modes, module.include_prompt))
        elif isinstance(module, Normalize) and not normalizes:
            setattr(model, name, torch.nn.Identity())
    if normalizes and files.folder.module("Normalize") is None:
        model.append(Normalize())

    def embed(rows: Sequence[Row]) -> Array:
        outputs = _call(model, [row.item[0] for row in rows], rows[0].group)
        vectors: Array = as_array(outputs["sentence_embedding"][:, : model.truncate_dim])
        return vectors

    return tasks.Embedding(files.folder, files.fitter(model.tokenizer), embed)


def reranking(files: Pretrained) -> tasks.Reranking:
    folder = files.folder
    has_head = folder.architecture.endswith(("ForSequenceClassification", "ForCausalLM"))
    if not has_head and folder.sentence_config.get("model_type") != "CrossEncoder":
        raise LoadFailure(
            f"{files.path} is a {folder.architecture}, which was not trained to score"
        )
    model = _load(CrossEncoder, files)
    if model.num_labels != 1:
        raise LoadFailure(f"{files.path} gives {model.num_labels} scores, and reranking needs one")
    prompt = model.prompts.get(model.default_prompt_name) or ""

    def score(rows: Sequence[Row]) -> Array:
        logits = _call(model, [tuple(row.item) for row in rows], prompt)["scores"]
        scores: Array = as_array(model.activation_fn(logits.float()))
        return scores

    return tasks.Reranking(files.fitter(model.tokenizer), score, prompt)


def _load(model_class: Any, files: Pretrained) -> Any:
    logging.getLogger("sentence_transformers").setLevel(logging.WARNING)
    model = model_class(
        files.path, device=str(files.device), model_kwargs=dict(files.weights), **files.trust
    )
    files.checked(model.tokenizer)
    return model.eval()


def _call(model: Any, items: list[Any], prompt: object) -> Any:
    """As `encode` and `predict` do, which also visit every layer twice for each call."""
    features = model.preprocess(items, prompt=prompt or None)
    with torch.inference_mode():
        return model(batch_to_device(features, model.device))
