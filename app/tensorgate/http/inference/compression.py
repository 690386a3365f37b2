"""gzip and deflate, in both directions. zlib releases the GIL, so large work leaves the loop."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Iterable
from functools import lru_cache

from tensorgate.errors import InvalidInput
from tensorgate.http.errors import UnsupportedEncoding
from tensorgate.util.text import quote

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_ON_THE_LOOP = 64 << 10
_STEP = 4 << 20
_FASTEST = 1
_MOST_MEMBERS = 10_000


class Inflater:
    """Inflates a step at a time, so that a small body cannot swell far past a limit."""

    def __init__(self, coding: str) -> None:
        self._coding = coding
        self._stream = zlib.decompressobj(_WINDOW_BITS[coding])
        self._step = _ON_THE_LOOP
        self._members = 1

    async def feed(self, data: bytes) -> AsyncIterator[bytes]:
        has_more = bool(data)
        while has_more:
            if self._stream.eof:
                self._start_next_member()
            if self._step == _ON_THE_LOOP:
                piece = self._inflate(data)
            else:
                piece = await asyncio.to_thread(self._inflate, data)
            data = self._stream.unconsumed_tail or self._stream.unused_data
            if is_full := len(piece) == self._step:
                self._step = _STEP
            has_more = bool(data) or (is_full and not self._stream.eof)
            yield piece

    def finish(self) -> None:
        if not self._stream.eof:
            raise InvalidInput(f"the body ends in the middle of its {self._coding} stream")

    def _start_next_member(self) -> None:
        self._members += 1
        if self._coding != "gzip" or self._members > _MOST_MEMBERS:
            raise InvalidInput(f"the body goes on after the end of its {self._coding} stream")
        self._stream = zlib.decompressobj(_WINDOW_BITS[self._coding])

    def _inflate(self, data: bytes) -> bytes:
        try:
            return self._stream.decompress(data, self._step)
        except zlib.error as error:
            raise InvalidInput(
                f"Content-Encoding says {self._coding}, but the body is not: {error}"
            ) from None


def inflater_for(content_encoding: bytes) -> Inflater | None:
    coding = content_encoding.decode("latin-1").strip().lower().removeprefix("x-")
    if coding in _WINDOW_BITS:
        return Inflater(coding)
    if coding not in ("", "identity"):
        raise UnsupportedEncoding(f"Content-Encoding must be gzip or deflate, got {quote(coding)}")
    return None


@lru_cache(maxsize=64)
def reply_coding(accept_encoding: bytes) -> str | None:
    """Compress for a caller that names one coding or gives weights.

    HTTP libraries send "gzip, deflate" unasked, and on a local network it only costs them time.
    """
    entries = accept_encoding.decode("latin-1").lower().replace(" ", "").split(",")
    if len(entries) > 1 and not any(";q=" in entry for entry in entries):
        return None
    best, best_weight = "identity", 0.0
    for entry in entries:
        coding, _, weight_text = entry.partition(";q=")
        try:
            weight = float(weight_text or 1)
        except ValueError:
            continue
        if coding in (*_WINDOW_BITS, "identity") and weight > best_weight:
            best, best_weight = coding, weight
    return best if best in _WINDOW_BITS else None


async def compress(parts: list[bytes | memoryview], coding: str) -> list[bytes | memoryview]:
    if sum(map(len, parts)) <= _ON_THE_LOOP:
        return _compress(parts, coding)
    return await asyncio.to_thread(_compress, parts, coding)


def _compress(parts: Iterable[bytes | memoryview], coding: str) -> list[bytes | memoryview]:
    stream = zlib.compressobj(_FASTEST, wbits=_WINDOW_BITS[coding])
    return [*map(stream.compress, parts), stream.flush()]
