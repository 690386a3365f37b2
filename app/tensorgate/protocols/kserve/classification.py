"""Triton's classification extension: an output's best scores, as `score:index:label` strings."""

import math

import numpy as np

from tensorgate.contract import Description
from tensorgate.errors import InvalidInput
from tensorgate.tensors.datatypes import BY_DTYPE, Array, object_array
from tensorgate.util.text import quote


def check_classifiable(name: str, datatype: str, count: int) -> None:
    if count < 0:
        raise InvalidInput(f"output {quote(name)}: classification is a count, 0 or more")
    if datatype in ("BYTES", "BOOL"):
        raise InvalidInput(f"output {quote(name)}: classification needs numbers, not {datatype}")


def top_classes(name: str, scores: Array, count: int, description: Description) -> Array:
    check_classifiable(name, BY_DTYPE[scores.dtype].name, count)
    labels = description.class_labels.get(name, ())
    is_tabular = any(signature.table for signature in description.signatures.values())
    has_rows = is_tabular or description.classes or description.is_batched
    batch = scores.shape[:1] if has_rows else ()
    rows = scores.reshape(math.prod(batch), math.prod(scores.shape[len(batch) :]))
    is_float = rows.dtype.kind == "f"
    # Inverting an integer's bits reverses the order, and unlike negating cannot overflow.
    best = np.argsort(-rows if is_float else ~rows, axis=1, kind="stable")[
        :, : min(count, scores.size)
    ]
    elements = []
    for row, indices in zip(rows, best, strict=True):
        for index, score in zip(indices.tolist(), row[indices].tolist(), strict=True):
            label = labels[index] if index < len(labels) else ""
            text = f"{score:f}:{index}" if is_float else f"{score}:{index}"
            elements.append((f"{text}:{label}" if label else text).encode())
    return object_array(elements).reshape(*batch, best.shape[1])
