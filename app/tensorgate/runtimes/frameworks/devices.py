"""Which GPU a model should run on, and what happens when it cannot."""

import logging
from dataclasses import dataclass
from pathlib import Path

from tensorgate.errors import LoadFailure
from tensorgate.runtimes.base import ModelSource
from tensorgate.runtimes.gpus import gpu_count
from tensorgate.util.text import how_to_install

log = logging.getLogger("tensorgate")

CPU = "cpu"


@dataclass(frozen=True, slots=True)
class WantedGpu:
    """The GPU that one instance of a model should try to use."""

    file: Path
    index: int = 0
    asked_by: str = ""
    """The setting that asks for a GPU, in words. Empty if the model takes one where it can."""

    is_required: bool = False
    warns: bool = True
    """False where another instance gives the same warning."""

    @property
    def device(self) -> str:
        return f"cuda:{self.index}"

    def fall_back(self, reason: str) -> None:
        """Call this before running on the CPU instead. Raises `LoadFailure` if that is not allowed.

        It warns, unless nobody asked for a GPU and the machine has none.
        """
        if self.is_required:
            raise LoadFailure(f"{self.file}: {self.asked_by}, but {reason}")
        if self.warns and (self.asked_by or gpu_count()):
            expected = self.asked_by or "this machine has a GPU"
            log.warning("%s runs on the CPU: %s, but %s", self.file, expected, reason)


def wanted_gpu(source: ModelSource, usual_index: int = 0) -> WantedGpu | None:
    """What `device` in model.toml says. None means the CPU."""
    device = source.config.device
    if device == CPU:
        return None
    index = int(device.partition(":")[2] or usual_index)
    asked_by = "" if device == "auto" else f"device is {device!r}"
    return WantedGpu(source.file, index, asked_by, bool(asked_by), source.instance == 0)


def warn_if_gpu_is_asked_for(source: ModelSource, reason: str) -> None:
    """For a format that `device` cannot move."""
    if (gpu := wanted_gpu(source)) and gpu.asked_by and gpu.warns:
        log.warning("%s: %s, which has no effect: %s", source.file, gpu.asked_by, reason)


def how_to_replace(packages: str, extra: str) -> str:
    """A CPU build and a GPU build install the same files, so both must be removed first."""
    return f"run: pip uninstall -y {packages}; then, {how_to_install(extra)}"
