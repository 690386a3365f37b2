"""The soak's model. Each row of `x` is a request's token and an order; each version adds its own.

The soak copies this file into every version's folder, beside the weights.
"""

import json
import os
import resource
import signal
import time
from pathlib import Path
from typing import Any

import numpy as np

from tensorgate import InvalidInput, Model, TensorSpec

ANSWER, REFUSE, RAISE, CRASH, AWAIT_KILL = range(5)


class Stamper(Model):
    inputs = [TensorSpec("x", "INT64", [-1, 2])]
    outputs = [TensorSpec("y", "INT64", [-1]), TensorSpec("version", "INT64", [-1])]

    def load(self) -> None:
        self.weights = np.load(self.path / "weights.npy")

    def predict(self, inputs: dict[str, Any]) -> dict[str, Any]:
        tokens, orders = inputs["x"].T
        # First, so that the note names the whole call and not a half that is being run again.
        if CRASH in orders or AWAIT_KILL in orders:
            self._die(tokens.tolist(), by_own_hand=CRASH in orders)
        if REFUSE in orders:
            raise InvalidInput("told to refuse")
        if RAISE in orders:
            raise RuntimeError("told to raise")
        version = int(self.weights[-1])
        if version < 0:
            raise RuntimeError("these weights are spoiled")
        return {"y": 3 * tokens + version, "version": np.full_like(tokens, version)}

    def _die(self, tokens: list[int], by_own_hand: bool) -> None:
        """Leave a note of the requests that die too, which are the only ones allowed to fail."""
        note = Path(self.parameters["notes"]) / f"{os.getpid()}-{tokens[0]}"
        note.write_text(json.dumps(tokens))
        note.rename(note.with_suffix(".crashed" if by_own_hand else ".waiting"))
        if by_own_hand:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.raise_signal(signal.SIGSEGV)
        time.sleep(3600)
