"""Finds the manifests that apply to a model file, and words the refusal to serve it bare."""

import contextlib
import os
import re
from pathlib import Path, PurePosixPath

from tensorgate.runtimes.format import Manifest, VersionFiles
from tensorgate.runtimes.manifests import mlflow, mlserver
from tensorgate.runtimes.registry import format_of
from tensorgate.util.text import quote, shorten

_Document = mlflow.MLmodel | mlserver.ModelSettings
_KINDS: dict[str, type[_Document]] = {
    mlflow.FILE_NAME.lower(): mlflow.MLmodel,
    mlserver.FILE_NAME: mlserver.ModelSettings,
}
FILE_NAMES = list(_KINDS)

_LEVELS_ABOVE = 3
_MAX_SIZE = 16 << 20
# A value of the wrong type shows as one of these when it is used.
_MALFORMED = (ValueError, TypeError, AttributeError, LookupError, RecursionError)


def refuse_if_different(files: VersionFiles) -> Manifest | None:
    """The reader of MLflow's and MLServer's manifests, which are checked and not followed."""
    if files.file and files.is_regular and (text := _refusal(files.file, files.is_chosen)):
        return Manifest(refusal=text)
    return None


def _refusal(file: Path, is_chosen: bool) -> str:
    """Why serving `file` alone would not give its manifest's answers; empty if it would.

    `is_chosen` means that the user gave the file's own path, so a manifest may name another.
    Raises OSError for an error that is not the manifest's own, such as a lack of descriptors.
    """
    file = Path(os.path.normpath(file))
    if file.name.lower() in FILE_NAMES:  # A plug-in serves the manifest itself.
        return ""
    manifests = _find(file)
    if manifests and _is_our_code(file):
        return ""
    for manifest in manifests:
        kind = _KINDS[manifest.name.lower()]
        try:
            asked = _difference(kind(_read(manifest), manifest.parent), file, is_chosen)
        except (PermissionError, *_MALFORMED) as error:
            return (
                f"{manifest} cannot be read ({shorten(str(error), 200)}), so it may ask for "
                f"more than {file.name}; repair it, or remove it to serve the file as it is"
            )
        if asked:
            return (
                f"{manifest} asks for {asked}, not for the bare {file.name}; serve a folder "
                "with a model.py that does that, or remove the manifest to serve the bare file"
            )
    return ""


def _difference(manifest: _Document, file: Path, is_chosen: bool) -> str:
    """What the manifest asks for that the bare file does not give."""
    if code := manifest.other_code():
        return code
    if other := manifest.other_model(file):
        return "" if is_chosen else f"the model in {quote(other)}"
    format = format_of(file)
    return manifest.other_options(file, format.library if format else "")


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
            if is_own or name.lower() != mlserver.FILE_NAME or _reaches(manifest, file):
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


def _reaches(manifest: Path, file: Path) -> bool:
    with contextlib.suppress(PermissionError, *_MALFORMED):
        return mlserver.ModelSettings(_read(manifest), manifest.parent).reaches(file)
    return False


def _read(manifest: Path) -> str:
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
    return b"tensorgate" in text or not re.search(rb"MLModel|PythonModel|set_model", text)
