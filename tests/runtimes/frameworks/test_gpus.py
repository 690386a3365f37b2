"""Counting GPUs, and telling which CUDA errors are fatal."""

import ctypes
from types import SimpleNamespace

import pytest

from tensorgate.repository.scan import read_model
from tensorgate.runtimes.gpus import gpu_count, is_fatal_cuda_error
from tensorgate.runtimes.triton.config import placements_of
from tests.runtimes.triton.folders import write_python


@pytest.mark.parametrize(
    ("visible", "count"),
    [(None, 3), ("", 0), ("-1", 0), ("2, 0", 2), ("0,-1,1", 1), ("7,0", 0), ("GPU-5ebe9f43", 1)],
)
def test_only_visible_gpus_count(machine, monkeypatch, visible, count):
    machine(3)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpu_count() == count


def test_the_driver_is_asked_where_there_are_no_device_files(machine, monkeypatch):
    def count(pointer):
        pointer.contents.value = 2

    assert gpu_count() == 0
    nvml = SimpleNamespace(nvmlInit_v2=int, nvmlDeviceGetCount_v2=count, nvmlShutdown=int)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: nvml)
    assert gpu_count() == 2


@pytest.mark.parametrize(
    ("error", "is_fatal"),
    [
        (RuntimeError("CUDA error: device-side assert triggered\nFor debugging"), True),
        (RuntimeError("cudaErrorIllegalAddress: an illegal memory access was encountered"), True),
        (RuntimeError("CUDA error: out of memory"), False),
        (RuntimeError("unknown word: CUDA error: device-side assert triggered"), False),
        (KeyError("CUDA error: device-side assert triggered"), False),
    ],
)
def test_which_errors_are_fatal(error, is_fatal):
    assert is_fatal_cuda_error(error) == is_fatal


@pytest.mark.parametrize(
    ("gpus", "group", "placed", "warning"),
    [
        (2, "", [("GPU", 0), ("GPU", 1)], None),
        (2, "kind: KIND_GPU gpus: 1 count: 2", [("GPU", 1), ("GPU", 1)], None),
        (2, "gpus: [0, 7]", [("CPU", 0)], "there is no GPU 7, so this runs on the CPU"),
        (2, "kind: KIND_CPU gpus: 1", [("CPU", 0)], "gpus has no effect with KIND_CPU"),
        (0, "", [("CPU", 0)], None),
        (0, "gpus: 0", [("CPU", 0)], "there is no GPU, so this runs on the CPU"),
        (0, "kind: KIND_GPU gpus: 7", [("CPU", 0)], "there is no GPU, so this runs on the CPU"),
    ],
)
def test_an_instance_group_is_placed(machine, repository, gpus, group, placed, warning):
    machine(gpus)
    folder = write_python(repository, "m", config=f"instance_group {{ {group} }}")
    manifest = read_model("m", folder).specs[0].manifest
    assert [(x.kind, x.device) for x in placements_of(manifest.config)] == placed
    assert [x.rpartition(": ")[2] for x in manifest.warnings] == [warning] * bool(warning)
