"""Rules for a repository on the hub, which is untrusted and often holds many formats."""

from pathlib import Path

from tensorgate.errors import Code, LoadFailure
from tensorgate.repository.fingerprint import CONFIG_FILE
from tensorgate.repository.layout import (
    file_named,
    is_number,
    manifest_in,
    model_file,
    version_folders,
)
from tensorgate.repository.wanted import VersionSpec
from tensorgate.runtimes.manifests import readers as manifests
from tensorgate.runtimes.registry import format_of, has_standard_name
from tensorgate.runtimes.text.files import is_weights, pickles_among, serves_weights
from tensorgate.storage.url import is_plain_key
from tensorgate.util.text import quote

# Known to be data alone. Any other format, and whatever a plug-in reads, counts as code.
_ONLY_DATA = {".onnx", ".ubj", ".json", ".txt", ".bst", ".safetensors"}


def where_the_model_is(path: Path) -> Path:
    """By the hub's custom, an export to ONNX lies in onnx/, beside the original's files."""
    exports = path / "onnx"
    if not exports.is_dir() or version_folders(path) or version_folders(exports):
        return path
    file = model_file(path)
    if is_weights(file) and (not (graph := model_file(exports)) or serves_weights(file, graph)):
        return path
    is_own = file and file.parent == path and has_standard_name(file)
    is_at_the_top = is_own or file_named(CONFIG_FILE, path)
    return path if is_at_the_top else exports


def stands_alone(spec: VersionSpec, file: Path) -> bool:
    """Whether the model needs nothing else from its folder, but files that share its name."""
    if spec.config.classes and is_number(spec.location.name):
        return False  # Its labels may be beside the version folders, where a lone file never looks.
    if file.name.lower() in manifests.FILE_NAMES:
        return False
    return file.suffix.lower() not in (".py", ".pb") and not _manifest_near(spec.location)


def refuse_danger(spec: VersionSpec, file: Path, keys: list[str]) -> None:
    """`keys` are what the load needs. Nothing that the repository says can make this lenient."""
    format = format_of(file)
    outside = [x.labels for x in spec.config.classes.values() if not is_plain_key(x.labels)]
    if outside:
        danger = f"{file} takes its labels from {quote(outside[0])}, outside its folder"
    elif spec.config.python:
        danger = f"the model.toml of {file} names a program to run (python)"
    elif config := _manifest_near(spec.location):
        danger = f"{config} can run code and read any file on this machine"
    elif is_weights(file) and (pickles := pickles_among(keys)):
        danger = f"{file.parent} has weights in {quote(pickles[0])}, which can run code as it loads"
    elif spec.manifest.format and not stands_alone(spec, file):
        danger = f"the manifest of {file} can run code"
    elif file.suffix.lower() not in _ONLY_DATA or format is None or format.is_plug_in:
        danger = f"{file} can run code as it loads"
    else:
        return
    raise LoadFailure(
        f"{danger}; if you trust its authors, add --trust-hub-code", code=Code.PERMISSION_DENIED
    )


def _manifest_near(location: Path) -> Path | None:
    folders = [folder for folder in (location, location.parent) if folder.is_dir()]
    return next(filter(None, map(manifest_in, folders)), None)
