"""TF-Serving's model and batching files."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorgate.errors import ConfigError
from tensorgate.runtimes.pbtxt.reader import UNREAD, MapOf, Message, Schema, read_file, read_text
from tensorgate.runtimes.pbtxt.version_policy import versions_of
from tensorgate.storage.url import parse_url, path_or_url
from tensorgate.util.text import quote

log = logging.getLogger("tensorgate")

_MODEL: Schema = {
    "name": str,
    "base_path": str,
    "model_type": ("MODEL_TYPE_UNSPECIFIED", "TENSORFLOW", "OTHER"),
    "model_platform": str,
    "model_version_policy": {
        "latest": {"num_versions": int},
        "all": {},
        "specific": {"versions": [int]},
    },
    "version_labels": MapOf(int),
    "logging_config": UNREAD,
}
_MODELS: Schema = {"model_config_list": {"config": [_MODEL]}}
_BATCHING: Schema = {
    "max_batch_size": {"value": int},
    "batch_timeout_micros": {"value": int},
    "max_enqueued_batches": {"value": int},
    "num_batch_threads": {"value": int},
    "thread_pool_name": {"value": str},
    "enable_large_batch_splitting": {"value": bool},
    "max_execution_batch_size": {"value": int},
    "allowed_batch_sizes": [int],
    "pad_variable_length_inputs": bool,
}

_BATCHING_DEFAULTS = {"max_batch_size": 1000, "batch_timeout_micros": 0, "max_enqueued_batches": 10}
_NO_MEANING = {
    "num_batch_threads": "each instance runs one batch at a time; see instances and --workers",
    "thread_pool_name": "there is no shared pool",
    "enable_large_batch_splitting": "a request is never split",
    "max_execution_batch_size": "a request is never split",
    "allowed_batch_sizes": "batches are never padded",
    "pad_variable_length_inputs": "only requests of one shape are merged, so none is padded",
}


@dataclass(frozen=True, slots=True)
class ModelEntry:
    """One model, as the flags or the model config file give it."""

    base_path: Path | str
    overrides: dict[str, Any]
    """What this entry says, as fields of `ModelConfig`."""


def read_models(
    config: Path | str, allow_absent_labels: bool
) -> tuple[dict[str, ModelEntry], list[str]]:
    """The models by name, and warnings. `config` is a file, or the text of a reload call."""
    file = config if isinstance(config, Path) else None
    document = read_file(file, _MODELS) if file else read_text(str(config), _MODELS, "the config")
    if "model_config_list" not in document:
        raise document.place.error("expected model_config_list { config { ... } }")
    models: dict[str, ModelEntry] = {}
    warnings: list[str] = []
    for model in document["model_config_list"]["config"]:
        name = model["name"]
        if not name or name in models or "/" in name:
            raise model.error("name", f"each model needs a name of its own, got {quote(name)}")
        base_path = _base_path(model, file)
        if "logging_config" in model.given:
            warnings.append(f"{model.where('logging_config')}: logging_config has no meaning here")
        overrides = _policy(model)
        if model["version_labels"]:
            overrides["labels"] = _labels(model, overrides.get("versions"), allow_absent_labels)
        models[name] = ModelEntry(base_path, overrides)
    return models, warnings


def _base_path(model: Message, file: Path | None) -> Path | str:
    if not model["base_path"]:
        raise model.error("base_path", "each model needs a base_path")
    location = path_or_url(model["base_path"])
    if isinstance(location, Path):
        if not (file or location.is_absolute()):
            raise model.error(
                "base_path", f"base_path must be absolute, got {quote(str(location))}"
            )
        return file.parent.absolute() / location if file else location
    try:
        return str(parse_url(location))
    except ConfigError as error:
        raise model.error("base_path", str(error)) from None


def _policy(model: Message) -> dict[str, Any]:
    policy = model.get("model_version_policy", {})
    if len(policy) > 1:
        raise model.error("model_version_policy", "choose one of latest, all and specific")
    return {"versions": versions_of(policy)} if policy else {}


def _labels(model: Message, versions: object, allow_absent: bool) -> dict[str, int]:
    """A label must not bring in a version that the policy leaves out; it might be the highest."""
    labels = {}
    for label, version in model["version_labels"].items():
        if not isinstance(versions, list) or version in versions:
            labels[label] = version
        elif not allow_absent:
            raise model.error(
                "version_labels",
                f"label {quote(label)} names version {version}, which model_version_policy "
                "does not serve",
            )
    return labels


def read_batching(file: Path | None) -> dict[str, Any]:
    """Batching, as fields of `ModelConfig`."""
    values = dict(_BATCHING_DEFAULTS)
    if file:
        document = read_file(file, _BATCHING)
        for name in values.keys() & document.given:
            values[name] = document[name]["value"]
            if values[name] < (least := min(1, _BATCHING_DEFAULTS[name])):
                raise document.error(name, f"{name} must be at least {least}")
        for name, place in document.given.items():
            if name in _NO_MEANING and document[name]:
                log.warning("%s: %s has no meaning here: %s", place, name, _NO_MEANING[name])
    return {
        "max_batch_size": values["max_batch_size"],
        "batch_delay_ms": values["batch_timeout_micros"] / 1000,
        "max_queue_size": values["max_enqueued_batches"] * values["max_batch_size"],
        "larger_requests": "refuse",
    }
