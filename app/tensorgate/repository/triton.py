"""Several of Triton's repositories, served as one."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from tensorgate.config.settings import Settings
from tensorgate.errors import ConfigError
from tensorgate.repository.catalog import ListedModel
from tensorgate.repository.location import Location, open_location
from tensorgate.repository.scan import ModelFolders, read_model
from tensorgate.repository.wanted import Wanted


class TritonRepositories:
    """The `Source` of `tensorgate triton`. A model's name may be in only one repository."""

    def __init__(self, locations: Sequence[Path | str], settings: Settings) -> None:
        for path in locations:
            if isinstance(path, Path) and not path.expanduser().is_dir():
                raise ConfigError(
                    f"--model-repository must be a folder or a URL, got {str(path)!r}"
                )
        unique = dict.fromkeys(
            x.expanduser().absolute() if isinstance(x, Path) else x.rstrip("/") for x in locations
        )
        opened = [open_location(location, settings) for location in unique]
        self._repositories = [(location, ModelFolders(location)) for location in opened]
        self._models: dict[str, ListedModel] = {}

    def list_models(self, is_poll: bool) -> Mapping[str, ListedModel]:
        roots = [(x, folders, x.refresh(is_poll)) for x, folders in self._repositories]
        if is_poll and all(folders.is_unchanged(root) for _, folders, root in roots):
            return self._models
        found: dict[str, list[tuple[Location, Path]]] = {}
        for location, folders, root in roots:
            for folder in folders.list(root):
                found.setdefault(folder.name, []).append((location, folder))
        self._models = {
            name: ListedModel(partial(_read, name, copies), copies[0][1], options=copies)
            for name, copies in found.items()
        }
        return self._models

    def warnings(self) -> list[str]:
        return [text for _, folders in self._repositories for text in folders.warnings.values()]


def _read(name: str, copies: list[tuple[Location, Path]]) -> Wanted:
    if len(copies) > 1:
        shown = " and ".join(location.shown(folder) for location, folder in copies)
        return Wanted(problem=f"{shown} have the same name")
    location, folder = copies[0]
    location.prepare(folder)
    return location.resolve(read_model(name, folder, peer="triton"))
