"""Several of Triton's repositories, served as one."""

from collections.abc import Sequence
from pathlib import Path

from tensorgate.errors import ConfigError
from tensorgate.serving.plan import Wanted
from tensorgate.serving.repository import ModelFolders, read_model


class TritonRepositories:
    def __init__(self, paths: Sequence[Path]) -> None:
        for path in paths:
            if not path.expanduser().is_dir():
                raise ConfigError(f"--model-repository must be a local folder, got {str(path)!r}")
        unique = dict.fromkeys(path.expanduser().absolute() for path in paths)
        self._repositories = list(map(ModelFolders, unique))

    def scan(self) -> dict[str, Wanted]:
        folders: dict[str, list[Path]] = {}
        for repository in self._repositories:
            for folder in repository.list():
                folders.setdefault(folder.name, []).append(folder)
        return {
            name: read_model(name, found[0], as_triton=True)
            if len(found) == 1
            else Wanted(problem=f"{' and '.join(map(str, found))} have the same name")
            for name, found in folders.items()
        }
