"""TF-Serving's services on Python models, through our own messages. No TensorFlow is needed."""

import random
import threading

import grpc
import numpy as np
import pytest

from tensorgate.protocols.messages import POOL, message_class
from tests.gates import Gate, metric, traffic
from tests.grpc.support import call, connect, filled
from tests.protocols.test_protobuf import mutated
from tests.runtimes.transforms.pictures import encode, noise, write_echo
from tests.support import Server, eventually, write_model

PREDICTION = "tensorflow.serving.PredictionService"
MODELS = "tensorflow.serving.ModelService"
RELOAD = f"{MODELS}/HandleReloadConfigRequest"
TFSERVING = ("tfserving", "--http-port=0", "--grpc-port=0")
ADMIN = [("authorization", "Bearer root")]
Example = message_class("tensorflow.Example")

SIZES = """
class Sizes(Model):
    inputs = [TensorSpec("inputs", "BYTES", [-1])]
    outputs = [TensorSpec("classes", "BYTES", [-1, 1]), TensorSpec("scores", "FP32", [-1, 1])]

    def predict(self, inputs):
        records = inputs["inputs"]
        return {"classes": records[:, None], "scores": [[float(len(x))] for x in records]}
"""
THREADS = """
import threading

class Threads(Model):
    inputs = [TensorSpec("a", "FP32", None), TensorSpec("b", "BYTES", None, optional=True)]
    outputs = [TensorSpec("sum", "FP64", []), TensorSpec("has_thread", "BOOL", [])]

    def predict(self, inputs):
        has_thread = any(x.name.startswith("codec") for x in threading.enumerate())
        return {"sum": inputs["a"].sum(dtype=np.float64), "has_thread": has_thread}
"""


def tensor(dtype, shape, **values):
    return {"dtype": dtype, "tensor_shape": {"dim": [{"size": x} for x in shape]}, **values}


def predict(channel, name, inputs, **spec):
    return call(channel, f"{PREDICTION}/Predict", model_spec={"name": name, **spec}, inputs=inputs)


def factor(channel, name="m", **spec):
    reply = predict(channel, name, {"x": tensor("DT_INT64", [1], int64_val=[1])}, **spec)
    return reply.outputs["y"].int64_val[0]


def refusal(function, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        function(*arguments, **options)
    return caught.value.code().name, caught.value.details()


def example(text):
    return filled(Example, features={"feature": {"t": {"bytes_list": {"value": [text]}}}})


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tfserving")
    models = folder / "models"
    gate = Gate(models)
    gate.write(1, config="labels = { stable = 1 }")
    gate.write(2)
    write_model(models, "sizes", SIZES)
    write_model(models, "threads", THREADS)
    write_echo(models, "picture")
    flags = ["--grpc-port=0", "--max-body-size=16MiB", "--max-held-size=64MiB"]
    server = Server(folder, models, *flags, env={"TENSORGATE_ADMIN_KEYS": "root"})
    with server, connect(server.grpc_address) as channel:
        yield server, channel


@pytest.fixture
def channel(site):
    return site[1]


def test_a_small_request_that_fills_much_is_decoded_on_the_thread(channel):
    def run(size):
        reply = predict(channel, "threads", {"a": tensor("DT_FLOAT", [size], float_val=[1, 2])})
        return reply.outputs["sum"].double_val[0], reply.outputs["has_thread"].bool_val[0]

    assert run(1000) == (1999, False)
    assert run(2**21) == (2**22 - 1, True)


def test_the_body_limit_holds_for_all_that_a_request_fills_in(channel):
    inputs = {"a": tensor("DT_FLOAT", [3 << 20]), "b": tensor("DT_STRING", [1 << 20])}
    code, text = refusal(predict, channel, "threads", inputs)
    assert code == "RESOURCE_EXHAUSTED"
    assert "20971520 bytes, past the limit of 16777216 (max_body_size)" in text
    inputs = {"b": tensor("DT_STRING", [1 << 15], string_val=[b"x" * 1000])}
    assert "input 'b': filling the shape [32768]" in refusal(predict, channel, "threads", inputs)[1]


def test_a_label_chooses_the_version_and_the_reply_gives_its_number(server, channel):
    inputs = {"x": tensor("DT_INT64", [], int64_val=[5])}
    reply = predict(channel, "m", inputs, version_label="stable")
    assert (reply.outputs["y"].int64_val, reply.model_spec.version.value) == ([5], 1)
    assert factor(channel) == 2
    assert metric(server, "requests_total", model="m", protocol="tfserving-grpc") == 2
    spec = {"name": "m", "version_label": "stable"}
    fields = {"model_spec": spec, "metadata_field": ["signature_def"]}
    assert call(channel, f"{PREDICTION}/GetModelMetadata", **fields).model_spec.version.value == 1
    statuses = call(channel, f"{MODELS}/GetModelStatus", model_spec=spec).model_version_status
    assert [(x.version, x.state) for x in statuses] == [(2, 30), (1, 30)]


def test_an_image_input_takes_encoded_files(channel):
    pixels = noise(3, 4)
    inputs = {"x": tensor("DT_STRING", [1], string_val=[encode(pixels)])}
    (output,) = predict(channel, "picture", inputs).outputs.values()
    assert output.int_val == pixels.ravel().tolist()


def test_classify_copies_the_context_into_each_example(channel):
    context, examples = example(b"shared"), [example(b"own"), Example()]
    given = {"example_list_with_context": {"examples": examples, "context": context}}
    reply = call(channel, f"{PREDICTION}/Classify", model_spec={"name": "sizes"}, input=given)
    records = [context.SerializeToString() + x.SerializeToString() for x in examples]
    found = [(x.label, x.score) for row in reply.result.classifications for x in row.classes]
    assert found == [(record.decode(), len(record)) for record in records]


@pytest.mark.parametrize(
    ("method", "context", "count", "code", "text"),
    [
        ("Regress", b"", 1, "INVALID_ARGUMENT", "is not for Regress"),
        ("Classify", b"\xff", 1, "INVALID_ARGUMENT", "a label that is not UTF-8; use Predict"),
        ("Classify", b"x" * 10_000, 10_000, "RESOURCE_EXHAUSTED", "max_held_size"),
        ("Classify", b"x" * 10_000, 30_000, "INVALID_ARGUMENT", "is copied into each example"),
    ],
    ids=["signature", "label", "budget", "limit"],
)
def test_examples_that_cannot_be_answered(channel, method, context, count, code, text):
    given = {"example_list_with_context": {"examples": [{}] * count, "context": example(context)}}
    fields = {"model_spec": {"name": "sizes"}, "input": given}
    came = refusal(call, channel, f"{PREDICTION}/{method}", **fields)
    assert came[0] == code
    assert text in came[1]


def test_no_task_runs_unless_all_can(server, channel):
    def task(signature):
        spec = {"name": "sizes", "signature_name": signature}
        return {"model_spec": spec, "method_name": "tensorflow/serving/classify"}

    def multi(*signatures):
        given = {"example_list": {"examples": [{}]}}
        tasks = list(map(task, signatures))
        return call(channel, f"{PREDICTION}/MultiInference", tasks=tasks, input=given)

    (result,) = multi("").results
    assert result.model_spec.signature_name == "serving_default"
    before = metric(server, "requests_total", model="sizes", status=200)
    assert "unknown signature 'other'" in refusal(multi, "", "other")[1]
    assert "is in two tasks" in refusal(multi, "", "serving_default")[1]
    assert "at least one task" in refusal(multi)[1]
    assert metric(server, "requests_total", model="sizes", status=200) == before > 0


SPEC = {"name": "sizes", "version": {"value": 1}, "signature_name": "serving_default"}
GIVEN = {"example_list_with_context": {"examples": [example(b"a")], "context": example(b"b")}}
TASK = {"model_spec": SPEC, "method_name": "tensorflow/serving/classify"}
REQUESTS = {
    f"{PREDICTION}/Predict": {"model_spec": SPEC, "inputs": {"inputs": tensor("DT_STRING", [2])}},
    f"{PREDICTION}/Classify": {"model_spec": SPEC, "input": GIVEN},
    f"{PREDICTION}/MultiInference": {"tasks": [TASK], "input": GIVEN},
    f"{PREDICTION}/GetModelMetadata": {"model_spec": SPEC, "metadata_field": ["signature_def"]},
    f"{MODELS}/GetModelStatus": {"model_spec": SPEC},
    RELOAD: {"config": {"model_config_list": {"config": [{"name": "m", "base_path": "m"}]}}},
}


@pytest.mark.parametrize("name", REQUESTS)
def test_a_mutated_message_is_answered_or_blamed_on_its_caller(channel, name):
    method, rng = POOL.FindMethodByName(name.replace("/", ".")), random.Random(3)
    data = filled(message_class(method.input_type.full_name), **REQUESTS[name]).SerializeToString()
    codes = set()
    for _ in range(150):
        reply = channel.unary_unary(f"/{name}").future(mutated(rng, data), 20, ADMIN)
        codes.add(reply.code().name)
    assert codes - {"OK", "NOT_FOUND", "FAILED_PRECONDITION", "UNIMPLEMENTED"} == {
        "INVALID_ARGUMENT"
    }


def test_a_repository_has_no_config_to_replace(channel):
    config = {"model_config_list": {}}
    code, text = refusal(call, channel, RELOAD, ADMIN, config=config)
    assert (code, "tensorgate tfserving" in text) == ("FAILED_PRECONDITION", True)
    assert factor(channel, version={"value": 1}) == 1


def reload(channel, *entries, metadata=ADMIN):
    return call(channel, RELOAD, metadata, config={"model_config_list": {"config": entries}})


def test_the_reload_is_off_by_default(repository, serve):
    Gate(repository).write()
    flags = ["--model_name=m", f"--model_base_path={repository}/m", "--tfserving-tensor-content"]
    # A refused config must not be turned into text, which is slow.
    setup = "import google.protobuf.text_format as text\ntext.MessageToString = lambda _: 1 / 0\n"
    with connect(serve(*flags, command=TFSERVING, setup=setup).grpc_address) as channel:
        code, text = refusal(reload, channel)
        assert (code, "admin key" in text) == ("PERMISSION_DENIED", True)
        reply = predict(channel, "m", {"x": tensor("DT_INT64", [2], int64_val=[1, -9])})
        assert reply.outputs["y"].tensor_content == np.int64([1, -9]).tobytes()


def test_explicit_mode_allows_the_reload(repository, serve):
    Gate(repository).write()
    flags = [f"--model_base_path={repository}/m", "--model-control-mode=explicit"]
    with connect(serve(*flags, command=TFSERVING).grpc_address) as channel:
        reload(channel, {"name": "né", "base_path": f"{repository}/m"}, metadata=())
        assert factor(channel, "né") == 1


def test_a_reload_reaches_every_worker_and_fails_no_call(repository, serve, tmp_path):
    kept, dropped, added = Gate(repository), Gate(repository, "old"), Gate(repository, "new")
    for gate, version in [(kept, 1), (kept, 2), (dropped, 1), (added, 7)]:
        gate.write(version)
    m, new = ({"name": name, "base_path": f"{repository}/{name}"} for name in ("m", "new"))
    (file := tmp_path / "models.config").write_text(
        'model_config_list { config { name: "m" base_path: "models/m" } '
        'config { name: "old" base_path: "models/old" } }'
    )
    flags = [f"--model_config_file={file}", "--workers=2"]
    server = serve(*flags, command=TFSERVING, env={"TENSORGATE_ADMIN_KEYS": "root"})

    with connect(server.grpc_address) as channel, traffic(server):
        assert refusal(reload, channel, metadata=())[0] == "UNAUTHENTICATED"
        for wrong, text in [([m, m], "name of its own"), ([m | {"base_path": "m"}], "absolute")]:
            code, came = refusal(reload, channel, *wrong)
            assert (code, text in came) == ("INVALID_ARGUMENT", True)
        assert factor(channel, "old") == 1

        m |= {"model_version_policy": {"all": {}}, "version_labels": {"stable": 1}}
        with added.marker("hold-load"):
            reloading = threading.Thread(target=reload, args=[channel, m, new])
            reloading.start()
            eventually(lambda: added.events("loading"), "the load to begin")
            assert factor(channel) == 2
            assert reloading.is_alive()
        reloading.join()
        assert len(added.events("loading")) == len(dropped.events("unload")) == 2
        for _ in range(6):
            with connect(server.grpc_address) as other:
                assert (factor(other, "new"), factor(other, version_label="stable")) == (7, 1)
                assert refusal(factor, other, "old")[0] == "NOT_FOUND"

        code, text = refusal(reload, channel, m, new | {"name": "typo", "base_path": "/absent"})
        assert code == "INVALID_ARGUMENT"
        assert "model 'typo' did not load: its base path /absent does not exist" in text
