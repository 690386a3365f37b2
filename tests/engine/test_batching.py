"""A merged request gets the shapes, datatypes and outputs that it would get alone."""

import asyncio

import numpy as np
import pytest

from tensorgate import TensorSpec
from tensorgate.contract import Batching, Description, Request
from tensorgate.engine.batching import Merger, merge_key
from tensorgate.errors import ModelFailure, Reason


def merged(model, batches, shape=None):
    """Each request's `y`, and the number of rows in each call."""
    specs = [TensorSpec("x", "INT64", None)], [TensorSpec("y", "INT64", shape)]
    merger, calls = Merger(Description.of("test", *specs), checks_outputs=True), []

    async def run(request):
        calls.append(len(request.inputs["x"]))
        y = model(request.inputs["x"])
        return y if isinstance(y, ModelFailure) else {"y": y}

    async def run_all():
        return [
            outcome
            for batch in batches
            for outcome in await merger.run([Request({"x": x}, ("y",)) for x in batch], run)
        ]

    return asyncio.run(run_all()), calls


def padded(texts):
    return np.zeros((len(texts), max(map(len, texts))))


@pytest.mark.parametrize(
    ("model", "batch"),
    [
        (np.squeeze, [np.array([1]), np.array([2]), np.array([3, 4]), np.array([5])]),
        (np.squeeze, [np.ones((1, 3)), np.ones((1, 3)), np.ones((1, 3))]),
        (lambda x: np.outer(x, x), [np.array([1, 2]), np.array([3, 4]), np.array([5, 6])]),
        (lambda x: x if len(x) == 1 else x * 1.0, [np.array([1]), np.array([2]), np.array([3])]),
        (padded, [np.array([text], object) for text in (b"long", b"a", b"four")]),
    ],
)
def test_a_layout_that_depends_on_the_batch_is_not_passed_on(model, batch):
    outcomes, _ = merged(model, [batch, batch])
    for x, outcome in zip(batch * 2, outcomes, strict=True):
        np.testing.assert_array_equal(outcome["y"], model(x), strict=True)


def test_one_request_runs_alone_first_unless_the_shapes_are_fixed():
    batch = [np.array([1]), np.array([2]), np.array([3])]
    assert merged(np.negative, [batch, batch])[1] == [1, 2, 3]
    assert merged(np.negative, [batch, batch], [-1])[1] == [3, 3]


def test_a_lost_device_is_not_tried_again():
    fault = ModelFailure("gone", reason=Reason.DEVICE_LOST)
    assert merged(lambda _: fault, [[np.array([1])] * 4], [-1]) == ([fault] * 4, [4])


def test_a_request_for_an_optional_output_runs_alone():
    outputs = [TensorSpec("y", "INT64", [-1]), TensorSpec("z", "INT64", [-1], optional=True)]
    signature = Description.of("test", [TensorSpec("x", "INT64", [-1])], outputs).signature()
    inputs, batching = {"x": np.array([1])}, Batching(8, mode="merged")
    assert merge_key(Request(inputs, ("y",)), signature, batching) is not None
    assert merge_key(Request(inputs, ("y", "z")), signature, batching) is None
