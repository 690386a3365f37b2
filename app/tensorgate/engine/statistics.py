"""Triton's statistics: counts for each load, which start again when a version is reloaded.

They travel between workers among the metrics, as private series keyed by the load's id.
"""

import os
import time
from collections import defaultdict

import numpy as np

from tensorgate.contract import Description
from tensorgate.engine.routing import RoutingTable
from tensorgate.telemetry.metrics import MetricValues, ModelMetrics, Series, VersionStatistics

_COUNTS = Series("counts", "private", ("load_id",), "")
_BATCHES = Series("batches", "private", ("load_id", "size"), "")
_LOOKUPS = Series("lookups", "private", ("load_id",), "")
_LAST = Series("last", "private", ("load_id", "worker"), "")


class Statistics:
    """What one version has done in this worker. It also feeds the model's histograms.

    A finished job is only noted. `fold` adds the notes up in bulk, which costs far less.
    """

    def __init__(self, metrics: ModelMetrics) -> None:
        self._metrics = metrics
        self.rows = self.successes = self.failures = 0
        self.queue_s = self.model_s = self.failure_s = self.last_at = 0.0
        self.batches: defaultdict[int, list[float]] = defaultdict(lambda: [0, 0.0])
        """Calls and their seconds, by batch size."""

        self._lookups: list[float] = []
        """Where there is a response cache: hits, their seconds, misses, and their seconds."""

        self.notes: list[float] = []
        """For each job: its index in its call, its rows, whether it succeeded, and when it was
        queued, started and ended."""

    def describe(self, description: Description) -> None:
        self._counts_rows = description.is_batched
        self._largest_batch = description.batching.max_rows or 1

    def start_counting_lookups(self) -> None:
        self._lookups = [0, 0, 0, 0]
        self._metrics.cache_lookups.update({True: 0, False: 0})

    def count_lookup(self, is_hit: bool, seconds: float) -> None:
        self._lookups[0 if is_hit else 2] += 1
        self._lookups[1 if is_hit else 3] += seconds
        self.last_at = time.monotonic()

    def fold(self, is_shadow: bool) -> None:
        """A shadow's times stay out of the model's histograms, which tell what callers saw."""
        if not self.notes:
            return
        index, rows, succeeded, queued_at, started_at, ended_at = np.reshape(self.notes, (-1, 6)).T
        self.notes.clear()
        queue_s, model_s, rows = started_at - queued_at, ended_at - started_at, np.maximum(rows, 1)
        calls = np.flatnonzero(index == 0)
        if not is_shadow:
            self._metrics.queue_time.add(queue_s)
            self._metrics.model_time.add(model_s)
            self._metrics.batch_rows.add(np.add.reduceat(rows, calls))

        answered = succeeded * rows if self._counts_rows else succeeded
        self.rows += int(answered.sum())
        self.successes += int(succeeded.sum())
        self.failures += len(succeeded) - int(succeeded.sum())
        self.queue_s += float((succeeded * queue_s).sum())
        self.model_s += float((succeeded * model_s).sum())
        self.failure_s += float(((1 - succeeded) * (queue_s + model_s)).sum())
        self.last_at = max(self.last_at, float(ended_at[-1]))
        # Capped, so that callers cannot make a row for each size that they care to send.
        sizes = np.minimum(np.add.reduceat(answered, calls), self._largest_batch)
        for size in set(sizes.tolist()) - {0}:
            seconds = model_s[calls][sizes == size]
            self.batches[int(size)][0] += len(seconds)
            self.batches[int(size)][1] += float(seconds.sum())

    def samples(self, load_id: int) -> MetricValues:
        key = str(load_id)
        counts = [self.rows, self.successes, self.failures, self.queue_s, self.model_s]
        last_ms = self.last_at and (self.last_at + time.time() - time.monotonic()) * 1000
        return {
            (_COUNTS, (key,)): [*counts, self.failure_s],
            (_LOOKUPS, (key,)): self._lookups.copy(),
            (_LAST, (key, str(os.getpid()))): [last_ms],
            **{(_BATCHES, (key, str(size))): x.copy() for size, x in self.batches.items()},
        }


def by_version(totals: MetricValues, table: RoutingTable) -> list[VersionStatistics]:
    """A row for each version that is serving, by name and then number."""
    rows = {
        str(load_id): VersionStatistics(name, version)
        for name, view in sorted(table.views.items())
        for version, load_id in sorted(view.serving.items())
    }
    for (series, labels), values in totals.items():
        if series.kind == "private" and (row := rows.get(labels[0])):
            if series == _COUNTS:
                row.rows, row.successes, row.failures = map(int, values[:3])
                row.queue_s, row.model_s, row.failure_s = values[3:]
            elif series == _LOOKUPS:
                row.has_cache = bool(values)
                hits, row.hit_s, misses, row.miss_s = values or [0, 0, 0, 0]
                row.hits, row.misses = int(hits), int(misses)
            elif series == _BATCHES:
                row.batches[int(labels[1])] = int(values[0]), values[1]
            else:
                row.last_ms = max(row.last_ms, int(values[0]))
    return list(rows.values())
