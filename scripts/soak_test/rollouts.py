"""The soak's repository, and the swaps that it goes through."""

import itertools
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np

from scripts.soak_test.server import Server, SoakFailure, wait_for

MODELS = ("thread", "inline", "process")
"""Each is named after its execution."""

_WEIGHTS = 1 << 18  # 2 MiB, so that versions which are not freed soon show.
_BROKEN_EVERY = 5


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
    """One thread swaps; the callers only read `sound` and `oldest_allowed`."""

    def __init__(self, folder: Path, notes: Path) -> None:
        self.folder = folder
        self.swaps = self.broken = 0
        self.sound: dict[str, set[int]] = {name: set() for name in MODELS}
        self.oldest_allowed = dict.fromkeys(MODELS, 0)
        self._numbers = itertools.count(1)
        self._damages = itertools.cycle(
            [_break_syntax, _copy_half, _spoil_warm_up, _lose_model_file]
        )
        for name in MODELS:
            (folder / name).mkdir(parents=True)
            (folder / name / "model.toml").write_text(
                f'execution = "{name}"\nmax_batch_size = 8\n'
                f"instances = {2 if name == 'thread' else 1}\n"
                f"[[warmup]]\nzeros = {{ x = [1, 2] }}\n[parameters]\nnotes = '{notes}'\n"
            )
            self._publish(name, None)

    def _publish(self, name: str, damage: Callable[[Path], None] | None) -> int:
        version = next(self._numbers)
        staged = self.folder / name / ".staged"
        staged.mkdir()
        shutil.copy(Path(__file__).with_name("model.py"), staged)
        np.save(staged / "weights.npy", np.full(_WEIGHTS, version))
        if damage:
            damage(staged)
        else:
            self.sound[name].add(version)
        staged.rename(staged.with_name(str(version)))
        return version

    def swap(self, server: Server) -> None:
        """Publish the next version, and wait until it has taken over or failed."""
        self.swaps += 1
        name = MODELS[self.swaps % len(MODELS)]
        is_broken = self.swaps % _BROKEN_EVERY == 0
        self.broken += is_broken
        version = self._publish(name, next(self._damages) if is_broken else None)

        def outcome() -> dict[str, str] | None:
            rows = [row for row in server.index() if row["name"] == name]
            if any(row["state"] in ("LOADING", "UNLOADING") for row in rows):
                return None
            return next((row for row in rows if row["version"] == str(version)), None)

        row = wait_for(outcome, f"version {version} of {name} to load or fail")
        if (row["state"], "reason" in row) != ("UNAVAILABLE" if is_broken else "READY", is_broken):
            raise SoakFailure(f"a {'broken' if is_broken else 'sound'} version ended as {row}")
        if not is_broken:
            self.oldest_allowed[name] = version
            for old in (self.folder / name).iterdir():
                if old.name.isdigit() and int(old.name) < version:
                    shutil.rmtree(old.rename(old.with_name(".old")))
