"""KServe v2's small documents: metadata, the repository index, config and statistics."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensorgate.config.model_toml import ModelConfig
from tensorgate.config.settings import Settings
from tensorgate.contract import DEFAULT_SIGNATURE, Description, Signature
from tensorgate.lifecycle.status import State, VersionStatus
from tensorgate.telemetry.metrics import VersionStatistics
from tensorgate.tensors.datatypes import DATATYPES
from tensorgate.tensors.spec import TensorSpec

EXTENSIONS = [
    *("binary_tensor_data", "classification", "generate", "model_configuration"),
    *("model_repository", "model_repository(unload_dependents)", "parameters", "sequence"),
    "statistics",
]

_STATES = {
    State.LOADING: "LOADING",
    State.LOADED: "LOADING",
    State.SERVING: "READY",
    State.UNLOADING: "UNLOADING",
    State.RETIRED: "UNAVAILABLE",
    State.FAILED: "UNAVAILABLE",
}


def extensions(settings: Settings) -> list[str]:
    return [*EXTENSIONS, "system_shared_memory"] if settings.allow_shared_memory else EXTENSIONS


def model_metadata(name: str, versions: Iterable[int], description: Description) -> dict[str, Any]:
    signature = description.signatures.get(DEFAULT_SIGNATURE) or Signature.of((), ())
    document: dict[str, Any] = {
        "name": name,
        "versions": [str(version) for version in sorted(versions)],
        "platform": description.platform,
        "inputs": list(map(_tensor, signature.inputs.values())),
        "outputs": list(map(_tensor, signature.outputs.values())),
    }
    details = {"classes": description.classes, "device": description.device}
    if known := {key: value for key, value in details.items() if value}:
        document["parameters"] = known
    return document


def _tensor(spec: TensorSpec) -> dict[str, Any]:
    # v2 has no way to say "any rank"; [-1] is at least a shape that the model takes.
    shape = [-1] if spec.shape is None else list(spec.shape)
    return {"name": spec.name, "datatype": spec.datatype, "shape": shape}


def repository_index(
    statuses: Mapping[str, Sequence[VersionStatus]], only_ready: bool
) -> list[dict[str, str]]:
    rows = []
    for name in sorted(statuses):
        if not statuses[name] and not only_ready:
            rows.append({"name": name})
        for status in sorted(statuses[name], key=lambda status: status.version):
            row = {"name": name, "version": str(status.version), "state": _STATES[status.state]}
            if status.reason or status.state is State.RETIRED:
                row["reason"] = status.reason or "unloaded"
            if status.state is State.SERVING or not only_ready:
                rows.append(row)
    return rows


def model_config(name: str, description: Description, config: ModelConfig) -> Mapping[str, Any]:
    """Triton's config extension. A model with no config.pbtxt gets one made up for it."""
    if description.manifest_config is not None:
        return description.manifest_config
    signature = description.signatures.get(DEFAULT_SIGNATURE) or Signature.of((), ())
    is_batched = description.is_batched
    document = {
        "name": name,
        "platform": description.platform,
        "backend": description.platform.partition("_")[0],
        "max_batch_size": description.batching.max_rows if is_batched else 0,
        "input": [
            {**_config_tensor(spec, is_batched), "optional": spec.optional}
            for spec in signature.inputs.values()
        ],
        "output": [_config_tensor(spec, is_batched) for spec in signature.outputs.values()],
        "instance_group": [{"name": name, "kind": "KIND_MODEL", "count": config.instances}],
        "model_transaction_policy": {"decoupled": description.streams},
        "parameters": {},  # model.toml's are the model's own business, and may be secret.
    }
    if is_batched:
        delay_us = round(description.batching.delay_s * 1e6)
        document["dynamic_batching"] = {"max_queue_delay_microseconds": delay_us}
    return document


def _config_tensor(spec: TensorSpec, is_batched: bool) -> dict[str, Any]:
    return {
        "name": spec.name,
        "data_type": DATATYPES[spec.datatype].config_name,
        "dims": list([-1] if spec.shape is None else spec.shape)[is_batched:],
    }


def model_statistics(rows: Iterable[VersionStatistics]) -> dict[str, Any]:
    """Triton's statistics. Clients read every pair unchecked, so those we lack are zeros."""
    return {"model_stats": list(map(_row, rows))}


def _row(row: VersionStatistics) -> dict[str, Any]:
    return {
        "name": row.name,
        "version": str(row.version),
        "last_inference": row.last_ms,
        "inference_count": row.rows,
        "execution_count": row.calls,
        "inference_stats": {
            "success": _pair(row.successes + row.hits, row.success_s),
            "fail": _pair(row.failures, row.failure_s),
            "queue": _pair(row.successes + row.hits, row.queue_s),
            **_compute(row.successes, row.model_s),
            "cache_hit": _pair(row.hits, row.hit_s),
            "cache_miss": _pair(row.misses, row.miss_s),
        },
        "batch_stats": [
            {"batch_size": size, **_compute(*row.batches[size])} for size in sorted(row.batches)
        ],
    }


def _compute(count: int, seconds: float) -> dict[str, Any]:
    return {
        "compute_input": _pair(count, 0),
        "compute_infer": _pair(count, seconds),
        "compute_output": _pair(count, 0),
    }


def _pair(count: int, seconds: float) -> dict[str, int]:
    return {"count": count, "ns": round(seconds * 1e9)}
