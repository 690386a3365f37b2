"""Downloaded files, shared by all the servers that use one folder.

    files/<digest>             a whole download, named by its content's identity
    listings/<digest>          what a store last listed, for a start while it is down
    servers/<id>/<snapshot>/   one server's folder of hard links to those files

A server runs only what is in its own snapshots. So anyone may delete from files/ at any time, and
a file there with no other link is in nobody's use. A server locks its folder while it lives; one
that is not locked is removed by the next server that sweeps. The methods may run on any thread.
"""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import re
import shutil
import threading
import uuid
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple
from pathlib import Path

from tensorgate.errors import ConfigError
from tensorgate.storage.progress import Progress, in_units
from tensorgate.storage.store import RemoteFile, Store

_OURS = re.compile(r"[0-9a-f]{32}")
_UNTOUCHED = 10**9  # Each download's mtime. Another one shows that something wrote to the file.
_LOCK_POLL_S = 0.1


def digest(*facts: object) -> str:
    return hashlib.blake2b(repr(facts).encode(), digest_size=16).hexdigest()


class Cache:
    """One server's use of the cache folder."""

    def __init__(self, root: Path, max_unused: int) -> None:
        self._max_unused = max_unused
        self._files, self._listings = root / "files", root / "listings"
        self._servers = root / "servers"
        self.folder = self._servers / uuid.uuid4().hex
        """Where this server's snapshots go."""

        self._holds = Counter[Path]()
        self._lock = threading.Lock()
        try:
            self._claim_folder()
            self._sweep()
        except OSError as error:
            raise ConfigError(
                f"cannot keep downloads in {root}: {error}; see --cache-dir"
            ) from None

    def hold(self, snapshot: Path) -> None:
        """Keep a snapshot, which need not be filled yet, until the matching `release`."""
        with self._lock:
            self._holds[snapshot] += 1

    def release(self, snapshot: Path) -> bool:
        """Whether that removed it."""
        trash = self._scratch()
        with self._lock:
            self._holds -= Counter([snapshot])
            if snapshot in self._holds or not snapshot.exists():
                return False
            snapshot.rename(trash)
        shutil.rmtree(trash, ignore_errors=True)
        return True

    def fill(
        self,
        snapshot: Path,
        store: Store,
        files: Sequence[RemoteFile],
        progress: Progress,
        blanks: Iterable[str] = (),
    ) -> None:
        """Make a held snapshot appear, whole or not at all. All keys must be plain.

        `blanks` become empty files or, if they end with a slash, folders.
        """
        if snapshot.exists():
            return
        self._claim_folder()
        draft = self._scratch()
        try:
            draft.mkdir()
            for key in (*blanks, *(file.key for file in files if not file.size)):
                (draft / key.rpartition("/")[0]).mkdir(parents=True, exist_ok=True)
                (draft / key).touch()
            missing = [x for x in files if x.size and not self._link(x, draft / x.key)]
            if missing:
                self._make_room(progress.expect(missing))
            for file in missing:
                self._download(store, file, draft / file.key, progress)
            with self._lock:
                if snapshot in self._holds and not snapshot.exists():
                    draft.rename(snapshot)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def trim(self, short_by: int = 0) -> None:
        """Delete unused files, the longest unused first: past the limit, and `short_by` bytes."""
        self._sweep()
        unused = []
        for file in _ours(self._files):
            with contextlib.suppress(FileNotFoundError):
                if (stat := file.stat()).st_nlink == 1:  # Losing its last link set its ctime.
                    unused.append((stat.st_ctime_ns, stat.st_size, file))
        total = sum(size for _, size, _ in unused)
        excess = max(total - self._max_unused, short_by if short_by <= total else 0)
        for _, size, file in sorted(unused):
            if excess > 0:
                file.unlink(missing_ok=True)
                excess -= size

    def remember(self, store: Store, files: Iterable[RemoteFile]) -> None:
        draft = self._scratch()
        draft.write_text(json.dumps([astuple(file) for file in files]), "utf-8")
        draft.replace(self._listings / digest(store.identity))

    def recall(self, store: Store) -> list[RemoteFile]:
        try:
            rows = json.loads((self._listings / digest(store.identity)).read_bytes())
            return [RemoteFile(*row) for row in rows]
        except (OSError, ValueError, TypeError):
            return []

    def _claim_folder(self) -> None:
        """At the start, and again if someone has emptied the cache."""
        for folder in (self._files, self._listings, self._servers):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        if not self.folder.exists():
            with _locked(self._servers, fcntl.LOCK_SH):  # Or it might be swept before it is locked.
                self.folder.mkdir(exist_ok=True)
                claim = os.open(self.folder, os.O_RDONLY)
                weakref.finalize(self, os.close, claim)
                fcntl.flock(claim, fcntl.LOCK_SH)

    def _scratch(self) -> Path:
        return self.folder / uuid.uuid4().hex

    def _path_of(self, file: RemoteFile) -> Path:
        return self._files / digest(file.identity, file.size)

    def _link(self, file: RemoteFile, target: Path) -> bool:
        """False if there is no sound copy to link to."""
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            target.hardlink_to(self._path_of(file))
        except FileNotFoundError:
            return False
        if ((stat := target.stat()).st_size, stat.st_mtime) == (file.size, _UNTOUCHED):
            return True
        target.unlink()
        self._path_of(file).unlink(missing_ok=True)
        return False

    def _download(self, store: Store, file: RemoteFile, target: Path, progress: Progress) -> None:
        try:
            with self._download_lock(file, progress):
                if self._link(file, target):  # Another server fetched it meanwhile.
                    progress.skip(file.size)
                    return
                _write(store, file, target, progress)
                with contextlib.suppress(FileExistsError):
                    self._path_of(file).hardlink_to(target)
        except OSError as error:
            raise OSError(f"{file.key}: {error.strerror or error}") from None

    @contextlib.contextmanager
    def _download_lock(self, file: RemoteFile, progress: Progress) -> Iterator[None]:
        """Only saves work: without it, two downloads of a file would both be whole."""
        lock_file = self._path_of(file).with_suffix(".lock")
        with lock_file.open("a") as lock:
            while not _try_lock(lock.fileno()):
                progress.wait(_LOCK_POLL_S)
            try:
                yield
            finally:
                lock_file.unlink(missing_ok=True)

    def _make_room(self, size: int) -> None:
        """So that a download which cannot fit does not fill the disk for everything else."""
        if (short_by := size - shutil.disk_usage(self._files).free) > 0:
            self.trim(short_by)
            if size > shutil.disk_usage(self._files).free:
                where = self._files.parent
                raise OSError(
                    f"{os.strerror(errno.ENOSPC)} for {in_units(size)} in {where}; see --cache-dir"
                )

    def _sweep(self) -> None:
        with _locked(self._servers, fcntl.LOCK_EX):
            for folder in _ours(self._servers):
                with (
                    contextlib.suppress(BlockingIOError, FileNotFoundError),
                    _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB),
                ):
                    shutil.rmtree(folder, ignore_errors=True)


def _write(store: Store, file: RemoteFile, target: Path, progress: Progress) -> None:
    with target.open("xb") as output, contextlib.closing(store.read(file)) as chunks:
        for chunk in chunks:
            if output.tell() + len(chunk) > file.size:
                raise OSError(f"more than its {file.size} bytes came")
            progress.add(output.write(chunk))
        if output.tell() < file.size:
            raise OSError(f"only {output.tell()} of its {file.size} bytes came")
        output.flush()
        os.fsync(output.fileno())
    target.chmod(0o444)
    os.utime(target, (_UNTOUCHED, _UNTOUCHED))


def _ours(folder: Path) -> list[Path]:
    """Nothing else is ever deleted, in case the cache was put among someone's files."""
    return [path for path in folder.iterdir() if _OURS.fullmatch(path.name)]


@contextlib.contextmanager
def _locked(folder: Path, mode: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
