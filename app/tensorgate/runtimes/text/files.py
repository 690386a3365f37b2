"""Which of a Hugging Face folder's files are the model. This goes by names alone."""

import os
import re
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

SAFE_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
PICKLED_WEIGHTS = ("pytorch_model.bin", "pytorch_model.bin.index.json")
WEIGHTS = (*SAFE_WEIGHTS, *PICKLED_WEIGHTS)
"""In order of precedence. An index stands for its shards."""

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
EXPORTS = "onnx"
"""By the hub's custom, an export to ONNX lies in this folder, beside the original's files."""

_SETTINGS = re.compile(r"README\.md|.*\.(json|txt|jinja|model|spm|codes|tiktoken)")
_MODULE_FOLDER = re.compile(r"[0-9]+_\w+")  # As sentence-transformers names them: 1_Pooling.
_SAFE_SHARD = re.compile(r"model(\.safetensors)?-[0-9]+-of-[0-9]+\.safetensors")
_PICKLED_SHARD = re.compile(r"pytorch_model-[0-9]+-of-[0-9]+\.bin")


def is_weights(file: Path | None) -> bool:
    """Whether it is the main file of a folder that `save_pretrained` wrote."""
    return file is not None and file.name in WEIGHTS and file.with_name(CONFIG).exists()


def export_in(folder: Path) -> Path | None:
    """The graph of a folder that has been exported to ONNX, and holds no weights of its own."""
    graph = folder / EXPORTS / "model.onnx"
    return graph if os.path.isfile(folder / TOKENIZER) and os.path.isfile(graph) else None  # noqa: PTH113


def serves_weights(file: Path | None, other: Path | None) -> bool:
    """Whether a folder's `file` is served, though `other` is the model file of a subfolder.

    Modules and checkpoints are parts of the model. An export comes first, if it can be run.
    """
    is_idle_export = other and other.parent.name == EXPORTS and not find_spec("onnxruntime")
    return is_weights(file) and bool(is_weights(other) or is_idle_export)


def tokenizer_folder(graph: Path) -> Path | None:
    """The folder with the tokenizer and the settings that go with an ONNX file, if it has any."""
    folders = [graph.parent.parent] if graph.parent.name == EXPORTS else []
    return next((x for x in (*folders, graph.parent) if (x / TOKENIZER).is_file()), None)


def settings_for_graph(graph: str, paths: Collection[str]) -> list[str]:
    """As `tokenizer_folder`, among the paths of a repository; and the files that it needs."""
    own = PurePosixPath(graph).parent
    for folder in (own.parent, own) if own.name == EXPORTS else (own,):
        if str(folder / TOKENIZER) in paths:
            inside = (x for x in map(PurePosixPath, paths) if x.is_relative_to(folder))
            names = settings_among([str(path.relative_to(folder)) for path in inside])
            return [str(folder / name) for name in names]
    return []


def settings_among(paths: Collection[str]) -> list[str]:
    """The configs and the vocabulary. `paths` are relative to the model's folder."""
    return [
        str(path)
        for path in map(PurePosixPath, paths)
        if _is_read(path) and _SETTINGS.fullmatch(path.name) and path.name not in WEIGHTS
    ]


def used_among(paths: Collection[str], main: str, with_code: bool) -> list[str]:
    """All that a load from `main` reads. A folder often has its weights in several formats."""
    shard = _SAFE_SHARD if main in SAFE_WEIGHTS else _PICKLED_SHARD
    used = [main, *settings_among(paths)]
    if main.endswith(".index.json"):
        used += filter(shard.fullmatch, paths)
    for folder in {x.parent for x in map(PurePosixPath, paths) if x.parent.name and _is_read(x)}:
        used += [x for x in (f"{folder}/{name}" for name in WEIGHTS) if x in paths][:1]
    return used + [path for path in paths if with_code and path.endswith(".py")]


def pickles_among(used: Collection[str]) -> list[str]:
    return [path for path in used if PurePosixPath(path).name in PICKLED_WEIGHTS]


def _is_read(path: PurePosixPath) -> bool:
    return len(path.parts) == 1 or bool(_MODULE_FOLDER.fullmatch(str(path.parent)))
