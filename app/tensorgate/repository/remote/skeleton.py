"""A store's listing as files on disk, for the rules of local folders to read.

Only what those rules look into has content: config files, and the first bytes of a file whose
ending does not say whether it is a model. In on-demand mode, most of that is put off until the
model is read.
"""

import bisect
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path, PurePosixPath

from tensorgate.repository.fingerprint import CONFIG_FILE, is_stray
from tensorgate.repository.layout import is_number
from tensorgate.runtimes.format import HEAD_BYTES
from tensorgate.runtimes.manifests import readers as manifests
from tensorgate.runtimes.registry import FORMATS, format_of
from tensorgate.storage.store import RemoteFile
from tensorgate.storage.url import is_plain_key

_READ_WHOLE = (CONFIG_FILE, "model.py", *manifests.CONFIG_FILES, *manifests.FILE_NAMES)
_PLAINLY_MODELS = {format.file_name for format in FORMATS if not format.head}
_DEPTH = 4  # <model>/<version>/model.onnx/model.onnx


class ListingSkeleton:
    """One listing of a store, and which of its files a scan needs the content of."""

    def __init__(self, root: Path, path: str, listed: list[RemoteFile]) -> None:
        """`root` stands for the store's root, and `path` is what the URL names below it."""
        self.root, self.listed = root, listed
        self.put_off: dict[str, RemoteFile] = {}
        """The files that need content before their model is read, and have none yet."""

        self._path = path
        self._depth = len(PurePosixPath(path).parts) + _DEPTH
        plain = [file for file in listed if is_plain_key(file.key)]
        folders = {str(folder) for file in plain for folder in PurePosixPath(file.key).parents}
        top = path if path in folders else path.rpartition("/")[0]
        start = f"{top}/".lstrip("/")
        self.files = sorted(
            (
                file
                for file in plain
                if (file.key.startswith(start) or _is_manifest_above(file.key, start))
                and file.key not in folders
                and not is_stray(file.key.removeprefix(start))
            ),
            key=lambda file: file.key,
        )
        self.unfit_keys = {
            x.key for x in listed if not is_plain_key(x.key) or (x.size and x.key in folders)
        }

    def contents(self, is_lazy: bool) -> tuple[list[RemoteFile], set[str]]:
        """The files to download, and the keys of the empty files and folders."""
        shallow = [file for file in self.files if file.key.count("/") < self._depth]
        keys = [PurePosixPath(file.key) for file in shallow]
        settled = {key.parent for key in keys if key.name.lower() in _PLAINLY_MODELS}
        read = []
        for file, key in zip(shallow, keys, strict=True):
            is_named = file.key == self._path
            if key.name.lower() in _READ_WHOLE or (is_named and key.suffix.lower() == ".py"):
                read.append(file)
            elif is_named or key.parent not in settled:
                format = format_of(self.root / key)
                if format and format.head:
                    read.append(_head_of(file))
        if is_lazy:
            self.put_off = {file.key: file for file in read if self._can_wait(file.key)}
            read = [file for file in read if file.key not in self.put_off]
        return read, set(self._blanks(self.files)) - {file.key for file in read}

    def _can_wait(self, key: str) -> bool:
        """Whether the names of the models can be found without this file's content."""
        start = f"{self._path}/".lstrip("/")
        *folders, name = key.removeprefix(start).lower().split("/")
        if not (key.startswith(start) and folders) or name == manifests.NAMING_FILE:
            return False
        return name in _READ_WHOLE or (len(folders) > 1 and is_number(folders[-1]))

    def put_off_below(self, folder: Path) -> list[RemoteFile]:
        if not (self.put_off and folder.is_relative_to(self.root)):
            return []
        return [
            self.put_off[x.key] for x in self._all_below(folder).values() if x.key in self.put_off
        ]

    def _blanks(self, files: Iterable[RemoteFile]) -> Iterable[str]:
        for file in files:
            parts = file.key.split("/")
            # An empty folder, such as an ensemble's version, is listed as an empty object.
            is_folder = len(parts) > self._depth or (is_number(parts[-1]) and not file.size)
            yield "/".join(parts[: self._depth]) + "/" if is_folder else file.key

    def below(self, folder: Path) -> dict[str, RemoteFile]:
        """The store's files by their paths from that folder, less the model.toml beside them."""
        files = self._all_below(folder)
        return {name: file for name, file in files.items() if name.lower() != CONFIG_FILE}

    def _all_below(self, folder: Path) -> dict[str, RemoteFile]:
        prefix = "".join(f"{part}/" for part in folder.relative_to(self.root).parts)
        start, end = (
            bisect.bisect_left(self.files, bound, key=lambda file: file.key)
            for bound in (prefix, prefix + "\U0010ffff")
        )
        return {file.key.removeprefix(prefix): file for file in self.files[start:end]}


def _is_manifest_above(key: str, start: str) -> bool:
    folder, slash, name = key.rpartition("/")
    return name.lower() in manifests.FILE_NAMES and start.startswith(folder + slash)


def _head_of(file: RemoteFile) -> RemoteFile:
    return replace(file, size=HEAD_BYTES, is_cut=True) if file.size > HEAD_BYTES else file
