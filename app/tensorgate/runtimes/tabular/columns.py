"""What a fitted model tells about each of its columns, and what `model.toml` adds."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from tensorgate.errors import ConfigError
from tensorgate.util.text import listing, quote, unknown

Kind: TypeAlias = Literal[
    "number", "float32", "integer", "boolean", "text", "datetime", "label", "any"
]

_DECLARABLE = ("number", "float32", "integer", "boolean", "text", "datetime", "category", "any")


class Categories:
    """The values of a pandas categorical, in the order of their codes."""

    def __init__(self, values: Sequence[Any], refuses_unseen: bool = True) -> None:
        self.values = list(values)
        self.refuses_unseen = refuses_unseen
        self._codes = {value: code for code, value in enumerate(values)}

    def code(self, value: Any) -> int | None:
        return self._codes.get(value)

    def expectation(self) -> str:
        return f"one of {listing(list(map(str, self.values)))}"


@dataclass(frozen=True, slots=True)
class Column:
    """What is known about one column of a model's input."""

    kind: Kind = "any"
    seen: Sequence[Any] = ()
    """The values that an encoder was fitted on."""

    is_category: bool = False
    categories: Categories | None = None
    """None for a category whose model matches the values to its own."""

    needs_objects: bool = False
    """Whether it must be an `object` column, which pandas would otherwise convert."""

    missing_value: float | None = math.nan
    """What the model expects in an empty cell."""

    is_used: bool = True
    typical: Sequence[Any] = ()
    """Numbers or words like those that it was fitted on, for made-up rows."""


NUMBER, TEXT, ANY, UNUSED = Column("number"), Column("text"), Column(), Column(is_used=False)
FLOAT32 = Column("float32")
LABEL = Column("label")
"""Strings or whole numbers, where the model takes 7 and "7" for the same category."""


def numbers_like(typical: Mapping[int, Iterable[float]], count: int) -> list[Column]:
    """`count` columns of numbers, with typical values for those at some positions."""
    columns = [NUMBER] * count
    for index, values in typical.items():
        columns[index] = Column("number", typical=[float(x) for x in values if abs(x) < 1e30])
    return columns


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def kind_of(values: Iterable[Any]) -> Kind:
    """`values` are plain Python ones."""
    types = {type(value) for value in values if not is_missing(value)}
    kinds: dict[type, Kind] = {str: "text", bool: "boolean", int: "integer", float: "number"}
    if types == {int, float}:
        return "number"
    return kinds.get(types.pop(), "any") if len(types) == 1 else "any"


def categorical(categories: Categories) -> Column:
    return Column(kind_of(categories.values), categories.values, True, categories)


def read_declared(parameters: Mapping[str, Any]) -> dict[str, Column]:
    """The `[parameters.columns]` table."""
    table = parameters.get("columns", {})
    if not isinstance(table, dict):
        raise ConfigError('parameters.columns must be a table, such as { city = "text" }')
    return {name: _declared(name, value) for name, value in table.items()}


def _declared(name: str, value: Any) -> Column:
    if isinstance(value, list) and kind_of(value) != "any" and len(set(value)) == len(value):
        return categorical(Categories(value))
    if isinstance(value, str) and (kind := value.strip().lower()) in _DECLARABLE:
        return Column(is_category=True) if kind == "category" else Column(kind)  # type: ignore[arg-type]
    raise ConfigError(
        f"parameters.columns: {quote(name)} must be {listing(_DECLARABLE)}, or a list of distinct "
        f"categories of one type; got {value!r}"
    )


def with_declared(found: Mapping[str, Column], declared: Mapping[str, Column]) -> dict[str, Column]:
    columns = dict(found)
    for name, column in declared.items():
        if name not in found:
            raise ConfigError(f"parameters.columns: {unknown('column', name, found)}")
        own = found[name]
        if column.is_category and not column.categories:
            columns[name] = replace(own, is_category=True)
        elif own.categories and not column.categories:
            raise ConfigError(f"parameters.columns: {quote(name)} is a category in the model")
        elif own.categories and column.categories:
            if (count := len(own.categories.values)) != len(column.categories.values):
                raise ConfigError(f"parameters.columns: {quote(name)} has {count} categories")
            columns[name] = column
        elif column.kind == "float32" and own.kind == "number":
            columns[name] = replace(own, kind="float32")
        elif column.kind != own.kind or column.categories:
            columns[name] = column
    return columns
