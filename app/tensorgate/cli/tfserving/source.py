"""The models that TF-Serving's flags or model config file ask for."""

import logging
import math
from pathlib import Path
from time import monotonic
from typing import Any

from tensorgate.cli.tfserving.config_files import ModelEntry, read_models
from tensorgate.errors import ConfigError
from tensorgate.serving.plan import Wanted
from tensorgate.serving.repository import read_model

log = logging.getLogger("tensorgate")


class BasePaths:
    """A fixed set of models, each with a base path that holds its versions."""

    def __init__(self, models: dict[str, ModelEntry], overrides: dict[str, Any]) -> None:
        self._models = models
        self._overrides = overrides
        self._found: set[Path] = set()
        self._empty: set[Path] = set()

    def scan(self) -> dict[str, Wanted]:
        wanted = {name: self._read(name, entry) for name, entry in self._models.items()}
        empty = {
            self._models[name].base_path
            for name, model in wanted.items()
            if not model.loads and not model.problem
        }
        for path in sorted(empty - self._empty):
            log.warning("%s has no versions yet; each is a folder named by its number", path)
        self._empty = empty
        return wanted

    def _read(self, name: str, entry: ModelEntry) -> Wanted:
        # A path that is not there yet is waited for. One that vanishes is a fault, which keeps
        # what is serving.
        if entry.base_path not in self._found and not entry.base_path.exists():
            return Wanted()
        self._found.add(entry.base_path)
        return read_model(name, entry.base_path, self._overrides | entry.overrides)


class ModelConfigFile(BasePaths):
    """The set of models is the file's, which is read again every `reread_s` if that is not 0."""

    def __init__(
        self, file: Path, reread_s: float, allow_absent_labels: bool, overrides: dict[str, Any]
    ) -> None:
        self._file = file
        self._reread_s = reread_s or math.inf
        self._allow_absent_labels = allow_absent_labels
        self._said: set[str] = set()
        super().__init__(self._read_file(), overrides)

    def scan(self) -> dict[str, Wanted]:
        if monotonic() - self._read_at >= self._reread_s:
            try:
                self._models = self._read_file()
            except ConfigError as error:
                self._say(logging.ERROR, [f"{error}; the last good config stays in force"])
        return super().scan()

    def _read_file(self) -> dict[str, ModelEntry]:
        self._read_at = monotonic()
        models, warnings = read_models(self._file, self._allow_absent_labels)
        self._say(logging.WARNING, warnings)
        return models

    def _say(self, level: int, messages: list[str]) -> None:
        """Once for each state of the file, not for each reading."""
        for message in messages:
            if message not in self._said:
                log.log(level, "%s", message)
        self._said = set(messages)
