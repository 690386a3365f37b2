"""The metrics in Prometheus's text format.

Prometheus's own client adds _total to every counter's name, which would rename the series that
we keep from Triton, TF-Serving and their models.
"""

import math
from collections.abc import Iterator
from itertools import accumulate, groupby

from tensorgate.telemetry.metrics import MetricValues, Series

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_HELP_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n"})
_LABEL_ESCAPES = _HELP_ESCAPES | str.maketrans({'"': r"\""})


def render(samples: MetricValues) -> bytes:
    keys = sorted((key for key in samples if key[0].kind != "private"), key=_by_name_and_labels)
    lines = []
    for name, group in groupby(keys, lambda key: key[0].name):
        family = list(group)
        first, _ = family[0]
        lines += [f"# HELP {name} {first.help.translate(_HELP_ESCAPES)}"]
        lines += [f"# TYPE {name} {first.kind}"]
        for series, values in family:
            lines += _lines(
                series, dict(zip(series.labels, values, strict=True)), samples[series, values]
            )
    return "".join(line + "\n" for line in lines).encode(errors="replace")


def _by_name_and_labels(key: tuple[Series, tuple[str, ...]]) -> tuple[str, ...]:
    return key[0].name, *key[1]


def _lines(series: Series, labels: dict[str, str], numbers: list[float]) -> Iterator[str]:
    if series.kind != "histogram":
        yield _line(series.name, labels, numbers[0])
        return
    *counts, total = numbers
    bounds = [*(repr(float(bound)) for bound in series.bounds), "+Inf"]
    for bound, count in zip(bounds, accumulate(counts), strict=True):
        yield _line(f"{series.name}_bucket", {**labels, "le": bound}, count)
    yield _line(f"{series.name}_count", labels, sum(counts))
    yield _line(f"{series.name}_sum", labels, total)


def _line(name: str, labels: dict[str, str], value: float) -> str:
    pairs = ",".join(f'{key}="{labels[key].translate(_LABEL_ESCAPES)}"' for key in sorted(labels))
    number = int(value) if math.isfinite(value) and value == int(value) else value
    return f"{name}{{{pairs}}} {number}" if pairs else f"{name} {number}"
