"""TF-Serving's small documents: version status and signature metadata. Every int64 is a string."""

from collections.abc import Iterable, Mapping
from typing import Any

from tensorgate.contract import Description, Signature
from tensorgate.lifecycle.status import State, VersionStatus
from tensorgate.tensors.spec import TensorSpec

_STATES = {
    State.LOADING: "LOADING",
    State.LOADED: "LOADING",
    State.SERVING: "AVAILABLE",
    State.UNLOADING: "UNLOADING",
    State.RETIRED: "END",
    State.FAILED: "END",
}
_TYPE_NAMES = {
    "BF16": "BFLOAT16",
    "FP16": "HALF",
    "FP32": "FLOAT",
    "FP64": "DOUBLE",
    "BYTES": "STRING",
}


def model_status(statuses: Iterable[VersionStatus]) -> dict[str, Any]:
    return {
        "model_version_status": [
            {
                "version": str(status.version),
                "state": _STATES[status.state],
                "status": {
                    "error_code": status.code if status.state is State.FAILED else "OK",
                    "error_message": status.reason,
                },
            }
            for status in sorted(statuses, key=lambda status: -status.version)
        ]
    }


def signature_defs(description: Description) -> Mapping[str, Any]:
    return description.signature_defs or {
        key: _signature(value) for key, value in description.signatures.items()
    }


def model_metadata(name: str, version: int, description: Description) -> dict[str, Any]:
    signatures = signature_defs(description)
    # No device: a client may parse this into TF-Serving's message, which has no place for it.
    classes = {"classes": description.classes} if description.classes else {}
    return {
        "model_spec": {"name": name, "signature_name": "", "version": str(version)},
        "metadata": {"signature_def": {"signature_def": signatures}, **classes},
    }


def _signature(signature: Signature) -> dict[str, Any]:
    return {
        "inputs": {name: _tensor(spec) for name, spec in signature.inputs.items()},
        "outputs": {name: _tensor(signature.outputs[name]) for name in signature.default_outputs},
        "method_name": "tensorflow/serving/predict",
        "defaults": {},
    }


def _tensor(spec: TensorSpec) -> dict[str, Any]:
    return {
        "dtype": f"DT_{_TYPE_NAMES.get(spec.datatype, spec.datatype)}",
        "name": f"{spec.name}:0",
        "tensor_shape": {
            "dim": [{"size": str(size), "name": ""} for size in spec.shape or ()],
            "unknown_rank": spec.shape is None,
        },
    }
