"""The Python backend's own metrics, which appear at `/metrics`."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import cast

from tensorgate.runtimes.server_client import Services, plain_text
from tensorgate.runtimes.triton.pb_utils.host import Host, find_host
from tensorgate.runtimes.triton.pb_utils.messages import TritonModelException
from tensorgate.telemetry.metrics import Change, Kind, Series

# One line that Prometheus cannot read would cost the whole scrape.
_NAMES = {
    "metric": re.compile(r"(?!tensorgate_|nv_inference_)[a-zA-Z_:][a-zA-Z0-9_:]*"),
    "label": re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*"),
}


class MetricFamily:
    """A custom metric's name, description and kind."""

    COUNTER, GAUGE, HISTOGRAM = "counter", "gauge", "histogram"

    def __init__(self, name: str, description: str, kind: str) -> None:
        if kind not in (self.COUNTER, self.GAUGE, self.HISTOGRAM):
            raise TypeError("kind must be MetricFamily.COUNTER, GAUGE or HISTOGRAM")
        self.name, self.description, self.kind = _checked("metric", name), description, kind
        self._host = find_host()

    def Metric(
        self, labels: Mapping[str, str] | None = None, buckets: Sequence[float] | None = None
    ) -> "Metric":
        if (self.kind == self.HISTOGRAM) != (buckets is not None):
            raise TritonModelException("a histogram needs buckets, and nothing else takes them")
        if not isinstance(labels, Mapping | None):
            raise TritonModelException("labels must be a dict")
        pairs = sorted((labels or {}).items())  # The same labels in any order are one series.
        checked = {_checked("label", name): str(value) for name, value in pairs}
        return Metric(self, checked, _bounds(() if buckets is None else buckets), self._host)


def _bounds(buckets: Sequence[float]) -> tuple[float, ...]:
    """Every histogram gets a last bucket for +Inf anyway."""
    return tuple(sorted(set(map(float, buckets)) - {math.inf}))


def _checked(noun: str, name: str) -> str:
    if not _NAMES[noun].fullmatch(name):
        raise TritonModelException(f"{name!r} is not a valid name for a model's {noun}")
    return plain_text(name, "a name")


class Metric:
    """One series of a `MetricFamily`, with its labels."""

    def __init__(
        self,
        family: MetricFamily,
        labels: dict[str, str],
        buckets: tuple[float, ...],
        host: Host | None,
    ) -> None:
        self._kind, self._host = family.kind, host
        kind = cast(Kind, plain_text(family.kind, "kind"))
        description = plain_text(family.description, "description")
        self._series = Series(family.name, kind, tuple(labels), description, buckets)
        self._labels = tuple(labels.values())
        self._value = 0.0
        self._report("declare", 0)

    def increment(self, value: float) -> None:
        self._require("increment", MetricFamily.COUNTER, MetricFamily.GAUGE)
        if value < 0 and self._kind == MetricFamily.COUNTER:
            raise TritonModelException("a counter cannot go down")
        self._value += value
        self._report("add", value)

    def set(self, value: float) -> None:
        self._require("set", MetricFamily.GAUGE)
        self._value = float(value)
        self._report("set", value)

    def observe(self, value: float) -> None:
        self._require("observe", MetricFamily.HISTOGRAM)
        self._report("observe", value)

    def value(self) -> float:
        """As this instance has changed it."""
        self._require("value", MetricFamily.COUNTER, MetricFamily.GAUGE)
        return self._value

    def _require(self, action: str, *kinds: str) -> None:
        if self._kind not in kinds:
            raise TritonModelException(f"a {self._kind} has no {action}")

    def _report(self, change: Change, value: float) -> None:
        if self._host:
            self._host.server.tell(
                Services.measure, self._series, self._labels, change, float(value)
            )
