import sys
from pathlib import Path

from scripts.benchmark.servers.base import Server


class Tensorgate(Server):
    """The one in this environment, with its default settings."""

    name = "tensorgate"
    reported_packages = ("tensorgate", "numpy", "uvicorn", "orjson", "pysimdjson")

    def __init__(self, peers: Path) -> None:
        super().__init__(peers)
        self.python = Path(sys.executable)

    def prepare(self, repository: Path, port: int, spare_port: int) -> list[str]:
        for model in self.models:
            self.write_adapter(repository / model / "1")
        return self._command(str(repository), port)

    def for_footprint(self) -> Server:
        return _Demo(self.peers)

    def _command(self, source: str, port: int) -> list[str]:
        return [str(self.python), "-m", "tensorgate", "serve", source, f"--http-port={port}"]


class _Demo(Tensorgate):
    models = ("half_plus_two", "iris", "shout")

    def prepare(self, repository: Path, port: int, spare_port: int) -> list[str]:
        return self._command("--demo", port)
