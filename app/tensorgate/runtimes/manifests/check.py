"""Finds the manifests that apply to a model file, and what they ask for beyond that file."""

import contextlib
import os
import re
from pathlib import Path, PurePosixPath

from tensorgate.runtimes.manifests import mlflow, mlserver
from tensorgate.runtimes.registry import MANIFEST_NAMES, format_of
from tensorgate.util.text import quote

_Document = mlflow.MLmodel | mlserver.ModelSettings
FILE_NAMES = MANIFEST_NAMES

_LEVELS_ABOVE = 3
_MAX_SIZE = 16 << 20
# A value of the wrong type shows as one of these when it is used.
MALFORMED = (ValueError, TypeError, AttributeError, LookupError, RecursionError)


def manifests_of(file: Path) -> list[Path]:
    """The manifests that decide how `file` is served. It may be one of them itself."""
    found = _find(file)
    return [] if found and _is_our_code(file) else found


def library_of(file: Path) -> str:
    format = format_of(file)
    return format.library if format else ""


def difference(manifest: _Document, file: Path, is_chosen: bool) -> str:
    """What the manifest asks for that the bare file does not give.

    `is_chosen` means that the user gave the file's own path, so a manifest may name another.
    """
    if code := manifest.other_code():
        return code
    if file.name.lower() in FILE_NAMES:
        return "a model that has no file of a known format"
    if other := manifest.other_model(file):
        return "" if is_chosen else f"the model in {quote(other)}"
    return manifest.other_options(file, library_of(file))


def folders_above(path: str) -> list[str]:
    """The folders above a store's path that may hold a manifest for what is in it."""
    parts = PurePosixPath(path).parts
    depths = range(len(parts))[-_LEVELS_ABOVE - 1 :]
    return ["/".join(parts[:depth]) for depth in depths if _is_inner(parts[depth])]


def _is_inner(name: str) -> bool:
    """Whether a folder with this name is a part of the model in the folder above it."""
    return name.isdigit() or name.lower() in mlflow.SUBFOLDERS


def _find(file: Path) -> list[Path]:
    """The manifests that apply to `file`. Of each kind, only the nearest folder's do."""
    found: list[Path] = []
    below = file
    for level in range(_LEVELS_ABOVE + 1):
        folder = below.parent
        is_own = level == 0 or (level == 1 and below.name.isdigit())
        # Higher up only the exact name is tried: listing a repository for each model is slow.
        is_listed = is_own or _is_inner(below.name)
        taken = {manifest.name.lower() for manifest in found}
        for name in _names_in(folder) if is_listed else [mlserver.FILE_NAME]:
            if name.lower() in taken:
                continue
            manifest = folder / name
            if is_own or name.lower() != mlserver.FILE_NAME or reaches(manifest, file):
                found.append(manifest)
        below = folder
    return found


def _names_in(folder: Path) -> list[str]:
    try:
        with os.scandir(folder) as listing:
            entries = [entry for entry in listing if entry.name.lower() in FILE_NAMES]
        return sorted(x.name for x in entries if not x.is_dir(follow_symlinks=False))
    except PermissionError:  # A folder above may be closed to listing.
        return [x for x in (mlflow.FILE_NAME, mlserver.FILE_NAME) if os.path.lexists(folder / x)]


def reaches(manifest: Path, file: Path) -> bool:
    with contextlib.suppress(PermissionError, *MALFORMED):
        return mlserver.ModelSettings(read(manifest), manifest.parent).reaches(file)
    return False


def read(manifest: Path) -> str:
    if not os.path.isfile(manifest):  # noqa: PTH113 (Path.is_file raises for some broken links)
        raise ValueError("it is not a regular file")
    if manifest.stat().st_size > _MAX_SIZE:
        raise ValueError("it is too large")
    return manifest.read_text("utf-8-sig")


def _is_our_code(file: Path) -> bool:
    """A model.py decides the answers itself, unless it was written for the other server."""
    if file.suffix.lower() != ".py":
        return False
    text = file.read_bytes()
    return b"tensorgate" in text or not re.search(rb"MLModel|mlserver|PythonModel|set_model", text)
