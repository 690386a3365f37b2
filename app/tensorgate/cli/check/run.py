"""Runs the checks in a child process, and replaces the child when a model kills or blocks it."""

import contextlib
import math
import subprocess
from collections.abc import Callable
from time import monotonic

from tensorgate.cli.check.messages import Called, Finished, Scanned, Step, Task
from tensorgate.cli.check.report import Finding, Report, VersionReport
from tensorgate.config.settings import Settings
from tensorgate.contract import Address
from tensorgate.ipc.pipe import TensorPipe
from tensorgate.ipc.spawn import how_it_ended, kill, spawn
from tensorgate.tensors.comparison.tolerance import Tolerance
from tensorgate.util.text import listing

_CHILD_MODULE = "tensorgate.cli.check.child"
_GRACE_S = 2.0  # The child's own timeouts come first, even on a busy machine.
_UNLOAD_S = 6.0
_EXIT_S = 1.0


def check(
    settings: Settings, tolerance: Tolerance, on_each: Callable[[VersionReport], None]
) -> Report:
    run = _Run(Task(settings, tolerance), on_each)
    while run.run_child():
        pass
    return run.report


class _Run:
    """One run of the command: the report so far, and what the current child is doing."""

    def __init__(self, task: Task, on_each: Callable[[VersionReport], None]) -> None:
        self.report = Report()
        self._task = task
        self._on_each = on_each
        self._step: Step | None = None
        self._called: set[str] = set()

    def run_child(self) -> bool:
        """Whether another child is needed."""
        self._step, reported_before = None, len(self._task.reported)
        process, connection = spawn(_CHILD_MODULE)
        connection.setblocking(False)  # So that the pipe can keep a deadline.
        try:
            finished = self._follow(TensorPipe(connection))
            _wait(process, 0 if finished.is_unfit else _UNLOAD_S)
            return not finished.is_complete
        except KeyboardInterrupt:
            process.terminate()
            _wait(process, _EXIT_S)
            raise
        except TimeoutError:
            problem = f"did not answer within {self._timeout_s():g} s"
        except (EOFError, ConnectionError):
            _wait(process, _EXIT_S)
            kill(process)
            problem = how_it_ended(process.wait())
        finally:
            kill(process)
            process.wait()
            connection.close()
        if self._step:
            self._blame(self._step, f"the server's process {problem}")
            return True
        if len(self._task.reported) > reported_before:
            return True
        message = f"the server's process {problem} before a model could be tried"
        self.report.findings.append(Finding("fault", "load", message))
        return False

    def _follow(self, pipe: TensorPipe) -> Finished:
        """Take the child's messages until it has finished."""
        pipe.send(self._task)
        heard_at = math.inf  # The scan has no time limit, as under `serve`.
        pipe.deadline = lambda: heard_at + self._timeout_s() + _GRACE_S
        while True:
            match message := pipe.receive():
                case Scanned():
                    self.report.findings = message.findings
                case Step():
                    self._step, self._called = message, set()
                case Called():
                    self._called.add(message.name)
                case VersionReport():
                    self._step = None
                    self._add(message)
                case Finished():
                    return message
            heard_at = monotonic()

    def _timeout_s(self) -> float:
        return self._step.timeout_s if self._step else self._task.settings.load_timeout_s

    def _add(self, report: VersionReport) -> None:
        self._task.reported.add(Address(report.name, report.version))
        self.report.models.append(report)
        self._on_each(report)

    def _blame(self, step: Step, problem: str) -> None:
        message = f"{step.when}: {problem}"
        if self._called:
            message += f". It had called {listing(sorted(self._called))}, which may be the cause"
        if self._called or not step.has_own_process:
            message += (
                '. Under serve, this would stop every model; set execution = "process" in the '
                "faulty model's model.toml to contain it"
            )
        if step.report is None:
            self._task.fatal_loads[step.address] = message
            return
        signature = next(x for x in step.report.signatures if x.name == step.signature)
        signature.findings.append(Finding("fault", step.check, message))
        self._add(step.report)


def _wait(process: subprocess.Popen[bytes], timeout_s: float) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(timeout_s)
