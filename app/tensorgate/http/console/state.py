"""What the console reads every second: each model's versions and running totals."""

import hashlib
import os
import socket
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from operator import add
from time import monotonic
from typing import Any

from tensorgate.api.models import ModelsApi
from tensorgate.lifecycle.view import ModelView
from tensorgate.telemetry import metrics

_SHOWN = {metrics.REQUESTS, metrics.REQUEST_TIME, metrics.BATCH_ROWS, metrics.QUEUE_DEPTH}
_installed_version = cache(version)


@dataclass
class _Traffic:
    requests: float = 0
    failures: float = 0
    waiting: float = 0
    latency: list[float] = field(default_factory=lambda: [0] * (len(metrics.SECONDS) + 1))
    """Requests in each bucket."""

    seconds: float = 0
    calls: float = 0
    rows: float = 0

    def count(self, series: metrics.Series, labels: tuple[str, ...], values: list[float]) -> None:
        *buckets, total = values
        if series == metrics.REQUESTS:
            self.requests += total
            self.failures += 0 if labels[-1] == "200" else total
        elif series == metrics.REQUEST_TIME:
            self.latency = list(map(add, self.latency, buckets))
            self.seconds += total
        elif series == metrics.BATCH_ROWS:
            self.calls += sum(buckets)
            self.rows += total
        else:
            self.waiting += total


def describe_state(models: ModelsApi, totals: metrics.MetricValues) -> dict[str, Any]:
    views = models.views
    whole = _Traffic()
    by_model = {name: _Traffic() for name in views}
    for (series, labels), values in totals.items():
        if series in _SHOWN:
            whole.count(series, labels, values)
            if labels[0] in by_model:
                by_model[labels[0]].count(series, labels, values)
    return {
        "version": _installed_version("tensorgate"),
        "workers": totals[metrics.WORKERS, ()][0],
        "control_mode": models.settings.model_control_mode,
        "is_started": models.is_started,
        "is_ready": not models.why_not_ready(),
        "source": _source(models),
        "clock_s": monotonic(),
        "bounds_s": metrics.SECONDS,
        "traffic": vars(whole),
        "models": [
            {"name": name, "versions": _versions(views[name]), "traffic": vars(by_model[name])}
            for name in sorted(views)
        ],
    }


def _source(models: ModelsApi) -> str:
    """An id for this server, since a load balancer may send each poll to another replica."""
    owner = os.getppid() if models.settings.workers > 1 else os.getpid()
    return hashlib.sha256(f"{socket.gethostname()} {owner}".encode()).hexdigest()[:16]


def _versions(view: ModelView) -> list[dict[str, Any]]:
    """Highest first. A version is text, as its number may be too long for JavaScript's."""
    return [
        {
            "version": str(status.version),
            "state": status.state.value,
            "reason": status.reason,
            "labels": sorted(x for x, number in view.labels.items() if number == status.version),
            "load_id": view.serving.get(status.version),
        }
        for status in sorted(view.statuses, key=lambda status: -status.version)
    ]
