"""The models. Every server runs this file, behind its own adapter from this folder.

Each takes a tensor `x` and returns a rank-2 tensor `y` of the same datatype.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Definition(NamedTuple):
    datatype: str
    function: Callable[[np.ndarray], np.ndarray]
    input_rank: int = 2


def _mean(x: np.ndarray) -> np.ndarray:
    return x.reshape(len(x), -1).mean(axis=1, keepdims=True)


def _last_bytes(x: np.ndarray) -> np.ndarray:
    return np.array([[file[-16:].hex().encode()] for file in x], object)


MODELS = {
    "echo": Definition("FP32", lambda x: x),
    "mean": Definition("FP32", _mean),
    "echo_text": Definition("BYTES", lambda x: x),
    "mean_of_image": Definition("FP32", _mean, input_rank=4),
    "last_bytes": Definition("BYTES", _last_bytes, input_rank=1),
}
