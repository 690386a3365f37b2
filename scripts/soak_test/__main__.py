"""Changes a server's models under traffic, and checks every reply.

The scenario `swaps` swaps versions and kills model processes. `splits` edits traffic splits and
shadows while models are evicted. The soak fails if a reply is wrong or lost, if a request fails
that was not running in a killed process, or if memory, open files or threads end more than 10% from
where they stood after warm-up.
"""

import argparse
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scripts.soak_test.callers import Callers
from scripts.soak_test.model import AWAIT_KILL, CRASH
from scripts.soak_test.rollouts import Rollouts
from scripts.soak_test.scenario import Scenario
from scripts.soak_test.server import Server, SoakFailure, Usage, wait_for
from scripts.soak_test.splits import Splits

_SCENARIOS: dict[str, Callable[[Path, Path], Scenario]] = {"swaps": Rollouts, "splits": Splits}
_WARM_UP_CHANGES = 15
_KILL_EVERY = 7  # changes
_TOLERANCE = 0.10
_SECONDS_PER_CHANGE_AT_MOST = 5


class Soak:
    def __init__(self, scenario: str, folder: Path, options: argparse.Namespace) -> None:
        self._options = options
        self._notes = folder / "notes"
        self._notes.mkdir()
        self._scenario = _SCENARIOS[scenario](folder / "models", self._notes)
        flags = [f"--workers={options.workers}", *self._scenario.flags]
        self.server = Server(self._scenario.folder, folder / "server.log", flags)
        self._callers = Callers(self.server, self._scenario, options.callers)
        self._changes = self._kills = 0

    def run(self) -> list[str]:
        """Return the problems found."""
        self.server.wait_until_ready()
        before = self._phase(_WARM_UP_CHANGES, self._options.seconds / 20)
        print(f"after warm-up: {_describe(before)}", flush=True)
        self._scenario.summary(self.server)
        began, kills = time.monotonic(), self._kills
        self._callers.counts.clear()
        self._callers.transports.clear()
        after = self._phase(self._options.swaps, self._options.seconds)
        counts = self._callers.counts
        print(
            f"at the end:    {_describe(after)}\n"
            f"{self._scenario.summary(self.server)} and "
            f"{self._kills - kills} kills in {time.monotonic() - began:.0f} s\n"
            f"{counts.total()} requests: {_listed(counts)}\n"
            f"by transport: {_listed(self._callers.transports)}"
        )
        return _drift(before, after)

    def _phase(self, changes: int, seconds: float) -> Usage:
        began = time.monotonic()
        with self._callers.calling():
            for done in range(1, changes + 1):
                self._scenario.change(self.server)
                self._changes += 1
                if self._scenario.has_kills and self._changes % _KILL_EVERY == 0:
                    self._kill_a_model_process()
                self._check_replies()
                elapsed = time.monotonic() - began
                if elapsed > seconds + 60 + _SECONDS_PER_CHANGE_AT_MOST * changes:
                    raise SoakFailure(f"{done} changes took {elapsed:.0f} s")
                time.sleep(max(0.0, seconds * done / changes - elapsed))
        self._check_replies()
        self._scenario.settle(self.server)
        wait_for(lambda: not self.server.metric("tensorgate_held_bytes"), "requests to end")
        time.sleep(0.5)  # For the server to close its side of the connections.
        return self.server.usage()

    def _kill_a_model_process(self) -> None:
        """By turns a segfault and a SIGKILL, each in the middle of a call."""
        self._kills += 1
        order = CRASH if self._kills % 2 else AWAIT_KILL
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self._callers.order, order)
            if order == AWAIT_KILL:
                note = wait_for(lambda: next(self._notes.glob("*.waiting"), None), "a call to kill")
                pid = int(note.rename(note.with_suffix(".killed")).stem.partition("-")[0])
                if pid not in self.server.pids():
                    raise SoakFailure(f"process {pid} ended before it could be killed")
                os.kill(pid, signal.SIGKILL)
        wait_for(
            lambda: self.server.metric("tensorgate_restarts_total") == self._kills,
            "exactly one restart for each kill",
        )

    def _check_replies(self) -> None:
        died = self._callers.died.copy()  # First, since a note is written before its deaths.
        running = {
            token
            for pattern in ("*.crashed", "*.killed")
            for note in self._notes.glob(pattern)
            for token in json.loads(note.read_text())
        }
        problems = self._callers.problems + [
            f"failed: request {token} was not running in a killed process"
            for token in died - running
        ]
        if problems:
            raise SoakFailure("\n".join([f"{len(problems)} bad replies", *problems[:10]]))


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())


def _describe(usage: Usage) -> str:
    return f"{usage.memory_mib:.1f} MiB, {usage.open_files} open files, {usage.threads} threads"


def _drift(before: Usage, after: Usage) -> list[str]:
    figures = {
        "memory": after.memory_mib / before.memory_mib - 1,
        "open files": after.open_files / before.open_files - 1,
        "threads": after.threads / before.threads - 1,
    }
    return [f"{name} changed by {x:+.0%}" for name, x in figures.items() if abs(x) > _TOLERANCE]


def _positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a number above 0, got {text!r}")
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser("scripts/soak", description=__doc__)
    add = parser.add_argument
    add("--seconds", type=_positive, default=0, help="spread the changes over this time")
    add("--swaps", type=_positive, default=100, help="swaps, and edits (default: 100)")
    add("--only", choices=_SCENARIOS, help="run one scenario (default: each in turn)")
    add("--workers", type=_positive, default=1, help="the server's workers (default: 1)")
    add("--callers", type=_positive, default=8, help="clients at once (default: 8)")
    options = parser.parse_args()

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the server is stopped.
    names = [options.only] if options.only else _SCENARIOS
    return 0 if all(_passes(name, options) for name in names) else 1


def _passes(scenario: str, options: argparse.Namespace) -> bool:
    print(f"{scenario}:", flush=True)
    folder = Path(tempfile.mkdtemp(prefix="tensorgate-soak-"))
    soak = Soak(scenario, folder, options)
    try:
        problems = soak.run()
    except (SoakFailure, OSError, KeyboardInterrupt) as failure:
        problems = [str(failure) or "interrupted"]
    finally:
        status = soak.server.stop()
    if status:
        problems.append(f"the server ended with status {status}")
    if problems:
        print("FAILED:", *problems, f"The server's log is in {folder}", sep="\n")
        return False
    shutil.rmtree(folder)
    print("passed: none wrong, none lost, and none failed outside a killed process")
    return True


if __name__ == "__main__":
    sys.exit(main())
