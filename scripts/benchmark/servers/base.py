"""What the benchmark needs of a server, and the virtual environment that a peer lives in."""

import json
import shutil
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from scripts.benchmark.errors import InvalidRun
from scripts.benchmark.process import ServerProcess, free_ports
from scripts.benchmark.workloads import Workload

_MODEL_FILES = Path(__file__).parents[1] / "models"
_PRINT_VERSIONS = """
import importlib.metadata as metadata, json
print(json.dumps({x.name.lower().replace("_", "-"): x.version for x in metadata.distributions()}))
"""


class Server(ABC):
    name: str
    program: str
    """Names the virtual environment and the adapter, which a program's setups share."""
    models: Sequence[str] = ("echo", "mean", "echo_text")
    requirements: Sequence[str] = ()
    reported_packages: Sequence[str] = ()

    def __init__(self, peers: Path, serves_grpc: bool = False) -> None:
        self.serves_grpc = serves_grpc
        self.venv = peers / self.program
        self.python = self.venv / "bin/python"

    @abstractmethod
    def prepare(self, repository: Path, port: int, grpc_port: int) -> list[str]:
        """Write the models, and return a command that serves them on loopback alone."""

    def environment(self) -> dict[str, str]:
        return {}

    def can_serve(self, workload: Workload) -> bool:
        return True

    def is_ready(self, process: ServerProcess) -> bool:
        # Each model is asked, since a server may call itself ready before it has found them.
        return all(process.answers(f"/v2/models/{model}/ready") for model in self.models)

    def install(self) -> None:
        stamp, wanted = self.venv / "installed", "\n".join(self.requirements)
        if not wanted or (stamp.exists() and stamp.read_text() == wanted):
            return
        python = shutil.which("python3.11")
        if python is None:
            raise InvalidRun(f"installing {self.program} needs python3.11 on PATH")
        print(f"Installing {self.program} into {self.venv} ...", file=sys.stderr)
        # The pip that comes with Python 3.11 may fail to resolve MLServer's requirements.
        _output([python, "-m", "venv", "--clear", "--upgrade-deps", self.venv])
        self.pip_install(*self.requirements)
        self.finish_install()
        stamp.write_text(wanted)

    def pip_install(self, *arguments: str) -> None:
        _output([self.python, "-m", "pip", "install", "--quiet", *arguments])

    def finish_install(self) -> None:  # noqa: B027 (most servers have nothing to do)
        """Whatever pip leaves undone."""

    def describe(self) -> str:
        return f"{self.program}: {self.versions_of(self.reported_packages)}"

    def versions_of(self, packages: Sequence[str]) -> str:
        found = json.loads(self.run_python(_PRINT_VERSIONS))
        return ", ".join(f"{name} {found.get(name, 'absent')}" for name in packages)

    def run_python(self, code: str) -> str:
        return _output([self.python, "-I", "-c", code]).strip()

    def write_adapter(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        shutil.copy(_MODEL_FILES / f"for_{self.program}.py", folder / "model.py")
        shutil.copy(_MODEL_FILES / "functions.py", folder)

    @contextmanager
    def start(self, scratch: Path) -> Iterator[ServerProcess]:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        ports = free_ports(2)
        command = self.prepare(folder / "models", *ports)
        process = ServerProcess(self.name, command, self.environment(), folder, ports)
        try:
            process.wait_until(self.is_ready)
            yield process
        finally:
            process.stop()


def _output(command: Sequence[str | Path]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    except FileNotFoundError:
        raise InvalidRun(f"{command[0]} does not exist") from None
    if done.returncode:
        raise InvalidRun(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout
