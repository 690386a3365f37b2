from pathlib import Path

from scripts.benchmark.servers.base import Server


class KServe(Server):
    """The model server in KServe's Python package."""

    name = program = "kserve"
    requirements = ("kserve==0.21.0",)
    reported_packages = ("kserve", "numpy", "fastapi", "uvicorn", "httptools", "uvloop")

    def prepare(self, repository: Path, port: int, grpc_port: int) -> list[str]:
        self.write_adapter(repository)
        return [
            str(self.python),
            str(repository / "model.py"),
            f"--http_port={port}",
            "--enable_latency_logging=false",
            "--configure_logging=false",  # With no handler, uvicorn skips its access log.
        ]
