"""Reads folders into what is wanted. It blocks on the disk, so it runs off the event loop."""

import logging
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tensorgate.config.model_toml import ModelConfig, read_model_config
from tensorgate.config.rollout import Rollout, rollout_notes
from tensorgate.config.settings import Settings
from tensorgate.errors import ConfigError
from tensorgate.repository.catalog import ListedModel
from tensorgate.repository.fingerprint import (
    CONFIG_FILE,
    entries,
    fingerprint,
    is_file,
    is_folder,
    raise_if_shortage,
    shared_fingerprint,
)
from tensorgate.repository.layout import (
    file_named,
    holds_a_model,
    is_number,
    is_one_model,
    model_file,
    overlooked,
    version_locations,
    why_no_model,
    why_not_a_file,
)
from tensorgate.repository.location import Location, open_location
from tensorgate.repository.wanted import VersionSpec, Wanted
from tensorgate.runtimes.format import VersionFiles
from tensorgate.runtimes.manifests import readers as manifests
from tensorgate.runtimes.registry import FILE_NAMES, advice_for, format_of, stem_of
from tensorgate.util.text import quote

log = logging.getLogger("tensorgate")

_DEMO = Path(__file__).parents[1] / "demo"
_FOLDERS_PER_POLL = 32
# Changing these is no reason to load a version again.
_NO_ROUTING: dict[str, Any] = {"versions": "all", "labels": {}, "traffic": {}, "shadow": None}


class ModelFolders:
    """Lists a repository, and warns once of each folder that it passes over."""

    def __init__(self, location: Location) -> None:
        self._display = location.shown
        self.warnings: dict[str, str] = {}
        """By the name of the folder that is passed over. The name "" is the repository's own."""

        self._listed: tuple[Path, list[str]] | None = None
        self._polls_left = 0

    def is_unchanged(self, path: Path) -> bool:
        """Whether `list` would give the same, by a quick look at the names alone.

        That misses a folder that has been emptied or has renamed itself. So now and then the
        answer is no: always for a small repository, and less often the larger it is.
        """
        self._polls_left -= 1
        return (
            self._polls_left >= 0
            and path.is_dir()
            and self._listed == (path, os.listdir(path))  # noqa: PTH208 (it is far slower)
            and not any(x.isprintable() and _is_model(path / x) for x in self.warnings if x)
        )

    def list(self, path: Path) -> list[Path]:
        if not path.is_dir():
            fault = "is not a folder" if path.exists() else "does not exist"
            raise ConfigError(f"{self._display(path)} {fault}")
        self._polls_left, names = 0, os.listdir(path)  # noqa: PTH208
        others = [
            Path(entry.path) for entry in entries(path) if is_folder(entry) or not is_file(entry)
        ]
        folders = list(filter(is_folder, others))
        # A name that is not text could not be written in a URL, a reply or a metric.
        models = [x for x in folders if x.name.isprintable() and holds_a_model(x)]
        ignored = sorted(folder.name for folder in set(others) - set(models))
        self.warnings = {
            name: self.warnings.get(name) or self._warn(path, name)
            for name in ignored + ([] if folders else [""])
        }
        self._listed, self._polls_left = (path, names), len(models) // _FOLDERS_PER_POLL
        return models

    def _warn(self, path: Path, name: str) -> str:
        shown = self._display(folder := path / name)
        if not name:
            text = f"{shown} holds no model: {why_no_model(folder)}"
        elif not is_folder(folder):
            text = f"ignoring {shown}, as {why_not_a_file(folder)}"
        elif name.isprintable():
            text = f"ignoring {shown}, which holds no model: {why_no_model(folder)}"
        else:
            text = f"ignoring {shown}, as its name is not printable text"
        log.warning("%s", text, extra={"folder": folder})
        return text


def _is_model(path: Path) -> bool:
    return is_folder(path) and holds_a_model(path)


class Repository:
    """A repository, one model's folder or one model file; each scan finds out which."""

    def __init__(self, settings: Settings) -> None:
        if settings.demo == (settings.path is not None):
            raise ConfigError(
                "give either a PATH (a repository, a model's folder or a model file) or --demo"
            )
        self._location = open_location(settings.path or _DEMO, settings)
        self._name = settings.model_name
        if self._name:
            check_model_name(self._name)
        self._name_is_optional = settings.kserve_status  # KServe names even a repository.
        self._is_on_demand = settings.is_on_demand
        self._folders = ModelFolders(self._location)
        self._models: dict[str, ListedModel] = {}
        if isinstance(settings.path, Path):  # A store is not asked until the port is open.
            self._refresh()

    def scan(self) -> dict[str, Wanted]:
        """List the models, and read them all."""
        return {name: model.read() for name, model in self.list_models(False).items()}

    def list_models(self, is_poll: bool) -> Mapping[str, ListedModel]:
        path = self._refresh(is_poll)
        if not (is_poll and self._folders.is_unchanged(path)):
            models = {}
            for name, folder in self._models_at(path).items():
                read = partial(self._read, name, folder, folder == path)
                aliases = self._aliases(name, {folder.name})
                if folder == path:  # A lone model's manifest may give it more names.
                    aliases = read().aliases if self._is_on_demand else frozenset()
                models[name] = ListedModel(read, folder, aliases=aliases)
            self._models = models
        return self._models

    def warnings(self) -> list[str]:
        return list(self._folders.warnings.values())

    def _aliases(self, name: str, names: set[str]) -> frozenset[str]:
        return frozenset(() if self._name else names - {name})

    def _read(self, name: str, path: Path, is_root: bool) -> Wanted:
        """A manifest may rename a model. It still answers to the name that its folder gives it."""
        self._location.prepare(path)
        wanted = read_model(name, path)
        names = {path.name}
        if is_root:
            mains = (x.manifest.main_file for x in wanted.specs if x.location == path)
            names = {main.partition("/")[0] for main in mains if "/" in main}
            names.add(self._location.model_name(_default_name(path)))
        return self._location.resolve(replace(wanted, aliases=self._aliases(name, names)))

    def _refresh(self, is_poll: bool = False) -> Path:
        path = self._location.refresh(is_poll)
        shown = self._location.shown(path)
        if not path.exists():
            raise ConfigError(f"{shown} does not exist")
        if path.is_file() and format_of(path) is None:
            advice = advice_for(path) or f"those are {', '.join(FILE_NAMES)}"
            raise ConfigError(f"{shown} is not a kind of model file; {advice}")
        return path

    def _models_at(self, path: Path) -> dict[str, Path]:
        if path.is_file() or is_one_model(path):
            self._folders = ModelFolders(self._location)  # What it knew of a repository is past.
            given = self._name or manifests.declared_name(path)
            return {given or self._location.model_name(_default_name(path)): path}
        models = self._folders.list(path)
        name = self._name if len(models) <= 1 else None
        if name != self._name and not self._name_is_optional:
            shown = self._location.shown(path)
            raise ConfigError(f"--model-name needs one model, but {shown} holds {len(models)}")
        names = {folder: manifests.declared_name(folder) or folder.name for folder in models}
        # A declared name is used only if no other model or folder has it.
        uses = Counter(x for folder in models for x in {folder.name, names[folder]})
        return {name or (own if uses[own] == 1 else x.name): x for x, own in names.items()}


def _default_name(path: Path) -> str:
    if path.is_file() and stem_of(path).lower() != "model":
        return stem_of(path)
    # Links stay unresolved, or swapping one would rename the model.
    folder = Path(os.path.normpath(path.parent if path.is_file() else path))
    return (folder.parent.name if is_number(folder.name) else folder.name) or "model"


def check_model_name(name: str) -> None:
    """Clients drop . and .. from a URL's path, and a server splits it even at an escaped slash."""
    if name in ("", ".", "..") or re.search(r"[/\ud800-\udfff]", name):
        raise ConfigError(
            f"no URL can name the model {quote(name)}; choose a name that is UTF-8 text, has no "
            "slash, and is not empty, '.' or '..'"
        )


def _notes_on_name(name: str) -> tuple[str, ...]:
    """Such a model answers on the other routes, so it is served."""
    if name == "stats":
        return ("GET /v2/models/stats gives all models' statistics, not this model's metadata",)
    return ()


def read_model(name: str, path: Path, overrides: Mapping[str, Any] = {}, peer: str = "") -> Wanted:
    """`path` is a model's folder or its one file. `overrides` are fields of `ModelConfig`.

    `peer` names the server whose defaults apply to a version with no manifest.
    """
    try:
        check_model_name(name)
        return _read_model(name, path, overrides, peer)
    except (OSError, ConfigError) as error:
        raise_if_shortage(error)
        return Wanted(problem=str(error))
    except RecursionError:
        return Wanted(problem=f"{path}: its {CONFIG_FILE} is nested too deeply")


def _read_model(name: str, path: Path, overrides: Mapping[str, Any], peer: str) -> Wanted:
    folder = path if path.is_dir() else path.parent
    config_file = _config_file(CONFIG_FILE, folder)
    own = read_model_config(config_file) if config_file else ModelConfig()
    stated = {key: getattr(own, key) for key in own.model_fields_set} | dict(overrides)
    config, specs = own.model_copy(update=stated), []
    found = {x: file for x in manifests.CONFIG_FILES if (file := _config_file(x, folder))}
    for version, location in sorted(version_locations(path).items()):
        file = model_file(location) if is_folder(location) else location
        is_regular = file is not None and is_file(file)
        manifest = manifests.read_manifest(
            VersionFiles(name, folder, location, file, is_regular, file == path, found, peer)
        )
        if location == path and manifest.version is not None:
            version = manifest.version
        shares_files = manifest.shares_files and location.is_dir() and location != folder
        shared = shared_fingerprint(folder) if shares_files else ""
        config = own.model_copy(update={**manifest.overrides, **stated})
        if config.python:
            config = config.model_copy(update={"execution": "process"})
        running = config.model_copy(update=_NO_ROUTING)
        specs.append(
            VersionSpec(name, version, location, fingerprint(location), running, manifest, shared)
        )
    notes = _notes_on_name(name) + (tuple(overlooked(path)) if path.is_dir() else ())
    notes += tuple(rollout_notes(config))
    try:
        rollout = Rollout.of(config, [spec.version for spec in specs])
    except ConfigError as error:
        raise ConfigError(f"{config_file}: {error}{_set_elsewhere(config, own)}") from None
    return Wanted(tuple(specs), config.versions, config.labels, notes=notes, rollout=rollout)


def _set_elsewhere(config: ModelConfig, own: ModelConfig) -> str:
    """A manifest or TF-Serving's config may have set what a fix would change in model.toml."""
    return "".join(
        f"; here {key} is {getattr(config, key)}, from {source} in another config file"
        for key, source in (("labels", "version_labels"), ("versions", "the version policy"))
        if getattr(config, key) != getattr(own, key)
        and isinstance(getattr(config, key), dict | list)
    )


def _config_file(name: str, folder: Path) -> Path | None:
    file = file_named(name, folder)
    if file and not is_file(file):
        raise ConfigError(f"cannot read {file}: {why_not_a_file(file)}")
    return file
