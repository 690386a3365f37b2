"""TF-Serving's and Triton's main series under their own names, so that dashboards keep working."""

from collections.abc import Iterable

from tensorgate.errors import Fault
from tensorgate.telemetry.metrics import (
    QUEUE_DEPTH,
    MetricValues,
    Series,
    VersionStatistics,
    record,
)

_TF_BOUNDS = tuple(round(10 * 1.8**power, 3) for power in range(33))
_TF_REQUESTS = Series(
    ":tensorflow:serving:request_count", "counter", ("model_name", "status"), "Requests."
)
_TF_REQUEST_TIME = Series(
    ":tensorflow:serving:request_latency",
    "histogram",
    ("model_name", "API", "entrypoint"),
    "Microseconds for a request that succeeded.",
    _TF_BOUNDS,
)
_TF_MODEL_TIME = Series(
    ":tensorflow:serving:runtime_latency",
    "histogram",
    ("model_name", "API", "runtime"),
    "Microseconds in the model.",
    _TF_BOUNDS,
)
_NV_FAILURES = Series(
    "nv_inference_request_failure",
    "counter",
    ("model", "version", "reason"),
    "Requests that the model failed.",
)
_NV_PENDING = Series(
    "nv_inference_pending_request_count",
    "gauge",
    ("model", "version"),
    "Requests that wait for the model, all counted under its highest version.",
)


def record_tf_request(
    samples: MetricValues,
    model: str,
    verb: str,
    entrypoint: str,
    fault: Fault | None,
    whole_s: float,
    model_s: float,
) -> None:
    record(samples, _TF_REQUESTS, (model, fault.code.name if fault else "OK"), "add", 1)
    if fault is None:
        api = verb.title() if entrypoint == "GRPC" else verb  # As TF-Serving spells them.
        record(samples, _TF_REQUEST_TIME, (model, api, entrypoint), "observe", whole_s * 1e6)
        # TF-Serving gives "TF1" for every SavedModel.
        record(samples, _TF_MODEL_TIME, (model, verb.title(), "TF1"), "observe", model_s * 1e6)


def triton_samples(rows: Iterable[VersionStatistics], totals: MetricValues) -> MetricValues:
    samples: MetricValues = {}
    latest = {}
    for row in rows:
        labels = latest[row.name] = (row.name, str(row.version))
        for name, value, text in (
            ("request_success", row.successes + row.hits, "Requests that were answered."),
            ("count", row.rows, "Rows that the model answered."),
            ("exec_count", row.calls, "Calls to the model."),
            ("request_duration_us", row.success_s * 1e6, "Queue, model and cache time."),
            ("queue_duration_us", row.queue_s * 1e6, "Time in the queue."),
            ("compute_input_duration_us", 0, "Part of the model's time here."),
            ("compute_infer_duration_us", row.model_s * 1e6, "Time in the model."),
            ("compute_output_duration_us", 0, "Part of the model's time here."),
        ):
            series = Series(f"nv_inference_{name}", "counter", ("model", "version"), text)
            samples[series, labels] = [round(value)]
        if row.has_cache:
            for name, value, text in (
                ("num_hits", row.hits, "Answers from the response cache."),
                ("num_misses", row.misses, "Answers that the cache did not have."),
                ("hit_duration", row.hit_s * 1e6, "Microseconds to look up the hits."),
                ("miss_duration", row.miss_s * 1e6, "Microseconds to look up the misses."),
            ):
                series = Series(f"nv_cache_{name}_per_model", "counter", ("model", "version"), text)
                samples[series, labels] = [round(value)]
        samples[_NV_FAILURES, (*labels, "BACKEND")] = [row.failures]
    for name, labels in latest.items():
        samples[_NV_PENDING, labels] = totals.get((QUEUE_DEPTH, (name,)), [0])
    return samples
