"""A scenario in on-demand mode: splits and shadows are edited while models are evicted."""

import contextlib
import itertools
import random
from collections import deque
from pathlib import Path

from scripts.soak_test.rollouts import MODELS, write_config, write_version
from scripts.soak_test.server import Server, SoakFailure, is_changing, wait_for
from scripts.soak_test.transports import Call, Http

_LABELS = ("a", "b", "c")
_SPLITS: tuple[tuple[dict[str, int], str], ...] = (
    ({"a": 100}, "b"),
    ({"a": 60, "b": 40}, "c"),
    ({"a": 0, "b": 100}, ""),
    ({"b": 50, "c": 50}, "a"),
    ({"c": 100}, "b"),
    ({"a": 40, "c": 60}, ""),
)
"""Shares and a shadow, by turns. Each has other versions answer than the one before it."""

_RARE_MODELS = [f"rare-{number}" for number in range(20)]
_RARE_SHARE = 0.02
_MOST_LOADED = 6
_EVICT_EVERY = 5  # edits
_PROBES = 40  # Enough to meet every version that has a share.
_EVICTIONS = "tensorgate_on_demand_evictions_total"


class Splits:
    """Each of `MODELS` has three versions and a split. The rare models keep taking their room."""

    has_kills = False

    def __init__(self, folder: Path, notes: Path) -> None:
        self.folder, self._notes = folder, notes
        self.flags = ["--model-control-mode=on-demand", f"--max-loaded-models={_MOST_LOADED}"]
        self.flags += [f"--log-predictions={folder.with_name('log')}", "--record-max-size=1MB"]
        self._written = dict.fromkeys(MODELS, 0)  # How many edits each model has had.
        self._in_force = dict.fromkeys([*MODELS, *_RARE_MODELS], 0)
        self._version_by_key: dict[tuple[str, int, str], int] = {}
        self._busy = list(MODELS)
        self._turns = itertools.cycle(MODELS)
        self._edits = self._evictions = 0
        self._has_compared = False
        numbers = itertools.count(1)  # No two models share one, so a reply tells its model too.
        self._versions = {name: {x: next(numbers) for x in _LABELS} for name in MODELS}
        self._versions |= {name: {"a": next(numbers)} for name in _RARE_MODELS}
        for name, versions in self._versions.items():
            for version in versions.values():
                write_version(folder / name / str(version), version)
        for name in MODELS:
            self._write_split(name)

    def _write_split(self, name: str) -> None:
        shares, shadow = _SPLITS[self._written[name] % len(_SPLITS)]
        lines = f"labels = {_table(self._versions[name])}\ntraffic = {_table(shares)}\n"
        write_config(self.folder / name, self._notes, lines + (shadow and f'shadow = "{shadow}"\n'))

    def _answering(self, name: str, edit: int) -> set[int]:
        shares, _ = _SPLITS[edit % len(_SPLITS)]
        return {self._versions[name][label] for label, share in shares.items() if share}

    def change(self, server: Server) -> None:
        self._edits += 1
        name = next(self._turns)
        if self._edits % _EVICT_EVERY == 0:
            self._let_be_evicted(server, name)
        self._edit(server, name)
        # An eviction clears a model's counts, so they are looked at often.
        self._has_compared |= server.metric("tensorgate_shadow_model_seconds_count") > 0

    def _let_be_evicted(self, server: Server, name: str) -> None:
        """The callers leave it alone until it has gone, and then all come back."""

        def is_gone() -> bool:
            return all(x.get("state") != "READY" for x in server.index() if x["name"] == name)

        self._busy = [x for x in MODELS if x != name]
        wait_for(is_gone, f"{name} to be evicted")
        self._busy = list(MODELS)

    def _edit(self, server: Server, name: str) -> None:
        self._written[name] += 1
        self._write_split(name)
        expected = self._answering(name, self._written[name])
        answers: deque[int] = deque(maxlen=_PROBES)

        def is_in_force() -> bool:
            answers.extend(_probe(server, name) for _ in range(_PROBES // 4))
            return len(answers) == _PROBES and set(answers) == expected

        wait_for(is_in_force, f"versions {expected} of {name} to take the traffic")
        self._in_force[name] = self._written[name]

    def settle(self, server: Server) -> None:
        for name in MODELS:
            while self._written[name] % len(_SPLITS):
                self._edit(server, name)
        for name in [*MODELS, *_RARE_MODELS][:_MOST_LOADED] * 2:
            _probe(server, name)
        wait_for(lambda: not any(map(is_changing, server.index())), "loads and unloads to end")

    def summary(self, server: Server) -> str:
        evictions = int(server.metric(_EVICTIONS)) - self._evictions
        if not (evictions and self._has_compared):
            raise SoakFailure("no model was evicted, or no shadow's answer was compared")
        edits, self._edits, self._has_compared = self._edits, 0, False
        self._evictions += evictions
        return f"{edits} edits of a split, {evictions} evictions"

    def pick_model(self, chance: random.Random) -> str:
        return chance.choice(_RARE_MODELS if chance.random() < _RARE_SHARE else self._busy)

    def last_change(self, model: str) -> int:
        return self._in_force[model]

    def may_answer(self, call: Call, version: int, since: int) -> bool:
        """Only a version with a share, and under one split always the same one for a key."""
        latest = self._written.get(call.model, 0)
        if call.key and since == latest:
            situation = call.model, since % len(_SPLITS), call.key
            if self._version_by_key.setdefault(situation, version) != version:
                return False
        return any(version in self._answering(call.model, x) for x in range(since, latest + 1))


def _table(values: dict[str, int]) -> str:
    return "{ " + ", ".join(f"{key} = {value}" for key, value in values.items()) + " }"


def _probe(server: Server, name: str) -> int:
    """The version that answers. Each probe has a new connection, so all workers get some."""
    with contextlib.closing(Http(server)) as connection:
        reply = connection.exchange(Call("good", name, True, 0))
    if not reply or reply.status != 200:
        raise SoakFailure(f"a request to {name} failed: {reply}")
    return reply.outputs["version"][0]
