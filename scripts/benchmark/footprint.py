"""Time to ready and idle memory, with no other server running."""

import re
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from scripts.benchmark.servers.base import Server

_SETTLE_S = 1


@dataclass(frozen=True)
class Footprint:
    models: str
    ready_s: float
    rss_mb: float
    pss_mb: float


def measure(server: Server, scratch: Path, starts: int) -> Footprint:
    samples = []
    for _ in range(starts):
        with server.start(scratch) as process:
            time.sleep(_SETTLE_S)
            maps = "".join(
                Path(f"/proc/{id}/smaps_rollup").read_text() for id in process.process_ids()
            )
            samples.append((process.ready_s, _total_mb(maps, "Rss"), _total_mb(maps, "Pss")))
    return Footprint(", ".join(server.models), *map(median, zip(*samples, strict=True)))


def _total_mb(maps: str, field: str) -> float:
    return sum(map(int, re.findall(rf"^{field}: +(\d+) kB", maps, re.MULTILINE))) * 1024 / 1e6
