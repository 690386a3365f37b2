"""A request whose body, or whose reply, is CSV or Parquet."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from io import BytesIO
from typing import TypeAlias

from tensorgate.contract import Description, Request, Response, Signature, Tensors
from tensorgate.errors import InvalidInput
from tensorgate.protocols.base import Body, Decoded, Decoder, Reply
from tensorgate.protocols.tables.columns import Block, Columns, concatenate
from tensorgate.protocols.tables.csv_file import CsvReader
from tensorgate.protocols.tables.media import CSV_TYPE, PARQUET_TYPE, Format
from tensorgate.protocols.tables.parquet import ParquetReader, arrow
from tensorgate.protocols.tables.writers import CsvWriter, ParquetWriter, check_rows, output_columns
from tensorgate.tensors.datatypes import Array
from tensorgate.tensors.limits import SLICE_BYTES, check_string_count

AsJson: TypeAlias = Callable[[Request, Description], Decoded[Reply]]
"""Gives a request the route's own JSON reply."""

_MOST_UNPACKED = 256 << 20
_JSON_START = re.compile(rb"[\s\0\xef\xbb\xbf\xfe\xff]*+\{")  # In any encoding that JSON has.


@dataclass(slots=True)
class TableCall:
    """A request whose reply is CSV or Parquet."""

    request: Request
    description: Description
    wanted: Format

    def reply(self, response: Response) -> Reply:
        shapes = [array.shape for array in response.outputs.values() if array.ndim]
        check_rows(response.outputs, shapes[0][0] if shapes else 1)
        out = BytesIO()
        writer = CsvWriter(out) if self.wanted == "csv" else ParquetWriter(out)
        writer.write(output_columns(response.outputs, self.description))
        writer.close()
        return Reply(out.getvalue(), (), CSV_TYPE if self.wanted == "csv" else PARQUET_TYPE)


def decode(
    decode_json: Decoder,
    as_json: AsJson,
    came: Format,
    wanted: Format | None,
    body: Body,
    description: Description,
) -> Decoded[Reply]:
    """A `Decoder`, once the first four are given. JSON is taken under any Content-Type."""
    if came == "json" or body.binary is not None or _JSON_START.match(body.json):
        call = decode_json(body, description)
        if wanted in (None, "json"):
            return call
        if call.request.regions or getattr(call, "classes", None):
            raise InvalidInput("shared memory and classification need Accept: application/json")
        request = call.request
    else:
        signature = description.signature()
        inputs = (read_csv if came == "csv" else read_parquet)(body, signature)
        request = Request(inputs, signature.default_outputs, signature.name)
    if wanted == "json":
        return as_json(request, description)
    if wanted == "parquet":
        arrow()  # If it is missing, say so before the model runs.
    return TableCall(request, description, wanted or came)


def read_csv(body: Body, signature: Signature) -> Tensors:
    reader = CsvReader(BytesIO(body.json), signature)
    return read_blocks(reader.columns, reader.blocks(SLICE_BYTES))


def read_parquet(body: Body, signature: Signature) -> Tensors:
    reader = ParquetReader(BytesIO(body.json), signature, None, unpacking_limit(body))
    return read_blocks(reader.columns, reader.blocks(SLICE_BYTES))


def unpacking_limit(body: Body) -> Callable[[int], None]:
    """A function that adds up what a Parquet body unpacks to, and raises past the limit."""
    unpacked = 0

    def charge(size: int) -> None:
        nonlocal unpacked
        unpacked += size
        if unpacked > _MOST_UNPACKED:
            raise InvalidInput(
                f"unpacked, the Parquet table is past the limit of {_MOST_UNPACKED >> 20} MiB; "
                "send fewer rows at a time, or use tensorgate score"
            )
        body.reserve(size)

    return charge


def read_blocks(columns: Columns, blocks: Iterable[Block]) -> Tensors:
    """All of a table's rows, as the model takes them."""
    parts: dict[str, list[Array]] = {}
    strings = 0
    for block in blocks:
        for name, array in columns.tensors(block).items():
            parts.setdefault(name, []).append(array)
            if array.dtype.hasobject:
                check_string_count(name, strings := strings + array.size)
    if not parts:
        raise InvalidInput("the table has a header but no rows")
    return columns.signature.arrange({x: concatenate(x, parts.pop(x)) for x in list(parts)})
