"""Notes each inference request, once, in the metrics and in the trace."""

from collections.abc import Mapping
from typing import TypeAlias

from tensorgate.engine.engine import Engine
from tensorgate.engine.queue import Job
from tensorgate.telemetry import tracing
from tensorgate.telemetry.compat_metrics import record_tf_request

Times: TypeAlias = tuple[float, float, float]
"""When a request's head came, when its body was in, and when its reply was ready."""


class RequestObserver:
    """`job` is None for a request that failed or streamed."""

    def __init__(self, engine: Engine) -> None:
        self.tracer = tracing.Tracer() if tracing.is_wanted(engine.settings.tracing) else None
        self._engine = engine
        self._as_tfserving = bool(engine.settings.tfserving_metrics_path)

    def record(
        self, protocol: str, verb: str, name: str, status: int, times: Times, job: Job | None
    ) -> None:
        started_at, uploaded_at, now = times
        metrics = self._engine.metrics_for(name)
        metrics.requests[protocol, status] += 1
        metrics.request_time.observe(now - started_at)
        if job:
            metrics.codec_time.observe(job.queued_at - uploaded_at + now - job.ended_at)
        if self._as_tfserving and protocol == "tfserving":
            seconds = now - started_at, job.ended_at - job.started_at if job else 0
            record_tf_request(
                self._engine.custom_metrics, self._known(name), verb, status, *seconds
            )

    def trace(
        self,
        verb: str,
        name: str,
        status: int,
        times: Times,
        job: Job | None,
        request_id: bytes,
        headers: Mapping[bytes, bytes],
    ) -> None:
        assert self.tracer
        (started_at, uploaded_at, now), name = times, self._known(name)
        stages = []
        if job:
            stages = [
                tracing.Span("decode", uploaded_at, job.queued_at),
                tracing.Span("queue", job.queued_at, job.started_at),
                tracing.Span("model", job.started_at, job.ended_at),
                tracing.Span("encode", job.ended_at, now),
            ]
        whole = tracing.Span(f"{verb} {name}".strip(), started_at, now)
        attributes = {"tensorgate.model": name, "tensorgate.request_id": request_id.decode()}
        self.tracer.record(headers, whole, stages, status, attributes)

    def _known(self, name: str) -> str:
        return name if name in self._engine.table.views else ""
