"""What a folder is: a repository, a model or a version; and what to say when it is none of them."""

import contextlib
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from tensorgate.errors import Code, ConfigError, LoadFailure
from tensorgate.repository.fingerprint import (
    CONFIG_FILE,
    entries,
    is_file,
    is_folder,
    raise_if_shortage,
    shared_files,
    snapshot_around,
    version_files,
)
from tensorgate.repository.wanted import VersionSpec
from tensorgate.runtimes.manifests import readers as manifests
from tensorgate.runtimes.registry import (
    FILE_NAMES,
    advice_for,
    freely_named,
    has_standard_name,
    outranks,
    pick_model_file,
    stem_of,
)
from tensorgate.runtimes.text.files import export_in, serves_weights
from tensorgate.util.text import listing, quote

_LAYOUT = f"the layout is <model>/<version number>/<file>, with one of {', '.join(FILE_NAMES)}"
_VERSION_LIKE = re.compile(r"(?:v|version)?[-_ ]?([0-9]+)(?:\.[0-9]+)*", re.IGNORECASE)
_PIPE_SUFFIXES = ("", ".fifo", ".pipe")  # A pipe with such a name is there on purpose.
_CONFIG_FILES = (CONFIG_FILE, *manifests.CONFIG_FILES)


def is_number(name: str) -> bool:
    return name.isascii() and name.isdigit()


def version_folders(folder: Path) -> list[Path]:
    return [Path(e.path) for e in entries(folder) if is_number(e.name) and is_folder(e)]


def _files(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in entries(folder) if not is_folder(entry)]


def model_file(folder: Path) -> Path | None:
    return pick_model_file(_files(folder)) or export_in(folder)


def file_named(name: str, folder: Path) -> Path | None:
    return next((Path(e.path) for e in entries(folder) if e.name.lower() == name), None)


def manifest_in(folder: Path) -> Path | None:
    return next(filter(None, (file_named(x, folder) for x in manifests.CONFIG_FILES)), None)


def holds_a_model(folder: Path) -> bool:
    try:
        has_files = version_folders(folder) or model_file(folder)
        return bool(has_files or file_named(CONFIG_FILE, folder) or manifest_in(folder))
    except OSError as error:
        raise_if_shortage(error)
        return True  # It may; read_model reports the error, and what is serving stays.


def is_one_model(folder: Path) -> bool:
    # A pipe or a broken link with a model file's name must not hide a whole repository.
    files = list(filter(is_file, _files(folder)))
    file = pick_model_file(files)
    is_configured = any(x.name.lower() in _CONFIG_FILES for x in files)
    if is_configured or (file and has_standard_name(file)):
        return True
    versions = version_folders(folder)
    others = [Path(e.path) for e in entries(folder) if is_folder(e) and not is_number(e.name)]
    # A model may be named with digits, and a stray model file may lie among models.
    if any(_has_versions(version) and not model_file(version) for version in versions):
        return False
    if versions:
        return not any(map(_has_versions, others))
    for manifest in (x for x in files if x.name.lower() in manifests.FILE_NAMES):
        inner = list(filter(holds_a_model, others))
        if not any(map(_has_versions, inner)) and manifests.is_one_model(manifest, inner):
            return True
    return holds_a_model(folder) and not any(_is_another_model(x, file) for x in others)


def _is_another_model(folder: Path, file_above: Path | None) -> bool:
    with contextlib.suppress(OSError):  # holds_a_model decides what that means.
        file = model_file(folder)
        is_outranked = outranks(file_above, file) or serves_weights(file_above, file)
        if is_outranked and not version_folders(folder):
            return False
    return holds_a_model(folder)


def _has_versions(folder: Path) -> bool:
    try:
        return bool(version_folders(folder))
    except OSError as error:
        raise_if_shortage(error)
        return False


def version_locations(path: Path) -> dict[int, Path]:
    if not is_folder(path):
        return {1: path}
    folders = version_folders(path)
    if model_file(path) and not any(map(model_file, folders)):
        return {1: path}
    if not folders and manifest_in(path):
        return {1: path}  # Git does not keep an ensemble's empty version folder.
    locations: dict[int, Path] = {}
    for folder in folders:
        if (other := locations.setdefault(int(folder.name), folder)) != folder:
            raise ConfigError(f"{other} and {folder} are both version {int(folder.name)}")
    return locations


def model_folder(location: Path) -> Path:
    return location if location.is_dir() and not is_number(location.name) else location.parent


def why_no_model(folder: Path) -> str:
    """What the folder holds in place of a model, and the likely fix."""
    try:
        return _why_no_model(folder)
    except OSError as error:
        raise_if_shortage(error)
        return f"it cannot be read: {error.strerror}"


def _why_no_model(folder: Path) -> str:
    if len(rivals := freely_named(_files(folder))) > 1:
        names = listing([file.name for file in rivals])
        ending = rivals[0].name.removeprefix(stem_of(rivals[0])).lower()
        return f"it holds {names}; keep one, or name it model{ending}"
    inside = [Path(entry.path) for entry in entries(folder)]
    for path in inside:
        if is_folder(path) and holds_a_model(path):
            if number := _VERSION_LIKE.fullmatch(path.name):
                return f"it holds {quote(path.name)}; name that version's folder {number[1]}"
            fix = "move that folder's files up into this one"
            return f"the model in {quote(path.name)} is one level too deep; {fix}"
        if is_file(path) and (advice := advice_for(path)):
            return f"it holds {quote(path.name)}; {advice}"
    found = f"it holds {listing([path.name for path in inside])}" if inside else "it is empty"
    return f"{found}; {_LAYOUT}"


def overlooked(folder: Path) -> Iterator[str]:
    """Files in a model's folder that have no effect where they lie."""
    versions = [version for version in version_folders(folder) if model_file(version)]
    if versions and (file := model_file(folder)) and file.name.lower() not in manifests.FILE_NAMES:
        yield f"{file} is ignored, as there are version folders; move it into one"
    for version in versions:
        for name in _CONFIG_FILES:
            if file := file_named(name, version):
                yield f"{file} is ignored; move it up, beside the version folders"
    for entry in entries(folder):
        number = _VERSION_LIKE.fullmatch(entry.name)
        if number and not is_number(entry.name) and is_folder(entry):
            yield f"{entry.path} is ignored; name that version's folder {number[1]}"
        elif is_number(entry.name) and not (is_folder(entry) or is_file(entry)):
            yield f"{entry.path} is ignored, as {why_not_a_file(Path(entry.path))}"


def why_not_a_file(path: Path) -> str:
    try:
        path.stat()
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not path.is_symlink():
            return "it no longer exists"
        return f"it is a link that cannot be followed ({error.strerror})"
    return "it is not a regular file"


def file_to_load(spec: VersionSpec) -> Path:
    """The version's main file. Raises LoadFailure if there is none, or it must not be loaded."""
    if spec.manifest.refusal:
        raise LoadFailure(spec.manifest.refusal, code=Code.FAILED_PRECONDITION)
    file = _main_file(spec)
    if not is_file(file):
        raise LoadFailure(f"cannot read {file}: {why_not_a_file(file)}")
    if not snapshot_around(file) and (pipe := _find_pipe(spec)):
        raise LoadFailure(f"{pipe} is a pipe or a device, and reading it may never end; remove it")
    return file


def _find_pipe(spec: VersionSpec) -> Path | None:
    """A pipe or device where the load may read. It would hold up the loads that wait their turn."""
    folder = model_folder(spec.location)
    labels = [x.labels for x in spec.config.classes.values()]
    paths = [parent / name for parent in (spec.location, folder) for name in labels]
    with contextlib.suppress(OSError):  # The load reports that, if it needs the folder.
        shared = shared_files(folder) if spec.shared_fingerprint else ()
        files = (Path(x.path) for x in (*version_files(spec.location), *shared) if not is_file(x))
        paths += [file for file in files if file.suffix not in _PIPE_SUFFIXES]
    for path in paths:
        with contextlib.suppress(OSError):
            if stat.S_IFMT(path.stat().st_mode) in (stat.S_IFIFO, stat.S_IFCHR, stat.S_IFBLK):
                return path
    return None


def _main_file(spec: VersionSpec) -> Path:
    folder, name = spec.location, spec.manifest.main_file
    if not is_folder(folder):
        return folder
    if name in manifests.CONFIG_FILES:
        return model_folder(folder) / name
    file = folder / name if name else model_file(folder)
    if file and is_folder(file):
        file /= spec.manifest.inner_file
    if not (file and os.path.lexists(file)):
        found = f"it holds {listing([entry.name for entry in entries(folder)])}"
        if (inner := spec.manifest.inner_file) and os.path.lexists(folder / inner):
            found += f"; move those into {folder / name}"
        lack = f"{name}; {found}" if name else f"model file; {why_no_model(folder)}"
        raise LoadFailure(f"{folder} has no {lack}", code=Code.NOT_FOUND)
    return file
