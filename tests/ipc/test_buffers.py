"""A large buffer is used where it lies in shared memory, and stays its holder's own."""

import subprocess
import sys

import numpy as np
import pytest

from tensorgate.ipc.buffers import SharedBuffers
from tensorgate.ipc.spawn import memory_file

SIZE = 300_001

FORKING = f"""
import os
import numpy as np
from tensorgate.ipc.buffers import SharedBuffers
from tensorgate.ipc.spawn import memory_file

with memory_file() as memory:
    sender, receiver = (SharedBuffers(memory.fileno(), side) for side in (True, False))
array = np.asarray(receiver.get(sender.put(memoryview(bytes([1]) * {SIZE})), {SIZE}))
changed, tell = os.pipe()
if not os.fork():
    os.read(changed, 1)
    print("fork", np.unique(array), flush=True)
    array[:] = 3
    os._exit(0)
array[:] = 2
os.write(tell, b".")
os.wait()
print("parent", np.unique(array))
"""


@pytest.fixture
def carry():
    """Send `size` bytes of one value. Returns their offset, and the array that arrives."""
    with memory_file() as memory:
        sender, receiver = (SharedBuffers(memory.fileno(), side) for side in (True, False))

    def carry(value, size=SIZE):
        for unused in receiver.take_unused():
            sender.free(unused)
        offset = sender.put(memoryview(bytes([value]) * size))
        return offset, np.ndarray(size, np.uint8, receiver.get(offset, size))

    return carry


def test_a_block_is_used_again_only_when_its_last_view_has_gone(carry):
    offset, array = carry(1)
    view = memoryview(array[5:].reshape(2, -1).T)
    del array
    assert carry(2)[0] != offset
    assert np.unique(view).tolist() == [1]
    del view
    assert carry(3)[0] == offset


def test_kept_arrays_never_change_and_leave_room_for_more(carry):
    random, kept = np.random.default_rng(0), []
    for value in range(150):
        kept.append((value, carry(value, int(random.integers(20_000, 1 << 20)))[1]))
        if random.random() < 0.4:
            del kept[random.integers(len(kept))]
    assert sum(array.size for _, array in kept) > 32 << 20
    assert all(array.min() == array.max() == value for value, array in kept)


def test_a_fork_gets_arrays_of_its_own():
    done = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True)
    assert done.stdout == "fork [1]\nparent [2]\n", done.stderr
