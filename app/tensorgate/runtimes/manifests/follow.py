"""Chooses the runtime for a version that comes from MLflow, MLServer or KServe."""

import contextlib
import os
import re
from dataclasses import replace
from pathlib import Path

from tensorgate.runtimes.format import Format, Manifest, VersionFiles
from tensorgate.runtimes.manifests import check, mlflow, mlserver
from tensorgate.runtimes.registry import format_of, pick_model_file
from tensorgate.util.text import quote, shorten

_HERE = "tensorgate.runtimes.manifests"
_MLFLOW = Format(mlflow.FILE_NAME, f"{_HERE}.pyfunc:MlflowRuntime")
_MLSERVER = Format(mlserver.FILE_NAME, f"{_HERE}.classes:MLServerRuntime")
_KSERVE = Format("model.py", f"{_HERE}.classes:KServeRuntime")
_DEFAULT_OUTPUT = Format("model.joblib", f"{_HERE}.default_output:load")
# The model's own modules are imported under their own names, which other models may use too.
_OWN_PROCESS = {"execution": "process"}
_IMPORTS_KSERVE = re.compile(rb"^(import|from) kserve\b", re.MULTILINE)


def read_manifest(files: VersionFiles) -> Manifest | None:
    if not files.file or not files.is_regular:
        return None
    file = Path(os.path.normpath(files.file))
    if file.name.lower() in check.FILE_NAMES and (own := format_of(file)) and own.is_plug_in:
        return None
    if _defines_kserve_model(file):
        return Manifest(_KSERVE, overrides=_OWN_PROCESS)
    found = check.manifests_of(file)
    path = file
    try:
        result: Manifest | None = None
        # MLServer's comes first, as it may name another file.
        for path in sorted(found, key=lambda x: x.name.lower() != mlserver.FILE_NAME):
            if path.name.lower() == mlserver.FILE_NAME:
                result = _from_mlserver(path, file, files)
                if result.format or result.refusal or result.main_file:
                    break
            else:
                found_here = _from_mlflow(path, file, files)
                result = _with_settings_of(result, found_here) if result else found_here
    except (PermissionError, *check.MALFORMED) as error:
        cause = shorten(str(error), 200)
        return Manifest(
            refusal=f"{path} cannot be read ({cause}); repair it, or remove it to serve a bare file"
        )
    is_bare = result and not (result.refusal or result.config.get("asks"))
    if is_bare and files.peer == "triton" and file.suffix.lower() == ".onnx":
        return None  # Under `tensorgate triton`, Triton's own rules apply to it.
    wants_probabilities = os.environ.get("PREDICT_PROBA", "").lower() == "true"  # As in KServe.
    if (
        wants_probabilities
        and check.library_of(file) == "sklearn"
        and not (result and result.format)
    ):
        config = {"method": "predict_proba", "is_required": False}
        return replace(result or Manifest(), format=_DEFAULT_OUTPUT, config=config)
    return result


def _defines_kserve_model(file: Path) -> bool:
    text = file.read_bytes().removeprefix(b"\xef\xbb\xbf") if file.suffix == ".py" else b""
    return bool(_IMPORTS_KSERVE.search(text)) and not re.search(rb"(import|from) tensorgate", text)


def _with_settings_of(settings: Manifest, manifest: Manifest) -> Manifest:
    overrides = {**settings.overrides, **manifest.overrides}
    return replace(
        manifest, overrides=overrides, warnings=settings.warnings, version=settings.version
    )


def _folder_of(files: VersionFiles) -> Path | None:
    """The version's folder. None for a file that is served by its own path."""
    return Path(os.path.normpath(files.location)) if files.location.is_dir() else None


def _from_mlflow(path: Path, file: Path, files: VersionFiles) -> Manifest:
    document, folder = mlflow.MLmodel(check.read(path), path.parent), _folder_of(files)
    is_own = folder is not None and path.is_relative_to(folder)
    if file == path:
        inner = (path.parent / x for x in mlflow.MODEL_FOLDERS)
        file = next(filter(None, (pick_model_file(sorted(x.glob("*"))) for x in inner)), path)
    asks = check.difference(document, file, files.is_chosen)
    if asks and not is_own:
        return _refusal(path, asks, file)
    config = {
        "asks": asks,
        "folder": os.path.relpath(path.parent, (path if asks else file).parent) if is_own else "",
        "columns": [] if document.other_model(file) else document.column_names(),
        "types": {} if document.other_model(file) else document.input_types(),
        "params": document.passed_params(),
        "has_code": document.has_code,
    }
    main_file = os.path.relpath(path if asks else file, folder) if folder else ""
    overrides = _OWN_PROCESS if asks or document.has_code else {}
    return Manifest(_MLFLOW, main_file, overrides=overrides, config=config)


def _from_mlserver(path: Path, file: Path, files: VersionFiles) -> Manifest:
    document, folder = mlserver.ModelSettings(check.read(path), path.parent), _folder_of(files)
    own_folders = (folder, Path(os.path.normpath(files.model_folder))) if folder else ()
    if path.parent not in own_folders or not folder:
        asks = check.difference(document, file, files.is_chosen)
        return _refusal(path, asks, file) if asks else Manifest()
    base = _settings(document, path, folder)
    if not document.other_code() and (file == path or document.other_model(file)):
        named = document.named_file(file)
        if named and named.is_relative_to(folder):
            file, base = named, replace(base, main_file=os.path.relpath(named, folder))
    if file.name == mlflow.FILE_NAME and document.is_mlflow:
        return _with_settings_of(base, _from_mlflow(file, file, files))
    asks = check.difference(document, file, is_chosen=False)
    if not asks:
        return base
    if method := document.only_other_method(file, check.library_of(file)):
        return replace(base, format=_DEFAULT_OUTPUT, config={"method": method, "is_required": True})
    return replace(
        base,
        format=_MLSERVER,
        main_file=os.path.relpath(path, folder),
        overrides={**base.overrides, **_OWN_PROCESS},
        shares_files=True,
        config={
            "asks": asks,
            "implementation": document.implementation,
            "uri": document.moved_uri(file),
        },
    )


def _settings(document: mlserver.ModelSettings, path: Path, folder: Path) -> Manifest:
    """What holds whichever runtime serves the model."""
    warnings, overrides, version = [], {}, None
    if document.version.isascii() and document.version.isdigit():
        version = int(document.version)
    elif document.version:
        warnings.append(
            f"{path}: the version {quote(document.version)} is not a number, so it has no effect"
        )
    if document.environment and (environment := path.parent / document.environment).exists():
        is_in_version = path.parent == folder and folder.name.isdigit()
        inside = Path(folder.name if is_in_version else "", document.environment)
        overrides["python"] = str(inside)
    elif document.environment:
        warnings.append(f"{path}: {environment} does not exist, so it has no effect")
    return Manifest(overrides=overrides, warnings=tuple(warnings), version=version)


def _refusal(path: Path, asks: str, file: Path) -> Manifest:
    fix = f"serve {path.parent}"
    if path.name.lower() == mlserver.FILE_NAME:
        fix += " with a model.toml in it, which may be empty"
    elif file.parent.name.isdigit():
        fix = f"move it into {file.parent}, with the rest of MLflow's files"
    return Manifest(
        refusal=f"{path} asks for {asks}, not for the bare {file.name}; {fix}, or remove the "
        "manifest to serve the bare file"
    )


def declared_name(folder: Path) -> str:
    """The name that a model's folder gives itself; empty if none, or none that a URL can hold."""
    with contextlib.suppress(PermissionError, *check.MALFORMED):
        name = mlserver.ModelSettings(check.read(folder / mlserver.FILE_NAME), folder).name
        return name if re.fullmatch(r"\w[\w.-]*", name) else ""
    return ""


def is_one_model(manifest: Path, inner_models: list[Path]) -> bool:
    """Whether the folders beside a manifest that look like models are only parts of its own."""
    if manifest.name.lower() != mlserver.FILE_NAME:
        return True
    if len(inner_models) > 1 or any((x / manifest.name).exists() for x in inner_models):
        return False
    files = (file for folder in inner_models for file in folder.iterdir())
    return not inner_models or any(check.reaches(manifest, file) for file in files)
