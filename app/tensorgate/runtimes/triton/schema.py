"""The fields of `config.pbtxt`."""

from tensorgate.runtimes.pbtxt.reader import UNREAD, MapOf, Schema

# In the order of their numbers.
DATA_TYPES = tuple(
    f"TYPE_{name}"
    for name in (
        *("INVALID", "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32"),
        *("INT64", "FP16", "FP32", "FP64", "STRING", "BF16"),
    )
)

_TENSOR: Schema = {
    "name": str,
    "data_type": DATA_TYPES,
    "dims": [int],
    "reshape": {"shape": [int]},
    "is_shape_tensor": bool,
    "is_non_linear_format_io": bool,
}
INPUT: Schema = {
    **_TENSOR,
    "format": ("FORMAT_NONE", "FORMAT_NHWC", "FORMAT_NCHW"),
    "allow_ragged_batch": bool,
    "optional": bool,
}
OUTPUT: Schema = {**_TENSOR, "label_filename": str}

INSTANCE_GROUP: Schema = {
    "name": str,
    "kind": ("KIND_AUTO", "KIND_GPU", "KIND_CPU", "KIND_MODEL"),
    "count": int,
    "gpus": [int],
    "rate_limiter": UNREAD,
    "secondary_devices": [{"kind": ("KIND_NVDLA",), "device_id": int}],
    "profile": [str],
    "passive": bool,
    "host_policy": str,
}
_QUEUE_POLICY: Schema = {
    "timeout_action": ("REJECT", "DELAY"),
    "default_timeout_microseconds": int,
    "allow_timeout_override": bool,
    "max_queue_size": int,
}
_BATCH_FORMING: Schema = {
    "preferred_batch_size": [int],
    "max_queue_delay_microseconds": int,
    "preserve_ordering": bool,
}
DYNAMIC_BATCHING: Schema = {
    **_BATCH_FORMING,
    "priority_levels": int,
    "default_priority_level": int,
    "default_queue_policy": _QUEUE_POLICY,
    "priority_queue_policy": MapOf(_QUEUE_POLICY, key=int),
}
_CONTROL: Schema = {
    "kind": tuple(f"CONTROL_SEQUENCE_{kind}" for kind in ("START", "READY", "END", "CORRID")),
    "int32_false_true": [int],
    "fp32_false_true": [float],
    "bool_false_true": [bool],
    "data_type": DATA_TYPES,
}
_SEQUENCE_BATCHING: Schema = {
    "direct": {"max_queue_delay_microseconds": int, "minimum_slot_utilization": float},
    "oldest": {"max_candidate_sequences": int, **_BATCH_FORMING},
    "max_sequence_idle_microseconds": int,
    "control_input": [{"name": str, "control": [_CONTROL]}],
    "state": UNREAD,
    "iterative_sequence": bool,
}
_STEP: Schema = {
    "model_name": str,
    "model_version": int,
    "input_map": MapOf(str),
    "output_map": MapOf(str),
    "model_namespace": str,
}
_WARMUP_INPUT: Schema = {
    "data_type": DATA_TYPES,
    "dims": [int],
    "zero_data": bool,
    "random_data": bool,
    "input_data_file": str,
}
_OPTIMIZATION: Schema = {
    "graph": {"level": int},
    **dict.fromkeys(("priority", "cuda", "execution_accelerators", "eager_batching"), UNREAD),
    **dict.fromkeys(("input_pinned_memory", "output_pinned_memory"), UNREAD),
    "gather_kernel_buffer_threshold": UNREAD,
}

MODEL: Schema = {
    "name": str,
    "platform": str,
    "backend": str,
    "runtime": str,
    "version_policy": {"latest": {"num_versions": int}, "all": {}, "specific": {"versions": [int]}},
    "max_batch_size": int,
    "input": [INPUT],
    "output": [OUTPUT],
    "batch_input": UNREAD,
    "batch_output": UNREAD,
    "optimization": _OPTIMIZATION,
    "dynamic_batching": DYNAMIC_BATCHING,
    "sequence_batching": _SEQUENCE_BATCHING,
    "ensemble_scheduling": {"step": [_STEP], "max_inflight_requests": UNREAD},
    "instance_group": [INSTANCE_GROUP],
    "default_model_filename": str,
    "cc_model_filenames": MapOf(str),
    "metric_tags": MapOf(str),
    "parameters": MapOf({"string_value": str}),
    "model_warmup": [
        {"name": str, "batch_size": int, "inputs": MapOf(_WARMUP_INPUT), "count": int}
    ],
    "model_operations": UNREAD,
    "model_transaction_policy": {"decoupled": bool},
    "model_repository_agents": UNREAD,
    "response_cache": {"enable": bool},
    "model_metrics": UNREAD,
}
