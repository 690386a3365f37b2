"""Made-up rows, on which two ways to call a model are compared as it loads.

They resemble the training data as far as the fitted model shows it, so that they get different
answers. They are the same at each load.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from random import Random
from time import monotonic
from typing import Any, TypeAlias

import numpy as np

from tensorgate.contract import Tensors
from tensorgate.runtimes.tabular.columns import Column, is_missing
from tensorgate.tensors.datatypes import Array, object_array

Call: TypeAlias = Callable[[Tensors], Tensors]

ROW_COUNT = 16

_LEAST_ROWS = 6
_TIME_LIMIT_S = 0.1
_WITH_GAPS, _WITH_UNSEEN, _WITH_SMALL_NUMBERS = (2, 9), (4, 11), (1, 5, 13)
_WORDS = ("the", "good", "bad", "new", "price", "day", "not", "very", "für", "42")


def cells(column: Column, random: Random) -> Array:
    """One column of all the rows, as a request would hold it."""
    values = [_cell(column, row, random) for row in range(ROW_COUNT)]
    if column.kind in ("text", "label", "datetime"):
        return object_array([x if x is None else str(x).encode() for x in values])
    return np.array(values, np.float64)


def _cell(column: Column, row: int, random: Random) -> Any:
    if row in _WITH_GAPS and random.random() < 0.5:
        return None
    if seen := [x for x in column.seen[:1000] if not is_missing(x)]:
        is_unseen = row in _WITH_UNSEEN and random.random() < 0.5
        if is_unseen and column.kind in ("text", "integer", "number", "float32"):
            return "unseen" if column.kind == "text" else 987
        value = random.choice(seen)
        return value if column.kind != "any" or isinstance(value, int | float) else None
    if column.kind == "datetime":
        return f"20{random.randint(10, 30)}-{random.randint(1, 12):02}-{random.randint(1, 28):02}"
    if column.kind == "text":
        return " ".join(random.choices(column.typical or _WORDS, k=random.randint(1, 12)))
    if column.kind in ("boolean", "label") or row in _WITH_SMALL_NUMBERS:
        return random.randint(0, 1)  # Even a model of counts or codes takes these.
    number = _number(column.typical, random)
    return round(number) if column.kind == "integer" else number


def _number(typical: Sequence[float], random: Random) -> float:
    if not typical or random.random() < 0.2:  # A mean alone says little of the range.
        return random.gauss(1, 1) * 10 ** random.choice((-2, -1, 0, 0, 0, 1, 1, 2, 3, 5))
    value = random.choice(typical)
    spread = (max(typical) - min(typical)) / 4 or abs(value) / 2 or 1
    return random.choice((value, random.gauss(value, spread)))


@contextmanager
def without_warnings() -> Iterator[None]:
    """A warning about a made-up row would mislead. The filter is narrow, as threads share it."""
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Found unknown categories")
        yield


def merged(rows: Sequence[Tensors]) -> Tensors:
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


def answered(rows: Iterable[Tensors], call: Call) -> list[tuple[Tensors, Tensors]]:
    """Each row that the model takes alone, with its answer. A slow model is given fewer rows."""
    found, deadline = [], monotonic() + _TIME_LIMIT_S
    for row in rows:
        if (answer := attempt(call, row)) is not None:
            found.append((row, answer))
        if len(found) >= _LEAST_ROWS and monotonic() > deadline and vary([x for _, x in found]):
            break
    return found


def attempt(call: Call, rows: Tensors) -> Tensors | None:
    """None if the call raises. It gets a copy, as a model may write to its input."""
    try:
        return call({name: array.copy() for name, array in rows.items()})
    except Exception:
        return None


def vary(answers: Sequence[Tensors]) -> bool:
    return not all(are_equal(answers[0], other) for other in answers[1:])


def are_equal(one: Tensors | None, other: Tensors | None) -> bool:
    """In names, shapes, datatypes and values. Floats may differ by rounding."""
    if one is None or other is None:
        return False
    return one.keys() == other.keys() and all(_are_close(one[x], other[x]) for x in one)


def _are_close(one: Array, other: Array) -> bool:
    """Not `array_differences`, which needs orjson: a model's own environment may lack it."""
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if one.dtype.kind != "f":
        return np.array_equal(one, other)
    tolerance = 1e-9 if one.dtype == np.float64 else 1e-5
    # By row, as a sum's rounding follows its largest terms, and the rows differ widely in size.
    sizes = np.where(np.isfinite(one), np.abs(one), 0)
    scale = sizes.max(axis=tuple(range(1, one.ndim)), initial=0, keepdims=True)
    is_near = np.abs(one - other) <= tolerance * (scale + 0.01)
    return bool((is_near | (one == other) | (np.isnan(one) & np.isnan(other))).all())


def agree(rows: Iterable[Tensors], call: Call, reference: Call) -> bool:
    """Whether `reference` gives the same answers for the rows that `call` takes, and they vary."""
    found = answered(rows, call)
    if not vary([answer for _, answer in found]):
        return False
    (first, answer), together = found[0], merged([row for row, _ in found])
    return are_equal(answer, attempt(reference, first)) and are_equal(
        attempt(call, together), attempt(reference, together)
    )


def why_not_to_merge(rows: Iterable[Tensors], call: Call) -> str:
    """Empty if the rows get the same answers together, in either order, as each gets alone."""
    found = answered(rows, call)
    if not vary([answer for _, answer in found]):
        return "no two made-up rows got different answers, so merging could not be tested"
    layouts = {tuple(x.shape for x in answer.values()) for _, answer in found}
    has_rows = len(layouts) == 1 and all(shape[:1] == (1,) for shape in layouts.pop())
    for ordered in (found, found[::-1]):
        inputs, alone = zip(*ordered, strict=True)
        if not has_rows or not are_equal(merged(alone), attempt(call, merged(inputs))):
            return "made-up rows got other answers together than alone"
    return ""
