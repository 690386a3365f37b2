"""The models. Every server runs this file, behind its own adapter from this folder.

Each takes a rank-2 tensor `x` and returns a rank-2 tensor `y` of the same datatype.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Definition(NamedTuple):
    datatype: str
    function: Callable[[np.ndarray], np.ndarray]


MODELS = {
    "echo": Definition("FP32", lambda x: x),
    "mean": Definition("FP32", lambda x: x.mean(axis=1, keepdims=True)),
    "echo_text": Definition("BYTES", lambda x: x),
}
