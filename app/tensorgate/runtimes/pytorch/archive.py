"""Opens a `torch.export` archive, whichever device it was exported on."""

import contextlib
import io
import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch

_CPU = {"type": "cpu", "index": None}


@contextlib.contextmanager
def open_archive(file: Path, device: Any) -> Iterator[IO[bytes]]:
    """The file; or, if it names a GPU other than `device`, a copy of it that names the CPU.

    `torch.export.load` has no `map_location`. It puts each tensor where it was at the export.
    """
    with zipfile.ZipFile(file) as archive:
        gpus: set[str] = set()

        def on_the_cpu(node: dict[str, Any]) -> dict[str, Any]:
            if node.get("type") != "cuda" or node.keys() != _CPU.keys():
                return node
            gpus.add(f"cuda:{node['index'] or 0}")
            return _CPU

        documents = {
            name: json.loads(archive.read(name), object_hook=on_the_cpu)
            for name in archive.namelist()
            if name.endswith(".json") and "/extra/" not in name
        }
        if gpus <= {str(device)}:
            with file.open("rb") as stream:  # Given a path, PyTorch refuses an upper-case ending.
                yield stream
        else:
            with tempfile.TemporaryFile() as copy:
                _copy(archive, documents, copy)
                copy.seek(0)
                yield copy


def _copy(archive: zipfile.ZipFile, documents: dict[str, Any], stream: IO[bytes]) -> None:
    with zipfile.ZipFile(stream, "w") as copy:
        for entry in archive.infolist():
            name = entry.filename
            with archive.open(entry) as old, copy.open(name, "w", force_zip64=True) as new:
                if name in documents:
                    new.write(json.dumps(documents[name]).encode())
                elif name.endswith(".pt") and entry.file_size:  # The example inputs.
                    values = torch.load(io.BytesIO(old.read()), "cpu", weights_only=False)
                    torch.save(values, new)
                else:
                    shutil.copyfileobj(old, new)
