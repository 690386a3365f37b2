"""How a kind of model file is recognised, and how a manifest may say more about one."""

import lzma
import os
import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HEAD_BYTES = 4096

_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    **dict.fromkeys((".gz", ".z"), lambda: zlib.decompressobj(32 + zlib.MAX_WBITS)),
    **dict.fromkeys((".xz", ".lzma"), lzma.LZMADecompressor),
}


@dataclass(frozen=True, slots=True)
class Format:
    """A kind of model file, and the runtime that serves it."""

    file_name: str
    runtime: str
    """The class, as module:name."""

    library: str = ""
    extra: str = ""
    any_name: bool = True
    """Whether a folder's only file with this ending is its model, whatever it is called."""

    head: bytes = b""
    """A pattern for the first bytes, where other kinds of file have the same ending.

    If the ending names a compression, they are the first bytes after decompressing.
    """

    needs_folder: bool = False
    """Whether the file is nothing without the others in its folder."""

    is_plug_in: bool = False

    @property
    def ending(self) -> str:
        path = Path(self.file_name)
        return path.suffix if self.is_plug_in else "".join(path.suffixes)

    def has_ending_of(self, file: Path) -> bool:
        return bool(self.ending) and file.name[1:].lower().endswith(self.ending)

    def has_head_of(self, file: Path) -> bool:
        if not self.head:
            return True
        if not os.path.isfile(file):  # noqa: PTH113 (Path.is_file raises for some broken links)
            return False
        try:
            with file.open("rb") as stream:
                head = stream.read(HEAD_BYTES)
            if decompressor := _DECOMPRESSORS.get(self.ending):
                head = decompressor().decompress(head, HEAD_BYTES)
            return bool(re.search(self.head, head))
        except (PermissionError, FileNotFoundError, zlib.error, lzma.LZMAError):
            return False


@dataclass(frozen=True, slots=True)
class VersionFiles:
    """What a scan found of one version. A manifest's reader starts from this."""

    model_name: str
    model_folder: Path
    location: Path
    """The version's folder, or its one file."""

    file: Path | None
    """The file that would be served if there were no manifest."""

    is_regular: bool
    """Whether `file` is a regular file. Opening anything else may block."""

    is_chosen: bool
    """Whether the user gave the path of `file` itself."""

    config_files: Mapping[str, Path]
    """The config files in the model's folder, by their names in lower case."""

    peer: str
    """The server whose command line we were started with, such as "triton"; or empty."""


@dataclass(frozen=True, slots=True)
class Manifest:
    """What another server's config file says about one version. The default says nothing.

    It is pickled for a model's own process, and a change in its `repr` reloads the version. Its
    paths are relative, because a store's files are scanned in one folder and loaded in another.
    """

    format: Format | None = None
    """The runtime to use, in place of the one that the main file's name would choose."""

    main_file: str = ""
    """Its name in the version's folder, or the name of a config file in the model's folder."""

    inner_file: str = ""
    """The file to load from inside `main_file`, if that is a folder."""

    overrides: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `ModelConfig`. What model.toml states comes before them."""

    version: int | None = None
    """Its number, if the version has no numbered folder."""

    steps: tuple[str, ...] = ()
    """The models that this one calls, which are loaded with it."""

    shares_files: bool = False
    """Whether the files beside the version folders are a part of each version."""

    warnings: tuple[str, ...] = ()
    refusal: str = ""
    """Why the version must not be loaded. Its load fails with this text."""

    config: Mapping[str, Any] = field(default_factory=dict)
    """For the runtime of `format`. Nothing else looks into it."""
