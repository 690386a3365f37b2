"""Reads a Triton model's folder, and translates its config into our own."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from tensorgate.config.model_toml import Latest
from tensorgate.runtimes.gpus import gpu_count
from tensorgate.runtimes.pbtxt.reader import Message, Schema, read_file, read_text
from tensorgate.runtimes.triton import checks, schema
from tensorgate.util.text import quote

Config: TypeAlias = dict[str, Any]
"""A model's config as Triton's JSON has it."""

CONFIG_FILE = "config.pbtxt"

_PLATFORMS = {"onnxruntime_onnx": "onnxruntime", "ensemble": "ensemble", "python": "python"}
_MODEL_FILES = {"python": "model.py", "onnxruntime": "model.onnx", "ensemble": ""}
_DEFINES_THE_CLASS = re.compile(
    rb"^([ \t]*class\s+|from .* import .*)TritonPythonModel\b|^TritonPythonModel\s*=",
    re.MULTILINE,
)
_IDLE_US = 1_000_000


class Placement(NamedTuple):
    """One instance of a Triton model: its name, its kind of device, and the GPU's number."""

    name: str
    kind: str
    device: int


@dataclass(frozen=True, slots=True)
class TritonModel:
    """What a model folder of Triton's says about its model."""

    config: Config
    backend: str
    shared_files: str = ""
    """A fingerprint of the labels and modules beside the version folders."""

    warnings: list[str] = field(default_factory=list, compare=False)

    @property
    def steps(self) -> tuple[str, ...]:
        steps = self.config.get("ensemble_scheduling", {}).get("step", [])
        return tuple(step["model_name"] for step in steps)

    @property
    def placements(self) -> list[Placement]:
        """Where each instance runs."""
        placements = []
        for group in self.config["instance_group"]:
            for number in range(group["count"]):
                name = f"{group['name']}_{number}"
                kind = group["kind"].removeprefix("KIND_")
                placements += [Placement(name, kind, device) for device in group["gpus"] or [0]]
        return placements

    def overrides(self) -> dict[str, Any]:
        """Fields of `ModelConfig`. Batching is not among them: the model may yet complete it."""
        fields: dict[str, Any] = {
            "execution": {"python": "process", "ensemble": "inline"}.get(self.backend, "thread"),
            "instances": max(1, len(self.placements)),
            "versions": versions_of(self.config["version_policy"]),
        }
        queue = self.config.get("dynamic_batching", {}).get("default_queue_policy", {})
        if queue.get("max_queue_size", 0) > 0:
            fields["max_queue_size"] = queue["max_queue_size"]
        return fields


def versions_of(policy: Config) -> Latest | list[int] | str:
    """A version policy as `ModelConfig` has it. TF-Serving's has the same form as Triton's."""
    if "latest" in policy:
        return Latest(latest=max(1, policy["latest"]["num_versions"]))
    return list(policy["specific"]["versions"]) if "specific" in policy else "all"


def defines_triton_model(file: Path) -> bool:
    """Reads the source without running it, since the answer decides which process runs it."""
    text = file.read_bytes().removeprefix(b"\xef\xbb\xbf") if file.suffix == ".py" else b""
    return bool(_DEFINES_THE_CLASS.search(text))


def defaults(fields: Schema, **values: object) -> Config:
    return {**read_text("", fields, ""), **values}


def read_triton_model(
    name: str, file: Path | None, model_file_name: str, shared_files: str
) -> TritonModel:
    """`model_file_name` is what the version folder holds, if that is known."""
    message = read_file(file, schema.MODEL) if file else read_text("", schema.MODEL, "")
    backend = _backend(message, message["default_model_filename"] or model_file_name)
    checks.check(message)
    warnings = checks.warnings_for(message)
    if message["name"] not in ("", name):
        warnings.append(f"{message.where('name')}: the model is served as {quote(name)}")
    config: Config = json.loads(json.dumps(message))
    config.update(name=name, batch_input=[], batch_output=[])
    usual = _MODEL_FILES[backend]
    found = model_file_name if Path(model_file_name).suffix.lower() == Path(usual).suffix else usual
    config["default_model_filename"] = message["default_model_filename"] or found
    config["version_policy"] = config.get("version_policy") or {"latest": {"num_versions": 1}}
    if backend != "python":
        config["platform"] = next(key for key, value in _PLATFORMS.items() if value == backend)
    if backend != "ensemble":
        config["backend"] = backend
        config["instance_group"] = _instance_groups(message, name, warnings)
    if sequences := config.get("sequence_batching"):
        idle_us = sequences["max_sequence_idle_microseconds"]
        sequences["max_sequence_idle_microseconds"] = idle_us or _IDLE_US
    return TritonModel(config, backend, shared_files, warnings)


def _backend(config: Message, file_name: str) -> str:
    field = "backend" if config["backend"] else "platform"
    backend: str = _PLATFORMS.get(config[field], config[field])
    if not backend:
        backend = "onnxruntime" if file_name.lower().endswith(".onnx") else "python"
        backend = "ensemble" if "ensemble_scheduling" in config else backend
    if backend not in _MODEL_FILES:
        fix = "; without config.pbtxt, a SavedModel is served" if "tensorflow" in backend else ""
        raise config.error(
            field,
            f"the {quote(backend)} {field} is not supported, only python, onnxruntime and "
            f"ensemble{fix}",
        )
    if (backend == "ensemble") != bool(config.get("ensemble_scheduling", {}).get("step")):
        raise config.error(field, 'platform: "ensemble" and ensemble_scheduling steps go together')
    return backend


def _instance_groups(config: Message, name: str, warnings: list[str]) -> list[Config]:
    present = range(gpu_count())
    groups = []
    for index, given in enumerate(config["instance_group"] or [None]):
        group = defaults(schema.INSTANCE_GROUP, **(given or {"name": name}))
        kind, gpus = group["kind"], group["gpus"]
        absent = [gpu for gpu in gpus if gpu not in present]
        if kind in ("KIND_CPU", "KIND_MODEL"):
            if gpus:
                warnings.append(f"{given.where('gpus')}: gpus has no effect with {kind}")
        elif present and not absent:
            kind = "KIND_GPU"
        elif present and kind == "KIND_GPU":
            raise given.error(
                "gpus", f"there is no GPU {absent[0]}; this machine has {list(present)}"
            )
        else:
            if absent or kind == "KIND_GPU":
                where = given.where("gpus" if absent else "kind")
                which = f"GPU {absent[0]}" if present else "GPU"
                warnings.append(f"{where}: there is no {which}, so this runs on the CPU")
            kind = "KIND_CPU"
        group["gpus"] = (gpus or list(present)) if kind == "KIND_GPU" else []
        group.update(kind=kind, name=group["name"] or f"{name}_{index}", count=group["count"] or 1)
        groups.append(group)
    return groups
