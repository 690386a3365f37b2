"""What a model declares about one tensor."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorgate.tensors.datatypes import DATATYPES, unknown_datatype
from tensorgate.tensors.limits import MAX_RANK


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """A model's input or output: `TensorSpec("x", "FP32", [-1, 4])`.

    A dimension of -1 takes any size, and a shape of `None` any rank. A caller may leave out an
    `optional` input, and the model an `optional` output.
    """

    name: str
    datatype: str
    shape: Sequence[int] | None
    optional: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"a tensor's name must be a non-empty string, not {self.name!r}")
        if not isinstance(self.datatype, str) or self.datatype not in DATATYPES:
            spelling = getattr(self.datatype, "__name__", str(self.datatype))
            raise ValueError(f"tensor {self.name!r}: {unknown_datatype(spelling)}")
        _ = DATATYPES[self.datatype].dtype  # Without ml_dtypes, BF16 fails now and not in a call.
        if self.shape is not None:
            object.__setattr__(self, "shape", _dimensions(self.name, self.shape))


def _dimensions(name: str, shape: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        sizes = None
    if sizes is None or len(sizes) > MAX_RANK or any(size < -1 for size in sizes):
        raise ValueError(
            f"tensor {name!r}: shape must be a list of up to {MAX_RANK} integers, with -1 for any "
            f"size, or None for any rank; got {shape!r}"
        )
    return sizes


def fits(shape: Sequence[int], declared: Sequence[int] | None) -> bool:
    if declared is None:
        return True
    if len(shape) != len(declared):
        return False
    for axis, wanted in enumerate(declared):  # noqa: SIM110  (all() and zip() take thrice as long)
        if wanted != -1 and wanted != shape[axis]:
            return False
    return True


def shape_mismatch(shape: Sequence[int], declared: Sequence[int] | None) -> str:
    """Say how `shape` misses `declared`, with the likely fix where there is a usual one."""
    came, wanted = list(shape), list(declared or ())
    message = f"expected shape {wanted}{' (-1 is any size)' if -1 in wanted else ''}, got {came}"
    if fits([1, *came], wanted):
        return f"{message}; add the batch dimension: {[1, *came]}"
    if came[:1] == [1] and fits(came[1:], wanted):
        return f"{message}; drop the outer dimension: {came[1:]}"
    if fits([*came, 1], wanted):
        return f"{message}; give each value a list of its own: {[*came, 1]}"
    if len(came) == 4 and fits([came[0], came[3], came[1], came[2]], wanted):
        return f"{message}; the model takes channels first"
    if len(came) == 4 and fits([came[0], came[2], came[3], came[1]], wanted):
        return f"{message}; the model takes channels last"
    return message


def subscripts(position: int, shape: Sequence[int]) -> str:
    """Where an element of the flattened tensor stands, as in [2][0]."""
    return "".join(f"[{index}]" for index in np.unravel_index(position, shape))
