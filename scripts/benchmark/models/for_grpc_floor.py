"""Sends the reply that was made ready for a request of that size. Neither is parsed."""

import pickle
import sys
from pathlib import Path

import grpc
import uvloop

REPLIES = pickle.loads(Path(__file__).with_name("replies.pickle").read_bytes())


async def infer(request: bytes, context: object) -> bytes:
    return bytes(REPLIES[len(request)])


async def serve(port: str) -> None:
    methods = {"ModelInfer": grpc.unary_unary_rpc_method_handler(infer)}
    service = grpc.method_handlers_generic_handler("inference.GRPCInferenceService", methods)
    server = grpc.aio.server(handlers=[service])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1]))
