"""The machine's NVIDIA GPUs, found with no framework and without starting CUDA."""

import ctypes
import os
import re
from itertools import takewhile
from pathlib import Path

_DEVICE_FILES = Path("/dev")
_NVML = "libnvidia-ml.so.1"
# CUDA's own texts for the errors after which every call in the process fails.
_FATAL = re.compile(
    r"cuda.{0,60}(device-side assert|illegal memory access|illegal instruction|misaligned address"
    r"|unspecified launch failure|launch timed out|hardware stack error|invalid program counter"
    r"|global/shared address space|uncorrectable (ECC|NVLink) error)",
    re.IGNORECASE,
)


def gpu_count() -> int:
    """How many GPUs this process may use."""
    present = len(list(_DEVICE_FILES.glob("nvidia[0-9]*"))) or _count_by_the_driver()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return present

    def is_valid(entry: str) -> bool:
        return int(entry) < present if entry.isdecimal() else entry.startswith(("GPU-", "MIG-"))

    # CUDA stops reading the list at the first entry that names no GPU.
    return min(present, len(list(takewhile(is_valid, map(str.strip, visible.split(","))))))


def _count_by_the_driver() -> int:
    """For systems such as WSL2, which have no device file for each GPU."""
    try:
        nvml = ctypes.CDLL(_NVML)
    except OSError:
        return 0
    count = ctypes.c_uint(0)
    if nvml.nvmlInit_v2() == 0:
        nvml.nvmlDeviceGetCount_v2(ctypes.pointer(count))
        nvml.nvmlShutdown()
    return count.value


def mentions_fatal_cuda_error(text: str) -> bool:
    """Only for a text that cannot quote a request, or a caller could force a restart."""
    return bool(_FATAL.search(text))


def is_fatal_cuda_error(error: BaseException) -> bool:
    """Whether this is PyTorch's or CuPy's report that the process has lost its GPU."""
    return isinstance(error, RuntimeError) and bool(_FATAL.match(str(error)))
