"""The tasks of transformers' pipelines that take text, but for generation."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import transformers

from tensorgate.errors import InvalidInput
from tensorgate.runtimes.text import signatures, tasks
from tensorgate.runtimes.text.pretrained import Pretrained, as_array
from tensorgate.runtimes.text.rows import Cells, Row, RowTask, bad_parameter, decoded
from tensorgate.runtimes.text.tokens import Fitter
from tensorgate.tensors.spec import TensorSpec
from tensorgate.util.text import listing

_AGGREGATIONS = ("simple", "first", "average", "max", "none")
_MOST_LABELS = 256
_TOKENS_A_CALL = 2048
_LONGEST_ANSWER = 15  # In tokens.


def text_classification(files: Pretrained) -> tasks.TextClassification:
    model = files.model(transformers.AutoModelForSequenceClassification)

    def logits(rows: Sequence[Row]) -> Any:
        # A decoder finds each row's last token by the padding's id; without one it takes one row.
        calls = [rows] if model.config.pad_token_id is not None else [[row] for row in rows]
        return np.concatenate([as_array(files.call(model, call).logits) for call in calls])

    return tasks.TextClassification(files.folder, files.fitter(files.tokenizer()), logits)


def _pipeline(task: str, auto_class: Any, files: Pretrained) -> Any:
    model, tokenizer = files.model(auto_class), files.tokenizer()
    tokenizer.padding_side = "right"
    return transformers.pipeline(task, model=model, tokenizer=tokenizer, device=files.device)


def _batch_size(pipeline: Any, wanted: int) -> int:
    can_pad = None not in (pipeline.tokenizer.pad_token_id, pipeline.model.config.pad_token_id)
    return max(1, wanted) if can_pad else 1


class TokenClassification(RowTask):
    """The entities in each text. A row's group is its aggregation strategy."""

    task = signatures.TOKEN_CLASSIFICATION
    example = {"text": [b"Ada Lovelace lived in London."]}
    parameters = ("aggregation_strategy",)

    def __init__(self, files: Pretrained) -> None:
        auto_class = transformers.AutoModelForTokenClassification
        self._pipeline = _pipeline("token-classification", auto_class, files)
        self._pipeline.tokenizer.truncation_side = "right"  # Positions count from the start.
        self._fitter = files.fitter(self._pipeline.tokenizer)
        self._fitter.keeps_end = False

    def prepare(self, cells: Cells) -> Row:
        strategy = cells.request.parameters.get("aggregation_strategy", _AGGREGATIONS[0])
        if strategy not in _AGGREGATIONS:
            raise bad_parameter(
                "aggregation_strategy", f"one of {listing(_AGGREGATIONS)}", strategy
            )
        row = self._fitter.row([cells.text("text")], cells.where("text"))
        row.group = strategy
        return row

    def compute(self, rows: Sequence[Row]) -> Mapping[str, Any]:
        found = self._pipeline(
            [row.item[0] for row in rows],
            aggregation_strategy=rows[0].group,
            batch_size=_batch_size(self._pipeline, len(rows)),
        )
        # NumPy's numbers are not JSON's.
        texts = [json.dumps(x, ensure_ascii=False, default=np.generic.item) for x in found]
        return {"entities": texts}


class ZeroShot(RowTask):
    """The best of the caller's labels for each text. A row's group is its labels and options."""

    task = signatures.ZERO_SHOT
    example = {"text": [b"The match ended in a draw."], "labels": [[b"sport", b"politics"]]}
    more_outputs = (TensorSpec("scores", "FP32", [-1, -1]),)
    parameters = ("multi_label", "hypothesis_template")

    def __init__(self, files: Pretrained) -> None:
        auto_class = transformers.AutoModelForSequenceClassification
        self._pipeline = _pipeline("zero-shot-classification", auto_class, files)
        self._fitter = files.fitter(self._pipeline.tokenizer, "only_first")

    def prepare(self, cells: Cells) -> Row:
        parameters, where = cells.request.parameters, cells.where("labels")
        are_independent = parameters.get("multi_label", False)
        template = parameters.get("hypothesis_template", "This example is {}.")
        if type(are_independent) is not bool:
            raise bad_parameter("multi_label", "true or false", are_independent)
        # The library passes it to str.format, which can do much more than fill in a label.
        if not isinstance(template, str) or not (
            template.count("{") == template.count("}") == template.count("{}") == 1
        ):
            raise bad_parameter("hypothesis_template", "text with one {} for the label", template)
        if (count := len(cells.get("labels"))) > _MOST_LABELS:
            raise InvalidInput(f"{where}: expected at most {_MOST_LABELS} labels, got {count}")
        labels = tuple(decoded(label, where) for label in cells.get("labels"))
        longest = max(map(template.format, labels), key=self._fitter.count)
        _check_leaves_room(self._fitter, longest, f"{where} in the hypothesis_template")
        row = self._fitter.row([cells.text("text"), longest], cells.where("text"))
        row.group = labels, template, are_independent
        return row

    def compute(self, rows: Sequence[Row]) -> Mapping[str, Any]:
        group: Any = rows[0].group
        labels, template, are_independent = group
        results = self._pipeline(
            [row.item[0] for row in rows],
            candidate_labels=list(labels),
            hypothesis_template=template,
            multi_label=are_independent,
            batch_size=_batch_size(self._pipeline, _TOKENS_A_CALL // rows[0].tokens),
        )
        by_label = [dict(zip(x["labels"], x["scores"], strict=True)) for x in results]
        return tasks.best_of(np.array([[x[label] for label in labels] for x in by_label]), labels)


class QuestionAnswering(RowTask):
    """The likeliest span of each context. transformers has no pipeline for this."""

    task = signatures.QUESTION_ANSWERING
    example = {"question": [b"Where did Ada live?"], "context": [b"Ada Lovelace lived in London."]}
    more_outputs = TensorSpec("start", "INT32", [-1]), TensorSpec("end", "INT32", [-1])

    def __init__(self, files: Pretrained) -> None:
        self._files, self._model = files, files.model(transformers.AutoModelForQuestionAnswering)
        tokenizer = files.tokenizer()
        tokenizer.truncation_side = "right"  # Positions count from the start.
        self._fitter = files.fitter(tokenizer, "only_second")
        self._fitter.keeps_end = False

    def prepare(self, cells: Cells) -> Row:
        question, where = cells.text("question"), cells.where("context")
        _check_leaves_room(self._fitter, question, cells.where("question"))
        row = self._fitter.row([question, cells.text("context")], where)
        features: Any = row.features
        if 1 not in features.sequence_ids():
            raise InvalidInput(f"{where}: expected text, got nothing that makes a token")
        return row

    def compute(self, rows: Sequence[Row]) -> Mapping[str, Any]:
        outputs = self._files.call(self._model, rows)
        logits = np.stack([as_array(outputs.start_logits), as_array(outputs.end_logits)], axis=1)
        spans = list(map(self._best_span, rows, logits))
        return dict(zip(("answer", "score", "start", "end"), zip(*spans, strict=True), strict=True))

    def _best_span(self, row: Row, logits: Any) -> tuple[str, float, int, int]:
        features: Any = row.features
        context = [index for index, part in enumerate(features.sequence_ids()) if part == 1]
        # The first token stands for "no answer". It takes its share, but is never chosen.
        starts, ends = tasks.softmax(logits[:, [0, *context]])[:, 1:]
        scores = np.tril(np.triu(np.outer(starts, ends)), _LONGEST_ANSWER - 1)
        first, last = (
            features.word_to_chars(features.token_to_word(context[index]), sequence_index=1)
            for index in np.unravel_index(scores.argmax(), scores.shape)
        )
        return row.item[1][first.start : last.end], scores.max(), first.start, last.end


def _check_leaves_room(fitter: Fitter, text: str, where: str) -> None:
    """For the text of a pair that is never cut."""
    if fitter.count(text, "a") > fitter.max_length:
        raise InvalidInput(
            f"{where}: expected text that leaves room in the model's {fitter.max_length} tokens, "
            f"got {len(text)} characters"
        )
