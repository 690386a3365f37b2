import grpc
import pytest

from tests.grpc.support import call, connect


@pytest.mark.parametrize("workers", [1, 2])
def test_check(serve, workers):
    server = serve("--demo", "--grpc-port=0", f"--workers={workers}")
    with connect(server.grpc_address) as channel:
        assert call(channel, "grpc.health.v1.Health/Check").status == 1
        with pytest.raises(grpc.RpcError) as failure:
            channel.unary_unary("/grpc.health.v1.Health/Check")(b"\xff")
        assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert server.stop() == 0
