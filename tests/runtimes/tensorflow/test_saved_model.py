import base64
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.http as triton

from tensorgate.errors import Code, Origin
from tensorgate.util.protobuf.wire import delimited
from tests.gates import metric
from tests.runtimes.in_process import fault_of
from tests.support import Server

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

TFSERVING = ("tfserving", "--http-port=0")


def start(folder, repository, *flags):
    entries = "".join(
        f'config {{ name: "{model.name}" base_path: "{model}" model_platform: "tensorflow" }}\n'
        for model in repository.iterdir()
    )
    (folder / "models.config").write_text(f"model_config_list {{\n{entries}}}\n")
    return Server(folder, f"--model_config_file={folder}/models.config", *flags, command=TFSERVING)


@pytest.fixture(scope="module")
def server(exported, tmp_path_factory):
    with start(tmp_path_factory.mktemp("plain"), exported[0]) as server:
        yield server


@pytest.fixture(scope="module", params=["batching off", "batching on"])
def either(request, exported, tmp_path_factory):
    if request.param == "batching off":
        yield request.getfixturevalue("server")
        return
    folder = tmp_path_factory.mktemp("batching")
    (folder / "batching").write_text(
        "max_batch_size {value: 4} batch_timeout_micros {value: 50000}"
    )
    flags = ["--enable_batching", f"--batching_parameters_file={folder}/batching"]
    with start(folder, exported[0], *flags) as server:
        yield server
        assert metric(server, "batch_rows_sum") > metric(server, "batch_rows_count")


def b64(data):
    return {"b64": base64.b64encode(data).decode()}


def post(server, verb, **body):
    return server.http.post(f"/v1/models/linear:{verb}", json=body)


def test_a_keras_model_that_takes_jpegs_equals_tensorflow(tf, exported, either):
    pixels = np.random.default_rng(0).integers(0, 256, (8, 40, 30, 3), np.uint8)
    jpegs = [tf.io.encode_jpeg(image // (index + 1)).numpy() for index, image in enumerate(pixels)]
    with ThreadPoolExecutor(9) as pool:
        *replies, bad = pool.map(
            lambda jpeg: either.predict("photos", instances=[b64(jpeg)]), [*jpegs, b"no photo"]
        )
    served = [reply.json()["predictions"][0] for reply in replies]
    direct = exported[1]["photos"](tf.constant(jpegs))["scores"]
    np.testing.assert_allclose(served, direct, rtol=1e-5)
    assert bad.status_code == 400
    assert "Unknown image file format" in bad.json()["error"]


def test_a_text_model_with_a_lookup_table_equals_tensorflow(tf, exported, either):
    words = ["köln", "tea", "milk", "coffee", ""]
    with ThreadPoolExecutor(5) as pool:
        replies = list(pool.map(lambda word: either.predict("words", instances=[word]), words))
    direct = exported[1]["words"](tf.constant(words))
    assert [reply.json()["predictions"][0] for reply in replies] == [
        {"id": int(number), "word_bytes": b64(word)}
        for number, word in zip(direct["id"], direct["word_bytes"].numpy(), strict=True)
    ]


@pytest.mark.parametrize(
    ("model", "body", "reply"),
    [
        ("linear", {"instances": [1.0, 2.0]}, {"predictions": [4.0, 7.0]}),
        ("linear", {"inputs": 2.0}, {"outputs": 7.0}),
        ("toolbox", {"inputs": [[0, 2], [1, 1]]}, {"outputs": [[2, 5], [3, 3]]}),
    ],
)
def test_declared_shapes_are_not_checked(server, model, body, reply):
    assert server.predict(model, **body).json() == reply


def test_a_refusal_by_the_graph_points_to_an_odd_shape(server):
    error = server.predict("photos", inputs=[["a"]]).json()["error"]
    assert error.endswith(
        "expected shape [-1] (-1 is any size), got [1, 1]; drop the outer dimension: [1]"
    )


def test_variables_keep_their_state(server):
    totals = [server.predict("linear", inputs=2, signature_name="add").json() for _ in range(2)]
    assert totals == [{"outputs": 2.0}, {"outputs": 4.0}]
    assert server.predict("linear", inputs={}, signature_name="total").json() == {"outputs": 4.0}
    assert server.predict("toolbox", inputs=5, signature_name="count").json() == {"outputs": 5}


def test_a_tensor_may_be_fed_and_fetched(server):
    reply = server.predict("linear", inputs=[[1.5]], signature_name="same")
    assert reply.json() == {"outputs": {"a": [[1.5]], "b": [[1.5]]}}


def test_scalar_strings_keep_their_nuls(server):
    reply = server.predict("toolbox", inputs="a\0", signature_name="length")
    assert reply.json() == {"outputs": {"length": 2, "twice": "a\0a\0"}}


def test_v2_calls_any_signature_in_binary(server):
    tensor = triton.InferInput("text", [], "BYTES")
    tensor.set_data_from_numpy(np.array(b"\xff\0", object))
    word = triton.InferInput("word", [1], "BYTES")
    word.set_data_from_numpy(np.array([b"coffee"], object))
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        named = client.infer("toolbox", [tensor], parameters={"signature_name": "length"})
        assert named.as_numpy("twice").item() == b"\xff\0\xff\0"
        assert client.infer("words", [word]).as_numpy("id").tolist() == [1]
        assert client.get_model_metadata("words")["platform"] == "tensorflow_savedmodel"


@pytest.mark.parametrize(
    ("verb", "signature", "results"),
    [
        ("regress", "regress", [7.0, 31.0]),
        ("classify", "classify", [[["up", 7.0], ["down", -7.0]], [["up", 31.0], ["down", -31.0]]]),
        ("classify", "scores_only", [[["", 7.0], ["", -7.0]], [["", 31.0], ["", -31.0]]]),
        ("classify", "classes_only", [[["up", 0.0], ["down", 0.0]]] * 2),
    ],
)
def test_examples_override_their_context(server, verb, signature, results):
    body = {"signature_name": signature, "context": {"x": 10.0}, "examples": [{"x": 2.0}, {}]}
    assert post(server, verb, **body).json() == {"results": results}


@pytest.mark.parametrize(
    ("verb", "body", "mention"),
    [
        ("regress", {"examples": [{"x": 1.0}]}, "'regress', 'regress_wide'"),
        ("classify", {"signature_name": "regress", "examples": [{}]}, "'classify'"),
        ("regress", {"signature_name": "regress_wide", "examples": [{"x": 1.0}]}, "[1, 2]"),
        (
            "regress",
            {"signature_name": "regress", "examples": [{"x": 1}]},
            "Data types don't match",
        ),
        ("regress", {"signature_name": "regress", "examples": [{}]}, "Feature: x"),
        ("regress", {"signature_name": "regress", "instances": [1.0]}, '"examples"'),
    ],
)
def test_a_wrong_call_with_examples_says_why(server, verb, body, mention):
    reply = post(server, verb, **body)
    assert reply.status_code == 400
    assert mention in reply.json()["error"]


@pytest.mark.parametrize(
    ("signature", "value", "status", "mention"),
    [
        ("", [7], 400, "is not in [0, 3)"),
        ("broadcast", [1.0], 501, "Broadcast between"),
        ("brain", [3.4e38], 400, "BF16 holds"),
        ("__saved_model_init_op", [1.0], 400, "unknown signature"),
    ],
)
def test_errors_get_tf_servings_statuses(server, signature, value, status, mention):
    reply = server.predict("toolbox", inputs=value, signature_name=signature)
    assert reply.status_code == status
    assert mention in reply.json()["error"]
    assert ".py" not in reply.json()["error"]


def test_bf16(server):
    reply = server.predict("toolbox", inputs=[1.5, 257], signature_name="brain")
    assert reply.json() == {"outputs": [1.5, 256.0]}


def test_tensorflows_refusal_is_not_blamed_on_the_caller(exported):
    fault = fault_of(exported[0] / "toolbox", {"slot": [7]})
    assert (fault.code, fault.origin) == (Code.INVALID_ARGUMENT, Origin.FRAMEWORK)


def test_metadata_is_the_models_own(server):
    linear = server.http.get("/v1/models/linear/versions/7/metadata").json()
    assert linear["model_spec"]["version"] == "7"
    regress = linear["metadata"]["signature_def"]["signature_def"]["regress"]
    assert regress["inputs"]["inputs"] == {"dtype": "DT_FLOAT", "name": "Placeholder_2:0"}
    words = server.http.get("/v1/models/words/metadata").json()
    assert set(words["metadata"]["signature_def"]["signature_def"]) == {
        "serving_default",
        "__saved_model_init_op",
    }


def write_warmup(tf, version_folder, *logs):
    (version_folder / "assets.extra").mkdir()
    with tf.io.TFRecordWriter(f"{version_folder}/assets.extra/tf_serving_warmup_requests") as file:
        for kind, signature, content in logs:
            model_spec = delimited(1, delimited(3, signature.encode()))
            file.write(delimited(kind, delimited(1, model_spec + delimited(2, content))))


def test_warm_up_records_run_before_traffic_and_must_pass(tf, exported, repository, serve):
    def predict_log(signature, name, value):
        tensor = tf.make_tensor_proto(value).SerializeToString()
        return 6, signature, delimited(1, name.encode()) + delimited(2, tensor)

    def regress_log(feature):
        floats = delimited(2, delimited(1, struct.pack("<f", 1)))
        example = delimited(1, delimited(1, delimited(1, feature) + delimited(2, floats)))
        return 3, "regress", delimited(1, delimited(1, example))

    for version, feature in ((1, b"x"), (2, b"y")):
        folder = shutil.copytree(exported[0] / "linear/00000007", repository / f"m/{version}")
        write_warmup(tf, folder, predict_log("add", "step", 1.5), regress_log(feature))
    (shutil.copytree(exported[0] / "linear/00000007", repository / "m/3") / "variables").rename(
        repository / "m/3/elsewhere"
    )
    server = serve(
        *("--model_name=m", f"--model_base_path={repository}/m"),
        "--num_request_iterations_for_warmup=2",
        command=TFSERVING,
    )
    assert server.predict("m", inputs={}, signature_name="total").json() == {"outputs": 3.0}
    half_copied, failed, serving = server.http.get("/v1/models/m").json()["model_version_status"]
    assert (half_copied["state"], half_copied["status"]["error_code"]) == ("END", "NOT_FOUND")
    assert failed["state"] == "END"
    assert "tf_serving_warmup_requests: record 2" in failed["status"]["error_message"]
    assert (serving["version"], serving["state"]) == ("1", "AVAILABLE")
