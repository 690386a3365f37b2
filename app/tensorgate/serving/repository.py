"""Reads folders into what is wanted. It blocks on the disk, so it runs off the event loop."""

import logging
import os
from pathlib import Path
from typing import Protocol

from tensorgate.errors import ConfigError, LoadFailure
from tensorgate.model_config import ModelConfig, read_model_config
from tensorgate.runtimes.registry import FILE_NAMES, format_of, pick_model_file
from tensorgate.serving.fingerprint import CONFIG_FILE, entries, fingerprint
from tensorgate.serving.plan import Load, Wanted
from tensorgate.settings import Settings
from tensorgate.wording import listing

log = logging.getLogger("tensorgate")

_DEMO = Path(__file__).parents[1] / "demo"
_LAYOUT = f"the layout is <model>/<version number>/<{' or '.join(FILE_NAMES)}>"


class Source(Protocol):
    """Where the wanted models come from."""

    def scan(self) -> dict[str, Wanted]:
        """Raises OSError or ConfigError if nothing can be said about any model."""


class Repository:
    """A repository, one model's folder or one model file; each scan finds out which."""

    def __init__(self, settings: Settings) -> None:
        if settings.demo == (settings.path is not None):
            raise ConfigError(
                "give either a PATH (a repository, a model's folder or a model file) or --demo"
            )
        # Links stay unresolved, so that swapping one is seen.
        self._path = (settings.path or _DEMO).expanduser().absolute()
        self._name = settings.model_name
        self._ignored: set[Path] = set()
        if not self._path.exists():
            raise ConfigError(f"{self._path} does not exist")
        if self._path.is_file() and format_of(self._path) is None:
            raise ConfigError(f"{self._path} is not a kind of model file: {listing(FILE_NAMES)}")

    def scan(self) -> dict[str, Wanted]:
        path = self._path
        if path.is_file() or _is_one_model(path):
            name = self._name or _default_name(path)
            return {name: read_model(name, path)}
        folders = [Path(entry.path) for entry in entries(path) if entry.is_dir()]
        # A name that is not text could not be written in a URL, a reply or a metric.
        models = [x for x in folders if x.name.isprintable() and _holds_a_model(x)]
        ignored = set(folders) - set(models)
        for folder in sorted(ignored - self._ignored):
            if folder.name.isprintable():
                log.warning("ignoring %s, which holds no model; %s", folder, _LAYOUT)
            else:
                log.warning("ignoring %s, as its name is not printable text", folder)
        self._ignored = ignored
        if self._name and len(models) > 1:
            raise ConfigError(f"--model-name needs one model, but {path} holds {len(models)}")
        names = [self._name or folder.name for folder in models]
        return {name: read_model(name, folder) for name, folder in zip(names, models, strict=True)}


def _default_name(path: Path) -> str:
    if path.is_file() and path.stem.lower() != "model":
        return path.stem
    # Links stay unresolved, or swapping one would rename the model.
    folder = Path(os.path.normpath(path.parent if path.is_file() else path))
    return (folder.parent.name if _is_number(folder.name) else folder.name) or "model"


def _is_number(name: str) -> bool:
    return name.isascii() and name.isdigit()


def _version_folders(folder: Path) -> list[Path]:
    return [Path(e.path) for e in entries(folder) if _is_number(e.name) and e.is_dir()]


def _model_file(folder: Path) -> Path | None:
    name = pick_model_file(entry.name for entry in entries(folder) if not entry.is_dir())
    return folder / name if name else None


def _config_file(folder: Path) -> Path | None:
    return next((Path(e.path) for e in entries(folder) if e.name.lower() == CONFIG_FILE), None)


def _holds_a_model(folder: Path) -> bool:
    try:
        return bool(_version_folders(folder) or _model_file(folder) or _config_file(folder))
    except OSError:
        return True  # It may; read_model reports the error, and what is serving stays.


def _is_one_model(folder: Path) -> bool:
    file = _model_file(folder)
    if _config_file(folder) or (file and file.name.lower() in FILE_NAMES):
        return True
    versions = _version_folders(folder)
    others = [Path(e.path) for e in entries(folder) if e.is_dir() and not _is_number(e.name)]
    # A model may be named with digits, and a stray ONNX file may lie among models.
    if any(_version_folders(version) and not _model_file(version) for version in versions):
        return False
    if versions:
        return not any(_holds_a_model(other) and _version_folders(other) for other in others)
    return bool(file) and not any(map(_holds_a_model, others))


def read_model(name: str, path: Path, config: ModelConfig | None = None) -> Wanted:
    """`path` is a model's folder or its one file. Without `config`, its model.toml is read."""
    try:
        if config is None:
            config_file = _config_file(path if path.is_dir() else path.parent)
            config = read_model_config(config_file) if config_file else ModelConfig()
        locations = _locations(path)
    except (OSError, ConfigError) as error:
        return Wanted(problem=str(error))
    except RecursionError:
        return Wanted(problem=f"{path}: its {CONFIG_FILE} is nested too deeply")
    # Moving a label or changing the policy is no reason to load a version again.
    running = config.model_copy(update={"versions": "all", "labels": {}})
    loads = tuple(
        Load(name, version, location, fingerprint(location), running)
        for version, location in sorted(locations.items())
    )
    return Wanted(loads, config.versions, config.labels)


def _locations(path: Path) -> dict[int, Path]:
    if not path.is_dir():
        return {1: path}
    folders = _version_folders(path)
    if _model_file(path) and not any(map(_model_file, folders)):
        return {1: path}
    locations: dict[int, Path] = {}
    for folder in folders:
        if (other := locations.setdefault(int(folder.name), folder)) != folder:
            raise ConfigError(f"{other} and {folder} are both version {int(folder.name)}")
    return locations


def file_to_load(load: Load) -> Path:
    if not load.location.is_dir():
        return load.location
    file = _model_file(load.location)
    if file is None:
        found = listing([entry.name for entry in entries(load.location)])
        raise LoadFailure(f"{load.location} has no {' or '.join(FILE_NAMES)}; it holds {found}")
    return file
