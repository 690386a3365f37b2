"""`inference.GRPCInferenceService` on a real server, mostly through tritonclient."""

import asyncio
import contextlib
import queue
import random

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio as triton_aio
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelStreamInferResponse
from tritonclient.utils import InferenceServerException

from tests.gates import HOLD, Gate, metric, wait_for_queue
from tests.grpc.support import INFER, call, connect, failure_of, filled
from tests.support import PATIENCE_S, Server, eventually, write_model

SERVICE = "inference.GRPCInferenceService"
QUEUE_SIZE = 8
COUNTER = """
    class Counter(Model):
        inputs = [TensorSpec("x", "INT64", [2])]
        outputs = [TensorSpec("y", "INT64", None)]

        def predict(self, inputs, context):
            count, size = inputs["x"]
            journal = Path(context.parameters.get("journal", os.devnull))
            try:
                for number in range(count):
                    yield {"y": np.full(size, number)}
                    assert "fail" not in context.parameters, context.parameters["fail"]
            finally:
                journal.write_text(str(number))
"""


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    gate = Gate(tmp_path_factory.mktemp("kserve") / "models")
    gate.write(config="max_batch_size = 8", factor=2)
    write_model(gate.repository, "counter", COUNTER)
    write_model(gate.repository, "spare", COUNTER)
    return gate


@pytest.fixture(scope="module")
def server(gate):
    flags = ["--model-control-mode=explicit", "--load-model=m", "--load-model=counter"]
    flags += ["--grpc-port=0", f"--max-queue-size={QUEUE_SIZE}"]
    with Server(gate.folder, gate.repository, *flags) as server:
        yield server


@pytest.fixture
def client(server, gate):
    gate.forget()
    with triton.InferenceServerClient(server.grpc_address) as client:
        yield client


@pytest.fixture
def channel(server, gate):
    gate.forget()
    with connect(server.grpc_address) as channel:
        yield channel


def inputs(*values):
    return [triton.InferInput("x", [len(values)], "INT64").set_data_from_numpy(np.array(values))]


def message(model, *values, **fields):
    entry = {"name": "x", "datatype": "INT64", "shape": [len(values)]}
    raw = [np.array(values).tobytes()]
    request = filled(
        ModelInferRequest, model_name=model, inputs=[entry], raw_input_contents=raw, **fields
    )
    return request.SerializeToString()


@contextlib.contextmanager
def stream(channel, *first, metadata=()):
    """Yields a function that sends a request, or half-closes with None; and the replies."""
    outbox = queue.SimpleQueue()
    for request in first:
        outbox.put(request)
    method = channel.stream_stream(
        f"/{SERVICE}/ModelStreamInfer", response_deserializer=ModelStreamInferResponse.FromString
    )
    replies = method(iter(outbox.get, None), PATIENCE_S, metadata)
    try:
        yield outbox.put, replies
    finally:
        replies.cancel()
        outbox.put(None)


def first_value(reply):
    return np.frombuffer(reply.infer_response.raw_output_contents[0], np.int64)[0]


def test_the_sync_client(client):
    assert client.is_server_live()
    assert client.is_model_ready("m", "1")
    assert not client.is_model_ready("m", "7")
    result = client.infer("m", inputs(1, 2), parameters={"add": 1}, request_id="a", priority=1)
    assert (result.as_numpy("y").tolist(), result.get_response().id) == ([3, 5], "a")
    assert client.get_model_config("counter").config.model_transaction_policy.decoupled
    assert {row.name for row in client.get_inference_statistics().model_stats} >= {"m", "counter"}
    client.unregister_cuda_shared_memory()
    assert not client.get_cuda_shared_memory_status().regions
    for refused, advice in [
        (lambda: client.get_model_metadata("m", "one"), "a version is a number or a label"),
        (client.get_trace_settings, "--tracing"),
        (client.get_log_settings, "--log-level"),
        (lambda: client.load_model("m", config="{}"), "put them in the repository"),
        (lambda: client.infer("counter", inputs(1, 1)), "ModelStreamInfer"),
    ]:
        with pytest.raises(InferenceServerException, match=advice):
            refused()


def test_parameters_are_judged_as_in_triton(channel):
    infer = channel.unary_unary(INFER)
    wanted = {"name": "y", "parameters": {"shared_memory_byte_size": {"int64_param": 8}}}
    for fields, text in [
        ({"parameters": {"sequence_start": {"int64_param": 1}}}, "must be true or false, got 1"),
        ({"parameters": {"sequence_end": {"string_param": "a"}}}, "must be true or false"),
        ({"outputs": [wanted]}, "'y' has shared_memory_byte_size, but no shared_memory_region"),
    ]:
        code, came = failure_of(infer, message("m", 1, **fields))
        assert (code, text in came) == ("INVALID_ARGUMENT", True)


def test_the_streaming_client_with_a_generator_model(client):
    results = queue.SimpleQueue()
    client.start_stream(lambda result, error: results.put(error or result))
    client.async_stream_infer("counter", inputs(2, 1), enable_empty_final_response=True)
    found = [results.get(timeout=PATIENCE_S) for _ in range(3)]
    flags = [x.get_response().parameters["triton_final_response"].bool_param for x in found]
    assert flags == [False, False, True]
    assert [x.as_numpy("y") for x in found] == [0, 1, None]


def test_the_asyncio_client(server):
    async def requests():
        for number in range(50):
            yield {"model_name": "m", "inputs": inputs(number)}

    async def run():
        async with triton_aio.InferenceServerClient(server.grpc_address) as client:
            assert (await client.infer("m", inputs(4))).as_numpy("y") == 8
            return [x.as_numpy("y")[0] async for x, _ in client.stream_infer(requests())]

    assert asyncio.run(run()) == list(range(0, 100, 2))


def test_kserves_and_mlservers_forms_of_load_and_unload(channel, client):
    def is_ready():
        return client.is_model_ready("spare")

    loaded = call(channel, f"{SERVICE}/RepositoryModelLoad", repository_name="spare")
    assert (loaded.model_name, loaded.isLoaded, is_ready()) == ("spare", True, True)
    unloaded = call(channel, f"{SERVICE}/RepositoryModelUnload", repository_name="spare")
    assert (unloaded.isUnloaded, is_ready()) == (True, False)
    load = "inference.model_repository.ModelRepositoryService/RepositoryModelLoad"
    assert call(channel, load, model_name="spare").ByteSize() == 0
    assert is_ready()
    with pytest.raises(grpc.RpcError) as caught:
        call(channel, load, repository_name="other", model_name="spare")
    assert caught.value.code() == grpc.StatusCode.UNIMPLEMENTED


def test_a_streams_requests_share_a_batch_and_a_fast_writer_waits(server, gate, channel):
    with stream(channel) as (send, replies):
        with gate.marker("hold"):
            send(message("m", HOLD))
            eventually(gate.calls)
            for number in range(100):
                send(message("m", number))
            send(None)
            wait_for_queue(server, "m", QUEUE_SIZE - 1)
        assert list(map(first_value, replies)) == list(range(-2, 200, 2))
    assert gate.calls()[1] == list(range(QUEUE_SIZE - 1))


def test_a_large_request_is_not_overtaken(gate, channel):
    large = message("m", *[1] * 600_000)  # It is decoded on another thread.
    with stream(channel, large, message("m", 2), None) as (_, replies):
        assert list(map(first_value, replies)) == [2, 4]
    assert [values[0] for values in gate.calls()] == [1, 2]


def test_a_cancelled_stream_takes_its_requests_out_of_the_queue(server, gate, channel):
    with gate.held(server) as (pending,):
        with stream(channel, message("m", 5), message("m", 6)):
            wait_for_queue(server, "m", 2)
        wait_for_queue(server, "m", 0)
    pending.reply()
    assert gate.calls() == [[HOLD]]


def test_a_model_waits_for_a_slow_reader_and_stops_when_it_leaves(server, channel, tmp_path):
    journal = tmp_path / "journal"
    request = message(
        "counter", 10**6, 2**17, parameters={"journal": {"string_param": str(journal)}}
    )
    with stream(channel, request) as (_, replies):
        assert first_value(next(replies)) == 0
        for number in range(100):  # Meanwhile, others are served.
            with stream(channel, message("m", number), None) as (_, others):
                assert list(map(first_value, others)) == [2 * number]
    assert int(eventually(lambda: journal.exists() and journal.read_text())) < 50
    eventually(lambda: metric(server, "held_bytes") == 0)


def test_a_timeout_fails_one_request_of_a_stream(server, gate, channel):
    hasty = message("m", 1, id="hasty", parameters={"timeout": {"int64_param": 1000}})
    with stream(channel) as (send, replies):
        with gate.held(server) as (pending,):
            send(hasty)
            failed = next(replies)
        pending.reply()
        assert (failed.infer_response.id, "timeout" in failed.error_message) == ("hasty", True)
        send(message("m", 3))
        assert first_value(next(replies)) == 6


def test_an_error_that_ends_a_stream_is_logged_once(server, channel):
    first, later = (
        message("counter", 2, 1, parameters={"fail": {"string_param": x}}) for x in ("1st", "2nd")
    )
    with stream(channel, first, metadata=[("triton_grpc_error", "true")]) as (_, replies):
        assert first_value(next(replies)) == 0
        assert replies.code() == grpc.StatusCode.INTERNAL
    with stream(channel, later, None) as (_, replies):
        assert "2nd" in list(replies)[1].error_message
    server.wait_for_log("raised AssertionError: 2nd")
    assert server.log.count("raised AssertionError: 1st") == 1


def test_bytes_that_are_no_request_end_a_stream_after_the_replies_before_them(channel):
    with stream(channel, message("m", 1), b"\xff") as (_, replies):
        assert first_value(next(replies)) == 2
        with pytest.raises(grpc.RpcError) as caught:
            next(replies)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_mutated_messages_are_never_the_servers_fault(server, channel):
    generator, infer = random.Random(0), channel.unary_unary(f"/{SERVICE}/ModelInfer")
    seed, codes = message("m", 1, 2, id="a", model_version="1", outputs=[{"name": "y"}]), set()
    for _ in range(400):
        data = bytearray(seed)
        data[generator.randrange(len(data))] = generator.choice([0, 1, 8, 0x2A, 0x7F, 0x80, 0xFF])
        codes.add(infer.future(bytes(data), PATIENCE_S).code().name)
    assert codes == {"OK", "INVALID_ARGUMENT", "NOT_FOUND"}


def test_a_stream_needs_a_key_and_a_shutdown_finishes_its_work_but_not_its_idling(tmp_path):
    gate = Gate(tmp_path / "models")
    gate.write()
    key = [("authorization", "Bearer " + "k" * 24)]
    env = {"TENSORGATE_API_KEYS": "k" * 24}
    server = Server(tmp_path, gate.repository, "--grpc-port=0", env=env)
    with server, connect(server.grpc_address) as channel:
        with stream(channel, message("m", 1)) as (_, replies):
            assert replies.code() == grpc.StatusCode.UNAUTHENTICATED
        with (
            stream(channel, message("m", 1), metadata=key) as (_, idle),
            stream(channel, metadata=key) as (send, busy),
        ):
            assert first_value(next(idle)) == 1
            with gate.marker("hold"):
                send(message("m", HOLD))
                eventually(lambda: [HOLD] in gate.calls())
                server.process.terminate()
                assert idle.code() == grpc.StatusCode.UNAVAILABLE
            assert first_value(next(busy)) == HOLD
            assert server.process.wait(PATIENCE_S) == 0
    assert "Traceback" not in server.log
