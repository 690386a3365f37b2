"""Reads a Triton model's folder, and translates its config into our own."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from tensorgate.config.model_toml import Latest
from tensorgate.runtimes.format import Format, Manifest, VersionFiles
from tensorgate.runtimes.gpus import gpu_count
from tensorgate.runtimes.pbtxt.reader import Message, Schema, read_file, read_text
from tensorgate.runtimes.triton import checks, schema
from tensorgate.util.text import quote

Config: TypeAlias = dict[str, Any]
"""A model's config as Triton's JSON has it."""

CONFIG_FILE = "config.pbtxt"

_HERE = "tensorgate.runtimes.triton"
_ONNX_FILE = "model.onnx"
BACKENDS = {
    "python": Format("model.py", f"{_HERE}.python:TritonPythonRuntime"),
    "onnxruntime": Format(_ONNX_FILE, f"{_HERE}.onnx:TritonOnnxRuntime", "onnxruntime", "onnx"),
    "ensemble": Format(CONFIG_FILE, f"{_HERE}.ensemble:EnsembleRuntime"),
}

_PLATFORMS = {"onnxruntime_onnx": "onnxruntime", "ensemble": "ensemble", "python": "python"}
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


def placements_of(config: Mapping[str, Any]) -> list[Placement]:
    """Where each instance runs."""
    placements = []
    for group in config["instance_group"]:
        for number in range(group["count"]):
            name = f"{group['name']}_{number}"
            kind = group["kind"].removeprefix("KIND_")
            placements += [Placement(name, kind, device) for device in group["gpus"] or [0]]
    return placements


def _overrides(config: Config, backend: str) -> dict[str, Any]:
    """Fields of `ModelConfig`. Batching is not among them: the model may yet complete it."""
    fields: dict[str, Any] = {
        "execution": {"python": "process", "ensemble": "inline"}.get(backend, "thread"),
        "instances": max(1, len(placements_of(config))),
        "versions": versions_of(config["version_policy"]),
    }
    queue = config.get("dynamic_batching", {}).get("default_queue_policy", {})
    if queue.get("max_queue_size", 0) > 0:
        fields["max_queue_size"] = queue["max_queue_size"]
    return fields


def versions_of(policy: Config) -> Latest | list[int] | str:
    """A version policy as `ModelConfig` has it. TF-Serving's has the same form as Triton's."""
    if "latest" in policy:
        return Latest(latest=max(1, policy["latest"]["num_versions"]))
    return list(policy["specific"]["versions"]) if "specific" in policy else "all"


def _defines_triton_model(file: Path) -> bool:
    """Reads the source without running it, since the answer decides which process runs it."""
    text = file.read_bytes().removeprefix(b"\xef\xbb\xbf") if file.suffix == ".py" else b""
    return bool(_DEFINES_THE_CLASS.search(text))


def defaults(fields: Schema, **values: object) -> Config:
    return {**read_text("", fields, ""), **values}


def read_manifest(files: VersionFiles) -> Manifest | None:
    """For a version with a config.pbtxt, or whose code has Triton's class."""
    if CONFIG_FILE in files.config_files:
        return _manifest(files)
    has_class = files.file and files.is_regular and _defines_triton_model(files.file)
    return _manifest(files) if has_class else None


def default_manifest(files: VersionFiles) -> Manifest | None:
    """Under `tensorgate triton`, an ONNX model follows Triton's rules with no config.pbtxt."""
    is_onnx = files.peer == "triton" and Path(_found_name(files)).suffix.lower() == ".onnx"
    return _manifest(files) if is_onnx else None


def _found_name(files: VersionFiles) -> str:
    """The name of the model in the version's folder, if that is known."""
    if files.file:
        return files.file.name
    return _ONNX_FILE if os.path.isdir(files.location / _ONNX_FILE) else ""  # noqa: PTH112


def _manifest(files: VersionFiles) -> Manifest:
    name, model_file_name = files.model_name, _found_name(files)
    file = files.config_files.get(CONFIG_FILE)
    message = read_file(file, schema.MODEL) if file else read_text("", schema.MODEL, "")
    backend = _backend(message, message["default_model_filename"] or model_file_name)
    checks.check(message)
    warnings = checks.warnings_for(message)
    if message["name"] not in ("", name):
        warnings.append(f"{message.where('name')}: the model is served as {quote(name)}")
    config: Config = json.loads(json.dumps(message))
    config.update(name=name, batch_input=[], batch_output=[])
    usual = "" if backend == "ensemble" else BACKENDS[backend].file_name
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
    steps = config.get("ensemble_scheduling", {}).get("step", [])
    return Manifest(
        format=BACKENDS[backend],
        main_file=CONFIG_FILE if backend == "ensemble" else config["default_model_filename"],
        inner_file=_ONNX_FILE,  # A graph with external weights is a folder.
        overrides=_overrides(config, backend),
        steps=tuple(step["model_name"] for step in steps),
        shares_files=True,
        warnings=tuple(warnings),
        config=config,
    )


def _backend(config: Message, file_name: str) -> str:
    field = "backend" if config["backend"] else "platform"
    backend: str = _PLATFORMS.get(config[field], config[field])
    if not backend:
        backend = "onnxruntime" if file_name.lower().endswith(".onnx") else "python"
        backend = "ensemble" if "ensemble_scheduling" in config else backend
    if backend not in BACKENDS:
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
