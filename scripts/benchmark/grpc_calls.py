"""A workload as a `ModelInfer` call with raw tensors. Importing this needs the grpc extra."""

from dataclasses import dataclass

import grpc
import numpy as np

from scripts.benchmark import h2load
from scripts.benchmark.errors import InvalidRun
from scripts.benchmark.rounds import UnderLoad
from scripts.benchmark.workloads import Workload
from scripts.benchmark.wrk import Load
from tensorgate.protocols.messages import message_class

_METHOD = "/inference.GRPCInferenceService/ModelInfer"
_Request = message_class("inference.ModelInferRequest")
_Response = message_class("inference.ModelInferResponse")


def request(workload: Workload) -> bytes:
    x = workload.inputs["x"]
    inputs = [{"name": "x", "datatype": workload.output_datatype, "shape": x.shape}]
    message = _Request(model_name=workload.model, inputs=inputs, raw_input_contents=[_raw(x)])
    return bytes(message.SerializeToString())


def right_reply(workload: Workload) -> bytes:
    y = workload.expected
    outputs = [{"name": workload.output, "datatype": workload.output_datatype, "shape": y.shape}]
    message = _Response(model_name=workload.model, outputs=outputs, raw_output_contents=[_raw(y)])
    return bytes(message.SerializeToString())


def _raw(array: np.ndarray) -> bytes:
    if array.dtype != object:
        return array.tobytes()
    return b"".join(len(x).to_bytes(4, "little") + x for x in map(str.encode, array.flat))


def _tensors(reply: bytes) -> object:
    message = _Response.FromString(reply)
    outputs = [(x.name, x.datatype, list(x.shape)) for x in message.outputs]
    return outputs, list(message.raw_output_contents)


@dataclass(frozen=True)
class UnderGrpcLoad(UnderLoad):
    def check(self) -> None:
        self._checked_reply()

    def _checked_reply(self) -> bytes:
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(f"127.0.0.1:{self.server.grpc_port}", options) as channel:
            try:
                reply = channel.unary_unary(_METHOD)(
                    request(self.workload), timeout=60, wait_for_ready=True
                )
            except grpc.RpcError as error:
                raise InvalidRun(f"{error.code().name}: {error.details()}") from None
        if _tensors(reply) != _tensors(right_reply(self.workload)):
            raise InvalidRun(f"wrong reply: {reply[:300]!r}")
        return bytes(reply)

    def load(self, seconds: int) -> Load:
        url = f"http://127.0.0.1:{self.server.grpc_port}{_METHOD}"
        size = len(self._checked_reply())
        return h2load.run(url, request(self.workload), size, self.workload.connections, seconds)
