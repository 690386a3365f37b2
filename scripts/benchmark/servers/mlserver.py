import json
from pathlib import Path

from scripts.benchmark.servers.base import Server
from scripts.benchmark.workloads import Workload


class MLServer(Server):
    name = program = "mlserver"
    # MLServer does not ask for httptools, but its uvicorn is faster with it.
    requirements = ("mlserver==1.7.1", "httptools")
    reported_packages = ("mlserver", "numpy", "uvicorn", "httptools", "uvloop", "orjson", "grpcio")

    def can_serve(self, workload: Workload) -> bool:
        return workload.form != "v2-binary"

    def prepare(self, repository: Path, port: int, grpc_port: int) -> list[str]:
        for model in self.models:
            self.write_adapter(repository / model)
            model_settings = {"name": model, "implementation": "model.Adapter"}
            (repository / model / "model-settings.json").write_text(json.dumps(model_settings))
        settings = {
            "host": "127.0.0.1",  # for gRPC too, which cannot be turned off
            "http_port": port,
            "grpc_port": grpc_port,
            "parallel_workers": 0,  # A pool only adds pickling to the work of the HTTP process.
            "debug": False,
            "metrics_endpoint": None,
            "gzip_enabled": False,
        }
        (repository / "settings.json").write_text(json.dumps(settings))
        return [str(self.venv / "bin/mlserver"), "start", str(repository)]
