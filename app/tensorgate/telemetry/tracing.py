"""OpenTelemetry spans, made after a request from the times that the metrics took anyway."""

import logging
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec

from tensorgate.errors import ConfigError
from tensorgate.util.text import how_to_install

log = logging.getLogger("tensorgate")

_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")


@dataclass(frozen=True, slots=True)
class Span:
    """One named stretch of a request. Its times are on the monotonic clock."""

    name: str
    start: float
    end: float


def is_wanted(setting: bool | None) -> bool:
    """Unset, tracing is on where there is both a collector to send to and the means to."""
    if setting is None:
        return any(map(os.environ.get, _ENDPOINT_VARIABLES)) and _is_installed()
    if setting and not _is_installed():
        raise ConfigError(f"tracing needs OpenTelemetry; {how_to_install('otel')}")
    return setting


def _is_installed() -> bool:
    try:
        return all(map(find_spec, ("opentelemetry.sdk", "opentelemetry.exporter.otlp.proto.http")))
    except ModuleNotFoundError:  # One of the packages above it is missing.
        return False


def _exports() -> bool:
    """Whether OpenTelemetry's variables allow OTLP. Warns of what they ask that is not done."""
    exporters = (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").lower().replace(",", " ").split()
    for name in sorted(set(exporters) - {"otlp", "none"}):
        log.warning("OTEL_TRACES_EXPORTER: %r is not supported, only otlp and none", name)
    protocol = next(filter(None, map(os.environ.get, _PROTOCOL_VARIABLES)), "http/protobuf")
    if "otlp" in exporters and protocol != "http/protobuf":
        log.warning(
            "spans are sent as http/protobuf, not %r; the endpoint must be the collector's "
            "HTTP port, usually 4318",
            protocol,
        )
    return "otlp" in exporters


class Tracer:
    """Turns a finished request into spans. Another thread exports them."""

    def __init__(self) -> None:
        from opentelemetry import propagate, trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        # An application that mounts ours may have set up its own provider.
        provider = trace.get_tracer_provider()
        if isinstance(provider, trace.ProxyTracerProvider):
            resource = Resource.create()
            if str(resource.attributes["service.name"]).startswith("unknown_service"):
                resource = resource.merge(Resource({"service.name": "tensorgate"}))
            provider = TracerProvider(resource=resource)
            if _exports():
                provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = provider.get_tracer("tensorgate")
        self._trace, self._extract = trace, propagate.extract

    def record(
        self,
        headers: Mapping[bytes, bytes],
        whole: Span,
        stages: list[Span],
        status: int,
        attributes: Mapping[str, str | int],
    ) -> None:
        trace = self._trace
        offset = time.time_ns() - time.monotonic_ns()

        def wall_ns(moment: float) -> int:
            return offset + int(moment * 1e9)

        carrier = {key.decode("latin-1"): value.decode("latin-1") for key, value in headers.items()}
        root = self._tracer.start_span(
            whole.name,
            self._extract(carrier),
            trace.SpanKind.SERVER,
            attributes,
            start_time=wall_ns(whole.start),
        )
        context = trace.set_span_in_context(root)
        for stage in stages:
            span = self._tracer.start_span(stage.name, context, start_time=wall_ns(stage.start))
            span.end(wall_ns(stage.end))
        if status >= 500:
            root.set_status(trace.StatusCode.ERROR)
        root.end(wall_ns(whole.end))
