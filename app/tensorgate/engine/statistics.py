"""Triton's statistics: counts for each load, which start again when a version is reloaded.

They travel between workers among the metrics, as private series keyed by the load's serial.
"""

import os
import time
from collections import defaultdict

from tensorgate.contract import Description, Outcome
from tensorgate.engine.queue import Job
from tensorgate.engine.routing import RoutingTable
from tensorgate.telemetry.metrics import MetricValues, ModelMetrics, Series, VersionStatistics

_COUNTS = Series("counts", "private", ("load_id",), "")
_BATCHES = Series("batches", "private", ("load_id", "size"), "")
_LAST = Series("last", "private", ("load_id", "worker"), "")


class Statistics:
    def __init__(self, metrics: ModelMetrics) -> None:
        self._metrics = metrics
        self.rows = self.successes = self.failures = 0
        self.queue_s = self.model_s = self.failure_s = self.last_at = 0.0
        self.batches: defaultdict[int, list[float]] = defaultdict(lambda: [0, 0.0])
        """Calls and their seconds, by batch size."""

    def describe(self, description: Description) -> None:
        self._counts_rows = description.is_batched
        self._largest_batch = description.batching.max_rows or 1

    def count(
        self, jobs: list[Job], outcomes: list[Outcome], started_at: float, ended_at: float
    ) -> None:
        """Count one call, here and in the model's metrics."""
        metrics, model_s = self._metrics, ended_at - started_at
        rows = answered = 0
        for index, job in enumerate(jobs):
            queue_s = started_at - job.queued_at
            rows += job.rows or 1
            metrics.queue_time.observe(queue_s)
            metrics.model_time.observe(model_s)
            if isinstance(outcomes[index], dict):
                answered += job.rows or 1 if self._counts_rows else 1
                self.successes += 1
                self.queue_s += queue_s
                self.model_s += model_s
            else:
                self.failures += 1
                self.failure_s += queue_s + model_s
        metrics.batch_rows.observe(rows)
        self.last_at = ended_at
        if answered:
            self.rows += answered
            # Capped, so that callers cannot make a row for each size that they care to send.
            batch = self.batches[min(answered, self._largest_batch)]
            batch[0] += 1
            batch[1] += model_s

    def samples(self, load_id: int) -> MetricValues:
        key = str(load_id)
        counts = [self.rows, self.successes, self.failures, self.queue_s, self.model_s]
        last_ms = self.last_at and (self.last_at + time.time() - time.monotonic()) * 1000
        return {
            (_COUNTS, (key,)): [*counts, self.failure_s],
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
            elif series == _BATCHES:
                row.batches[int(labels[1])] = int(values[0]), values[1]
            else:
                row.last_ms = max(row.last_ms, int(values[0]))
    return list(rows.values())
