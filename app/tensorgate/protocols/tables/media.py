"""Which table format a request has, and which its caller wants back."""

import re
from typing import Literal, TypeAlias

Format: TypeAlias = Literal["json", "csv", "parquet"]

CSV_TYPE = b"text/csv; charset=utf-8"
PARQUET_TYPE = b"application/vnd.apache.parquet"

_FORMATS: dict[bytes, Format] = {
    b"application/json": "json",
    b"text/csv": "csv",
    b"application/csv": "csv",
    b"application/vnd.ms-excel": "csv",  # What Windows calls a .csv file.
    b"text/tab-separated-values": "csv",
    PARQUET_TYPE: "parquet",
    b"application/parquet": "parquet",
    b"application/x-parquet": "parquet",
}
_QUALITY = re.compile(rb";\s*q=([01](?:\.\d*)?)")


def formats(content_type: bytes, accept: bytes) -> tuple[Format, Format | None]:
    """The body's format, and the reply's. The second is None for "the same as the body's"."""
    came = _format(content_type) or "json"
    qualities: dict[Format, float] = {}
    for item in accept.split(b",", 32):
        quality = float(found[1]) if (found := _QUALITY.search(item)) else 1
        if (kind := _format(item)) and quality:
            qualities[kind] = quality
    best = max(qualities, key=lambda kind: (qualities[kind], kind == came), default=came)
    return came, None if best == came else best


def _format(media_type: bytes) -> Format | None:
    return _FORMATS.get(media_type.partition(b";")[0].strip().lower())
