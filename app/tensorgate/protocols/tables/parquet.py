"""Reads Parquet with pyarrow, which is imported on first use."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator
from importlib import import_module
from typing import Any, BinaryIO

from tensorgate.contract import Signature
from tensorgate.errors import InvalidInput, Unsupported
from tensorgate.protocols.tables.columns import Block, Columns
from tensorgate.protocols.tables.parquet_pages import pages
from tensorgate.util.text import if_missing, quote, shorten

_CELL_SIZE = 8
_MOST_BATCH_TEXT = 256 << 20


def arrow() -> Any:
    """The pyarrow package, with the parts that we use."""
    if problem := if_missing("pyarrow", "parquet"):
        raise Unsupported(f"Parquet {problem}")
    import_module("pyarrow.compute")
    import_module("pyarrow.parquet")
    return import_module("pyarrow")


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (arrow().ArrowException, OSError, ValueError, OverflowError) as error:
        raise InvalidInput(
            f"cannot read the table as Parquet: {shorten(str(error), 200)}"
        ) from None


def _text_size(column: Any) -> int:
    """The bytes of text in a column at any depth, once each cell has its own copy."""
    pa = arrow()
    column = getattr(column, "storage", column)
    if pa.types.is_struct(column.type):
        return sum(map(_text_size, column.flatten()))
    if pa.types.is_nested(column.type):
        return _text_size(column.values)
    is_dictionary = pa.types.is_dictionary(column.type)
    values = column.dictionary if is_dictionary else column
    if "string" not in str(values.type) and "binary" not in str(values.type):
        return 0
    lengths = pa.compute.binary_length(values.cast(pa.large_binary()))
    return pa.compute.sum(lengths.take(column.indices) if is_dictionary else lengths).as_py() or 0


class ParquetFile:
    """One Parquet file. `charge` is told of bytes before they are unpacked, and may raise."""

    def __init__(self, file: BinaryIO, charge: Callable[[int], object] | None) -> None:
        self._arrow, self._file, self._charge = arrow(), file, charge
        with _reading():
            opened = self._arrow.parquet.ParquetFile(file, thrift_container_size_limit=1 << 16)
            self._metadata, self._schema = opened.metadata, opened.schema_arrow
            self._names = ["" if x.startswith("__index_level_") else x for x in self._schema.names]
        self.row_count: int = self._metadata.num_rows

    def charge_all(self) -> None:
        """Charge every column, for a file that another reader will unpack."""
        assert self._charge
        self._charge(max(0, self.row_count))  # It may have no columns.
        with _reading():
            file, rows = self._open({x.path for x in self._metadata.schema}, 1 << 16)
            # pyarrow cannot read nested dictionaries across row groups.
            for group in range(self._metadata.num_row_groups):
                for batch in file.iter_batches(rows, [group], use_threads=False):
                    self._charge(sum(map(_text_size, batch.columns)))

    def _open(self, names: set[str], rows: int) -> tuple[Any, int]:
        """Returns pyarrow's reader for these columns, and the rows of a batch."""
        as_dictionary, rows = self._plan(names, rows)
        file = self._arrow.parquet.ParquetFile(
            self._file,
            metadata=self._metadata,
            read_dictionary=as_dictionary,
            buffer_size=1 << 16,
            pre_buffer=False,
        )
        return file, rows

    def _plan(self, names: set[str], rows: int) -> tuple[list[str], int]:
        """Charge the pages and their cells. Returns the columns to read as dictionaries, and the
        rows of a batch: a text that is stored once may be in every row, and must not be copied yet.
        """
        if not self._charge:
            return [], rows
        leaves = {x: y for x, y in enumerate(self._metadata.schema) if y.path in names}
        texts = {x.path for x in leaves.values() if x.physical_type == "BYTE_ARRAY"}
        largest, delta = dict.fromkeys(names, 1), set()
        for page in pages(self._file, list(leaves), self._charge):
            leaf = leaves[page.column]
            self._charge(page.size + page.values * max(_CELL_SIZE, leaf.length))
            largest[leaf.path] = max(largest[leaf.path], page.size)
            if page.is_delta:  # It cannot be read as a dictionary, but no text exceeds its page.
                delta.add(leaf.path)
                if leaf.max_repetition_level:  # One row may hold all of the page's texts.
                    self._charge(page.size * page.values)
        if delta:
            rows = max(1, min(rows, _MOST_BATCH_TEXT // sum(largest[name] for name in delta)))
        return list(texts - delta), rows


class ParquetReader(ParquetFile):
    """Reads a model's inputs from a Parquet file."""

    def __init__(
        self,
        file: BinaryIO,
        signature: Signature,
        keep: Collection[str] | None = None,
        charge: Callable[[int], object] | None = None,
    ) -> None:
        super().__init__(file, charge)
        self.columns = Columns(self._names, signature, keep)
        for position in self.columns.specs:
            if self._arrow.types.is_nested(kind := self._schema.types[position]):
                raise InvalidInput(
                    f"column {quote(self._names[position])} is a {shorten(str(kind))}; "
                    "a cell must hold one value, so give each value a column"
                )

    def blocks(self, size: int) -> Iterator[Block]:
        """Each block has about `size` bytes of numbers."""
        columns, start = self.columns, 1
        taken = [columns.header[position] for position in columns.specs]
        kept = [columns.header[position] for position in columns.kept]
        rows = max(1, size // (_CELL_SIZE * len(taken)))
        with _reading():
            file, rows = self._open(set(taken), rows)
            names = list(dict.fromkeys(taken + kept))
            for batch in file.iter_batches(rows, columns=names, use_threads=False):
                if start + len(batch) - 1 > self.row_count:
                    raise ValueError("it has more rows than its footer says")
                cells = {x: self._cells(batch[columns.header[x]]) for x in columns.specs}
                passed = [batch[name].cast(self._schema.field(name).type) for name in kept]
                if len(batch):
                    yield Block(cells, passed, range(start, start + len(batch)))
                start += len(batch)

    def _cells(self, column: Any) -> Any:
        types = self._arrow.types
        if self._charge:
            self._charge(_text_size(column))
        if types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if types.is_decimal(column.type):
            texts = column.cast(self._arrow.string())
            return [x and (float(x) if column.type.scale else int(x)) for x in texts.to_pylist()]
        if types.is_temporal(column.type):
            column = column.cast(self._arrow.string())
        if types.is_floating(column.type) and self.columns.signature.table:
            column = column.fill_null(math.nan)
        is_plain = types.is_floating(column.type) or types.is_integer(column.type)
        is_plain |= types.is_boolean(column.type) and self.columns.keeps_float32
        if is_plain and not column.null_count:
            return column.to_numpy(zero_copy_only=False)
        return column.to_pylist()
