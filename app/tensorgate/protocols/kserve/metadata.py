"""KServe v2's small documents: model metadata and the repository index."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensorgate.contract import DEFAULT_SIGNATURE, Description, Signature
from tensorgate.lifecycle.status import State, VersionStatus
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


def model_metadata(name: str, versions: Iterable[int], description: Description) -> dict[str, Any]:
    signature = description.signatures.get(DEFAULT_SIGNATURE) or Signature.of((), ())
    document: dict[str, Any] = {
        "name": name,
        "versions": [str(version) for version in sorted(versions)],
        "platform": description.platform,
        "inputs": list(map(_tensor, signature.inputs.values())),
        "outputs": list(map(_tensor, signature.outputs.values())),
    }
    if description.classes:
        document["parameters"] = {"classes": description.classes}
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
