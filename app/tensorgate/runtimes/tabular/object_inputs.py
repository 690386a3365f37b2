"""From rows as JSON texts to the dicts that a `DictVectorizer` or a `FeatureHasher` takes."""

from collections.abc import Iterator
from random import Random
from typing import Any

from tensorgate.contract import Tensors
from tensorgate.errors import InvalidInput
from tensorgate.runtimes.tabular import probes
from tensorgate.runtimes.tabular.columns import is_missing
from tensorgate.runtimes.tabular.inputs import Inputs
from tensorgate.runtimes.tabular.objects import ROW_SPECS, ROWS, ObjectTable, texts_of_rows
from tensorgate.tensors.json.document import parse_object
from tensorgate.util.text import listing, quote


class ObjectInputs(Inputs):
    """The inputs of a model whose first step is a `DictVectorizer` or a `FeatureHasher`."""

    def __init__(self, step: Any) -> None:
        super().__init__({}, {})
        features = getattr(step, "feature_names_", ())
        self._features = features[:1000] or list("abcdefgh")
        self._separator = getattr(step, "separator", "=")
        keys = {*features, *(feature.partition(step.separator)[0] for feature in features)}
        self.table = ObjectTable(
            ROW_SPECS, examples={ROWS: "{}"}, holds_objects=True, keys=frozenset(keys)
        )

    @property
    def are_known(self) -> bool:
        return False

    def sample(self) -> Tensors:
        return texts_of_rows([{}, {}])

    def probe_rows(self) -> Iterator[Tensors]:
        random = Random(0)
        for _ in range(probes.ROW_COUNT):
            pairs = (x.partition(self._separator) for x in random.choices(self._features, k=20))
            row = {key: text or random.lognormvariate(1, 2) for key, _, text in pairs}
            yield texts_of_rows([row])

    def likely_causes(self, tensors: Tensors) -> str:
        names = {key for row in dicts(self, tensors) for key, x in row.items() if is_missing(x)}
        fix = "; to leave a value out, leave out its key"
        return f"; a missing value in {listing(sorted(names))}{fix}" if names else ""


def dicts(_: Inputs, tensors: Tensors) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    try:
        rows.extend(parse_object(text or b"") for text in tensors[ROWS].tolist())
    except InvalidInput:
        raise InvalidInput(
            f"input {quote(ROWS)} at [{len(rows)}]: expected a JSON object, as in "
            '{"city": "Bonn", "age": 30}'
        ) from None
    return rows
