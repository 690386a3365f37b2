"""Tests that a row's answer does not depend on the rows that share its call."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from tensorgate.cli.check.answers import differences
from tensorgate.cli.check.blame import is_the_models
from tensorgate.cli.check.host import Host
from tensorgate.cli.check.report import Finding, Level
from tensorgate.contract import Batching, Request, Signature, Tensors
from tensorgate.engine.batching import merge_key, row_count
from tensorgate.engine.version import Version
from tensorgate.errors import Fault
from tensorgate.tensors.comparison.tolerance import Tolerance
from tensorgate.util.text import listing, quote

_MOST_ROWS = 4
_REPEATS = 5


class _Unsplittable(Exception):
    """A merged call fails, or its outputs cannot be split into one answer for each row."""


@dataclass(slots=True)
class BatchTest:
    """Sends rows alone and in a batch, and compares the answers."""

    host: Host
    version: Version
    request: Request
    """One that the model has answered."""

    tolerance: Tolerance

    async def run(self, signature: Signature, candidates: Iterable[Tensors]) -> Finding | None:
        finding = await self._run(signature, candidates)
        if finding and finding.level == "warning" and self._batching().is_automatic:
            return replace(finding, level="note")  # The model passed its own test as it loaded.
        return finding

    async def _run(self, signature: Signature, candidates: Iterable[Tensors]) -> Finding | None:
        description = self.version.description
        batching = self._batching()
        is_on = batching.max_rows > 1 and batching.mode != "none"
        if description.streams or description.sequences or batching.max_rows == 1:
            return None
        as_if_on = batching if is_on else Batching(mode="merged")
        if not row_count(self.request) or merge_key(self.request, signature, as_if_on) is None:
            message = (
                "batching is on, but these requests cannot share a call: each input and output "
                "needs a first dimension of -1"
            )
            return _finding("warning", message) if is_on else None
        try:
            return await self._judge(candidates, is_on)
        except Fault as fault:
            level: Level = "fault" if is_the_models(fault) else "warning"
            return _finding(level, f"in the batching test: {fault}", fault.trace)
        except _Unsplittable as error:
            if batching.mode == "listed":
                return _finding("fault", f"requests that pass alone fail in a batch: {error}")
            if is_on:
                message = f"batching only costs time, as each batch is run again in parts: {error}"
                return _finding("warning", message)
            return _finding("note", f"batching would not work: {error}")

    def _batching(self) -> Batching:
        description = self.version.description
        rows = description.signatures[self.request.signature].listed_rows
        return Batching(rows, mode="listed") if rows else description.batching

    async def _judge(self, candidates: Iterable[Tensors], is_on: bool) -> Finding:
        rows, alone = await self._answered(candidates)
        if not rows:
            return _finding("warning" if is_on else "note", "batching is untested: no row passed")
        answers_differ = any(self._differences(alone[0], answer) for answer in alone[1:])
        if len(rows) == 1:
            rows, alone = rows * 2, alone * 2
        found: dict[str, str] = {}
        for order in (1, -1):  # Both, or a model that sorts its rows could pass.
            for one, other in zip(alone[::order], await self._together(rows[::order]), strict=True):
                found = self._differences(one, other) | found
        varying = await self._varying_outputs(rows, alone) if found else set()
        if mixed := [text for name, text in found.items() if name not in varying]:
            if is_on:
                message = "an answer depends on the other requests in its batch; turn batching off"
                return _finding("fault", f"{message}, or keep the rows apart: {mixed[0]}")
            return _finding("note", f"rows affect each other, so keep batching off: {mixed[0]}")
        if varying:
            message = (
                f"batching cannot be judged, as output {listing(sorted(varying))} changes from "
                "one call to the next"
            )
            return _finding("warning" if is_on else "note", message)
        if not answers_differ:
            message = (
                "batched answers equal unbatched ones, which proves little, as no two rows got "
                "different answers; add a [[warmup]] request with rows that do"
            )
            return _finding("warning" if is_on else "note", message)
        message = f"batched answers equal unbatched ones, on {len(rows)} different rows"
        return _finding("ok", message if is_on else f"{message} (batching is off)")

    async def _answered(self, candidates: Iterable[Tensors]) -> tuple[list[Tensors], list[Tensors]]:
        """Different rows that the model takes, and what it says to each alone."""
        wanted = min(self._batching().max_rows or _MOST_ROWS, _MOST_ROWS)
        seen: list[Tensors] = []
        distinct: list[tuple[Tensors, Tensors]] = []
        others: list[tuple[Tensors, Tensors]] = []
        for row in candidates:
            if any(all(np.array_equal(row[name], x[name]) for name in row) for x in seen):
                continue
            seen.append(row)
            answer = await self.host.call(self.version, replace(self.request, inputs=row))
            if isinstance(answer, Fault):
                if is_the_models(answer):
                    raise answer
                continue
            is_new = all(self._differences(known, answer) for _, known in distinct)
            (distinct if is_new else others).append((row, answer))
            if len(distinct) == wanted:
                break
        chosen = (distinct + others)[:wanted]
        return [row for row, _ in chosen], [answer for _, answer in chosen]

    async def _together(self, rows: list[Tensors]) -> list[Tensors]:
        """A merged call is made here, since the server would hide its failure by halving it."""
        if self._batching().mode == "listed":
            requests = [replace(self.request, inputs=row) for row in rows]
            outcomes = await self.host.call_together(self.version, requests)
            return list(map(_outputs, outcomes))
        merged = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
        whole = _outputs(await self.host.call(self.version, replace(self.request, inputs=merged)))
        for name, array in whole.items():
            if array.shape[:1] != (len(rows),):
                raise _Unsplittable(
                    f"for {len(rows)} rows, output {quote(name)} has shape {list(array.shape)}"
                )
        return [{name: x[i : i + 1] for name, x in whole.items()} for i in range(len(rows))]

    async def _varying_outputs(self, rows: list[Tensors], alone: list[Tensors]) -> set[str]:
        """The outputs that are random or keep state, so that batching is not the cause."""
        names: set[str] = set()
        for row, first in list(zip(rows, alone, strict=True)) * _REPEATS:
            again = await self.host.call(self.version, replace(self.request, inputs=row))
            if isinstance(again, Fault):
                raise again
            names.update(self._differences(first, again))
        return names

    def _differences(self, alone: Tensors, batched: Tensors) -> dict[str, str]:
        return differences(alone, batched, self.tolerance, ("alone", "in a batch"))


def _outputs(outcome: Tensors | Fault) -> Tensors:
    if isinstance(outcome, Fault):
        raise outcome if is_the_models(outcome) else _Unsplittable(outcome)
    return outcome


def _finding(level: Level, message: str, trace: str = "") -> Finding:
    return Finding(level, "batching", message, trace)
