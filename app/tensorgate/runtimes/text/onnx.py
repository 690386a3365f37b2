"""Gives an ONNX graph that has a tokenizer.json a further signature, which takes text."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from tensorgate.contract import Outcome, Request, Tensors
from tensorgate.errors import LoadFailure
from tensorgate.runtimes.base import ModelSource
from tensorgate.runtimes.faults import cause_of
from tensorgate.runtimes.onnx.runtime import OnnxRuntime
from tensorgate.runtimes.text import tasks
from tensorgate.runtimes.text.files import TOKENIZER, tokenizer_folder
from tensorgate.runtimes.text.folder import Folder, warn
from tensorgate.runtimes.text.rows import CallLimits, Row, RowBatcher, RowTask
from tensorgate.runtimes.text.signatures import TEXT_SIGNATURE
from tensorgate.runtimes.text.tokens import Encode, Fitter, padded
from tensorgate.tensors.datatypes import DATATYPES, Array
from tensorgate.util.text import listing

_CPU_LIMITS = CallLimits(padding=16, size=512)
_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_TOKEN_STATES = ("last_hidden_state", "token_embeddings")
_PLAIN_MODULES = ("Transformer", "Pooling", "Normalize")
_REDUCED = re.compile(r"quant|int8|q4|q8|bnb4|fp16", re.IGNORECASE)
_USE_THE_WEIGHTS = (
    "for text, install the transformers extra and serve the folder's model.safetensors, "
    "as in hf://OWNER/NAME/model.safetensors"
)


class OnnxTextRuntime(OnnxRuntime):
    """An ONNX graph, and its tokenizer if it has one. The default signature is the graph's own."""

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        self._graph = self.description.signature()
        path, is_asked_for = tokenizer_folder(source.file), "text" in source.config.model_fields_set
        if path is None and is_asked_for:
            raise LoadFailure(f"{source.file}: [text] needs a {TOKENIZER} beside it")
        if path is None or ("input_ids" not in self._graph.inputs and not is_asked_for):
            return
        try:
            task = self._task(Folder(path, source))
        except Exception as error:
            if is_asked_for:
                raise
            # The graph itself can still be served.
            cause = str(error) if isinstance(error, LoadFailure) else cause_of(error)
            reason = f"it takes token ids but no text: {cause.removeprefix(f'{path}: ')}"
            self.description = replace(self.description, unusable={TEXT_SIGNATURE: reason})
            warn(source, reason)
            return
        self._batcher = RowBatcher(task, source, self._device, _CPU_LIMITS)
        signature = replace(self._batcher.signature, name=TEXT_SIGNATURE)
        signatures = {**self.description.signatures, TEXT_SIGNATURE: signature}
        self.description = replace(self.description, signatures=signatures)
        if _REDUCED.search(source.file.name):
            warn(
                source, f"{source.file.name} has reduced precision, so its answers differ a little"
            )

    def run(self, request: Request) -> Tensors:
        if request.signature == TEXT_SIGNATURE:
            return self._batcher.run(request)
        return super().run(request)

    def run_listed(self, requests: Sequence[Request]) -> list[Outcome]:
        return self._batcher.run_listed(requests)

    def _task(self, folder: Folder) -> RowTask:
        name = folder.task()
        if name == "zero-shot-classification" and not folder.options.task:
            name = "text-classification"  # Of a premise and a hypothesis, as a pair.
        if name not in ("embedding", "reranking", "text-classification"):
            raise LoadFailure(f"{name} is not done with ONNX; {_USE_THE_WEIGHTS}")
        self._check_parts(folder)
        self._pad_id = folder.config.get("pad_token_id") or 0
        fitter = Fitter(folder, _tokenizer(folder), folder.max_length())
        if name == "embedding":
            return tasks.Embedding(folder, fitter, self._embedder(folder))
        output = self._output("logits")
        count = self._call(output, [fitter.row(["a"], "a first text")]).shape[1:]
        if count != (1 if name == "reranking" else len(folder.labels),):
            raise LoadFailure(f"the graph's logits, {list(count)} for a text, do not fit {name}")
        if name == "text-classification":
            return tasks.TextClassification(folder, fitter, lambda rows: self._call(output, rows))
        activation = _activation(folder)
        return tasks.Reranking(fitter, lambda rows: activation(self._call(output, rows)))

    def _check_parts(self, folder: Folder) -> None:
        """Refuse what would make our answers differ from the library's."""
        needed = [name for name, spec in self._graph.inputs.items() if not spec.optional]
        lacks = [f"input {x}" for x in needed if x not in (*_TOKEN_INPUTS, "position_ids")]
        if "attention_mask" not in self._graph.inputs:
            lacks.append("no attention_mask")
        kinds = (module["type"].rpartition(".")[2] for module in folder.modules)
        lacks += [f"a {kind} module" for kind in kinds if kind not in _PLAIN_MODULES]
        settings = folder.sentence_config
        if (folder.module("Pooling") or {}).get("include_prompt") is False:
            lacks.append("include_prompt = false")
        if settings.get("model_type") == "CrossEncoder" and settings.get("default_prompt_name"):
            lacks.append("a default prompt")
        if lacks:
            raise LoadFailure(f"the model has {listing(lacks)}; {_USE_THE_WEIGHTS}")

    def _embedder(self, folder: Folder) -> tasks.Network:
        modes, normalizes = folder.pooling()
        if others := [mode for mode in modes if mode not in _POOLINGS]:
            raise LoadFailure(f"the model has {others[0]} pooling; {_USE_THE_WEIGHTS}")
        output, size = self._output(*_TOKEN_STATES), folder.sentence_config.get("truncate_dim")

        def embed(rows: Sequence[Row]) -> Array:
            pooled = [
                np.concatenate([_POOLINGS[mode](states[: row.tokens]) for mode in modes])
                for row, states in zip(rows, self._call(output, rows), strict=True)
            ]
            vectors = np.array(pooled)
            if normalizes:
                vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
            return vectors[:, :size]

        return embed

    def _output(self, *names: str) -> str:
        for name in names:
            if name in self._graph.outputs:
                return name
        raise LoadFailure(
            f"the graph has no output {names[0]}, only {listing(self._graph.outputs)}"
        )

    def _call(self, output: str, rows: Sequence[Row]) -> Array:
        arrays = padded(rows, self._pad_id)
        arrays["position_ids"] = np.indices(arrays["input_ids"].shape)[1]
        inputs = {
            name: arrays[name].astype(DATATYPES[spec.datatype].dtype, copy=False)
            for name, spec in self._graph.inputs.items()
            if name in arrays
        }
        return super().run(Request(inputs, (output,)))[output].astype(np.float32, copy=False)


_POOLINGS: dict[str, Any] = {
    "mean": lambda states: states.mean(axis=0),
    "max": lambda states: states.max(axis=0),
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
}


def _activation(folder: Folder) -> Any:
    """A cross-encoder names its own, in one of three places."""
    name = (
        folder.sentence_config.get("activation_fn")
        or folder.config.get("sentence_transformers", {}).get("activation_fn")
        or folder.config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    ).rpartition(".")[2]
    if name not in ("Sigmoid", "Identity"):
        raise LoadFailure(f"the model has the activation {name}; {_USE_THE_WEIGHTS}")
    return tasks.sigmoid if name == "Sigmoid" else np.asarray


def _tokenizer(folder: Folder) -> Encode:
    if find_spec("tokenizers") is None:
        raise LoadFailure("tokenizers is not installed; run: pip install tokenizers")
    tokenizers: Any = import_module("tokenizers")  # Its types differ between releases 0 and 1.

    side = folder.read("tokenizer_config.json").get("truncation_side", "right")
    lowers = folder.read("sentence_bert_config.json").get("do_lower_case")
    tokenizer: Any = tokenizers.Tokenizer.from_file(str(folder.path / TOKENIZER))
    is_release_1 = hasattr(tokenizer, "compile")
    if is_release_1:
        tokenizer = tokenizer.compile()
    else:
        tokenizer.no_padding()

    def encode(texts: Sequence[str], length: int | None) -> Mapping[str, Any]:
        texts = [text.lower() for text in texts] if lowers else texts
        if is_release_1:
            cut = tokenizers.Truncation(length, direction=side) if length else None
            item = texts[0] if len(texts) == 1 else tuple(texts)
            encoding = tokenizer.encode(item, padding=None, truncation=cut)
        else:
            if length:
                tokenizer.enable_truncation(length, direction=side)
            else:
                tokenizer.no_truncation()
            encoding = tokenizer.encode(*texts)
        values = encoding.ids, encoding.attention_mask, encoding.type_ids
        return dict(zip(_TOKEN_INPUTS, values, strict=True))

    return encode
