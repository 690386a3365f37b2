"""Counts, kept as plain numbers that are cheap to bump and to add up over workers.

Every label value is a served model's name, a status or a word of ours, never a caller's text.
"""

import math
import operator
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

_ROUND_SECONDS = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0),
)
_WIDEST_BUCKET = 1.26  # Its upper bound over its lower. A 95th percentile is then within 25%.
_REMEMBERED_VERSIONS = 4


def _finer(bounds: Sequence[float]) -> Iterator[float]:
    for low, high in pairwise(bounds):
        steps = math.ceil(math.log(high / low, _WIDEST_BUCKET))
        yield from (float(f"{low * (high / low) ** (x / steps):.3g}") for x in range(steps))
    yield bounds[-1]


SECONDS = tuple(_finer(_ROUND_SECONDS))
ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)


Kind: TypeAlias = Literal["counter", "gauge", "histogram", "private"]
Change: TypeAlias = Literal["declare", "add", "set", "observe"]


@dataclass(frozen=True, slots=True)
class Series:
    """One metric: its name, its kind and the names of its labels."""

    name: str
    kind: Kind
    """A private series is added up like the others, and is not shown at /metrics."""

    labels: tuple[str, ...]
    help: str
    bounds: tuple[float, ...] = ()


def _seconds(stage: str, help: str, *labels: str) -> Series:
    return Series(f"tensorgate_{stage}_seconds", "histogram", ("model", *labels), help, SECONDS)


REQUESTS = Series(
    "tensorgate_requests_total", "counter", ("model", "protocol", "status"), "Inference requests."
)
REQUEST_TIME = _seconds("request", "Time from a request's first byte to its reply.")
QUEUE_TIME = _seconds("queue", "Time that a request waited for an instance.")
MODEL_TIME = _seconds("model", "Time that a request spent in the model.")
CODEC_TIME = _seconds("codec", "Time to decode a request and encode its reply.")
BATCH_ROWS = Series("tensorgate_batch_rows", "histogram", ("model",), "Rows in a call.", ROWS)
RESTARTS = Series(
    "tensorgate_restarts_total", "counter", ("kind", "model"), "Processes that were replaced."
)
TRUNCATED_INPUTS = Series(
    "tensorgate_truncated_inputs_total", "counter", ("model",), "Texts that a model cut to fit."
)
CACHE_HITS = Series(
    "tensorgate_cache_hits_total", "counter", ("model",), "Answers from the response cache."
)
CACHE_MISSES = Series(
    "tensorgate_cache_misses_total", "counter", ("model",), "Answers that the cache did not have."
)
CACHE_BYTES = Series("tensorgate_cache_bytes", "gauge", ("model",), "Bytes in the response cache.")
QUEUE_DEPTH = Series("tensorgate_queue_depth", "gauge", ("model",), "Requests that are waiting.")
HELD_BYTES = Series("tensorgate_held_bytes", "gauge", (), "Bytes of the requests in flight.")
FAST_REQUESTS = Series(
    "tensorgate_fast_path_requests_total", "counter", (), "Requests that the fast path answered."
)
LOGGED_PREDICTIONS = Series(
    "tensorgate_prediction_log_written_total", "counter", (), "Lines in the prediction log."
)
DROPPED_PREDICTIONS = Series(
    "tensorgate_prediction_log_dropped_total", "counter", (), "Lines that it had to leave out."
)
WORKERS = Series("tensorgate_workers", "gauge", (), "Workers that accept requests.")
VERSION_STATE = Series(
    "tensorgate_version_state", "gauge", ("model", "version", "state"), "1 for a version's state."
)
VERSION_REQUESTS = Series(
    "tensorgate_version_requests_total",
    "counter",
    ("model", "version", "status"),
    "Inference requests that were routed to a version.",
)
VERSION_REQUEST_TIME = _seconds("version_request", "Request time, by version.", "version")
SHADOW_REQUESTS = Series(
    "tensorgate_shadow_requests_total",
    "counter",
    ("model", "version", "result"),
    "Copies for a shadow version: same, different, failed or dropped.",
)
SHADOW_MODEL_TIME = _seconds(
    "shadow_model",
    "Time in the served and the shadow model, for the same requests.",
    "version",
    "role",
)
FORGOTTEN = {x: replace(x, kind="private") for x in (REQUESTS, REQUEST_TIME, BATCH_ROWS)}
"""Where a forgotten model's counts go, so that the console's totals for the server never fall."""

MetricValues: TypeAlias = dict[tuple[Series, tuple[str, ...]], list[float]]
"""Values by series and labels: one number, or a histogram's buckets and then its sum."""


class Histogram:
    """Counts values by bucket. `observe` only notes one; sorting them in bulk costs less."""

    __slots__ = ("_bounds", "_noted", "_values", "observe")

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._values: list[float] = [0] * (len(bounds) + 2)
        self._noted: list[float] = []
        self.observe = self._noted.append

    def add(self, values: NDArray[np.float64]) -> None:
        counts = np.bincount(np.searchsorted(self._bounds, values), minlength=len(self._bounds) + 1)
        self._values = list(
            map(operator.add, self._values, [*counts.tolist(), float(values.sum())])
        )

    def values(self) -> list[float]:
        if self._noted:
            self.add(np.array(self._noted))
            self._noted.clear()
        return self._values.copy()


class VersionMetrics:
    """What one version has done for callers, and as a shadow."""

    __slots__ = ("copies", "copy_time", "request_time", "requests")

    def __init__(self) -> None:
        self.requests: Counter[int] = Counter()
        """By status."""

        self.request_time = Histogram(SECONDS)
        self.copies: Counter[str] = Counter()
        """By result."""

        self.copy_time: defaultdict[str, Histogram] = defaultdict(lambda: Histogram(SECONDS))
        """By role."""

    def samples(self, *labels: str) -> MetricValues:
        samples: MetricValues = {}
        for status, count in self.requests.items():
            samples[VERSION_REQUESTS, (*labels, str(status))] = [count]
        if self.requests:
            samples[VERSION_REQUEST_TIME, labels] = self.request_time.values()
        for result, count in self.copies.items():
            samples[SHADOW_REQUESTS, (*labels, result)] = [count]
        for role, histogram in self.copy_time.items():
            samples[SHADOW_MODEL_TIME, (*labels, role)] = histogram.values()
        return samples


@dataclass(slots=True, eq=False)
class ModelMetrics:
    """The metrics that every request to one model adds to."""

    requests: Counter[tuple[str, int]] = field(default_factory=Counter)
    """By protocol and status."""

    request_time: Histogram = field(default_factory=lambda: Histogram(SECONDS))
    queue_time: Histogram = field(default_factory=lambda: Histogram(SECONDS))
    model_time: Histogram = field(default_factory=lambda: Histogram(SECONDS))
    codec_time: Histogram = field(default_factory=lambda: Histogram(SECONDS))
    batch_rows: Histogram = field(default_factory=lambda: Histogram(ROWS))
    restarts: int = 0
    truncated: int = 0
    has_had_jobs: bool = False
    cache_lookups: Counter[bool] = field(default_factory=Counter)
    """By whether they were hits. Empty for a model that has had no response cache."""
    versions: defaultdict[int, VersionMetrics] = field(
        default_factory=lambda: defaultdict(VersionMetrics)
    )

    @property
    def is_unused(self) -> bool:
        return not (self.has_had_jobs or self.requests or self.restarts)

    def forget_old(self, serving: Collection[int]) -> None:
        """A few versions keep their series after they retire, so that their end is scraped."""
        retired = [number for number in self.versions if number not in serving]
        for number in retired[:-_REMEMBERED_VERSIONS]:
            del self.versions[number]

    def samples(self, model: str) -> MetricValues:
        samples: MetricValues = {
            (REQUESTS, (model, protocol, str(status))): [count]
            for (protocol, status), count in self.requests.items()
        }
        for is_hit, count in self.cache_lookups.items():
            samples[CACHE_HITS if is_hit else CACHE_MISSES, (model,)] = [count]
        if model:
            samples[RESTARTS, ("model_process", model)] = [self.restarts]
            samples[TRUNCATED_INPUTS, (model,)] = [self.truncated]
            histograms = self.fold() if self.has_had_jobs or self.requests else {}
            samples |= {(series, (model,)): values for series, values in histograms.items()}
            for number, version in self.versions.items():
                samples |= version.samples(model, str(number))
        return samples

    def fold(self) -> dict[Series, list[float]]:
        """Call this now and then even if nobody asks for the metrics, or the notes pile up."""
        for version in self.versions.values():
            for histogram in (version.request_time, *version.copy_time.values()):
                histogram.values()
        return {
            REQUEST_TIME: self.request_time.values(),
            QUEUE_TIME: self.queue_time.values(),
            MODEL_TIME: self.model_time.values(),
            CODEC_TIME: self.codec_time.values(),
            BATCH_ROWS: self.batch_rows.values(),
        }


def record(
    samples: MetricValues, series: Series, labels: tuple[str, ...], change: Change, value: float
) -> None:
    """For series that are not on every request's path."""
    size = len(series.bounds) + 2 if series.kind == "histogram" else 1
    values = samples.setdefault((series, labels), [0] * size)
    if change == "observe":
        values[bisect_left(series.bounds, value)] += 1
    values[-1] = value if change == "set" else values[-1] + value


def add_up(parts: Iterable[MetricValues]) -> MetricValues:
    total: MetricValues = {}
    for part in parts:
        for key, values in part.items():
            total[key] = (
                list(map(sum, zip(total[key], values, strict=True))) if key in total else values
            )
    return total


def without_model(values: MetricValues, name: str) -> MetricValues:
    """What is left once a model has been forgotten."""

    def is_about_it(series: Series, labels: tuple[str, ...]) -> bool:
        named = dict(zip(series.labels, labels, strict=True))
        return name in (named.get("model"), named.get("model_name"))

    return {key: numbers for key, numbers in values.items() if not is_about_it(*key)}


def as_forgotten(values: MetricValues) -> MetricValues:
    """What is kept of one model's values, with no name."""
    return {
        (FORGOTTEN[series], ("", *labels[1:])): numbers
        for (series, labels), numbers in values.items()
        if series in FORGOTTEN
    }


def cumulative_only(samples: MetricValues) -> MetricValues:
    """What still counts after its worker has gone."""
    return {key: values for key, values in samples.items() if key[0].kind != "gauge"}


@dataclass(slots=True)
class VersionStatistics:
    """What a serving version has done since it was loaded, over all workers."""

    name: str
    version: int
    rows: int = 0
    successes: int = 0
    failures: int = 0
    queue_s: float = 0
    model_s: float = 0
    failure_s: float = 0
    has_cache: bool = False
    hits: int = 0
    """Answers from the response cache. They are not among the rows or the successes."""

    misses: int = 0
    hit_s: float = 0
    miss_s: float = 0
    last_ms: int = 0
    """When it last answered, since the epoch."""

    batches: dict[int, tuple[int, float]] = field(default_factory=dict)
    """Calls and their seconds, by batch size."""

    @property
    def success_s(self) -> float:
        return self.queue_s + self.model_s + self.hit_s + self.miss_s

    @property
    def calls(self) -> int:
        return sum(count for count, _ in self.batches.values())
