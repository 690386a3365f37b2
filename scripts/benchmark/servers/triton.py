import os
import shutil
from pathlib import Path

from scripts.benchmark.models.functions import MODELS
from scripts.benchmark.servers.base import Server

_TYPES = {"FP32": "TYPE_FP32", "BYTES": "TYPE_STRING"}
_CONFIG = """\
backend: "python"
{batching}
input {{ name: "x" data_type: {type} dims: {dims} }}
output {{ name: "y" data_type: {type} dims: {dims} }}
instance_group {{ kind: KIND_CPU count: {instances} }}
"""


class Triton(Server):
    """The C++ server and Python backend that NVIDIA ships inside its PyTriton wheel."""

    name = program = "triton"
    instances = 1
    batching, dims = "max_batch_size: 0", [-1, -1]
    # Under NumPy 2 this backend's output tensors come out empty.
    requirements = ("nvidia-pytriton==0.7.0", "numpy<2")
    reported_packages = ("nvidia-pytriton", "numpy")

    @property
    def _packages(self) -> Path:
        return self.venv / "lib/python3.11/site-packages"

    @property
    def _home(self) -> Path:
        return self._packages / "pytriton/tritonserver"

    def finish_install(self) -> None:
        # The wheel holds a stub for each Python version, and the backend looks for one beside it.
        stub = self._home / "python_backend_stubs/3.11/triton_python_backend_stub"
        placed = shutil.copy(stub, self._home / "backends/python")
        for program in (Path(placed), self._home / "bin/tritonserver"):
            program.chmod(0o755)

    def environment(self) -> dict[str, str]:
        libpython = self.run_python("import sysconfig; print(sysconfig.get_config_var('LIBDIR'))")
        return {
            "PATH": f"{self.python.parent}:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": f"{libpython}:{self._packages / 'nvidia_pytriton.libs'}",
        }

    def write_repository(self, repository: Path) -> None:
        for model in self.models:
            self.write_adapter(repository / model / "1")
            config = _CONFIG.format(
                type=_TYPES[MODELS[model].datatype],
                instances=self.instances,
                batching=self.batching,
                dims=self.dims,
            )
            (repository / model / "config.pbtxt").write_text(config)

    def prepare(self, repository: Path, port: int, grpc_port: int) -> list[str]:
        self.write_repository(repository)
        grpc_flags = ["--grpc-address=127.0.0.1", f"--grpc-port={grpc_port}"]
        return [
            str(self._home / "bin/tritonserver"),
            f"--model-repository={repository}",
            f"--backend-directory={self._home / 'backends'}",
            "--http-address=127.0.0.1",
            f"--http-port={port}",
            *(grpc_flags if self.serves_grpc else ["--allow-grpc=false"]),
            "--allow-metrics=false",
            "--log-info=false",
            "--disable-auto-complete-config",
        ]


class Tuned(Triton):
    """Waiting requests cross to the model's process together, and are still run one by one."""

    name = "triton-tuned"
    batching, dims = "max_batch_size: 512\ndynamic_batching {}", [-1]

    def prepare(self, repository: Path, port: int, grpc_port: int) -> list[str]:
        threads = f"--http-thread-count={len(os.sched_getaffinity(0))}"
        return [*super().prepare(repository, port, grpc_port), threads]


class TwoInstances(Triton):
    name = "triton-2"
    instances = 2


class TwoTuned(Tuned):
    name = "triton-2-tuned"
    instances = 2
