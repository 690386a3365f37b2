"""The models that a source lists, and what was last read of each.

Reading a model costs about twenty times as much as seeing that its files have not changed. So a
poll reads only what has changed, and in a large repository it looks at the models in turns.
All of this blocks on the disk. The thread that is scanning owns the state.
"""

import os
from collections import deque
from collections.abc import Callable, Collection, Mapping, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from tensorgate.repository.wanted import Wanted

_CHECKS_PER_POLL = 128
_READS_PER_POLL = 4
_MOST_STAMPED_FILES = 64


@dataclass(frozen=True, slots=True)
class ListedModel:
    """A model that a source has found and not yet read."""

    read: Callable[[], Wanted] = field(compare=False)
    folder: Path | None = None
    """Where its files are. Without it, only reading tells whether the model has changed."""

    options: object = None
    """Whatever else decides what `read` returns."""

    aliases: frozenset[str] = frozenset()


class Source(Protocol):
    """Where the wanted models come from."""

    def list_models(self, is_poll: bool) -> Mapping[str, ListedModel]:
        """Runs on a thread. Raises OSError, ConfigError or a Fault if no model can be read.

        A poll may return the last result again, if a quick look shows no change.
        """

    def warnings(self) -> list[str]:
        """What the last listing passed over. It runs on the event loop, so it must not block."""


@dataclass(frozen=True, slots=True)
class _Reading:
    listed: ListedModel
    stamp: int | None
    wanted: Wanted


class Catalog:
    """Lists a source's models, and reads them."""

    def __init__(self, source: Source) -> None:
        self.models: Mapping[str, ListedModel] = {}
        """The last listing. It is replaced, never changed, so any thread may look at it."""

        self._source = source
        self._polled: object = None
        self._readings: dict[str, _Reading] = {}
        self._changing: set[str] = set()  # Their files may still be arriving.
        self._to_check, self._to_read = deque[str](), deque[str]()

    def list_models(self, is_poll: bool = False) -> None:
        self.models = self._source.list_models(is_poll)

    def read(self, names: Collection[str]) -> dict[str, Wanted]:
        """Those of the last listing, as their files are now, and the steps of any ensemble."""
        # A name is only ever a key into the listing, never part of a path.
        found, needed = dict[str, Wanted](), list(names)
        for name in needed:  # It grows; each name is read once, so a cycle ends.
            if name in self.models and name not in found:
                found[name] = self._read(name)
                needed += found[name].steps
        return found

    def poll(self, names: Collection[str] | None) -> dict[str, Wanted]:
        """List again, and return these models or all. One whose turn has not come is as it was."""
        self.list_models(is_poll=True)
        followed = self.models.keys() if names is None else self.models.keys() & names
        if len(self._readings) > len(followed) or self.models is not self._polled:
            self._polled = self.models
            self._readings = {
                name: reading
                for name, reading in self._readings.items()
                if name in followed and reading.listed == self.models[name]
            }
        # A stamp misses files outside the model's folder, so a few are read whatever it says.
        due = _take_turn(self._to_read, followed, _READS_PER_POLL)
        due |= followed - self._readings.keys()
        checked = _take_turn(self._to_check, followed, _CHECKS_PER_POLL) | self._changing
        for name in (followed & checked) - due:
            stamp = self._readings[name].stamp
            if stamp is None or stamp != _stamp(self.models[name].folder):
                due.add(name)
        self._changing = set()
        for name in due:
            self._read(name)
        return {name: self._readings[name].wanted for name in followed}

    def _read(self, name: str) -> Wanted:
        listed, last = self.models[name], self._readings.get(name)
        # The stamp comes first, so that a change during the reading shows in the next one.
        self._readings[name] = reading = _Reading(listed, _stamp(listed.folder), listed.read())
        if last is None or last.wanted != reading.wanted:
            self._changing.add(name)
        return reading.wanted


def _take_turn(waiting: deque[str], names: Set[str], count: int) -> set[str]:
    """The next `count` names. `waiting` holds those that have had no turn in this round."""
    if len(names) <= count:
        return set(names)
    if len(waiting) < count:
        waiting.extend(names)
    return {name for _ in range(count) if (name := waiting.popleft()) in names}


def _stamp(folder: Path | None) -> int | None:
    """A number that changes with any file below the folder. None if that is not quick to tell."""
    if folder is None:
        return None
    facts: list[object] = []
    folders = [os.fspath(folder)]
    try:
        for path in folders:  # Each is listed, as a mounted bucket's folders have no true times.
            with os.scandir(path) as listing:
                for entry in listing:
                    if entry.name.startswith(".") or entry.name == "__pycache__":
                        continue
                    if entry.is_dir():
                        folders.append(entry.path)
                        facts.append(entry.path)
                    else:
                        x = entry.stat()
                        times = x.st_mtime_ns, x.st_ctime_ns
                        facts.append((entry.path, x.st_ino, x.st_size, times))
                    if len(facts) > _MOST_STAMPED_FILES:
                        return None
    except OSError:
        return None
    return hash(frozenset(facts))
