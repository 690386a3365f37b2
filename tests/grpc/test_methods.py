"""What every gRPC call gets from the API: keys, limits, deadlines, errors, metrics and logs."""

import functools
import json
import shutil
import subprocess
import threading

import grpc
import pytest

from tensorgate.protocols.messages import message_class
from tests.gates import HOLD, RAISE, REFUSE, Gate, metric, wait_for_queue
from tests.grpc.support import CHECK, INFER, call, connect, failure_of, infer, infer_later
from tests.grpc.support import infer_request as request
from tests.support import PATIENCE_S, Server, eventually, write_model

V2 = "inference.GRPCInferenceService"
LONG_ERROR = """
class Wordy(Model):
    inputs = [TensorSpec("x", "INT64", None)]
    outputs = [TensorSpec("y", "INT64", None)]

    def predict(self, inputs):
        raise InvalidInput("\\ud800" + "é" * 50_000)
"""
FORKS = """
import multiprocessing

import tritonclient.grpc


def count_sockets(queue):
    links = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    port = f":{int((Path(__file__).parents[3] / 'port').read_text()):04X}"
    rows = [x.split() for y in ("tcp", "tcp6") for x in Path("/proc/net", y).open()]
    ours = [f"socket:[{row[9]}]" for row in rows if row[1].endswith(port)]
    queue.put(sum(link.endswith(tuple(ours)) for link in links))


class Forks(Model):
    inputs = [TensorSpec("x", "INT64", None)]
    outputs = [TensorSpec("y", "INT64", None)]

    def predict(self, inputs):
        context = multiprocessing.get_context("fork")
        child = context.Process(target=count_sockets, args=[queue := context.Queue()])
        child.start()
        count = queue.get(timeout=20)
        child.join()
        return {"y": np.array([count, child.exitcode])}
"""
TENANT = """
class Tenant(Model):
    inputs = [TensorSpec("x", "INT64", None)]
    outputs = [TensorSpec("y", "INT64", None)]

    def predict(self, inputs, context):
        return {"y": np.array([int(value) for value in context.parameters.values()])}
"""
FLAGS = (
    *("--grpc-port=0", "--access-log", "--log-format=json", "--hide-model-errors"),
    *("--max-body-size=8MiB", "--max-held-size=10MiB", "--grpc-forward-headers=^x-tenant"),
    "--tfserving-metrics-path=/tf",
)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpc")
    (gate := Gate(folder / "models")).write()
    for name, source in (("wordy", LONG_ERROR), ("forks", FORKS), ("tenant", TENANT)):
        write_model(gate.repository, name, source)
    with Server(folder, gate.repository, *FLAGS, f"--record-requests={folder}/requests") as server:
        (folder / "port").write_text(server.grpc_address.rpartition(":")[2])
        yield server, gate


@pytest.fixture
def gate(site):
    site[1].forget()
    return site[1]


@pytest.fixture
def channel(server):
    with connect(server.grpc_address) as channel:
        yield channel


def counted(server, status, model="m"):
    return metric(server, "requests_total", model=model, protocol="v2-grpc", status=status)


def test_a_call_is_counted_and_logged_under_its_id(server, channel):
    before = counted(server, 200)
    reply = infer_later(channel, [4], metadata=[("x-request-id", "mine"), ("x-bin", b"\xff")])
    assert reply.result() == [4]
    assert dict(reply.trailing_metadata())["x-request-id"] == "mine"
    assert counted(server, 200) == before + 1
    line = json.loads(server.wait_for_log(r'.*"request_id": "mine".*')[0])
    assert [line[x] for x in ("method", "path", "status", "client")] == [
        *("GRPC", INFER, 200, "127.0.0.1")
    ]
    assert "record_requests keeps HTTP requests only" in server.log


def test_a_plain_call_is_logged_with_its_status(server, channel):
    metadata = [("x-request-id", "plain")]
    assert failure_of(call, channel, f"{V2}/ModelMetadata", metadata, name="no")[0] == "NOT_FOUND"
    assert json.loads(server.wait_for_log(r'.*"request_id": "plain".*')[0])["status"] == 404


def test_a_models_error_is_hidden_and_its_refusal_is_not(server, channel):
    code, text = failure_of(infer, channel, [RAISE], metadata=[("x-request-id", "r1")])
    assert (code, text) == ("INTERNAL", "model 'm' failed; see request r1 in the log")
    assert failure_of(infer, channel, [REFUSE]) == ("INVALID_ARGUMENT", "told to refuse")
    assert (counted(server, 500), counted(server, 400)) == (1, 1)


def test_a_long_error_is_cut_to_fit_a_header(channel):
    code, text = failure_of(infer, channel, [1], "wordy")
    assert (code, text[:3], text[-4:]) == ("INVALID_ARGUMENT", "?éé", "é...")


@pytest.mark.parametrize("path", [INFER, f"/{CHECK}"])
def test_a_message_that_is_missing_or_not_protobuf(channel, path):
    assert failure_of(channel.unary_unary(path), b"\xff")[0] == "INVALID_ARGUMENT"
    assert failure_of(channel.stream_unary(path), iter(()))[0] == "INVALID_ARGUMENT"


def test_sizes(channel):
    gzip = {"compression": grpc.Compression.Gzip}
    assert infer(channel, [7] * 1000, **gzip) == [7] * 1000
    for options in ({}, gzip):
        assert failure_of(infer, channel, [0] * (1 << 20), **options)[0] == "RESOURCE_EXHAUSTED"
    assert failure_of(call, channel, CHECK, service="x" * (2 << 20))[0] == "RESOURCE_EXHAUSTED"


def test_the_byte_budget_is_shared_and_given_back(server, channel, gate):
    large = [HOLD] + [1] * 700_000
    with gate.marker("hold"):
        first = infer_later(channel, large)
        eventually(lambda: metric(server, "held_bytes") > 5 << 20, "the request to be held")
        code, text = failure_of(infer, channel, large)
    assert (code, "max_held_size" in text) == ("UNAVAILABLE", True)
    assert first.result() == large
    eventually(lambda: metric(server, "held_bytes") == 0, "the bytes to be given back")


def test_a_call_that_is_given_up_never_runs(server, channel, gate):
    with gate.held(server) as (held,):
        cancelled = infer_later(channel, [5])
        wait_for_queue(server, "m", 1)
        cancelled.cancel()
        eventually(lambda: counted(server, 499) == 1, "the hang-up to be counted")
        assert failure_of(infer, channel, [6], timeout=0.5)[0] == "DEADLINE_EXCEEDED"
        eventually(lambda: counted(server, 504) == 1, "the timeout to be counted")
    held.reply()
    assert infer(channel, [7]) == [7]
    assert gate.calls() == [[HOLD], [7]]


def test_a_model_may_import_tritons_client_and_fork_while_the_port_is_busy(server, channel):
    replies = [infer_later(channel, [1], "forks") for _ in range(15)]
    while not replies[-1].done():
        with connect(server.grpc_address) as other:
            call(other, CHECK)
    assert [reply.result() for reply in replies] == [[0, 0]] * 15
    assert "fork() handlers" not in server.log


def test_tf_servings_series_name_the_entrypoint(server, channel):
    x = {"dtype": "DT_INT64", "tensor_shape": {"dim": [{"size": 1}]}, "int64_val": [1]}
    name = "tensorflow.serving.PredictionService/Predict"
    call(channel, name, model_spec={"name": "m"}, inputs={"x": x})
    lines = server.http.get("/tf").text.splitlines()
    (line,) = [x for x in lines if "request_latency_count" in x and 'entrypoint="GRPC"' in x]
    assert all(x in line for x in ('API="Predict"', "} 1"))


def test_binary_data_output_reaches_the_model(channel):
    data = request([1], "tenant", parameters={"binary_data_output": {"int64_param": 7}})
    kind = message_class("inference.ModelInferResponse")
    reply = kind.FromString(channel.unary_unary(INFER)(data))
    assert reply.raw_output_contents[0] == (7).to_bytes(8, "little")


def test_chosen_metadata_become_parameters(channel):
    assert infer(channel, [1], "tenant", metadata=[("x-tenant-id", "7"), ("x-other", "8")]) == [7]


@pytest.mark.heavy
def test_grpcurl(server):
    if not shutil.which("grpcurl"):
        pytest.skip("grpcurl is not installed")

    def grpcurl(*arguments, body="{}"):
        command = ["grpcurl", "-plaintext", "-d", body, server.grpc_address, *arguments]
        return subprocess.check_output(command, text=True, timeout=PATIENCE_S)

    assert {V2, "grpc.health.v1.Health"} <= set(grpcurl("list").split())
    assert "rpc ModelStreamInfer" in grpcurl("describe")
    assert "ModelInferRequest" in grpcurl("describe", f"{V2}.ModelInfer")
    assert json.loads(grpcurl(f"{V2}/ModelReady", body='{"name": "m"}')) == {"ready": True}


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection(channel, version):
    path = f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
    questions = [
        {"list_services": ""},
        {"file_containing_symbol": "no.Such"},
        {"file_containing_symbol": f"{V2}.ModelInfer"},
    ]
    ask = message_class("grpc.reflection.v1.ServerReflectionRequest")
    read = message_class("grpc.reflection.v1.ServerReflectionResponse").FromString
    method = channel.stream_stream(path, ask.SerializeToString, read)
    names, missing, files = method(ask(**fields) for fields in questions)
    assert V2 in [service.name for service in names.list_services_response.service]
    assert missing.error_response.error_code == 5
    assert b"ModelInfer" in files.file_descriptor_response.file_descriptor_proto[0]


def test_keys(serve, repository):
    Gate(repository).write()
    env = {"TENSORGATE_API_KEYS": "user", "TENSORGATE_ADMIN_KEYS": "admin"}
    flags = "--grpc-port=0", "--model-control-mode=explicit", "--timeout-s=2"
    user, admin, wrong = ([("authorization", f"Bearer {x}")] for x in ("user", "admin", "wrong"))
    with connect(serve(repository, *flags, env=env).grpc_address) as channel:
        assert call(channel, CHECK).status == 1
        assert call(channel, f"{V2}/ServerReady").ready
        load = functools.partial(call, channel, f"{V2}/RepositoryModelLoad", model_name="m")
        assert failure_of(load, user)[0] == "PERMISSION_DENIED"
        load(admin)
        assert infer(channel, [2], metadata=user) == [2]
        stream = channel.stream_stream(f"/{V2}/ModelStreamInfer")
        for metadata in ([], wrong):
            assert failure_of(infer, channel, [2], metadata=metadata)[0] == "UNAUTHENTICATED"
            assert (
                failure_of(call, channel, f"{V2}/ServerMetadata", metadata)[0] == "UNAUTHENTICATED"
            )
            replies = stream(iter([request([2])]), metadata=metadata)
            assert failure_of(next, replies)[0] == "UNAUTHENTICATED"

        # The key is checked before the message is read, and the message cannot take for ever.
        done = threading.Event()
        silent = iter(done.wait, True)
        assert failure_of(channel.stream_unary(INFER), silent)[0] == "UNAUTHENTICATED"
        code, text = failure_of(channel.stream_unary(INFER), silent, metadata=user)
        done.set()
        assert (code, text[-6:]) == ("DEADLINE_EXCEEDED", "in 2 s")


def test_our_own_mistake_is_logged_and_not_shown(serve):
    setup = """
    from tensorgate.api.models import ModelsApi
    ModelsApi.why_not_ready = lambda self: {}["secret"]
    """
    server = serve("--demo", "--grpc-port=0", setup=setup)
    with connect(server.grpc_address) as channel:
        code, text = failure_of(call, channel, CHECK)
    assert (code, "secret" in text) == ("INTERNAL", False)
    server.wait_for_log("KeyError: 'secret'")
