"""What a folder is: a repository, a model or a version; and what to say when it is none of them."""

import re
from collections.abc import Iterator
from pathlib import Path

from tensorgate.errors import Code, ConfigError, LoadFailure
from tensorgate.repository.fingerprint import CONFIG_FILE, entries
from tensorgate.repository.wanted import VersionSpec
from tensorgate.runtimes.registry import (
    FILE_NAMES,
    freely_named,
    has_standard_name,
    pick_model_file,
)
from tensorgate.runtimes.triton import config as triton_config
from tensorgate.util.text import listing, quote

_LAYOUT = f"the layout is <model>/<version number>/<file>, with one of {', '.join(FILE_NAMES)}"
_VERSION_LIKE = re.compile(r"(?:v|version)?[-_ ]?([0-9]+)(?:\.[0-9]+)*", re.IGNORECASE)
_FOR_WEIGHTS = "load the weights from a model.py, or write a model.pt2 with torch.export.save()"
_FIXES = {
    ".py": "name it model.py",
    **dict.fromkeys((".keras", ".h5"), "write a SavedModel with model.export()"),
    **dict.fromkeys((".pkl", ".pickle"), "if that is an estimator, name it model.joblib"),
    **dict.fromkeys(
        (".gz", ".z", ".bz2", ".xz", ".lzma"), "if joblib wrote that, name it model.joblib"
    ),
    ".model": "if XGBoost wrote that, name it model.ubj",
    ".pth": f"if that is TorchScript, name it model.pt; otherwise {_FOR_WEIGHTS}",
    **dict.fromkeys((".ckpt", ".safetensors"), _FOR_WEIGHTS),
}


def is_number(name: str) -> bool:
    return name.isascii() and name.isdigit()


def version_folders(folder: Path) -> list[Path]:
    return [Path(e.path) for e in entries(folder) if is_number(e.name) and e.is_dir()]


def _files(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in entries(folder) if not entry.is_dir()]


def model_file(folder: Path) -> Path | None:
    return pick_model_file(_files(folder))


def file_named(name: str, folder: Path) -> Path | None:
    return next((Path(e.path) for e in entries(folder) if e.name.lower() == name), None)


def _is_configured(folder: Path) -> bool:
    return any(file_named(name, folder) for name in (CONFIG_FILE, triton_config.CONFIG_FILE))


def holds_a_model(folder: Path) -> bool:
    try:
        return bool(version_folders(folder) or model_file(folder) or _is_configured(folder))
    except OSError:
        return True  # It may; read_model reports the error, and what is serving stays.


def is_one_model(folder: Path) -> bool:
    file = model_file(folder)
    if _is_configured(folder) or (file and has_standard_name(file)):
        return True
    versions = version_folders(folder)
    others = [Path(e.path) for e in entries(folder) if e.is_dir() and not is_number(e.name)]
    # A model may be named with digits, and a stray model file may lie among models.
    if any(version_folders(version) and not model_file(version) for version in versions):
        return False
    if versions:
        return not any(holds_a_model(other) and version_folders(other) for other in others)
    return bool(file) and not any(map(holds_a_model, others))


def version_locations(path: Path) -> dict[int, Path]:
    if not path.is_dir():
        return {1: path}
    folders = version_folders(path)
    if model_file(path) and not any(map(model_file, folders)):
        return {1: path}
    if not folders and file_named(triton_config.CONFIG_FILE, path):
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
    if len(rivals := freely_named(_files(folder))) > 1:
        names = listing([file.name for file in rivals])
        return f"it holds {names}; keep one, or name it model{rivals[0].suffix.lower()}"
    inside = [Path(entry.path) for entry in entries(folder)]
    for path in inside:
        if path.is_dir() and holds_a_model(path):
            if number := _VERSION_LIKE.fullmatch(path.name):
                return f"it holds {quote(path.name)}; name that version's folder {number[1]}"
            return f"the model in {quote(path.name)} is one level too deep; {_LAYOUT}"
        if path.is_file() and (fix := _FIXES.get(path.suffix.lower())):
            return f"it holds {quote(path.name)}; {fix}"
    found = f"it holds {listing([path.name for path in inside])}" if inside else "it is empty"
    return f"{found}; {_LAYOUT}"


def overlooked(folder: Path) -> Iterator[str]:
    """Files in a model's folder that have no effect where they lie."""
    versions = [version for version in version_folders(folder) if model_file(version)]
    if versions and (file := model_file(folder)):
        yield f"{file} is ignored, as there are version folders; move it into one"
    for version in versions:
        for name in (CONFIG_FILE, triton_config.CONFIG_FILE):
            if file := file_named(name, version):
                yield f"{file} is ignored; move it up, beside the version folders"
    for entry in entries(folder):
        number = _VERSION_LIKE.fullmatch(entry.name)
        if number and not is_number(entry.name) and entry.is_dir():
            yield f"{entry.path} is ignored; name that version's folder {number[1]}"


def file_to_load(spec: VersionSpec) -> Path:
    folder = spec.location
    if not folder.is_dir():
        return folder
    if spec.triton and spec.triton.backend == "ensemble":
        return model_folder(folder) / triton_config.CONFIG_FILE
    name = spec.triton.config["default_model_filename"] if spec.triton else None
    file = model_file(folder) if name is None else folder / name
    if file and file.is_dir():  # Triton's place for a graph whose weights are beside it.
        file /= "model.onnx"
    if not (file and file.exists()):
        found = f"it holds {listing([entry.name for entry in entries(folder)])}"
        lack = f"model file; {why_no_model(folder)}" if name is None else f"{name}; {found}"
        raise LoadFailure(f"{folder} has no {lack}", code=Code.NOT_FOUND)
    return file
