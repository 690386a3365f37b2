"""What to send a model: its own warm-up requests, made-up ones, and rows that differ."""

import io
import json
import math
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from tensorgate.contract import Description, Request, Signature, Tensors
from tensorgate.protocols.samples import sample_inputs
from tensorgate.repository.layout import model_folder
from tensorgate.repository.wanted import VersionSpec
from tensorgate.runtimes.triton.interface import Interface
from tensorgate.runtimes.warmup import warmup_request
from tensorgate.tensors.datatypes import Array, blank, object_array, widened

MOST_ELEMENTS = 1 << 22

_MOST_WARMUPS = 16
_MOST_ELEMENTS_IN_A_COMMAND = 256
_LARGER_SIZE = 32  # An image or a signal of size 1 is smaller than most models' windows.
_TRIES = 6
_TEXTS = (b"good morning", b"a", b"this one is terrible, and rather long", b"I love it", b"red")


class Sample(NamedTuple):
    """A request to try: one of the model's warm-up requests, or a made-up one."""

    inputs: Tensors
    parameters: dict[str, Any]
    is_made_up: bool


def warmups(spec: VersionSpec, description: Description) -> list[Request]:
    """Those of model.toml and config.pbtxt. A SavedModel's could be read only with TensorFlow."""
    found = [warmup_request(warmup, description) for warmup in spec.config.warmup]
    for request in found:
        description.signature(request.signature).check(request)  # This arranges a table.
    if description.manifest_config and not spec.manifest.steps:
        triton = Interface(dict(description.manifest_config), model_folder(spec.location))
        found += [request for _, request in islice(triton.warmups(), _MOST_WARMUPS)]
    return found


def samples(signature: Signature, own: list[Request]) -> Iterator[Sample]:
    """Best first: a short real request makes the best example, and a long one the worst."""
    real = [Sample(x.inputs, _as_json(x.parameters), False) for x in own]
    yield from (x for x in real if _size(x.inputs) <= _MOST_ELEMENTS_IN_A_COMMAND)
    yield from (Sample(inputs, {}, True) for inputs in _made_up(signature))
    yield from (x for x in real if _size(x.inputs) > _MOST_ELEMENTS_IN_A_COMMAND)


def photo() -> bytes:
    """For a model that takes images, which has shown by loading that Pillow is installed."""
    from PIL import Image

    Image.linear_gradient("L").convert("RGB").save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def _as_json(parameters: dict[str, Any]) -> Any:
    """TOML has dates, which a caller would send as text."""
    return json.loads(json.dumps(parameters, default=str))


def _size(inputs: Tensors) -> int:
    return sum(array.size for array in inputs.values())


def _made_up(signature: Signature) -> Iterator[Tensors]:
    if (ones := sample_inputs(signature, MOST_ELEMENTS)) is None:
        return
    yield ones
    if ones:
        yield {name: blank(x.shape, x.dtype) for name, x in ones.items()}
    larger = {
        name: [*array.shape[:1], *(_LARGER_SIZE if size == -1 else size for size in declared[1:])]
        for name, array in ones.items()
        for declared in [signature.inputs[name].shape or ()]
    }
    if _size(ones) < sum(map(math.prod, larger.values())) <= MOST_ELEMENTS:
        yield {name: np.broadcast_to(ones[name], shape).copy() for name, shape in larger.items()}


def rows(accepted: Tensors, own: list[Request]) -> Iterator[Tensors]:
    """Inputs of one row that could share a batch, from the most varied to the least."""
    first = {name: array[:1] for name, array in accepted.items()}
    yield first
    for request in own:
        for index in range(min(map(len, map(np.atleast_1d, request.inputs.values())), default=0)):
            row = {name: np.atleast_1d(x)[index : index + 1] for name, x in request.inputs.items()}
            if _form(row) == _form(first):
                yield row
    random = np.random.default_rng(0)
    # Integers are often indices, and texts categories, so a model may refuse any but its own.
    # A tree's thresholds may all lie far from 1, which the last round is for.
    for kinds, integers, powers in (("fiubO", 8, 0), ("fiub", 2, 0), ("f", 0, 0), ("f", 0, 4)):
        for _ in range(_TRIES):
            yield {
                name: _varied(x, random, integers, powers) if widened(x).dtype.kind in kinds else x
                for name, x in first.items()
            }


def _form(inputs: Tensors) -> dict[str, object]:
    return {name: (array.dtype, array.shape) for name, array in inputs.items()}


def _varied(array: Array, random: np.random.Generator, integers: int, powers: int) -> Array:
    if array.dtype == object:
        picks = random.integers(len(_TEXTS), size=array.size)
        return object_array([_TEXTS[pick] for pick in picks]).reshape(array.shape)
    if widened(array).dtype.kind != "f":
        count = 2 if array.dtype == bool else integers
        return random.integers(count, size=array.shape).astype(array.dtype)
    scale, shift = random.uniform(0, 2, (2, *array.shape))
    scale *= 10 ** random.uniform(0, powers, array.shape)
    with np.errstate(all="ignore"):
        varied: Array = (array * scale + shift).astype(array.dtype)
    return varied
