"""The metrics in Prometheus's text format."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import core, exposition, registry, utils

from tensorgate.serving.metrics import Samples, Series

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@dataclass
class _Collector(registry.Collector):
    samples: Samples

    def collect(self) -> Iterable[core.Metric]:
        families: dict[Series, core.Metric] = {}
        for (series, values), numbers in sorted(self.samples.items(), key=_by_name):
            name = series.name.removesuffix("_total")
            family = families.setdefault(series, core.Metric(name, series.help, series.kind))
            labels = dict(zip(series.labels, values, strict=True))
            if series.kind != "histogram":
                family.add_sample(series.name, labels, numbers[0])
                continue
            *counts, total = numbers
            bounds = [*map(utils.floatToGoString, series.bounds), "+Inf"]
            for bound, count in zip(bounds, accumulate(counts), strict=True):
                family.add_sample(f"{name}_bucket", {**labels, "le": bound}, count)
            family.add_sample(f"{name}_count", labels, sum(counts))
            family.add_sample(f"{name}_sum", labels, total)
        return families.values()


def _by_name(item: tuple[tuple[Series, tuple[str, ...]], object]) -> tuple[str, ...]:
    (series, labels), _ = item
    return series.name, *labels


def render(samples: Samples) -> bytes:
    return exposition.generate_latest(_Collector(samples))
