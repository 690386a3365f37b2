"""Where a source's files are: on this disk, or in a store."""

from pathlib import Path
from typing import Protocol

from tensorgate.config.settings import Settings
from tensorgate.repository.wanted import Wanted
from tensorgate.runtimes.registry import needs_its_folder


class Location(Protocol):
    """A local folder or a store, which the scan reads as a local folder."""

    def refresh(self, is_poll: bool = False) -> Path:
        """A local path with the location's current layout. It may not exist. Raises OSError."""

    def prepare(self, folder: Path) -> None:
        """Call this before reading a model below that path. Raises OSError."""

    def resolve(self, wanted: Wanted) -> Wanted:
        """Turn what was read below that path into something that can be loaded."""

    def shown(self, text: object) -> str:
        """The text, with paths below that one as the user would write them."""

    def model_name(self, usual: str) -> str:
        """What to call a lone model, given the name that its folder or file suggests."""


class LocalLocation:
    """A path on this machine."""

    def __init__(self, path: Path) -> None:
        self._path = path.expanduser().absolute()  # Links stay, so that swapping one is seen.
        if needs_its_folder(self._path):
            self._path = self._path.parent

    def refresh(self, is_poll: bool = False) -> Path:
        return self._path

    def prepare(self, folder: Path) -> None:
        pass

    def resolve(self, wanted: Wanted) -> Wanted:
        return wanted

    def shown(self, text: object) -> str:
        return str(text)

    def model_name(self, usual: str) -> str:
        return usual


def open_location(location: Path | str, settings: Settings) -> Location:
    """A string is a URL. This asks nothing of the network, so the port can open first."""
    if isinstance(location, Path):
        return LocalLocation(location)
    from tensorgate.repository.remote.location import RemoteLocation

    return RemoteLocation(location, settings)
