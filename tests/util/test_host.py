import os
import threading

import pytest

from tensorgate.util import host
from tensorgate.util.host import available_cpus, size_native_pools


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "10000 100000\n"}, 1),
        ({"cpu.max": "6400000 100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
    ],
)
def test_a_quota_caps_the_cpus(tmp_path, monkeypatch, files, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert available_cpus(tmp_path) == cpus


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/a/b", {"a/b/cpu.max": "200000 100000", "a/cpu.max": "400000 100000"}),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "200000 100000"}),
        (
            "5:memory:/x\n4:cpu,cpuacct:/a",
            {"cpu/a/cpu.cfs_quota_us": "200000", "cpu/a/cpu.cfs_period_us": "100000"},
        ),
    ],
)
def test_the_lowest_quota_of_nested_groups_holds(tmp_path, monkeypatch, own, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    for name, text in {**files, "own": own}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_cpus(tmp_path, tmp_path / "own") == 2


def test_many_unloads_share_one_collection(monkeypatch):
    timers = []
    monkeypatch.setattr(host, "_collecting", threading.Lock())
    monkeypatch.setattr(host, "_next_collection_at", float("inf"))
    monkeypatch.setattr(threading.Timer, "start", lambda timer: timers.append(timer))
    for _ in range(100):
        host.release_memory()
    assert len(timers) == 1


def test_pools_are_sized_unless_the_user_has_sized_one(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    size_native_pools(3)
    assert os.environ["OMP_NUM_THREADS"] == os.environ["OPENBLAS_NUM_THREADS"] == "3"
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": "7"})
    size_native_pools(3)
    assert os.environ == {"OMP_NUM_THREADS": "7"}
