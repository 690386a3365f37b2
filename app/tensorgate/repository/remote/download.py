"""One load's files in a store, which the reconciler fetches before it and releases after it."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tensorgate.errors import LoadFailure
from tensorgate.storage.cache import Cache
from tensorgate.storage.progress import Progress
from tensorgate.storage.store import RemoteFile, Store
from tensorgate.util.aio import in_background


@dataclass(frozen=True, slots=True)
class StoreDownload:
    """The `Download` of one version. It fills a snapshot in the cache."""

    cache: Cache
    store: Store
    files: Sequence[RemoteFile]
    folders: Sequence[str]
    """Folders to make even if they stay empty, as an ensemble's version does."""

    snapshot: Path
    origin: str
    """The URL that the snapshot stands for."""

    subject: str
    refusal: LoadFailure | None

    async def fetch(self) -> None:
        self.cache.hold(self.snapshot)
        if self.refusal:
            raise LoadFailure(str(self.refusal), code=self.refusal.code)
        progress = Progress(self.subject)
        try:
            await in_background(lambda: self._fill(progress))
        except OSError as error:
            raise OSError(f"cannot download {self.subject}: {error}") from None
        finally:
            progress.stop()

    def _fill(self, progress: Progress) -> None:
        self.cache.fill(self.snapshot, self.store, self.files, progress, self.folders)
        if progress.finish():  # After a restart, other models may still need cached files.
            self.cache.trim()

    async def release(self) -> None:
        with contextlib.suppress(OSError):  # What is left goes with this server's folder.
            await in_background(self._release)

    def _release(self) -> None:
        if self.cache.release(self.snapshot):
            self.cache.trim()

    def shown(self, failure: LoadFailure) -> LoadFailure:
        text = str(failure).replace(str(self.snapshot), self.origin)
        return failure.reworded(text)
