"""CPU time and memory, added up over a process and all its descendants."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

# Places in /proc/PID/stat, after the name. The times include those of children that have ended.
_PARENT, _TIMES = 1, slice(11, 15)


class ProcessTree:
    """Found by parentage, since Tensorgate's children leave its session and process group."""

    def __init__(self, root: int) -> None:
        children = defaultdict(list)
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(FileNotFoundError, ProcessLookupError):
                children[_stat(folder)[_PARENT]].append(folder)
        self._folders = [Path(f"/proc/{root}")]
        for folder in self._folders:
            self._folders.extend(children[folder.name])

    def cpu_s(self) -> float:
        ticks = sum(int(time) for folder in self._folders for time in _stat(folder)[_TIMES])
        return ticks / os.sysconf("SC_CLK_TCK")

    def threads(self) -> int:
        return sum(len(list((folder / "task").iterdir())) for folder in self._folders)

    def rss_mb(self) -> float:
        return self._total_mb("status", "VmRSS")

    def pss_mb(self) -> float:
        return self._total_mb("smaps_rollup", "Pss")

    def peak_mb(self) -> float:
        return self._total_mb("status", "VmHWM")

    def reset_peak(self) -> None:
        for folder in self._folders:
            (folder / "clear_refs").write_text("5")

    def _total_mb(self, file: str, field: str) -> float:
        text = "".join((folder / file).read_text() for folder in self._folders)
        return sum(map(int, re.findall(rf"^{field}:\s+(\d+) kB", text, re.MULTILINE))) * 1024 / 1e6


def _stat(folder: Path) -> list[str]:
    return (folder / "stat").read_text(errors="replace").rpartition(")")[2].split()
