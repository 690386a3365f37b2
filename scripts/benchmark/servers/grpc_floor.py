import pickle
import socket
from pathlib import Path

from scripts.benchmark.process import ServerProcess
from scripts.benchmark.servers.floor import Floor
from scripts.benchmark.workloads import GRPC_WORKLOADS


class GrpcFloor(Floor):
    """A bare grpc.aio server on Tensorgate's grpcio: the cost of gRPC alone."""

    program = "grpc_floor"
    reported_packages = ("grpcio", "protobuf", "uvloop")

    def prepare(self, repository: Path, port: int, grpc_port: int) -> list[str]:
        from scripts.benchmark.grpc_calls import request, right_reply

        self.write_adapter(repository)
        replies = {len(request(each)): right_reply(each) for each in GRPC_WORKLOADS.values()}
        (repository / "replies.pickle").write_bytes(pickle.dumps(replies))
        return [str(self.python), str(repository / "model.py"), str(grpc_port)]

    def is_ready(self, process: ServerProcess) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", process.grpc_port)) == 0
