"""The servers of MiniLM. Each is given the model's name on the hub, and no config."""

from pathlib import Path

from scripts.benchmark.process import ServerProcess
from scripts.benchmark.servers.base import Server
from scripts.benchmark.servers.tensorgate import Tensorgate

_MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class OnTransformers(Tensorgate):
    name = "tensorgate-transformers"
    source = _MINILM
    models = ("all-MiniLM-L6-v2",)
    reported_packages = ("tensorgate", "torch", "sentence-transformers", "onnxruntime")

    def prepare(self, repository: Path, port: int, grpc_port: int) -> list[str]:
        return self.command(port, "serve", f"hf://{self.source}")


class OnOnnx(OnTransformers):
    name = "tensorgate-onnx"
    source = "Xenova/all-MiniLM-L6-v2"


class Infinity(Server):
    """On its PyTorch engine, as its ONNX engine does not start with this PyTorch."""

    name = program = "infinity"
    requirements = ("torch==2.13.0", "infinity-emb[server,torch]==0.0.78", "transformers<4.49")
    reported_packages = ("infinity-emb", "torch", "sentence-transformers")

    def environment(self) -> dict[str, str]:
        return {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def prepare(self, repository: Path, port: int, grpc_port: int) -> list[str]:
        return [
            *(str(self.venv / "bin/infinity_emb"), "v2", f"--model-id={_MINILM}"),
            *("--host=127.0.0.1", f"--port={port}", "--url-prefix=/v1", "--log-level=warning"),
            *("--engine=torch", "--device=cpu", "--dtype=float32", "--no-vector-disk-cache"),
        ]

    def is_ready(self, process: ServerProcess) -> bool:
        return process.answers("/health")
