"""What crosses to a model's process and back arrives whole, and stays so."""

import os
import pickle
import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorgate.contract import Request, SequenceStep
from tensorgate.engine.instances.child_main import (
    pack_outcome,
    pack_request,
    unpack_outcome,
    unpack_request,
)
from tensorgate.ipc.buffers import SharedBuffers
from tensorgate.ipc.pipe import TensorPipe
from tensorgate.ipc.spawn import blocking_pair, memory_file
from tensorgate.tensors.datatypes import DATATYPES
from tests.protocols.calls import exactly
from tests.tensors.test_round_trips import arrays


@pytest.fixture(scope="module")
def ends():
    ours, theirs = blocking_pair()
    with ours, theirs, memory_file() as memory:
        parent = TensorPipe(ours, SharedBuffers(memory.fileno(), is_parent=True))
        child = TensorPipe(theirs, SharedBuffers(memory.fileno(), is_parent=False))
        yield parent, child


@given(array=st.sampled_from(list(DATATYPES)).flatmap(arrays))
def test_a_request_keeps_every_field(ends, array):
    parent, child = ends
    rest = ("y",), "sig", "id", {"k": 1}, 2.0, SequenceStep(3, True, False), 4.0, 5
    parent.send(pack_request(Request({"x": array}, *rest)))
    came = unpack_request(child.receive())
    assert exactly(came.inputs["x"]) == exactly(array)
    assert came.inputs.pop("x").flags.carray
    assert came == Request({}, *rest)


def test_many_short_strings_take_little_memory_to_pack():
    strings = np.array([b"%d" % number for number in range(200_000)], object).reshape(-1, 2)
    tracemalloc.start()
    try:
        packed = pickle.dumps(pack_outcome({"y": strings}), 5)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 30 * strings.size
    assert unpack_outcome(pickle.loads(packed))["y"].tolist() == strings.tolist()


def test_a_default_timeout_that_a_model_sets_is_not_for_these_sockets():
    socket.setdefaulttimeout(0.001)
    try:
        ours, theirs = blocking_pair()
    finally:
        socket.setdefaulttimeout(None)
    with ours, theirs:
        assert ours.gettimeout() is None
        assert os.get_blocking(theirs.fileno())  # This is what a child inherits.


def test_large_arrays_outlive_the_memory_that_carried_them(ends):
    parent, child = ends
    random = np.random.default_rng(0)
    # Inside the pickle, in shared memory, past what is left of that, and past all of it.
    sizes = (3, 16_000, 20_001, 5 << 20, 7 << 20, 70_000, 17 << 20)
    sent = [
        {
            str(index): random.integers(256, size=size, dtype=np.uint8)
            for index, size in enumerate(x)
        }
        for x in (sizes, sizes[::-1], sizes[2:4])
    ]

    def echo_each_twice():
        for _ in sent:
            message = pack_outcome(unpack_outcome(child.receive()))
            child.send(message)
            child.send(message)

    came = []
    with ThreadPoolExecutor(1) as pool:
        pool.submit(echo_each_twice)
        for tensors in sent:
            parent.send(pack_outcome(tensors))
            came.append([unpack_outcome(parent.receive()) for _ in range(2)])
    for tensors, copies in zip(sent, came, strict=True):
        for copy in copies:
            assert all(np.array_equal(copy[name], array) for name, array in tensors.items())
            assert all(array.flags.carray for array in copy.values())
