"""Triton's statistics extension. Clients read every pair unchecked, so those we lack are zeros."""

from collections.abc import Iterable
from typing import Any

from tensorgate.lifecycle.status import VersionStatistics


def model_statistics(rows: Iterable[VersionStatistics]) -> dict[str, Any]:
    return {"model_stats": list(map(_row, rows))}


def _row(row: VersionStatistics) -> dict[str, Any]:
    return {
        "name": row.name,
        "version": str(row.version),
        "last_inference": row.last_ms,
        "inference_count": row.rows,
        "execution_count": row.calls,
        "inference_stats": {
            "success": _pair(row.successes, row.queue_s + row.model_s),
            "fail": _pair(row.failures, row.failure_s),
            "queue": _pair(row.successes, row.queue_s),
            **_compute(row.successes, row.model_s),
            "cache_hit": _pair(0, 0),
            "cache_miss": _pair(0, 0),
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
