"""The one model that `score` runs, through the API behind `tensorgate.load`."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tensorgate.contract import Address, Tensors
from tensorgate.errors import ConfigError, Fault, InvalidInput
from tensorgate.protocols.tables.columns import Block
from tensorgate.protocols.tables.writers import check_rows
from tensorgate.server.in_process import LoadedModels
from tensorgate.util.text import listing

_USUAL_ROWS = 256  # In one call to a model whose cost for a row is unknown.


class Scorer(LoadedModels):
    """A loaded model that answers blocks of rows."""

    def __init__(self, path: Path, outputs: Sequence[str]) -> None:
        super().__init__(path)
        try:
            self._run(self._choose(path))
            self._outputs = [self.signature.output(name).name for name in dict.fromkeys(outputs)]
        except BaseException:
            self.close()
            raise

    async def _choose(self, path: Path) -> None:
        names = self._server.api.models.served_names()
        if len(names) > 1:
            raise ConfigError(
                f"{path} holds the models {listing(names)}; give one's own file or folder"
            )
        self._name = names[0]
        self.description = await self._calls.describe("", Address(self._name), math.inf)
        # One file gets one version's answers, also where the traffic is split.
        self._version = self._server.api.models.describe(Address(self._name)).version
        self.signature = signature = self.description.signature()
        fixed = [x.shape[0] for x in signature.inputs.values() if x.shape and x.shape[0] > 0]
        self._most_rows = min(fixed, default=self.description.batching.max_rows or _USUAL_ROWS)

    def score(self, inputs: Tensors, block: Block) -> Tensors:
        rows = len(block.numbers)
        step = rows if self.signature.table else self._most_rows
        parts = [
            self._score(inputs, block, range(rows)[start : start + step])
            for start in range(0, rows, step)
        ]
        if len({tuple((x, y.shape[1:]) for x, y in part.items()) for part in parts}) > 1:
            raise InvalidInput("the model's outputs differ in shape from row to row")
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _call(self, inputs: Tensors, rows: range) -> Tensors:
        some = {name: array[rows.start : rows.stop] for name, array in inputs.items()}
        return self.infer(self._name, some, version=self._version, outputs=self._outputs)

    def _score(self, inputs: Tensors, block: Block, rows: range) -> Tensors:
        try:
            outputs = self._call(inputs, rows)
        except Fault as fault:
            raise self._with_its_row(fault, inputs, block, rows) from None
        check_rows(outputs, len(rows))
        return outputs

    def _with_its_row(self, fault: Fault, inputs: Tensors, block: Block, rows: range) -> Fault:
        """Halve the rows until one is left, or until neither half fails."""
        while len(rows) > 1:
            for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
                try:
                    self._call(inputs, half)
                except Fault as smaller:
                    fault, rows = smaller, half
                    break
            else:
                return fault.reworded(f"{block.where(rows[0])} to {block.where(rows[-1])}: {fault}")
        return fault.reworded(f"{block.where(rows[0])}: {fault}")
