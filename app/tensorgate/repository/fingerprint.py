"""Tells whether a version's files have changed, without reading them."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

CONFIG_FILE = "model.toml"
SNAPSHOT_SUFFIX = ".tensorgate-snapshot"
"""Ends the name of a folder of downloads that never changes, and is named by what it holds."""

_STRAY_NAMES = {"__pycache__", "__macosx", "lost+found", "thumbs.db", "desktop.ini", "nohup.out"}
_STRAY_ENDINGS = ("~", ".log", ".pyc")


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """A folder's contents, less hidden files and what editors, shells and Python leave behind."""
    with os.scandir(folder) as listing:
        return sorted(filter(_counts, listing), key=lambda entry: entry.name)


def _counts(entry: os.DirEntry[str]) -> bool:
    return not is_stray(f"{entry.name}/" if entry.is_dir() else entry.name)


def is_stray(path: str) -> bool:
    """`path` is relative, and ends with a slash if it is a folder's."""
    names = path.lower().split("/")
    is_hidden = any(name.startswith(".") or name in _STRAY_NAMES for name in names)
    return is_hidden or names[-1].endswith(_STRAY_ENDINGS)


def fingerprint(location: Path) -> str:
    """`location` is a version's folder, or a model file that stands among unrelated ones."""
    if snapshot := _snapshot_around(location):
        return snapshot
    return _digest(_walk(location, set()) if location.is_dir() else _companions(location))


def shared_fingerprint(model_folder: Path) -> str:
    """The files and packages beside the version folders, which a Triton model's versions share."""
    return _snapshot_around(model_folder) or _digest(_shared(model_folder))


def _snapshot_around(path: Path) -> str:
    return next((name for name in path.parts if name.endswith(SNAPSHOT_SUFFIX)), "")


def _shared(model_folder: Path) -> Iterator[os.DirEntry[str]]:
    for entry in entries(model_folder):
        if entry.is_file() and entry.name.lower() != CONFIG_FILE:
            yield entry
        elif entry.is_dir() and entry.name.isidentifier():
            yield from _walk(Path(entry.path), set())


def _digest(files: Iterator[os.DirEntry[str]]) -> str:
    digest = hashlib.blake2b(digest_size=12)
    try:
        for entry in files:
            stat = entry.stat()
            # Real paths, because a swapped link may lead to files of equal size and times.
            # ctime too, because cp -p and rsync keep mtime.
            target = os.path.realpath(entry) if entry.is_symlink() else ""
            facts = (entry.path, target, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            digest.update(repr(facts).encode())
    except OSError as error:
        return f"unreadable: {error}"
    return digest.hexdigest()


def _walk(folder: Path, seen: set[Path]) -> Iterator[os.DirEntry[str]]:
    if (real := folder.resolve()) in seen:
        return
    seen.add(real)
    for entry in entries(real):
        if entry.is_dir():
            yield from _walk(Path(entry.path), seen)
        elif entry.is_file() and entry.name.lower() != CONFIG_FILE:
            yield entry


def _companions(file: Path) -> Iterator[os.DirEntry[str]]:
    for entry in entries(file.parent.resolve()):
        if entry.is_file() and is_companion(entry.name, file):
            yield entry


def is_companion(name: str, file: Path) -> bool:
    """The file, its external weights (model.onnx.data) and the modules that it may import."""
    return name.startswith(file.name) or (file.suffix == ".py" and name.endswith(".py"))
