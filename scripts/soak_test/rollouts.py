"""A scenario in which new versions, some of them broken, replace the old ones."""

import itertools
import random
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np

from scripts.soak_test.server import Server, SoakFailure, is_changing, wait_for
from scripts.soak_test.transports import Call

MODELS = ("thread", "inline", "process")
"""Each is named after its execution."""

_WEIGHTS = 1 << 18  # 2 MiB, so that versions which are not freed soon show.
_BROKEN_EVERY = 5


def write_version(folder: Path, version: int) -> None:
    folder.mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("model.py"), folder)
    np.save(folder / "weights.npy", np.full(_WEIGHTS, version))


def write_config(folder: Path, notes: Path, more: str = "") -> None:
    """Write the `model.toml` of one of `MODELS`, in one step."""
    staged = folder / ".staged.toml"
    staged.write_text(
        f'{more}execution = "{folder.name}"\nmax_batch_size = 8\n'
        f"instances = {2 if folder.name == 'thread' else 1}\n"
        f"[[warmup]]\nzeros = {{ x = [1, 2] }}\n[parameters]\nnotes = '{notes}'\n"
    )
    staged.rename(folder / "model.toml")


def _break_syntax(folder: Path) -> None:
    (folder / "model.py").write_text("def (")


def _copy_half(folder: Path) -> None:
    with (folder / "weights.npy").open("r+b") as weights:
        weights.truncate(_WEIGHTS)


def _spoil_warm_up(folder: Path) -> None:
    np.save(folder / "weights.npy", np.full(_WEIGHTS, -1))


def _lose_model_file(folder: Path) -> None:
    (folder / "model.py").unlink()


class Rollouts:
    """Swaps the versions of `MODELS`, by turns."""

    has_kills = True

    def __init__(self, folder: Path, notes: Path) -> None:
        self.folder = folder
        self.flags: list[str] = []
        self._swaps = 0
        self._were_broken: list[bool] = []
        self._sound: dict[str, set[int]] = {name: set() for name in MODELS}
        self._oldest_allowed = dict.fromkeys(MODELS, 0)
        self._numbers = itertools.count(1)
        self._damages = itertools.cycle(
            [_break_syntax, _copy_half, _spoil_warm_up, _lose_model_file]
        )
        for name in MODELS:
            (folder / name).mkdir(parents=True)
            write_config(folder / name, notes)
            self._publish(name, None)

    def _publish(self, name: str, damage: Callable[[Path], None] | None) -> int:
        version = next(self._numbers)
        staged = self.folder / name / ".staged"
        write_version(staged, version)
        if damage:
            damage(staged)
        else:
            self._sound[name].add(version)
        staged.rename(staged.with_name(str(version)))
        return version

    def change(self, server: Server) -> None:
        """Publish the next version, and wait until it has taken over or failed."""
        self._swaps += 1
        name = MODELS[self._swaps % len(MODELS)]
        is_broken = self._swaps % _BROKEN_EVERY == 0
        self._were_broken.append(is_broken)
        version = self._publish(name, next(self._damages) if is_broken else None)

        def outcome() -> dict[str, str] | None:
            rows = [row for row in server.index() if row["name"] == name]
            if any(map(is_changing, rows)):
                return None
            return next((row for row in rows if row["version"] == str(version)), None)

        row = wait_for(outcome, f"version {version} of {name} to load or fail")
        if (row["state"], "reason" in row) != ("UNAVAILABLE" if is_broken else "READY", is_broken):
            raise SoakFailure(f"a {'broken' if is_broken else 'sound'} version ended as {row}")
        if not is_broken:
            self._oldest_allowed[name] = version
            for old in (self.folder / name).iterdir():
                if old.name.isdigit() and int(old.name) < version:
                    shutil.rmtree(old.rename(old.with_name(".old")))

    def settle(self, server: Server) -> None:
        """Each model has one version loaded after any swap."""

    def summary(self, server: Server) -> str:
        swaps, self._were_broken = self._were_broken, []
        return f"{len(swaps)} swaps ({sum(swaps)} broken)"

    def pick_model(self, chance: random.Random) -> str:
        return chance.choice(MODELS)

    def last_change(self, model: str) -> int:
        return self._oldest_allowed[model]

    def may_answer(self, call: Call, version: int, since: int) -> bool:
        return version >= since and version in self._sound[call.model]
