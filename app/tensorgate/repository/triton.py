"""Several of Triton's repositories, served as one."""

from collections.abc import Sequence
from pathlib import Path

from tensorgate.config.settings import Settings
from tensorgate.errors import ConfigError
from tensorgate.repository.location import Location, open_location
from tensorgate.repository.scan import ModelFolders, read_model
from tensorgate.repository.wanted import Wanted


class TritonRepositories:
    def __init__(self, locations: Sequence[Path | str], settings: Settings) -> None:
        for path in locations:
            if isinstance(path, Path) and not path.expanduser().is_dir():
                raise ConfigError(
                    f"--model-repository must be a folder or a URL, got {str(path)!r}"
                )
        unique = dict.fromkeys(
            x.expanduser().absolute() if isinstance(x, Path) else x.rstrip("/") for x in locations
        )
        places = [open_location(location, settings) for location in unique]
        self._repositories = [(place, ModelFolders(place)) for place in places]

    def scan(self) -> dict[str, Wanted]:
        found: dict[str, list[tuple[Location, Path]]] = {}
        for place, folders in self._repositories:
            for folder in folders.list(place.refresh()):
                found.setdefault(folder.name, []).append((place, folder))
        return {name: _read(name, rivals) for name, rivals in found.items()}


def _read(name: str, rivals: list[tuple[Location, Path]]) -> Wanted:
    if len(rivals) > 1:
        shown = " and ".join(place.shown(folder) for place, folder in rivals)
        return Wanted(problem=f"{shown} have the same name")
    place, folder = rivals[0]
    return place.resolve(read_model(name, folder, as_triton=True))
