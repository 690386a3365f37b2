"""From text to tokens that fit the model, without reading more of a long text than is needed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorgate.errors import InvalidInput
from tensorgate.runtimes.text.folder import Folder
from tensorgate.runtimes.text.rows import Row
from tensorgate.tensors.datatypes import Array

Encode: TypeAlias = Callable[[Sequence[str], int | None], Mapping[str, Any]]
"""Tokenizes a text or a pair, and cuts it to a length if one is given."""

MOST_CHARACTERS_A_TOKEN = 64
"""A text with more than this for each token of the model's length is never read whole."""

_USUAL_CHARACTERS_A_TOKEN = 8
_SPARE_TOKENS = 128  # A word that is cut in two has other tokens; those must lie past the length.


class Fitter:
    """Makes rows of at most `max_length` tokens, and knows which it has cut."""

    def __init__(self, folder: Folder, encode: Encode, max_length: int) -> None:
        self.max_length = max_length
        self._encode = encode
        self._may_cut = folder.options.truncate
        self.keeps_end = folder.read("tokenizer_config.json").get("truncation_side") == "left"

    def count(self, *texts: str) -> int:
        """Exact up to `max_length`, and a little beyond."""
        return len(self._encode(list(map(self._enough_of, texts)), None)["input_ids"])

    def row(self, texts: Sequence[str], where: str, prompt: str = "") -> Row:
        """The row's item is the texts, less the prompt and less what is far past the length."""
        kept = list(map(self._enough_of, texts))
        prompted = [prompt + kept[0], *kept[1:]]
        features = self._encode(prompted, None)
        count = len(features["input_ids"])
        is_partial = sum(map(len, kept)) < sum(map(len, texts))
        is_cut = is_partial or count > self.max_length
        if is_cut and not self._may_cut:
            came = f"{sum(map(len, texts))} characters" if is_partial else count
            raise InvalidInput(
                f"{where}: expected at most {self.max_length} tokens, got {came}; "
                "send a shorter text (the model has truncate = false)"
            )
        if not count:
            raise InvalidInput(f"{where}: expected text, got nothing that makes a token")
        if count > self.max_length:
            features = self._encode(prompted, self.max_length)
        return Row(kept, min(count, self.max_length), is_cut, features)

    def _enough_of(self, text: str) -> str:
        enough = self.max_length + _SPARE_TOKENS
        if len(text) <= (size := enough * _USUAL_CHARACTERS_A_TOKEN):
            return text
        part = self._part(text, size)
        if len(self._encode([part], None)["input_ids"]) >= enough:
            return part
        return self._part(text, enough * MOST_CHARACTERS_A_TOKEN)

    def _part(self, text: str, size: int) -> str:
        return text[-size:] if self.keeps_end else text[:size]


def padded(rows: Sequence[Row], pad_id: int) -> dict[str, Array]:
    """Padding goes on the right, where it moves no token from the position that it has alone."""
    width = max(row.tokens for row in rows)
    arrays = {}
    for name in rows[0].features:
        arrays[name] = np.full((len(rows), width), pad_id if name == "input_ids" else 0, np.int64)
        for index, row in enumerate(rows):
            arrays[name][index, : row.tokens] = row.features[name]
    return arrays
