"""Notes each inference request, once: in the metrics, the access log and the trace."""

from typing import Any, TypeAlias

from tensorgate.api.caller import GRPC, Caller, Endpoint
from tensorgate.api.faults import status_of
from tensorgate.engine.engine import Engine
from tensorgate.engine.queue import Job
from tensorgate.errors import Fault
from tensorgate.telemetry import logs, tracing
from tensorgate.telemetry.compat_metrics import record_tf_request
from tensorgate.util.text import shorten

Times: TypeAlias = tuple[float, float, float]
"""When a request's head came, when it was accepted, and when its reply was ready."""


class RequestObserver:
    """Writes the metrics, log line and spans of each call that has ended."""

    def __init__(self, engine: Engine) -> None:
        settings = engine.settings
        self._engine = engine
        self._tracer = tracing.Tracer() if tracing.is_wanted(settings.tracing) else None
        self._logs_access = settings.access_log
        self._as_tfserving = bool(settings.tfserving_metrics_path)

    def observe(
        self,
        endpoint: Endpoint[Any, Any],
        caller: Caller,
        model: str,
        fault: Fault | None,
        times: Times,
        job: Job | None,
    ) -> None:
        """`job` is None for a request that failed or streamed."""
        started_at, accepted_at, ended_at = times
        status, seconds = status_of(fault) if fault else 200, ended_at - started_at
        metrics = self._engine.metrics_for(model)
        metrics.requests[endpoint.protocol, status] += 1
        metrics.request_time.observe(seconds)
        if caller.version is not None:
            of_version = metrics.versions[caller.version]
            of_version.requests[status] += 1
            of_version.request_time.observe(seconds)
        if job:
            metrics.codec_time.observe(job.queued_at - accepted_at + ended_at - job.ended_at)
        if self._logs_access:
            request_id, ms = caller.request_id.decode(), seconds * 1000
            logs.access(
                caller.method,
                caller.path,
                status,
                ms,
                caller.client,
                request_id,
                model,
                caller.version,
            )
        if self._as_tfserving and endpoint.protocol.startswith("tfserving"):
            model_s = job.ended_at - job.started_at if job else 0
            values = self._engine.custom_metrics
            entrypoint = "GRPC" if caller.scheme == GRPC else "REST"
            record_tf_request(
                values, self._known(model), endpoint.verb, entrypoint, fault, seconds, model_s
            )
        if self._tracer:
            model = self._known(model)
            whole = tracing.Span(f"{endpoint.verb} {model}".strip(), started_at, ended_at)
            attributes = {
                "tensorgate.model": model,
                "tensorgate.request_id": caller.request_id.decode(),
                **_transport_attributes(caller, fault, status),
            }
            if caller.version is not None:
                attributes["tensorgate.model_version"] = str(caller.version)
            self._tracer.record(caller.headers, whole, _stages(times, job), status, attributes)

    def _known(self, model: str) -> str:
        """A name that only a caller has used must not become a label."""
        return model if model in self._engine.table.views else ""


def _transport_attributes(caller: Caller, fault: Fault | None, status: int) -> dict[str, str | int]:
    if caller.scheme == GRPC:
        _, service, method = caller.path.split("/")
        return {
            "rpc.system": GRPC,
            "rpc.service": service,
            "rpc.method": method,
            "rpc.grpc.status_code": int(fault.code) if fault else 0,
        }
    return {
        "url.path": shorten(caller.path, 300),
        "url.scheme": caller.scheme,
        "http.route": caller.route,
        "http.request.method": caller.method,
        "http.response.status_code": status,
    }


def server_timing(times: Times, job: Job | None) -> bytes:
    """A Server-Timing header, in milliseconds. With no job, there is no stage to tell apart."""
    _, accepted_at, ended_at = times
    stages = {"total": ended_at - accepted_at}
    if job:
        queue, model = job.started_at - job.queued_at, job.ended_at - job.started_at
        stages = {"queue": queue, "model": model, "codec": stages["total"] - queue - model} | stages
    return ", ".join(
        f"{name};dur={1000 * seconds:.3f}" for name, seconds in stages.items()
    ).encode()


def _stages(times: Times, job: Job | None) -> list[tracing.Span]:
    if job is None:
        return []
    _, accepted_at, ended_at = times
    return [
        tracing.Span("decode", accepted_at, job.queued_at),
        tracing.Span("queue", job.queued_at, job.started_at),
        tracing.Span("model", job.started_at, job.ended_at),
        tracing.Span("encode", job.ended_at, ended_at),
    ]
