"""When two numbers count as the same answer."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorgate.tensors.datatypes import Array
from tensorgate.tensors.spec import subscripts


class Gap(NamedTuple):
    """The pair of elements that is furthest apart, for its tolerance."""

    excess: float
    """The distance as a multiple of what is allowed. Above 1, the two differ."""

    distance: float
    position: int
    beyond: int
    """How many pairs differ."""


@dataclass(frozen=True, slots=True)
class Tolerance:
    """How far apart two floats may be and still count as the same."""

    relative: float
    absolute: float

    def gap(self, expected: Array, came: Array) -> Gap | None:
        """For flat arrays of floats; None if they are identical. NaN equals NaN and no other."""
        with np.errstate(all="ignore"):
            expected, came = expected.astype(np.float64), came.astype(np.float64)
            same = (expected == came) | (np.isnan(expected) & np.isnan(came))
            if same.all():
                return None
            distance = np.abs(came - expected)
            excess = distance / (self.absolute + self.relative * np.abs(expected))
        for measure in (distance, excess):
            measure[np.isnan(measure)] = math.inf
            measure[same] = 0
        worst = int(np.where(excess == excess.max(), distance, -1).argmax())
        return Gap(float(excess[worst]), float(distance[worst]), worst, int((excess > 1).sum()))


def element_name(name: str, shape: tuple[int, ...], position: int) -> str:
    return name + subscripts(position, shape)
