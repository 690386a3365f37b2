"""The files that `score` reads and writes. JSON Lines is here, as no request uses it."""

import contextlib
import io
import json
import os
import secrets
import shutil
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import orjson

from tensorgate.contract import Signature
from tensorgate.errors import ConfigError, InvalidInput
from tensorgate.protocols.tables.columns import Block, Columns
from tensorgate.protocols.tables.csv_file import CsvReader
from tensorgate.protocols.tables.frames import read_records
from tensorgate.protocols.tables.parquet import ParquetReader
from tensorgate.protocols.tables.writers import CsvWriter, NamedColumns, ParquetWriter
from tensorgate.tensors.json.document import describe
from tensorgate.tensors.json.writer import write_tensor

_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
}


def format_of(path: Path, is_output: bool = False) -> str:
    suffix = path.suffix.lower()
    if suffix not in _FORMATS or (is_output and suffix == ".tsv"):
        raise ConfigError(f"{path}: expected a name that ends in .csv, .parquet or .jsonl")
    return _FORMATS[suffix]


class JsonLinesReader:
    """One object on each line. The first one's keys are the header."""

    def __init__(self, file: BinaryIO, signature: Signature, keep: Collection[str]) -> None:
        self._file = file
        self._head = [file.readline()]
        while self._head[-1].isspace():
            self._head.append(file.readline())
        if not self._head[-1]:
            raise InvalidInput("the table is empty; expected an object on each line")
        if type(first := _parse(self._head[-1], len(self._head))) is not dict:
            raise InvalidInput(f"line {len(self._head)}: expected an object, got {describe(first)}")
        self.columns = Columns(list(first), signature, keep)

    def blocks(self, size: int) -> Iterator[Block]:
        start = 1
        for lines in chain(
            [self._head + self._file.readlines(size)], iter(lambda: self._file.readlines(size), [])
        ):
            numbers = [number for number, line in enumerate(lines, start) if not line.isspace()]
            if rows := [_parse(lines[number - start], number) for number in numbers]:
                yield read_records(rows, numbers, self.columns, "line")
            start += len(lines)


def _parse(line: bytes, number: int) -> Any:
    try:
        # orjson is faster, but refuses NaN, and rounds an integer past 64 bits.
        if b"0" * 20 not in line.translate(_DIGITS_AS_ZEROS):
            with contextlib.suppress(orjson.JSONDecodeError):
                return orjson.loads(line)
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"line {number} is not JSON: {getattr(error, 'msg', error)}") from None


class JsonLinesWriter:
    """Writes an object for each row."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def write(self, columns: NamedColumns) -> None:
        keys = (orjson.dumps(name).replace(b"%", b"%%") + b":%b" for name in columns)
        template = b"{" + b",".join(keys) + b"}\n"
        texts = [_json_cells(name, cells) for name, cells in columns.items()]
        self._file.write(b"".join(map(template.__mod__, zip(*texts, strict=True))))

    def close(self) -> None:
        pass


def _json_cells(name: str, cells: Any) -> list[bytes]:
    if not isinstance(cells, np.ndarray):
        return list(map(_as_json, cells))
    if cells.ndim == 1 and not cells.dtype.hasobject:
        return _tensor_json(name, cells)[1:-1].split(b",")
    return [_tensor_json(name, cells[index, ...]) for index in range(len(cells))]


def _tensor_json(name: str, array: Any) -> bytes:
    write_tensor(text := io.BytesIO(), name, array)
    return text.getvalue()


def _as_json(value: Any) -> bytes:
    try:
        return orjson.dumps(value, default=str)
    except orjson.JSONEncodeError:  # An integer past 64 bits, for example.
        return json.dumps(value, default=str).encode()


def passed_on(cells: Any, came: str, wanted: str) -> Any:
    """A kept column, as the output's writer takes it."""
    if came == wanted or came == "csv":
        return cells
    values = cells.to_pylist() if came == "parquet" else cells
    return list(map(_as_text, values)) if wanted == "csv" else values


def _as_text(value: Any) -> str:
    if isinstance(value, list | dict | bool):
        return _as_json(value).decode()
    return "" if value is None else str(value)


READERS = {"csv": CsvReader, "parquet": ParquetReader, "jsonl": JsonLinesReader}
WRITERS = {"csv": CsvWriter, "parquet": ParquetWriter, "jsonl": JsonLinesWriter}


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A hidden file that takes `path`'s place if the block succeeds, and is removed otherwise."""
    path = path.resolve()
    draft = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.part")
    try:
        with draft.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
