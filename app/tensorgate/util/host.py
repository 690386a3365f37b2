"""The machine as this process sees it: its CPUs and its memory allocator."""

import contextlib
import ctypes
import gc
import math
import os
import platform
import threading
import time
from collections.abc import Iterator
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_OWN_GROUPS = Path("/proc/self/cgroup")
_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}  # v2, v1
_POOL_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def available_cpus(cgroup: Path = _CGROUP, own_groups: Path = _OWN_GROUPS) -> int:
    """The CPUs that this process may use. Native libraries count the host's, even in a cgroup."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for controller, files in _QUOTA_FILES.items():
        for group in _groups(controller, own_groups):
            folder = cgroup / controller / group
            with contextlib.suppress(OSError, ValueError):
                quota, period = " ".join((folder / file).read_text() for file in files).split()
                if quota.isdigit():  # "max" and "-1" mean that there is no quota
                    cpus = min(cpus, math.ceil(int(quota) / int(period)))
    return cpus


def _groups(controller: str, own_groups: Path) -> Iterator[Path]:
    """The process's group and all above it. Each one's quota applies."""
    yield Path()
    with contextlib.suppress(OSError, ValueError):
        for line in own_groups.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                yield from (group, *group.parents)


def size_native_pools(threads: int) -> None:
    """Takes effect only for libraries that are not imported yet. The user's own values win."""
    if not any(variable in os.environ for variable in _POOL_VARIABLES):
        os.environ.update(dict.fromkeys(_POOL_VARIABLES, str(threads)))


_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def reuse_large_buffers() -> None:
    """Keep glibc from giving large buffers back after each request, only to fault them in again.

    These are the values that glibc's own tuning stops at. The user's settings win.
    """
    is_tuned = "GLIBC_TUNABLES" in os.environ or "MALLOC_TRIM_THRESHOLD_" in os.environ
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)


_PAUSE_PER_COLLECTION = 10  # So that collections take at most a tenth of the time.
_collecting = threading.Lock()
_next_collection_at = 0.0


def release_memory() -> None:
    """Free what an unloaded model held, and give it back to the system.

    A collection visits every object, so one for each of many unloads would take quadratic time.
    The first runs at once. Those that follow soon after share one, on another thread.
    """
    if not _collecting.acquire(blocking=False):
        return
    if (wait_s := _next_collection_at - time.monotonic()) <= 0:
        _collect()
        return
    timer = threading.Timer(wait_s, _collect)
    timer.daemon = True
    try:
        timer.start()
    except RuntimeError:  # No thread can be started.
        _collect()


def _collect() -> None:
    global _next_collection_at
    _next_collection_at = time.monotonic() + 0.1  # For an unload that ends during this collection.
    _collecting.release()
    began_at = time.thread_time()
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    _next_collection_at = time.monotonic() + _PAUSE_PER_COLLECTION * (time.thread_time() - began_at)
