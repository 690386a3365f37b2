"""Keeps a sample of the inference requests in a file, as `tensorgate compare` reads them.

The event loop only holds on to a body's chunks; one thread encodes and writes them.
"""

import asyncio
import contextlib
import fcntl
import logging
import os
import random
import stat
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import orjson
import pybase64

from tensorgate.api.caller import Headers
from tensorgate.config.settings import Settings
from tensorgate.errors import ConfigError
from tensorgate.protocols.tables.media import formats

log = logging.getLogger("tensorgate")

# Only what a body cannot be read without. Any other header, or a query, may hold a secret.
_KEPT_HEADERS = (b"content-encoding", b"inference-header-content-length")
_TABLE_HEADERS = (b"content-type", b"accept")
_MOST_WAITING_BYTES = 64 << 20
_MOST_WAITING_REQUESTS = 1024
_PRIVATE = 0o600


class RequestCapture:
    """Chooses the requests to record, and has them written."""

    def __init__(self, settings: Settings) -> None:
        assert settings.record_requests
        path = settings.record_requests.expanduser().absolute()
        models = isinstance(settings.path, Path) and settings.path.expanduser().resolve()
        if models and path.resolve().is_relative_to(models):
            raise ConfigError(
                f"record_requests: {path} is among the models, where each write could count as a "
                "change to one; put it elsewhere"
            )
        self._fraction = settings.record_fraction
        self._file = _RequestFile(path, int(settings.record_max_size))
        self._random = random.Random()  # A model may seed the shared one.
        self._writer = ThreadPoolExecutor(1, "recording")
        self._waiting_bytes = self._waiting_requests = 0

    def sample(self) -> "Sample | None":
        """None if this request is not to be recorded."""
        is_chosen = self._file.room and self._random.random() < self._fraction
        return Sample(self) if is_chosen else None

    def has_room_for(self, size: int) -> bool:
        return size <= min(self._file.room, _MOST_WAITING_BYTES - self._waiting_bytes)

    def save(self, path: str, headers: Headers, chunks: list[bytes], size: int) -> None:
        if self._waiting_requests >= _MOST_WAITING_REQUESTS:
            return  # The disk is behind, and a sample can do without this one.

        def written(_: object) -> None:
            self._waiting_requests -= 1
            self._waiting_bytes -= size

        self._waiting_requests += 1
        self._waiting_bytes += size
        asyncio.get_running_loop().run_in_executor(
            self._writer, lambda: self._file.append(_line(path, headers, b"".join(chunks)))
        ).add_done_callback(written)


class Sample:
    """The body of one request that is being recorded, as it came over the wire."""

    def __init__(self, capture: RequestCapture) -> None:
        self._capture = capture
        self._chunks: list[bytes] | None = []
        self._size = 0

    def add(self, chunk: bytes) -> None:
        self._size += len(chunk)
        if self._chunks is not None and self._capture.has_room_for(self._size):
            self._chunks.append(chunk)
        else:
            self._chunks = None

    def save(self, path: str, headers: Headers) -> None:
        """The body is whole."""
        if self._chunks is not None:
            self._capture.save(path, headers, self._chunks, self._size)
            self._chunks = None


def _line(path: str, headers: Headers, body: bytes) -> bytes:
    """The body is kept as text, not as JSON, so that it is replayed byte for byte."""
    entry: dict[str, object] = {"path": quote(path, safe="/:", errors="replace")}
    is_json = formats(*(headers.get(name, b"") for name in _TABLE_HEADERS)) == ("json", None)
    names = _KEPT_HEADERS if is_json else _KEPT_HEADERS + _TABLE_HEADERS
    kept = {x.decode(): headers[x].decode("latin-1") for x in names if x in headers}
    if kept:
        entry["headers"] = kept
    else:
        with contextlib.suppress(UnicodeDecodeError):
            entry["body"] = body.decode()
    if "body" not in entry:
        entry["body_b64"] = pybase64.b64encode_as_string(body)
    return orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE)


class _RequestFile:
    """Each worker has one, on the same path. A lock keeps lines whole and the size true."""

    def __init__(self, path: Path, max_size: int) -> None:
        self._path, self._max_size = path, max_size
        self.room = max_size
        """As last seen. It is 0 once recording has stopped."""

        try:
            with self._locked() as descriptor:
                if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                    raise ConfigError(f"record_requests: {path} is not a regular file")
                os.fchmod(descriptor, _PRIVATE)
                self.room = max(0, max_size - os.fstat(descriptor).st_size)
        except OSError as error:
            raise ConfigError(f"record_requests: cannot write {path}: {error.strerror}") from None
        if not self.room:
            self._stop("it has reached record_max_size")

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        descriptor = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, _PRIVATE)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            os.close(descriptor)

    def append(self, line: bytes) -> None:
        if not self.room:
            return
        try:
            with self._locked() as descriptor:
                self._append(descriptor, line)
        except OSError as error:
            self._stop(error.strerror or str(error))

    def _append(self, descriptor: int, line: bytes) -> None:
        size = os.fstat(descriptor).st_size
        if size and os.pread(descriptor, 1, size - 1) != b"\n":
            line = b"\n" + line
        if size + len(line) <= self._max_size:
            try:
                unwritten = memoryview(line)
                while unwritten:
                    unwritten = unwritten[os.write(descriptor, unwritten) :]
            except OSError:
                os.ftruncate(descriptor, size)  # Half a line would spoil the file.
                raise
            size += len(line)
        self.room = self._max_size - size
        # One large request that does not fit is no reason to stop while much room is left.
        if self.room < min(len(line), self._max_size / 10):
            self._stop("it has reached record_max_size")

    def _stop(self, reason: str) -> None:
        self.room = 0
        log.warning("no more requests are recorded in %s: %s", self._path, reason)
