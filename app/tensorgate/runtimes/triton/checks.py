"""Finds the fields of a `config.pbtxt` that are refused, and those that have no effect."""

from collections.abc import Iterator
from math import prod

from tensorgate.runtimes.pbtxt.reader import Message
from tensorgate.runtimes.triton.backends import ONNX, SAVED_MODEL, Backend
from tensorgate.util.text import quote

# Without these, answers would differ. A path steps into every item of a repeated field.
_REFUSED = (
    *("batch_input", "batch_output", "model_operations", "model_repository_agents"),
    *("input.is_shape_tensor", "output.is_shape_tensor"),
    *("input.is_non_linear_format_io", "output.is_non_linear_format_io"),
    *("sequence_batching.state", "sequence_batching.iterative_sequence"),
)
_IGNORED = (
    *("cc_model_filenames", "metric_tags", "model_metrics"),
    *(f"optimization.{name}" for name in ("priority", "cuda", "execution_accelerators")),
    *(f"optimization.{name}" for name in ("input_pinned_memory", "output_pinned_memory")),
    *(f"optimization.{name}" for name in ("gather_kernel_buffer_threshold", "eager_batching")),
    *(f"dynamic_batching.{name}" for name in ("preferred_batch_size", "preserve_ordering")),
    *(f"instance_group.{name}" for name in ("rate_limiter", "secondary_devices", "profile")),
    *(f"instance_group.{name}" for name in ("passive", "host_policy")),
    "sequence_batching.direct.max_queue_delay_microseconds",
    "sequence_batching.direct.minimum_slot_utilization",
    "sequence_batching.oldest.max_queue_delay_microseconds",
    "sequence_batching.oldest.preferred_batch_size",
    "ensemble_scheduling.max_inflight_requests",
    "ensemble_scheduling.step.model_namespace",
)
_PYTORCH_RUNTIMES = ("model.py", "libtriton_pytorch.so")
_SCHEDULERS = ("dynamic_batching", "sequence_batching", "ensemble_scheduling")


def _setters(message: Message, path: str) -> Iterator[tuple[Message, str]]:
    """The messages in which the field at `path` is given, and not as its default."""
    field, _, rest = path.partition(".")
    value = message.get(field, True)
    if field in message.given and not rest and value:
        yield message, field
    elif field in message.given and rest:
        for inner in value if isinstance(value, list) else [value]:
            yield from _setters(inner, rest)


def warnings_for(config: Message, backend: Backend) -> list[str]:
    ignored = list(_IGNORED)
    if backend.name != "pytorch" or config["runtime"] not in _PYTORCH_RUNTIMES:
        ignored.append("runtime")
    if backend is not ONNX:
        ignored.append("optimization.graph.level")
    dynamic = config.get("dynamic_batching")
    if dynamic and not dynamic["priority_levels"]:
        ignored += [
            f"dynamic_batching.{x}" for x in ("default_priority_level", "priority_queue_policy")
        ]
    warnings = [
        f"{holder.where(field)}: {field} has no effect here"
        for path in ignored
        for holder, field in _setters(config, path)
    ]
    warnings += [
        f"{policy.where('allow_timeout_override')}: a request's own timeout fails it here, "
        "even with DELAY"
        for policy in (_queue_policies(dynamic) if dynamic else ())
        if policy["allow_timeout_override"] and policy["timeout_action"] == "DELAY"
    ]
    return warnings


def check(config: Message, backend: Backend) -> None:
    for path in _REFUSED:
        for holder, field in _setters(config, path):
            raise holder.error(field, f"{field} is not supported, and answers depend on it")
    if config["max_batch_size"] < 0:
        raise config.error("max_batch_size", "max_batch_size must be 0 or more")
    if len(schedulers := [name for name in _SCHEDULERS if name in config]) > 1:
        raise config.error(schedulers[-1], f"choose one of {' and '.join(schedulers)}")
    if len(config.get("version_policy", ())) > 1:
        raise config.error("version_policy", "choose one of latest, all and specific")
    for role in ("input", "output"):
        names = set()
        for tensor in config[role]:
            if not tensor["name"] or tensor["name"] in names:
                raise tensor.error("name", f"each {role} needs a name of its own")
            names.add(tensor["name"])
            subject = f"{role} {quote(tensor['name'])}"
            if tensor["data_type"] == "TYPE_INVALID" and backend is not SAVED_MODEL:
                raise tensor.error("data_type", f"{subject} needs a data_type")
            _check_shape(tensor, subject)
    if "dynamic_batching" in config:
        _check_queue(config["dynamic_batching"])
    for group in config["instance_group"]:
        if not 0 <= group["count"] <= 256:
            raise group.error("count", "count must be from 1 to 256")
    for entry in config.get("sequence_batching", {}).get("control_input", ()):
        for control in entry["control"]:
            _check_control(control, f"control_input {quote(entry['name'])}")


def _queue_policies(dynamic: Message) -> list[Message]:
    default = dynamic.get("default_queue_policy")
    return [*filter(None, [default]), *dynamic["priority_queue_policy"].values()]


def _check_queue(dynamic: Message) -> None:
    levels = dynamic["priority_levels"]
    if levels and not 1 <= dynamic["default_priority_level"] <= levels:
        raise dynamic.error("priority_levels", f"set default_priority_level from 1 to {levels}")
    if levels and not all(1 <= int(x) <= levels for x in dynamic["priority_queue_policy"]):
        raise dynamic.error("priority_queue_policy", f"each key must be a level from 1 to {levels}")
    for policy in _queue_policies(dynamic):
        if policy["default_timeout_microseconds"] < 0:
            raise policy.error("default_timeout_microseconds", "a timeout must be 0 or more")


def _check_control(control: Message, subject: str) -> None:
    pairs = [name for name in control if name.endswith("_false_true")]
    if control["kind"] == "CONTROL_SEQUENCE_CORRID":
        if "INT" not in control["data_type"] and control["data_type"] != "TYPE_STRING":
            raise control.error("data_type", f"{subject} needs an integer or string data_type")
    elif [len(control[name]) for name in pairs if control[name]] != [2]:
        raise control.error("kind", f"{subject} needs two values in one of {', '.join(pairs)}")


def _check_shape(tensor: Message, subject: str) -> None:
    dims = tensor["dims"]
    shape = tensor["reshape"]["shape"] if "reshape" in tensor else dims
    if min(*dims, *shape, 0, 0) < -1:
        raise tensor.error("dims", f"{subject}: a size is 0 or more, or -1 for any")
    if dims.count(-1) != shape.count(-1) or prod(dims) != prod(shape):
        raise tensor.error("reshape", f"{subject}: {shape} does not have the elements of {dims}")
