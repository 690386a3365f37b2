"""Where lines go: one file that fills up, or a folder of files whose oldest are deleted.

Any number of processes may share either. A lock keeps the lines whole and the size true.
"""

import contextlib
import errno
import fcntl
import logging
import os
import re
import stat
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from tensorgate.errors import ConfigError

log = logging.getLogger("tensorgate")

_PRIVATE_FILE, _PRIVATE_FOLDER = 0o600, 0o700
_LOG_FILE = re.compile(r"predictions-(\d{6,})-\d{8}T\d{6}Z\.jsonl")
_FILES_IN_A_FULL_FOLDER = 16
_BLOCK = 1 << 20


class Destination(ABC):
    """A place on disk that takes whole lines, up to a size."""

    chunk_size = 0
    """How many bytes of lines `append` takes at once. A longer line comes alone."""

    is_closed = False

    def __init__(self, setting: str, path: Path, max_size: int, models: object) -> None:
        """Raises ConfigError, which names `setting`, if the path cannot be used."""
        self.path, self._max_size = path, max_size
        if isinstance(models, Path) and path.resolve().is_relative_to(models.resolve()):
            raise ConfigError(
                f"{setting}: {path} is among the models, where each write could count as a "
                "change to one; put it elsewhere"
            )
        try:
            self._prepare()
        except OSError as error:
            raise ConfigError(f"{setting}: cannot write {path}: {error.strerror}") from None

    @abstractmethod
    def _prepare(self) -> None: ...

    @abstractmethod
    def append(self, lines: bytes) -> None:
        """Write all of them or none. May raise OSError."""


class RequestFile(Destination):
    """One file, which is closed for good once it is full or a write has failed."""

    def _prepare(self) -> None:
        with _locked(self.path) as file:
            if not stat.S_ISREG(os.fstat(file).st_mode):
                raise OSError(errno.EINVAL, "it is not a regular file")
            os.fchmod(file, _PRIVATE_FILE)
            if os.fstat(file).st_size >= self._max_size:
                self._close("it has reached record_max_size")

    def append(self, lines: bytes) -> None:
        if self.is_closed:
            return
        try:
            with _locked(self.path) as file:
                size = os.fstat(file).st_size
                if size and os.pread(file, 1, size - 1) != b"\n":  # A line written by hand.
                    lines = b"\n" + lines
                if size + len(lines) <= self._max_size:
                    _write_whole(file, lines, size)
                    size += len(lines)
            # One large request that does not fit is no reason to stop while much room is left.
            if self._max_size - size < min(len(lines), self._max_size / 10):
                self._close("it has reached record_max_size")
        except OSError as error:
            self._close(error.strerror or str(error))

    def _close(self, reason: str) -> None:
        self.is_closed = True
        log.warning("no more requests are recorded in %s: %s", self.path, reason)


class LogFolder(Destination):
    """Numbered files, of which every process adds to the newest.

    Nothing is remembered between writes, so the files may be moved or deleted at any time.
    """

    def _prepare(self) -> None:
        self._file_size = self._max_size // _FILES_IN_A_FULL_FOLDER
        self.chunk_size = min(self._file_size, _BLOCK)
        with _opened(self._lock_file()):
            if not os.access(self.path, os.R_OK | os.W_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))

    def _lock_file(self) -> Path:
        self.path.mkdir(_PRIVATE_FOLDER, parents=True, exist_ok=True)
        return self.path / ".lock"

    def append(self, lines: bytes) -> None:
        if len(lines) > self._max_size:
            raise OSError(errno.EFBIG, "a line is larger than record_max_size")
        with _locked(self._lock_file()):
            number, sizes = self._list_files()
            newest = next(reversed(sizes), None)
            if newest:
                with _opened(newest) as file:
                    sizes[newest] = _trim_unfinished_line(file)
            if not newest or (sizes[newest] and sizes[newest] + len(lines) > self._file_size):
                now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
                newest = self.path / f"predictions-{number + 1:06}-{now}.jsonl"
            excess = sum(sizes.values()) + len(lines) - self._max_size
            for oldest, size in sizes.items():
                if excess <= 0:
                    break
                oldest.unlink(missing_ok=True)
                excess -= size
            with _opened(newest) as file:
                _write_whole(file, lines, os.fstat(file).st_size)

    def _list_files(self) -> tuple[int, dict[Path, int]]:
        """The highest number, and the size of each of our own files, from the oldest."""
        with os.scandir(self.path) as entries:
            found = sorted(
                (int(match[1]), Path(entry.path), entry.stat().st_size)
                for entry in entries
                if (match := _LOG_FILE.fullmatch(entry.name))
                and entry.is_file(follow_symlinks=False)
            )
        return found[-1][0] if found else 0, {path: size for _, path, size in found}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    file = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, _PRIVATE_FILE)
    try:
        yield file
    finally:
        os.close(file)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[int]:
    with _opened(path) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield file
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # A model's fork may hold the file open.


def _write_whole(file: int, lines: bytes, size: int) -> None:
    try:
        unwritten = memoryview(lines)
        while unwritten:
            unwritten = unwritten[os.write(file, unwritten) :]
    except OSError:
        os.ftruncate(file, size)  # Half a line would spoil the file.
        raise


def _trim_unfinished_line(file: int) -> int:
    """Remove what a process left that was killed while it wrote. Returns the file's size."""
    size = end = os.fstat(file).st_size
    while end and os.pread(file, 1, end - 1) != b"\n":
        start = max(0, end - _BLOCK)
        end = start + os.pread(file, end - start, start).rfind(b"\n") + 1
    if end < size:
        os.ftruncate(file, end)
    return end
