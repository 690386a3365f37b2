"""gzip and deflate, in both directions. zlib releases the GIL, so large work leaves the loop."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from typing import TypeVar

from tensorgate.errors import InvalidInput, UnsupportedEncoding
from tensorgate.util.host import available_cpus
from tensorgate.util.text import quote

T = TypeVar("T")

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_ON_THE_LOOP = 64 << 10
_STEP = 1 << 20
_MAX_THREADS = 4
_MAX_MEMBERS = 10_000
_MEMBER_COST = 4 << 10  # Starting a gzip member counts as inflating this many bytes.
_STORED, _FASTEST = 0, 1
_SAMPLES, _SAMPLE_SIZE = 4, 2 << 10
_SEND_GZIP_BY_DEFAULT = (b"Go-http-client/", b"okhttp/")


class Inflater:
    """Inflates one request's body in steps, so that it cannot grow far past a limit."""

    def __init__(self, coding: str) -> None:
        self._coding = coding
        self._stream = zlib.decompressobj(_WINDOW_BITS[coding])
        self._members = 1
        self._input = b""
        self._has_more = False

    async def feed(self, data: bytes) -> AsyncIterator[bytes]:
        self._input, self._has_more = data, bool(data)
        yield self._inflate(_ON_THE_LOOP)
        while self._has_more:
            yield await _on_a_thread(self._inflate, _STEP)

    def finish(self) -> None:
        if not self._stream.eof:
            raise InvalidInput(f"the body ends in the middle of its {self._coding} stream")

    def _inflate(self, room: int) -> bytes:
        pieces = []
        while self._has_more and room > 0:
            if self._stream.eof:
                self._start_next_member()
            try:
                piece = self._stream.decompress(self._input, room)
            except zlib.error as error:
                raise InvalidInput(
                    f"Content-Encoding says {self._coding}, but the body is not: {error}"
                ) from None
            if self._stream.eof:
                self._input = self._stream.unused_data
                self._has_more = bool(self._input)
            else:
                self._input = self._stream.unconsumed_tail
                self._has_more = len(piece) == room
            pieces.append(piece)
            room -= len(piece) + _MEMBER_COST
        return b"".join(pieces)

    def _start_next_member(self) -> None:
        self._members += 1
        if self._coding != "gzip" or self._members > _MAX_MEMBERS:
            raise InvalidInput(f"the body goes on after the end of its {self._coding} stream")
        self._stream = zlib.decompressobj(_WINDOW_BITS[self._coding])


def inflater_for(content_encoding: bytes) -> Inflater | None:
    coding = content_encoding.decode("latin-1").strip().lower().removeprefix("x-")
    if coding in _WINDOW_BITS:
        return Inflater(coding)
    if coding not in ("", "identity"):
        raise UnsupportedEncoding(f"Content-Encoding must be gzip or deflate, got {quote(coding)}")
    return None


@lru_cache(maxsize=64)
def reply_coding(accept_encoding: bytes, user_agent: bytes = b"") -> str | None:
    """The coding that the caller chose, by naming only that one or by giving weights.

    A library's default is not a choice, and on a local network compression only costs time. Most
    libraries send a list such as "gzip, deflate". Go and OkHttp send "gzip" alone.
    """
    if accept_encoding == b"gzip" and user_agent.startswith(_SEND_GZIP_BY_DEFAULT):
        return None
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
        return _compress(parts, coding, _FASTEST)
    level = _FASTEST if _shrinks_well(max(parts, key=len)) else _STORED
    return await _on_a_thread(_compress, parts, coding, level)


def _shrinks_well(data: bytes | memoryview) -> bool:
    """Binary floats shrink by under a fifth, and that takes several times the request's time."""
    starts = (len(data) * index // _SAMPLES for index in range(_SAMPLES))
    sample = b"".join(data[start : start + _SAMPLE_SIZE] for start in starts)
    return len(zlib.compress(sample, _FASTEST)) < 0.75 * len(sample)


def _compress(parts: list[bytes | memoryview], coding: str, level: int) -> list[bytes | memoryview]:
    stream = zlib.compressobj(level, wbits=_WINDOW_BITS[coding])
    return [*map(stream.compress, parts), stream.flush()]


async def _on_a_thread(work: Callable[..., T], *arguments: object) -> T:
    return await asyncio.get_running_loop().run_in_executor(_threads(), work, *arguments)


@cache
def _threads() -> ThreadPoolExecutor:
    """Not the loop's default pool, where other work would wait behind a flood of bodies."""
    return ThreadPoolExecutor(min(_MAX_THREADS, available_cpus()), "tensorgate-zlib")
