"""Tells whether a version's files have changed, without reading them."""

import errno
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from tensorgate.errors import LoadFailure, Reason

CONFIG_FILE = "model.toml"
SNAPSHOT_SUFFIX = ".tensorgate-snapshot"
"""Ends the name of a folder of downloads that never changes, and is named by what it holds."""

_STRAY_NAMES = {"__pycache__", "__macosx", "lost+found", "thumbs.db", "desktop.ini", "nohup.out"}
_STRAY_ENDINGS = ("~", ".log", ".pyc")
_BROKEN_LINK = (errno.ELOOP, errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.ENAMETOOLONG)
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """A folder's contents, less hidden files and what editors, shells and Python leave behind."""
    with os.scandir(folder) as listing:
        return sorted(filter(_counts, listing), key=lambda entry: entry.name)


def _counts(entry: os.DirEntry[str]) -> bool:
    return not is_stray(f"{entry.name}/" if is_folder(entry) else entry.name)


def is_folder(path: Path | os.DirEntry[str]) -> bool:
    """False for a link that cannot be followed. After an I/O error, it may still be a folder."""
    try:
        return path.is_dir()
    except OSError as error:
        return error.errno not in _BROKEN_LINK


def is_file(path: Path | os.DirEntry[str]) -> bool:
    """Whether it is a regular file, or a link to one. Opening anything else may block."""
    try:
        return path.is_file()
    except OSError as error:
        if error.errno in _BROKEN_LINK:
            return False
        raise


def raise_if_shortage(error: BaseException) -> None:
    """A lack of descriptors or memory says nothing about the files, so it must end the scan."""
    for cause in (error, error.__context__):
        if isinstance(cause, OSError) and cause.errno in _SHORTAGES:
            raise LoadFailure(str(cause), reason=Reason.OUT_OF_RESOURCES) from None


def is_stray(path: str) -> bool:
    """`path` is relative, and ends with a slash if it is a folder's."""
    names = path.lower().split("/")
    is_hidden = any(name.startswith(".") or name in _STRAY_NAMES for name in names)
    return is_hidden or names[-1].endswith(_STRAY_ENDINGS)


def fingerprint(location: Path) -> str:
    """`location` is a version's folder, or a model file that stands among unrelated ones.

    Raises LoadFailure if the process is out of descriptors or memory.
    """
    if snapshot := snapshot_around(location):
        return snapshot
    return _digest(version_files(location))


def version_files(location: Path) -> Iterator[os.DirEntry[str]]:
    """All that is not a folder: regular files, but also pipes, devices and broken links."""
    return _walk(location) if is_folder(location) else _companions(location)


def shared_fingerprint(model_folder: Path) -> str:
    """The files and packages beside the version folders, which some models' versions share."""
    return snapshot_around(model_folder) or _digest(shared_files(model_folder))


def snapshot_around(path: Path) -> str:
    """The name of the snapshot that holds `path`, if one does."""
    return next((name for name in path.parts if name.endswith(SNAPSHOT_SUFFIX)), "")


def shared_files(model_folder: Path) -> Iterator[os.DirEntry[str]]:
    for entry in entries(model_folder):
        if is_folder(entry):
            yield from _walk(Path(entry.path)) if entry.name.isidentifier() else ()
        elif entry.name.lower() != CONFIG_FILE:
            yield entry


def _digest(files: Iterator[os.DirEntry[str]]) -> str:
    digest = hashlib.blake2b(digest_size=12)
    try:
        for entry in filter(is_file, files):
            stat = entry.stat()
            # Real paths, because a swapped link may lead to files of equal size and times.
            # ctime too, because cp -p and rsync keep mtime.
            target = os.path.realpath(entry) if entry.is_symlink() else ""
            facts = (entry.path, target, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            digest.update(repr(facts).encode())
    except OSError as error:
        raise_if_shortage(error)
        return f"unreadable: {error}"
    return digest.hexdigest()


def _walk(folder: Path, seen: set[Path] | None = None) -> Iterator[os.DirEntry[str]]:
    real = folder.resolve() if seen is None or folder.is_symlink() else folder
    # A link to a folder above this one would bring in other models, or the whole disk.
    seen = set(real.parents) if seen is None else seen
    if real in seen:
        return
    seen.add(real)
    for entry in entries(real):
        if is_folder(entry):
            yield from _walk(Path(entry.path), seen)
        elif entry.name.lower() != CONFIG_FILE:
            yield entry


def _companions(file: Path) -> Iterator[os.DirEntry[str]]:
    for entry in entries(file.parent.resolve()):
        if not is_folder(entry) and is_companion(entry.name, file):
            yield entry


def is_companion(name: str, file: Path) -> bool:
    """The file, its external weights (model.onnx.data) and the modules that it may import."""
    return name.startswith(file.name) or (file.suffix == ".py" and name.endswith(".py"))
