"""What the backends share as they load: the config's parameters, and the instance's device."""

import contextlib
import copy
import logging
import math
from collections.abc import Iterator
from dataclasses import replace

from tensorgate.errors import ConfigError, LoadFailure
from tensorgate.runtimes.base import ModelSource
from tensorgate.runtimes.frameworks.devices import CPU, WantedGpu, wanted_gpu
from tensorgate.runtimes.triton.config import CONFIG_FILE, Config, placements_of
from tensorgate.util.text import quote

log = logging.getLogger("tensorgate")

_SWITCHES = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


def own_config(source: ModelSource) -> Config:
    """A copy that the instance may complete."""
    return copy.deepcopy(dict(source.manifest.config))


@contextlib.contextmanager
def blaming_the_config(source: ModelSource) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise LoadFailure(f"{source.model_folder / CONFIG_FILE}: {error}") from None


def require_tensors(config: Config) -> None:
    if not (config["input"] and config["output"]):
        raise ConfigError("list the model's inputs and outputs, as its file does not describe them")


class Parameters:
    """A config's `parameters`. Each is taken once; call `warn_of_the_rest` after the last."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        given = source.manifest.config["parameters"]
        self._left = {name: value["string_value"].strip() for name, value in given.items()}
        self._left.pop("EXECUTION_ENV_PATH", None)  # The scan has warned of it.

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def text(self, name: str, default: str = "") -> str:
        return self._left.pop(name, "") or default

    def switch(self, name: str, default: bool = False) -> bool:
        text = self.text(name, str(default))
        if text.lower() not in _SWITCHES:
            raise ConfigError(f"parameter {name} must be true or false, got {quote(text)}")
        return _SWITCHES[text.lower()]

    def count(self, name: str) -> int:
        """0 if it is not given, or is -1. Triton's backends mean their default by either."""
        text = self.text(name, "0")
        if not (text.isdecimal() or text == "-1"):
            raise ConfigError(f"parameter {name} must be a whole number, got {quote(text)}")
        return max(0, int(text))

    def number(self, name: str, default: float) -> float:
        text = self.text(name, str(default))
        with contextlib.suppress(ValueError):
            if math.isfinite(value := float(text)):
                return value
        raise ConfigError(f"parameter {name} must be a number, got {quote(text)}")

    def warn_of_the_rest(self) -> None:
        for name in self._left if self._source.instance == 0 else ():
            log.warning("model %r: the parameter %r has no effect here", self._source.name, name)


def placed_gpu(source: ModelSource) -> WantedGpu | None:
    """The instance's group decides, unless model.toml sets `device`."""
    placements = placements_of(source.manifest.config)
    placement = placements[source.instance % len(placements)]
    gpu = wanted_gpu(source, placement.device)
    if gpu is None or gpu.is_required or placement.kind == "MODEL":
        return gpu
    if placement.kind == "CPU":
        return None
    earlier = {(x.kind, x.device) for x in placements[: source.instance]}
    asked_by = f"its instance_group is on GPU {placement.device}"
    return replace(gpu, asked_by=asked_by, warns=("GPU", placement.device) not in earlier)


def note_device(config: Config, source: ModelSource, device: str) -> None:
    """The config that callers see must not name a GPU that the model could not use."""
    if device == CPU and (placed_gpu(source) or source.config.device == CPU):
        for group in config["instance_group"]:
            if group["kind"] == "KIND_GPU":
                group.update(kind="KIND_CPU", gpus=[])
