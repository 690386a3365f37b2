"""The running totals that the console shows, picked out of the metrics."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TypeAlias

from tensorgate.telemetry import metrics

Totals: TypeAlias = dict[str, float]
"""Numbers by name; one that is left out is 0. A latency bucket's name is its index."""

_OF_MODELS = {metrics.REQUESTS, metrics.REQUEST_TIME, metrics.BATCH_ROWS, metrics.QUEUE_DEPTH}
_OF_FORGOTTEN_MODELS = set(metrics.FORGOTTEN.values())
_OF_VERSIONS = {metrics.VERSION_REQUESTS, metrics.VERSION_REQUEST_TIME}


class Traffic:
    """The totals of the whole server, of each model, and of the chosen model's versions."""

    def __init__(self, values: metrics.MetricValues, chosen: str) -> None:
        self.whole: Totals = {}
        self.models: dict[str, Totals] = defaultdict(dict)
        """Requests to unknown models have the empty name."""

        self.versions: dict[str, Totals] = defaultdict(dict)
        self.shadow_results: dict[str, Totals] = defaultdict(dict)
        self.shadow_times: dict[tuple[str, str], Totals] = defaultdict(dict)
        """By the shadow's version, and the side of the comparison."""

        for (series, labels), numbers in values.items():
            for totals in self._places(series, labels, chosen):
                for name, number in _parts(series, labels, numbers):
                    if number:
                        totals[name] = totals.get(name, 0) + number

    def _places(self, series: metrics.Series, labels: tuple[str, ...], chosen: str) -> list[Totals]:
        if series in _OF_MODELS:
            return [self.whole, self.models[labels[0]]]
        if series in _OF_FORGOTTEN_MODELS:
            return [self.whole]
        if labels[:1] != (chosen,):
            return []
        if series in _OF_VERSIONS:
            return [self.versions[labels[1]]]
        if series == metrics.SHADOW_REQUESTS:
            return [self.shadow_results[labels[1]]]
        if series == metrics.SHADOW_MODEL_TIME:
            return [self.shadow_times[labels[1], labels[2]]]
        return []


def _parts(
    series: metrics.Series, labels: tuple[str, ...], numbers: list[float]
) -> Iterator[tuple[str, float]]:
    *buckets, total = numbers
    if series.name == metrics.BATCH_ROWS.name:
        yield from (("calls", sum(buckets)), ("rows", total))
    elif series == metrics.QUEUE_DEPTH:
        yield "waiting", total
    elif buckets:
        yield from ((str(index), count) for index, count in enumerate(buckets) if count)
        yield "seconds", total
    elif series.labels[-1] == "status":
        yield "requests", total
        yield "failures", 0 if labels[-1] == "200" else total
        yield "server_failures", total if labels[-1].startswith("5") else 0
    else:
        yield labels[-1], total
