import sys
from pathlib import Path

from scripts.benchmark.models.functions import MODELS
from scripts.benchmark.servers.base import Server
from scripts.benchmark.servers.triton import Triton


class Tensorgate(Server):
    """The one in this environment, with its default settings."""

    name = program = "tensorgate"
    reported_packages = ("tensorgate", "numpy", "uvicorn", "orjson", "pysimdjson", "onnxruntime")

    def __init__(self, peers: Path, serves_grpc: bool = False) -> None:
        super().__init__(peers, serves_grpc)
        self.python = Path(sys.executable)

    def prepare(self, repository: Path, port: int, grpc_port: int) -> list[str]:
        for model in self.models:
            self.write_adapter(repository / model / "1")
        flags = [f"--grpc-port={grpc_port}"] if self.serves_grpc else []
        return self.command(port, "serve", str(repository), *flags)

    def command(self, port: int, *arguments: str) -> list[str]:
        return [str(self.python), "-m", "tensorgate", *arguments, f"--http-port={port}"]


class TwoWorkers(Tensorgate):
    name = "tensorgate-2"

    def prepare(self, repository: Path, port: int, grpc_port: int) -> list[str]:
        return [*super().prepare(repository, port, grpc_port), "--workers=2"]


class Logged(Tensorgate):
    name = "tensorgate-logged"

    def prepare(self, repository: Path, port: int, grpc_port: int) -> list[str]:
        return [*super().prepare(repository, port, grpc_port), "--access-log"]


class AsTriton(Tensorgate):
    """`tensorgate triton`, on the files that Triton gets."""

    name = "tensorgate-triton"

    def prepare(self, repository: Path, port: int, grpc_port: int) -> list[str]:
        Triton(self.venv.parent).write_repository(repository)
        # The metrics are still counted; only their second port stays shut.
        flags = ("--http-address=127.0.0.1", "--allow-grpc=false", "--allow-metrics=false")
        return self.command(port, "triton", f"--model-repository={repository}", *flags)


class AllModels(Tensorgate):
    models = tuple(MODELS)


class Demo(Tensorgate):
    name = "tensorgate-demo"
    models = ("half_plus_two", "iris", "shout")

    def prepare(self, repository: Path, port: int, grpc_port: int) -> list[str]:
        return self.command(port, "serve", "--demo")
