import pickle
import sys
from pathlib import Path

import orjson

from scripts.benchmark.servers.base import Server
from scripts.benchmark.workloads import JSON_LENGTH, WORKLOADS, Workload


class Floor(Server):
    """A bare ASGI app on Tensorgate's uvicorn: the cost of HTTP alone."""

    name = program = "floor"
    reported_packages = ("uvicorn", "httptools", "uvloop")

    def __init__(self, peers: Path, serves_grpc: bool = False) -> None:
        super().__init__(peers, serves_grpc)
        self.python = Path(sys.executable)

    def prepare(self, repository: Path, port: int, grpc_port: int) -> list[str]:
        self.write_adapter(repository)
        replies = {len(workload.request[0]): _reply(workload) for workload in WORKLOADS.values()}
        (repository / "replies.pickle").write_bytes(pickle.dumps(replies))
        return [
            *(str(self.python), "-m", "uvicorn", "model:app", f"--app-dir={repository}"),
            *("--host=127.0.0.1", f"--port={port}", "--workers=1"),
            *("--loop=uvloop", "--http=httptools", "--ws=none", "--lifespan=off"),
            *("--no-access-log", "--no-proxy-headers", "--no-server-header"),
        ]


def _reply(workload: Workload) -> tuple[list[tuple[bytes, bytes]], bytes]:
    y = workload.expected
    output = {"name": workload.output, "datatype": workload.output_datatype, "shape": y.shape}
    if workload.form == "v2-binary":
        output["parameters"], raw = {"binary_data_size": y.nbytes}, y.tobytes()
    else:
        output["data"], raw = y.ravel().tolist() if y.dtype == object else y.ravel(), b""
    document = {"model_name": workload.model, "model_version": "1", "outputs": [output]}
    head = orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
    headers = {"Content-Length": len(head + raw), "Content-Type": "application/json"}
    if raw:
        headers |= {"Content-Type": "application/octet-stream", JSON_LENGTH: len(head)}
    return [(name.encode(), str(value).encode()) for name, value in headers.items()], head + raw
