"""How two answers differ, as plain values."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
import orjson

from tensorgate.tensors.comparison.tolerance import Tolerance, element_name
from tensorgate.util.text import shorten

Kind: TypeAlias = Literal["status", "reply", "outputs", "datatype", "shape", "values"]

_MOST_KEPT = 5
_NUMBERS = {int, float}


@dataclass(frozen=True, slots=True)
class Tensor:
    """An output, as it was read from a reply."""

    shape: tuple[int, ...]
    items: list[Any]
    datatype: str = ""
    """Only v2 states one."""


@dataclass(frozen=True, slots=True)
class Failure:
    """An error inside a stream. Like a reply's, its text is each server's own."""

    text: str


@dataclass(frozen=True, slots=True)
class Difference:
    """One way in which two answers differ."""

    kind: Kind
    where: str
    old: str
    new: str
    count: int = 1
    """How many of a tensor's values differ; this is the worst of them."""


@dataclass(frozen=True, slots=True, order=True)
class Distance:
    """Between two numbers, whether or not they agree."""

    excess: float
    absolute: float
    where: str
    old: float
    new: float


@dataclass(slots=True)
class Comparison:
    """Collects the differences between two answers."""

    tolerance: Tolerance
    differences: list[Difference] = field(default_factory=list)
    """The first few."""

    worst: Distance | None = None

    def add(self, difference: Difference) -> None:
        if len(self.differences) < _MOST_KEPT:
            self.differences.append(difference)

    def compare(self, old: Any, new: Any, where: str = "") -> None:
        if isinstance(old, list) and isinstance(new, list):
            self._tensors(flatten(old), flatten(new), where)
        elif isinstance(old, Tensor) and isinstance(new, Tensor):
            self._tensors(old, new, where)
        elif isinstance(old, dict) and isinstance(new, dict):
            for key in old | new:
                inner = f"{where}.{key}" if where else str(key)
                if key in old and key in new:
                    self.compare(old[key], new[key], inner)
                else:
                    sides = ("present", "absent") if key in old else ("absent", "present")
                    self.add(Difference("outputs", inner, *sides))
        elif {type(old), type(new)} <= _NUMBERS:
            if old != new:
                self._tensors(Tensor((), [old]), Tensor((), [new]), where)
        elif not _are_equal(old, new):
            records = _records(old), _records(new)
            if all(records):
                self.compare(*records, where)
            else:
                self.add(Difference("values", where or "body", _shown(old), _shown(new)))

    def _tensors(self, old: Tensor, new: Tensor, where: str) -> None:
        if old.datatype != new.datatype:
            self.add(Difference("datatype", where, old.datatype, new.datatype))
        if old.shape != new.shape:
            self.add(Difference("shape", where, str(list(old.shape)), str(list(new.shape))))
            return
        types = {*map(type, old.items), *map(type, new.items)}
        if types == {int} or (types == _NUMBERS and "INT" in old.datatype):
            self._integers(old, new, where)
        elif types <= _NUMBERS:
            self._floats(old, new, where)
        elif types not in ({str}, {bytes}, {bool}) or old.items != new.items:
            for position, pair in enumerate(zip(old.items, new.items, strict=True)):
                self.compare(*pair, element_name(where, old.shape, position))

    def _integers(self, old: Tensor, new: Tensor, where: str) -> None:
        """Exactly: they are ids and classes, and floats could not tell the large ones apart."""
        pairs = enumerate(zip(old.items, new.items, strict=True))
        if gaps := [(abs(a - b), -position) for position, (a, b) in pairs if a != b]:
            distance, position = max(gaps)
            self._note(old, new, where, -position, np.inf, distance, len(gaps))

    def _floats(self, old: Tensor, new: Tensor, where: str) -> None:
        if gap := self.tolerance.gap(np.array(old.items, float), np.array(new.items, float)):
            self._note(old, new, where, gap.position, gap.excess, gap.distance, gap.beyond)

    def _note(
        self,
        old: Tensor,
        new: Tensor,
        where: str,
        position: int,
        excess: float,
        absolute: float,
        count: int,
    ) -> None:
        where = element_name(where, old.shape, position)
        values = _as_written(old, position), _as_written(new, position)
        distance = Distance(excess, absolute, where, *values)
        self.worst = max(self.worst or distance, distance)
        if count:
            self.add(Difference("values", where, str(values[0]), str(values[1]), count))


def flatten(value: list[Any]) -> Tensor:
    """As deep as the lists are regular."""
    shape, items = [len(value)], value
    while items and all(type(x) is list and len(x) == len(items[0]) for x in items):
        shape.append(len(items[0]))
        items = [item for row in items for item in row]
    return Tensor(tuple(shape), items)


def _as_written(tensor: Tensor, position: int) -> float:
    value: float = tensor.items[position]
    return float(str(np.float32(value))) if tensor.datatype == "FP32" else value


def _as_bytes(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return value.encode(errors="surrogateescape")
    except UnicodeEncodeError:  # A lone surrogate that came as an escape.
        return value


def _records(value: Any) -> Any:
    """The list of objects that a text holds as JSON, as entities do; their scores may be close."""
    text = _as_bytes(value)
    try:
        return orjson.loads(text) if type(text) is bytes and text.startswith(b"[{") else None
    except orjson.JSONDecodeError:
        return None


def _are_equal(old: Any, new: Any) -> bool:
    old, new = _as_bytes(old), _as_bytes(new)
    return type(old) is type(new) and (isinstance(old, Failure) or old == new)


def _shown(value: Any) -> str:
    if isinstance(value, Failure):
        return f"an error ({value.text})"
    if isinstance(value, bytes):
        text = value[:200].decode(errors="replace")
        value = value[:200] if "\ufffd" in text else text
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    return shorten(repr(value))
