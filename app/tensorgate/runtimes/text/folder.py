"""What a Hugging Face folder's own files say about its model, with `[text]` laid over them."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from tensorgate.errors import LoadFailure
from tensorgate.runtimes.base import ModelSource
from tensorgate.runtimes.text.files import CONFIG
from tensorgate.storage.url import is_plain_key
from tensorgate.util.text import quote, read_utf8

log = logging.getLogger("tensorgate")

_TASKS_BY_ENDING = {
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForImageClassification": "image-classification",
    "ForImageClassificationWithTeacher": "image-classification",
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
}
_ENCODER_ENDINGS = ("Model", "ForMaskedLM", "ForPreTraining")
_OLD_POOLING_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# Exports for Transformers.js state their pooling only in the README's example.
_README_POOLING = re.compile(r"""pooling: ['"](mean|cls|last_token)['"](, normalize: true)?""")
_POSITIONS_START_AT_TWO = ("roberta", "xlm-roberta", "camembert", "mpnet", "longformer")
_NO_LIMIT = 10**9  # A tokenizer with no limit states a huge one.
_USUAL_LENGTH = 512


class Folder:
    """The settings of one model, read from its JSON files."""

    def __init__(self, path: Path, source: ModelSource) -> None:
        self.path = path
        self.source = source
        self.options = source.config.text
        self.config = self.read(CONFIG)
        self.sentence_config = self.read("config_sentence_transformers.json")
        self.modules: list[dict[str, Any]] = self.read("modules.json") or []
        for module in self.modules:
            if module["path"] and not is_plain_key(module["path"]):
                raise LoadFailure(f"{path}: modules.json names {quote(module['path'])}, outside it")
        names = self.config.get("id2label")
        count = len(names) if names else self.config.get("num_labels", 2)
        self.labels = [str(names[str(i)]) if names else f"LABEL_{i}" for i in range(count)]
        self.architecture: str = (self.config.get("architectures") or [""])[0]

    def read(self, name: str) -> Any:
        """An empty dict if there is no such file."""
        file = self.path / name
        try:
            return json.loads(read_utf8(file)) if file.is_file() else {}
        except ValueError as error:
            raise LoadFailure(f"{file} is not JSON: {error}") from None

    def task(self) -> str:
        task = self.options.task or self._stated_task()
        for key in ("pooling", "normalize"):
            if task != "embedding" and getattr(self.options, key) is not None:
                raise LoadFailure(f"{self.path}: text.{key} is for embeddings, and this is {task}")
        return task

    def _stated_task(self) -> str:
        name = self.architecture
        kind = self.sentence_config.get("model_type", "SentenceTransformer" if self.modules else "")
        if kind == "SentenceTransformer":
            return "embedding"
        if name.endswith("ForSequenceClassification"):
            if any(label.lower().startswith("entail") for label in self.labels):
                return "zero-shot-classification"
            return "reranking" if len(self.labels) == 1 else "text-classification"
        if kind == "CrossEncoder":
            return "reranking"
        if not kind:
            for ending, task in _TASKS_BY_ENDING.items():
                if name.endswith(ending):
                    return task
            takes_only_text = not (self.path / "preprocessor_config.json").exists()
            if takes_only_text and name.endswith("ForConditionalGeneration"):
                return "text-generation"
            if takes_only_text and name.endswith(_ENCODER_ENDINGS):
                return "embedding"
        raise LoadFailure(
            f"{self.path}: no task is known for {quote(kind or name) if kind or name else 'it'}; "
            "name one as task under [text] in model.toml, or load it from a model.py"
        )

    def max_length(self, usual: int | None = None) -> int:
        """In tokens. `usual` is what the model's library has found."""
        positions = self.config.get("max_position_embeddings") or self.config.get("n_positions")
        positions = positions if positions and positions > 0 else _NO_LIMIT
        if self.config.get("model_type") in _POSITIONS_START_AT_TWO:
            positions -= 2
        if asked := self.options.max_length:
            if asked > positions:
                raise LoadFailure(
                    f"{self.path}: text.max_length is {asked}, but the model takes {positions}"
                )
            return asked
        stated = (
            usual
            or self.read("sentence_bert_config.json").get("max_seq_length")
            or self.read("tokenizer_config.json").get("model_max_length")
        )
        length = int(min(stated or _NO_LIMIT, positions))
        return length if length < _NO_LIMIT - 2 else _USUAL_LENGTH

    def module(self, kind: str) -> dict[str, Any] | None:
        """The config of one of sentence-transformers' modules, if the model has that module."""
        paths = [x["path"] for x in self.modules if x["type"].endswith(f".{kind}")]
        return self.read(f"{paths[0]}/{CONFIG}") if paths else None

    def pooling(self) -> tuple[list[str], bool]:
        """The pooling modes, and whether the vector is scaled to length 1. Warns of a guess."""
        normalizes = self.module("Normalize") is not None
        if self.options.pooling:
            modes = [str(self.options.pooling)]
        elif (config := self.module("Pooling")) is not None:
            old = [mode for key, mode in _OLD_POOLING_KEYS.items() if config.get(key)]
            stated = config.get("pooling_mode") or old or "mean"
            modes = [stated] if isinstance(stated, str) else list(stated)
        else:
            readme = self.path / "README.md"
            text = readme.read_text(errors="replace") if readme.is_file() else ""
            if found := _README_POOLING.search(text):
                modes, normalizes = [found[1].replace("_", "")], bool(found[2])
            else:
                modes = ["lasttoken" if self.architecture.endswith("ForCausalLM") else "mean"]
            basis = "as its README's example does" if found else "which is a guess"
            warn(
                self.source,
                f"its config files name no pooling, so it uses {modes[0]} pooling, {basis}; "
                "to choose, set pooling and normalize under [text] in model.toml",
            )
        return modes, normalizes if self.options.normalize is None else self.options.normalize


def warn(source: ModelSource, message: str) -> None:
    if source.instance == 0:
        log.warning("model %r: %s", source.name, message)
