"""The models that TF-Serving's flags or model config file ask for."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from time import monotonic
from typing import Any

from tensorgate.config.settings import Settings
from tensorgate.errors import ConfigError
from tensorgate.repository.catalog import ListedModel
from tensorgate.repository.layout import why_no_model
from tensorgate.repository.location import Location, open_location
from tensorgate.repository.scan import read_model
from tensorgate.repository.wanted import Wanted
from tensorgate.runtimes.tensorflow.config_files import ModelEntry, read_models

log = logging.getLogger("tensorgate")


class BasePaths:
    """A set of models, each with a base path that holds its versions."""

    def __init__(
        self,
        models: dict[str, ModelEntry],
        overrides: dict[str, Any],
        settings: Settings,
        allow_absent_labels: bool = False,
    ) -> None:
        self._allow_absent_labels = allow_absent_labels
        self._overrides = overrides
        self._settings = settings
        self._had_versions: set[Path | str] = set()
        self._locations: dict[Path | str, Location] = {}
        self._use(models)

    def replace_config(self, text: str) -> None:
        models, warnings = read_models(text, self._allow_absent_labels)
        self._use(models)
        for warning in warnings:
            log.warning("%s", warning)

    def _use(self, models: dict[str, ModelEntry]) -> None:
        self._locations = {
            path: self._locations.get(path) or open_location(path, self._settings)
            for path in {entry.base_path for entry in models.values()}
        }
        self._listed = {name: self._list(name, entry) for name, entry in models.items()}
        self._had_versions &= self._locations.keys()

    def list_models(self, is_poll: bool) -> Mapping[str, ListedModel]:
        return self._listed

    def warnings(self) -> list[str]:
        return []

    def _list(self, name: str, entry: ModelEntry) -> ListedModel:
        location = self._locations[entry.base_path]
        folder = location.refresh() if isinstance(entry.base_path, Path) else None
        return ListedModel(
            lambda: location.resolve(self._read(name, entry, location)), folder, entry
        )

    def _read(self, name: str, entry: ModelEntry, location: Location) -> Wanted:
        """Only a path that loses its versions retires the model; a mistyped one must not."""
        try:
            path = location.refresh()
            location.prepare(path)
            exists = path.exists()
        except OSError as error:
            return Wanted(problem=f"cannot read its base path {error}")
        if not exists:
            return Wanted(problem=f"its base path {path} does not exist", is_awaited=True)
        wanted = read_model(name, path, self._overrides | entry.overrides)
        if wanted.specs:
            self._had_versions.add(entry.base_path)
        elif not wanted.problem and entry.base_path not in self._had_versions:
            return Wanted(problem=f"{path} has no versions: {why_no_model(path)}", is_awaited=True)
        return wanted


class ModelConfigFile(BasePaths):
    """The set of models is the file's, which is read again every `reread_s` if that is not 0."""

    def __init__(
        self,
        file: Path,
        reread_s: float,
        allow_absent_labels: bool,
        overrides: dict[str, Any],
        settings: Settings,
    ) -> None:
        self._file = file.absolute()  # A model may change the working directory.
        self._reread_s = reread_s or math.inf
        self._allow_absent_labels = allow_absent_labels
        self._logged: set[str] = set()
        super().__init__(self._read_file(), overrides, settings, allow_absent_labels)

    def replace_config(self, text: str) -> None:
        """It holds until the file is next read."""
        super().replace_config(text)
        self._read_at = monotonic()

    def list_models(self, is_poll: bool) -> Mapping[str, ListedModel]:
        if monotonic() - self._read_at >= self._reread_s:
            try:
                self._use(self._read_file())
            except ConfigError as error:
                self._log_once(logging.ERROR, [f"{error}; the last good config stays in force"])
        return super().list_models(is_poll)

    def _read_file(self) -> dict[str, ModelEntry]:
        self._read_at = monotonic()
        models, warnings = read_models(self._file, self._allow_absent_labels)
        self._log_once(logging.WARNING, warnings)
        return models

    def _log_once(self, level: int, messages: list[str]) -> None:
        """Once for each state of the file, not for each reading."""
        for message in messages:
            if message not in self._logged:
                log.log(level, "%s", message)
        self._logged = set(messages)
