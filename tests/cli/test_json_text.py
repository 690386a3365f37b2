"""Text that holds JSON records, as a token classifier's entities do, is compared by its values."""

import pytest

from tensorgate.tensors.comparison.tolerance import Tolerance
from tensorgate.tensors.comparison.values import Comparison


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ('[{"word": "Ada", "score": 0.5000001}]', []),
        ('[{"word": "Ada", "score": 0.6}]', ["entities[0].score"]),
        ('[{"word": "Bob", "score": 0.5}]', ["entities[0].word"]),
        ('[{"word": "Ada", "sco', ["entities"]),
    ],
)
def test_only_scores_may_be_close(new, expected):
    comparison = Comparison(Tolerance(1e-4, 1e-6))
    comparison.compare('[{"word": "Ada", "score": 0.5}]', new, "entities")
    assert [difference.where for difference in comparison.differences] == expected
