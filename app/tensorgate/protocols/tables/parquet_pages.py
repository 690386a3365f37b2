"""Reads where a Parquet file's pages are, and how large each is when unpacked.

pyarrow allocates what a page's header says, and does not show those headers. Its accessor for a
column chunk's metadata aborts the process on some damaged files. So both are read here, from
Thrift's compact encoding. A damaged file raises ValueError.
"""

from collections.abc import Callable, Iterator
from io import SEEK_CUR, SEEK_END
from typing import Any, BinaryIO, NamedTuple, TypeAlias

_Struct: TypeAlias = dict[tuple[int, int], Any]
"""Values by field number and type."""

_I16, _I32, _I64, _BINARY, _LIST, _STRUCT = 4, 5, 6, 8, 9, 12
_FIXED_SIZES = {1: 0, 2: 0, 3: 1, 7: 8}  # True, false, a byte and a double.
_DELTA_ENCODINGS = {6, 7}
_DEPTH = 10
_VALUE_COST = 256  # In bytes, for the memory and the time that one value takes here.


class Page(NamedTuple):
    """One page of a column."""

    column: int
    size: int
    values: int
    is_delta: bool


def pages(file: BinaryIO, columns: list[int], charge: Callable[[int], object]) -> Iterator[Page]:
    """All pages of these columns, which count as in the file's own schema."""
    reader = _ThriftReader(file, charge)
    file.seek(-8, SEEK_END)
    file.seek(-8 - int.from_bytes(file.read(4), "little"), SEEK_END)
    try:
        for group in reader.struct()[4, _LIST]:
            for column in columns:
                yield from _chunk_pages(reader, column, group[1, _LIST][column][3, _STRUCT])
    except (LookupError, TypeError):
        raise ValueError("its metadata is incomplete") from None


def _chunk_pages(reader: "_ThriftReader", column: int, chunk: _Struct) -> Iterator[Page]:
    start, dictionary_start = chunk[9, _I64], chunk.get((11, _I64), 0)
    start = dictionary_start if 0 < dictionary_start < start else start
    end = start + (chunk[7, _I64] if chunk[5, _I64] else 0)
    while start < end:
        reader.file.seek(start)
        header = reader.struct()
        unpacked, packed = header[2, _I32], header[3, _I32]
        v1, v2 = header.get((5, _STRUCT), {}), header.get((8, _STRUCT), {})
        values = max(0, v1.get((1, _I32), 0), v2.get((1, _I32), 0))
        if min(packed, unpacked) < 0:
            raise ValueError("a page has a negative size")
        start = reader.file.tell() + packed
        is_delta = not _DELTA_ENCODINGS.isdisjoint((v1.get((2, _I32)), v2.get((4, _I32))))
        yield Page(column, max(packed, unpacked), values, is_delta)


class _ThriftReader:
    """Reads integers, lists and structs, and skips other values."""

    def __init__(self, file: BinaryIO, charge: Callable[[int], object]) -> None:
        self.file, self._charge = file, charge

    def struct(self, depth: int = _DEPTH) -> _Struct:
        fields: _Struct = {}
        last = 0
        while head := self._byte():
            step, kind = divmod(head, 16)
            number = last + step if step else self._value(_I16, depth)
            if not last < number < 2**15:
                raise ValueError("its metadata is damaged")
            fields[(last := number), kind] = self._value(kind, depth)
        return fields

    def _value(self, kind: int, depth: int) -> Any:
        self._charge(_VALUE_COST)
        if kind in (_I16, _I32, _I64):
            value = self._varint(64 if kind == _I64 else 32)
            return (value >> 1) ^ -(value & 1)
        if kind in _FIXED_SIZES or kind == _BINARY:
            self.file.seek(self._varint(32) if kind == _BINARY else _FIXED_SIZES[kind], SEEK_CUR)
            return None
        if kind == _STRUCT and depth:
            return self.struct(depth - 1)
        if kind == _LIST and depth:
            count, kind = divmod(self._byte(), 16)
            count = self._varint(32) if count == 15 else count
            return [self._value(max(kind, 3), depth - 1) for _ in range(count)]  # A bool is a byte.
        raise ValueError("its metadata is damaged")

    def _varint(self, bits: int) -> int:
        value = 0
        for shift in range(0, bits, 7):
            value |= ((byte := self._byte()) & 127) << shift
            if byte < 128 and not value >> bits:
                return value
        raise ValueError("its metadata is damaged")

    def _byte(self) -> int:
        if not (data := self.file.read(1)):
            raise ValueError("it ends too soon")
        return data[0]
