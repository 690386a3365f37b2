"""Reads a Triton model's folder, and translates its config into our own."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from tensorgate.config.model_toml import CacheOptions
from tensorgate.runtimes.format import Manifest, VersionFiles
from tensorgate.runtimes.gpus import gpu_count
from tensorgate.runtimes.pbtxt.reader import Message, Schema, read_file, read_text
from tensorgate.runtimes.pbtxt.version_policy import versions_of
from tensorgate.runtimes.triton import backends, checks, schema
from tensorgate.runtimes.triton.backends import ENSEMBLE, ONNX, PYTHON, SAVED_MODEL, Backend
from tensorgate.util.text import quote

Config: TypeAlias = dict[str, Any]
"""A model's config as Triton's JSON has it."""

CONFIG_FILE = backends.CONFIG_FILE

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


def controls_of(config: Mapping[str, Any]) -> dict[str, Config]:
    """A sequence's control inputs, by their names."""
    entries = config.get("sequence_batching", {}).get("control_input", [])
    return {entry["name"]: control for entry in entries for control in entry["control"]}


def _overrides(config: Config, backend: Backend) -> dict[str, Any]:
    """Fields of `ModelConfig`. Batching is not among them: the model may yet complete it."""
    fields: dict[str, Any] = {
        "execution": {PYTHON: "process", ENSEMBLE: "inline"}.get(backend, "thread"),
        "instances": max(1, len(placements_of(config))),
        "versions": versions_of(config["version_policy"]),
    }
    if config.get("response_cache", {}).get("enable"):
        fields["cache"] = CacheOptions()
    dynamic = config.get("dynamic_batching", {})
    queue = dynamic.get("default_queue_policy", {})
    if queue.get("max_queue_size", 0) > 0 and not dynamic["priority_levels"]:
        fields["max_queue_size"] = queue["max_queue_size"]
    return fields


def _defines_triton_model(file: Path) -> bool:
    """Reads the source without running it, since the answer decides which process runs it."""
    text = file.read_bytes().removeprefix(b"\xef\xbb\xbf") if file.suffix == ".py" else b""
    return bool(_DEFINES_THE_CLASS.search(text))


def defaults(fields: Schema, **values: object) -> Config:
    return {**read_text("", fields, ""), **values}


def fill_batching(config: Config) -> None:
    """Triton's default, for a config that its model has completed."""
    if (dynamic := config.get("dynamic_batching")) and config["max_batch_size"]:
        dynamic["preferred_batch_size"] = dynamic["preferred_batch_size"] or [
            config["max_batch_size"]
        ]


def read_manifest(files: VersionFiles) -> Manifest | None:
    """For a version with a config.pbtxt, or whose code has Triton's class."""
    if CONFIG_FILE in files.config_files:
        return _manifest(files)
    has_class = files.file and files.is_regular and _defines_triton_model(files.file)
    return _manifest(files) if has_class else None


def default_manifest(files: VersionFiles) -> Manifest | None:
    """With no config.pbtxt: a model.savedmodel, and under `tensorgate triton` an ONNX model."""
    name = _found_name(files)
    is_onnx = files.peer == "triton" and ONNX.format.has_ending_of(Path(name))
    return _manifest(files) if is_onnx or name == SAVED_MODEL.format.file_name else None


def _found_name(files: VersionFiles) -> str:
    """The name of the model in the version's folder, if that is known."""
    if files.file:
        return files.file.name
    names = (backend.format.file_name for backend in (ONNX, SAVED_MODEL))
    return next((name for name in names if backends.holds(files.location, name)), "")


def _manifest(files: VersionFiles) -> Manifest:
    name, model_file_name = files.model_name, _found_name(files)
    file = files.config_files.get(CONFIG_FILE)
    message = read_file(file, schema.MODEL) if file else read_text("", schema.MODEL, "")
    backend = backends.choose_backend(message, files.location, model_file_name)
    checks.check(message, backend)
    warnings = checks.warnings_for(message, backend)
    if message["name"] not in ("", name):
        warnings.append(f"{message.where('name')}: the model is served as {quote(name)}")
    config: Config = json.loads(json.dumps(message))
    config.update(name=name, batch_input=[], batch_output=[])
    usual = "" if backend is ENSEMBLE else backend.format.file_name
    # A forest's or a module's file is never guessed: another beside it may be another model.
    is_guessed = backend in (PYTHON, ONNX) and backend.format.has_ending_of(Path(model_file_name))
    found = model_file_name if is_guessed else usual
    config["default_model_filename"] = message["default_model_filename"] or found
    config["version_policy"] = config.get("version_policy") or {"latest": {"num_versions": 1}}
    config["platform"] = backend.platform or config["platform"]
    if backend is not ENSEMBLE:
        config["backend"] = backend.name
        config["instance_group"] = _instance_groups(message, name, backend, warnings)
    if sequences := config.get("sequence_batching"):
        idle_us = sequences["max_sequence_idle_microseconds"]
        sequences["max_sequence_idle_microseconds"] = idle_us or _IDLE_US
    steps = config.get("ensemble_scheduling", {}).get("step", [])
    return Manifest(
        format=backend.format,
        main_file=CONFIG_FILE if backend is ENSEMBLE else config["default_model_filename"],
        inner_file=backend.inner_file,
        overrides=_overrides(config, backend),
        steps=tuple(step["model_name"] for step in steps),
        shares_files=True,
        warnings=tuple(warnings),
        config=config,
    )


def _instance_groups(
    config: Message, name: str, backend: Backend, warnings: list[str]
) -> list[Config]:
    has_gpu_support = backend.name != "fil"
    present = range(gpu_count() if has_gpu_support else 0)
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
                which += "" if has_gpu_support else f" support for {backend.name}"
                warnings.append(f"{where}: there is no {which}, so this runs on the CPU")
            kind = "KIND_CPU"
        group["gpus"] = (gpus or list(present)) if kind == "KIND_GPU" else []
        group.update(kind=kind, name=group["name"] or f"{name}_{index}", count=group["count"] or 1)
        groups.append(group)
    return groups
