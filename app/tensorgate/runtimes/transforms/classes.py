"""`[classes]`: labels for an output of scores, and its best classes as outputs of their own."""

from dataclasses import replace

import numpy as np

from tensorgate.config.model_toml import ClassOptions
from tensorgate.contract import Description, Outcome, Request, Signature
from tensorgate.errors import ConfigError, InvalidInput, LoadFailure, ModelFailure
from tensorgate.runtimes.base import ModelSource
from tensorgate.tensors.datatypes import DATATYPES, Array, best_first, object_array
from tensorgate.tensors.limits import check_string_count
from tensorgate.tensors.spec import TensorSpec
from tensorgate.util.text import counted, quote, read_utf8, unknown

_LABELS, _SCORES = _ADDED = ("labels", "scores")


class Classes:
    """The `[classes]` tables of one model, applied to its description and its outputs."""

    def __init__(self, source: ModelSource, description: Description) -> None:
        self.description = description
        self._model_name = source.name
        self._ranked = ""
        self._ranking: set[str] = set()
        """The signatures that have the ranked output."""

        known = dict.fromkeys(name for x in description.signatures.values() for name in x.outputs)
        for name, options in source.config.classes.items():
            try:
                if name not in known:
                    raise ConfigError(unknown("output", name, known))
                self._add(name, options, _read_labels(options.labels, source))
            except ConfigError as error:
                raise LoadFailure(f"{source.file}: [classes.{name}]: {error}") from None

    def _add(self, name: str, options: ClassOptions, labels: list[str]) -> None:
        description = self.description
        signatures = dict(description.signatures)
        if options.top:
            if self._ranked or description.streams:
                raise ConfigError("top is for one output, of a model that does not stream")
            self._ranked, self._softmax = name, options.softmax
            self._top = min(options.top, len(labels))
            self._labels = object_array([label.encode() for label in labels])
        for key, signature in description.signatures.items():
            if name in signature.outputs:
                _check_scores(signature.outputs[name], labels, options)
                if options.top:
                    signatures[key] = self._with_top_classes(signature)
                    self._ranking.add(key)
        class_labels = dict(description.class_labels)
        if not (options.top and name in _ADDED):  # The best scores have taken its name.
            class_labels[name] = labels
        self.description = replace(description, signatures=signatures, class_labels=class_labels)

    def _with_top_classes(self, signature: Signature) -> Signature:
        if taken := [x for x in _ADDED if x in signature.outputs and x != self._ranked]:
            raise ConfigError(f"top would add an output {quote(taken[0])}, and the model has one")
        ranked = signature.outputs[self._ranked]
        shape = None if ranked.shape is None else [*ranked.shape[:-1], self._top]
        datatype = "FP32" if self._softmax else ranked.datatype
        added = {
            _LABELS: TensorSpec(_LABELS, "BYTES", shape, ranked.optional),
            _SCORES: TensorSpec(_SCORES, datatype, shape, ranked.optional),
        }
        others = (name for name in signature.default_outputs if name != self._ranked)
        kept = {name: spec for name, spec in signature.outputs.items() if name not in added}
        return replace(signature, outputs=added | kept, usual_outputs=(*_ADDED, *others))

    def for_the_model(self, request: Request) -> Request:
        if request.signature not in self._ranking:
            return request
        names = (self._ranked if name in _ADDED else name for name in request.outputs)
        return replace(request, outputs=tuple(dict.fromkeys(names)))

    def for_the_caller(self, request: Request, outcome: Outcome) -> Outcome:
        if request.signature not in self._ranking or not isinstance(outcome, dict):
            return outcome
        if self._ranked not in outcome or set(_ADDED).isdisjoint(request.outputs):
            return outcome
        scores = outcome[self._ranked]
        if scores.shape[-1:] != self._labels.shape:
            return ModelFailure(
                f"model {quote(self._model_name)} failed: output {quote(self._ranked)} has shape "
                f"{list(scores.shape)}, but there are {len(self._labels)} labels"
            )
        try:
            check_string_count(_LABELS, scores.size // len(self._labels) * self._top, "output")
        except InvalidInput as fault:
            return fault
        best = best_first(scores, self._top)
        outputs = {
            **outcome,
            _LABELS: self._labels.take(best),
            _SCORES: np.take_along_axis(_softmax(scores) if self._softmax else scores, best, -1),
        }
        return {name: outputs[name] for name in request.outputs if name in outputs}


def _softmax(logits: Array) -> Array:
    with np.errstate(all="ignore"):  # A logit that is NaN or infinite shows in the scores.
        shares = logits.astype(np.float64)
        shares -= logits.max(axis=-1, keepdims=True)
        np.exp(shares, out=shares)
        shares /= shares.sum(axis=-1, keepdims=True)
    return shares.astype(np.float32)


def _read_labels(name: str, source: ModelSource) -> list[str]:
    beside_the_model = source.file.parent / name
    file = beside_the_model if beside_the_model.exists() else source.model_folder / name
    labels = [line.strip() for line in read_utf8(file).rstrip().split("\n")]
    if not any(labels):
        raise ConfigError(f"{file} holds no labels")
    return labels


def _check_scores(spec: TensorSpec, labels: list[str], options: ClassOptions) -> None:
    if DATATYPES[spec.datatype].kind not in ("float", "integer"):
        raise ConfigError(f"the output is {spec.datatype}, and scores are numbers")
    if spec.shape is None:
        return
    # Some networks leave their pooled dimensions in, as [-1, 1000, 1, 1].
    sizes = spec.shape[-1:] if options.top else spec.shape
    if -1 not in spec.shape[-1:] and len(labels) not in sizes:
        raise ConfigError(
            f"{options.labels} has {counted(len(labels), 'line')}, but the output's shape is "
            f"{list(spec.shape)}; it needs one label a line, for each score"
        )
