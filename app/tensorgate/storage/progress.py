"""One download's lines in the log, and the way to stop it."""

import logging
import threading
from collections.abc import Sequence
from time import monotonic

from pydantic import ByteSize

from tensorgate.storage.store import RemoteFile
from tensorgate.util.text import counted

log = logging.getLogger("tensorgate")

_REPORT_EVERY_S = 5


def in_units(size: int) -> str:
    return ByteSize(size).human_readable(separator=" ")


class Progress:
    """Logs a download's progress. The downloading thread owns it; any thread may call `stop`."""

    def __init__(self, subject: str, level: int = logging.INFO) -> None:
        self._subject, self._level = subject, level
        self._stopped = threading.Event()
        self._files = self._total = self._done = 0
        self._started = self._reported = monotonic()

    def expect(self, files: Sequence[RemoteFile]) -> int:
        self._files, self._total = len(files), sum(file.size for file in files)
        return self._total

    def skip(self, size: int) -> None:
        self._files -= 1
        self._total -= size

    def add(self, size: int) -> None:
        self.wait(0)
        if not self._done:  # No sooner, so that retries stay quiet while the store is down.
            self._log("downloading", f"{counted(self._files, 'file')}, {in_units(self._total)}")
        self._done += size
        if monotonic() - self._reported >= _REPORT_EVERY_S:
            self._log("downloading", f"{self._done / self._total:.0%} of {in_units(self._total)}")

    def finish(self) -> bool:
        """Whether anything was downloaded."""
        if self._done:
            self._log(
                "downloaded", f"{in_units(self._done)} in {monotonic() - self._started:.1f} s"
            )
        return bool(self._done)

    def wait(self, seconds: float) -> None:
        if self._stopped.wait(seconds):
            raise InterruptedError("the download was cancelled")

    def stop(self) -> None:
        self._stopped.set()

    def _log(self, verb: str, detail: str) -> None:
        self._reported = monotonic()
        log.log(self._level, "%s %s: %s", verb, self._subject, detail)
