"""Finds the manifests that apply to a model file, and words the refusal to serve it bare."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from tensorgate.runtimes.manifests import mlflow, mlserver
from tensorgate.runtimes.registry import format_of
from tensorgate.util.text import quote, shorten

_Manifest = mlflow.MLmodel | mlserver.ModelSettings
_KINDS: dict[str, type[_Manifest]] = {
    mlflow.FILE_NAME: mlflow.MLmodel,
    mlserver.FILE_NAME: mlserver.ModelSettings,
}
FILE_NAMES = [name.lower() for name in _KINDS]

_LEVELS_ABOVE = 3
_MAX_SIZE = 16 << 20
# A value of the wrong type shows as one of these when it is used.
_MALFORMED = (ValueError, TypeError, AttributeError, LookupError, RecursionError)


def refusal(file: Path, is_chosen: bool) -> str:
    """Why serving `file` alone would not give its manifest's answers; empty if it would.

    `is_chosen` means that the user gave the file's own path, so a manifest may name another.
    Raises OSError for an error that is not the manifest's own, such as a lack of descriptors.
    """
    file = Path(os.path.normpath(file))
    if file.name.lower() in FILE_NAMES:  # A plug-in serves the manifest itself.
        return ""
    for name, kind in _KINDS.items():
        for manifest in _nearest(name, file):
            if _is_our_code(file):
                return ""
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


def _difference(manifest: _Manifest, file: Path, is_chosen: bool) -> str:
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


def _nearest(name: str, file: Path) -> Iterator[Path]:
    """The manifests with this name in the first folder, going up, that has any for `file`."""
    for level, folder in enumerate(file.parents[: _LEVELS_ABOVE + 1]):
        below = file.relative_to(folder).parts[0]
        is_own = level == 0 or (level == 1 and below.isdigit())
        if is_own or (name == mlflow.FILE_NAME and _is_inner(below)):
            found = _named(name, folder)
        elif name == mlserver.FILE_NAME:
            # Only the exact name, as listing a repository for each of its models would be slow.
            manifests = _named(name, folder) if _is_inner(below) else [folder / name]
            found = [manifest for manifest in manifests if _reaches(manifest, file)]
        else:
            continue
        if found:
            yield from found
            return


def _named(name: str, folder: Path) -> list[Path]:
    try:
        names = sorted(x.name for x in folder.iterdir() if x.name.lower() == name.lower())
    except PermissionError:  # A folder above may be closed to listing.
        names = [name] if os.path.lexists(folder / name) else []
    return [folder / x for x in names if not os.path.isdir(folder / x)]  # noqa: PTH112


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
