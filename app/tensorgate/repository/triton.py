"""Several of Triton's repositories, served as one."""

from collections.abc import Sequence
from pathlib import Path

from tensorgate.config.settings import Settings
from tensorgate.errors import ConfigError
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

    def scan(self) -> dict[str, Wanted]:
        found: dict[str, list[tuple[Location, Path]]] = {}
        for location, folders in self._repositories:
            for folder in folders.list(location.refresh()):
                found.setdefault(folder.name, []).append((location, folder))
        return {name: _read(name, copies) for name, copies in found.items()}


def _read(name: str, copies: list[tuple[Location, Path]]) -> Wanted:
    if len(copies) > 1:
        shown = " and ".join(location.shown(folder) for location, folder in copies)
        return Wanted(problem=f"{shown} have the same name")
    location, folder = copies[0]
    return location.resolve(read_model(name, folder, peer="triton"))
