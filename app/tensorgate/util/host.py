"""The machine as this process sees it: its CPUs and its memory allocator."""

import ctypes
import math
import os
import platform
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # cgroup v2, v1
_POOL_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def available_cpus(cgroup: Path = _CGROUP) -> int:
    """The CPUs that this process may use. Native libraries count the host's, even in a cgroup."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in _QUOTA_FILES:
        try:
            quota, period = " ".join((cgroup / file).read_text() for file in files).split()
        except OSError:
            continue
        if quota.isdigit():  # "max" and "-1" mean that there is no quota
            return min(cpus, math.ceil(int(quota) / int(period)))
    return cpus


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
