"""Serves a LightGBM model. Its file is always a Booster's, so `predict` is the Booster's."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations, islice
from pathlib import Path
from typing import Any

import lightgbm

from tensorgate.errors import ConfigError, LoadFailure
from tensorgate.runtimes.base import ModelSource
from tensorgate.runtimes.tabular.base import Method, Predictor, TabularRuntime, both_classes
from tensorgate.runtimes.tabular.columns import (
    Categories,
    Column,
    categorical,
    numbers_like,
    read_declared,
)
from tensorgate.runtimes.tabular.inputs import Inputs
from tensorgate.runtimes.tabular.releases import check_release
from tensorgate.tensors.datatypes import Array
from tensorgate.util.text import counted, listing

_CLASSIFYING = ("binary", "cross_entropy", "multiclass", "multiclassova")
_MAX_GUESSES = 10_000


class LightGBMRuntime(TabularRuntime):
    """A file that LightGBM's `save_model` wrote."""

    platform = "lightgbm"

    def _load(self, source: ModelSource) -> None:
        check_release("lightgbm", source.file)
        self._use(predictor_of(lightgbm.Booster(model_str=read_model_text(source.file)), source))


def predictor_of(booster: Any, source: ModelSource) -> Predictor:
    declared = underscored(read_declared(source.config.parameters))
    found = dict(zip(booster.feature_name(), columns_of(booster, declared), strict=True))
    columns = found if has_names(booster) else {}
    inputs = Inputs(columns, declared, len(found), True, "Column_", list(found.values()))

    options = {"num_threads": source.threads}

    def value(matrix: Array, raw_score: bool = False) -> Any:
        return booster.predict(matrix, raw_score=raw_score, **options)

    set_threads = partial(options.__setitem__, "num_threads")
    methods: dict[str, Method] = {"predict": value}
    objective = _header(booster.model_to_string(num_iteration=1), "objective")
    if objective.partition(" ")[0] not in _CLASSIFYING:
        return Predictor(inputs, methods, set_threads=set_threads)
    methods["predict_proba"] = lambda matrix: both_classes(value(matrix))
    methods["decision_function"] = partial(value, raw_score=True)
    classes = list(range(max(2, booster.num_model_per_iteration())))
    return Predictor(inputs, methods, classes, set_threads=set_threads)


def read_model_text(file: Path) -> str:
    # Read as text: LightGBM finds its trees by byte counts, and aborts on CRLF or a cut file.
    text = file.read_text("utf-8-sig")
    if "\nend of trees\n" not in text:
        raise LoadFailure(f'{file} is cut short: it has no "end of trees" line')
    return text


def underscored(declared: Mapping[str, Column]) -> dict[str, Column]:
    return {name.replace(" ", "_"): column for name, column in declared.items()}


def has_names(booster: Any) -> bool:
    names: list[str] = booster.feature_name()
    return names != [f"Column_{index}" for index in range(len(names))]


def _header(text: str, key: str) -> str:
    match = re.search(rf"^{key}=(.*)", text, re.MULTILINE)
    return match[1] if match else ""


def columns_of(booster: Any, declared: Mapping[str, Column]) -> list[Column]:
    ranges = _header(booster.model_to_string(num_iteration=1), "feature_infos").split()
    typical = {x: map(float, y.strip("[]").split(":")) for x, y in enumerate(ranges) if y != "none"}
    columns = numbers_like(typical, booster.num_feature())
    if lists := booster.pandas_categorical:
        for index, values in zip(_categorical(booster, lists, declared), lists, strict=True):
            columns[index] = categorical(Categories(values, refuses_unseen=False))
    return columns


def _categorical(
    booster: Any, lists: list[list[Any]], declared: Mapping[str, Column]
) -> Sequence[int]:
    """The file keeps each pandas categorical's values, but not which column it was.

    Mostly they are the features that it marks as categorical. But it leaves an ordered categorical
    unmarked, and may mark a plain integer column; then the ranges of the codes may tell.
    """
    names, text = booster.feature_name(), booster.model_to_string(num_iteration=1)
    stated = [x for x, name in enumerate(names) if name in declared and declared[name].is_category]
    if len(stated) == len(lists):
        return stated
    ranges = _header(text, "feature_infos").split()
    setting = re.search(r"^\[categorical_feature: ([\d,]+)\]", text, re.MULTILINE)
    marked = set(map(int, setting[1].split(","))) if setting else set()
    marked |= {x for x, info in enumerate(ranges) if info != "none" and info[0] != "["}
    longest = max(map(len, lists))
    free = [x for x, n in enumerate(names) if n not in declared and _are_codes(ranges[x], longest)]
    guesses = list(islice(_guesses(stated, free, marked, len(lists)), _MAX_GUESSES))
    fitting = [
        guess
        for guess in guesses
        if all(_are_codes(ranges[x], len(values)) for x, values in zip(guess, lists, strict=True))
    ]
    if len(fitting) == 1 and len(guesses) < _MAX_GUESSES:
        return fitting[0]
    raise ConfigError(
        f"the model was fitted on {counted(len(lists), 'pandas categorical')}, but LightGBM does "
        f"not record which columns; among {listing([names[x] for x in sorted(stated + free)])}, "
        'name each under [parameters.columns], as in size = "category"'
    )


def _guesses(
    stated: list[int], free: list[int], marked: set[int], count: int
) -> Iterator[list[int]]:
    likely = [index for index in free if index in marked]
    sure, others = stated, likely
    if len(stated) + len(likely) < count:
        sure, others = stated + likely, [index for index in free if index not in marked]
    if len(sure) <= count:
        yield from (sorted([*sure, *more]) for more in combinations(others, count - len(sure)))


def _are_codes(info: str, count: int) -> bool:
    """`info` is a feature's range as [low:high], its categories as a:b:c, or none if constant."""
    numbers = [] if info == "none" else map(float, info.strip("[]").split(":"))
    lowest = 0 if info.startswith("[") else -1
    return all(number.is_integer() and lowest <= number < count for number in numbers)
