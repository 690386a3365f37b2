"""Triton's statistics: counts for each load, which start again when a version is reloaded.

They travel between workers among the metrics, as private series keyed by the load's serial.
"""

import os
import time
from collections import defaultdict

from tensorgate.serving.metrics import Samples, Series
from tensorgate.serving.routing import RoutingTable
from tensorgate.status import VersionStatistics

_COUNTS = Series("counts", "private", ("serial",), "")
_BATCHES = Series("batches", "private", ("serial", "size"), "")
_LAST = Series("last", "private", ("serial", "worker"), "")


class Statistics:
    __slots__ = (
        *("batches", "failure_s", "failures", "last_at", "model_s", "queue_s", "rows"),
        "successes",
    )

    def __init__(self) -> None:
        self.rows = self.successes = self.failures = 0
        self.queue_s = self.model_s = self.failure_s = self.last_at = 0.0
        self.batches: defaultdict[int, list[float]] = defaultdict(lambda: [0, 0.0])
        """Calls and their seconds, by batch size."""

    def samples(self, serial: int) -> Samples:
        key = str(serial)
        counts = [self.rows, self.successes, self.failures, self.queue_s, self.model_s]
        last_ms = self.last_at and (self.last_at + time.time() - time.monotonic()) * 1000
        return {
            (_COUNTS, (key,)): [*counts, self.failure_s],
            (_LAST, (key, str(os.getpid()))): [last_ms],
            **{(_BATCHES, (key, str(size))): x.copy() for size, x in self.batches.items()},
        }


def by_version(totals: Samples, table: RoutingTable) -> list[VersionStatistics]:
    """A row for each version that is serving, by name and then number."""
    rows = {
        str(serial): VersionStatistics(name, version)
        for name, view in sorted(table.views.items())
        for version, serial in sorted(view.serving.items())
    }
    for (series, labels), values in totals.items():
        if series.kind == "private" and (row := rows.get(labels[0])):
            if series == _COUNTS:
                row.rows, row.successes, row.failures = map(int, values[:3])
                row.queue_s, row.model_s, row.failure_s = values[3:]
            elif series == _BATCHES:
                row.batches[int(labels[1])] = int(values[0]), values[1]
            else:
                row.last_ms = max(row.last_ms, int(values[0]))
    return list(rows.values())
