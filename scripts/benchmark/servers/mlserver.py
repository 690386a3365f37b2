import json
from importlib.metadata import version
from pathlib import Path

from scripts.benchmark.fitted import LIBRARIES
from scripts.benchmark.servers.base import Server
from scripts.benchmark.workloads import Workload

RUNTIMES = {"sklearn": "SKLearnModel", "xgboost": "XGBoostModel", "lightgbm": "LightGBMModel"}
_VERSION = "1.7.1"


class MLServer(Server):
    name = program = "mlserver"
    reported_packages = ("mlserver", "numpy", "uvicorn", "httptools", "uvloop", "orjson", "grpcio")

    @property
    def requirements(self) -> tuple[str, ...]:
        # MLServer does not ask for httptools, but its uvicorn is faster with it.
        return (f"mlserver=={_VERSION}", "httptools", *(f"{x}=={version(x)}" for x in LIBRARIES))

    def finish_install(self) -> None:
        # Their own requirements would put `xgboost` on top of `xgboost-cpu`.
        self.pip_install("--no-deps", *(f"mlserver-{name}=={_VERSION}" for name in RUNTIMES))

    def write_model(self, model: str, folder: Path) -> dict[str, object]:
        """Return its settings."""
        self.write_adapter(folder)
        return {"implementation": "model.Adapter"}

    def can_serve(self, workload: Workload) -> bool:
        return workload.form != "v2-binary"

    def prepare(self, repository: Path, port: int, grpc_port: int) -> list[str]:
        for model in self.models:
            model_settings = {"name": model, **self.write_model(model, repository / model)}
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
