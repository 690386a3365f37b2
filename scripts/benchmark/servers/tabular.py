"""The servers of the fitted models. All get the same files."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from scripts.benchmark.fitted import LIBRARIES, Fitted
from scripts.benchmark.servers.base import Server
from scripts.benchmark.servers.mlserver import RUNTIMES, MLServer
from scripts.benchmark.servers.tensorgate import Tensorgate


class OfFitted(Server):
    """A server of the models that `holding` gives it."""

    def holding(self, fitted: Mapping[str, Fitted]) -> Server:
        self.fitted, self.models = fitted, tuple(fitted)
        return self

    def copy_file(self, model: str, folder: Path) -> str:
        folder.mkdir(parents=True)
        return str(shutil.copy(self.fitted[model].file, folder))


class Ours(OfFitted, Tensorgate):
    """With the files alone, and no config."""

    reported_packages = ("tensorgate", "numpy", *LIBRARIES)

    def prepare(self, repository: Path, port: int, grpc_port: int) -> list[str]:
        for model in self.models:
            self.copy_file(model, repository / model)
        return self.command(port, "serve", str(repository))


class Plain(OfFitted, MLServer):
    """On MLServer's own runtimes."""

    reported_packages = ("mlserver", "numpy", *LIBRARIES)
    batching: Mapping[str, float] = {}

    def write_model(self, model: str, folder: Path) -> dict[str, object]:
        fitted = self.fitted[model]
        content_type = "np" if isinstance(fitted.rows, np.ndarray) else "pd"
        parameters = {"uri": self.copy_file(model, folder), "content_type": content_type}
        runtime = f"mlserver_{fitted.library}.{RUNTIMES[fitted.library]}"
        return {"implementation": runtime, "parameters": parameters, **self.batching}


class Batched(Plain):
    name = "mlserver-batched"
    # With a shorter wait its batches are not full, and it is slower.
    batching = {"max_batch_size": 32, "max_batch_time": 0.05}


class OneThread(Plain):
    name = "mlserver-1-thread"

    def environment(self) -> dict[str, str]:
        return {"OMP_NUM_THREADS": "1"}


class BatchedOneThread(Batched, OneThread):
    name = "mlserver-batched-1-thread"
