"""TF-Serving's cases and more, sent through tensorflow-serving-api's own stubs."""

import importlib
import shutil

import grpc
import numpy as np
import pytest

from tests.conformance.grpc import run
from tests.conformance.grpc.test_inference import channel_to, each_case_of
from tests.conformance.test_cases import write_models
from tests.grpc.support import connect
from tests.support import Server, eventually

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]


def export_like_upstreams_test_models(tf, folder):
    """One graph with the signatures that the cases use of three of TF-Serving's test models."""
    v1 = tf.compat.v1
    info, define = v1.saved_model.build_tensor_info, v1.saved_model.build_signature_def
    with tf.Graph().as_default(), v1.Session() as session:
        records = v1.placeholder(tf.string, name="tf_example")
        parsed = v1.parse_example(records, {"x": tf.io.FixedLenFeature([1], tf.float32)})["x"]
        x = tf.identity(tf.reshape(parsed, [-1, 1]), "x")
        y, y2 = tf.identity(x / 2 + 2, "y"), x / 2 + 3
        counter = v1.Variable(0.0, use_resource=False)
        examples, method = {"inputs": info(records)}, "tensorflow/serving/{}".format
        signatures = {
            "serving_default": define({"x": info(x)}, {"y": info(y)}, method("predict")),
            "regress_x_to_y": define(examples, {"outputs": info(y)}, method("regress")),
            "regress_x_to_y2": define(examples, {"outputs": info(y2)}),
            "classify_x_to_y": define(examples, {"scores": info(y)}),
            "classify_x2_to_y3": define({"inputs": info(x)}, {"scores": info(y2)}),
            "reset_counter": define({}, {"output": info(v1.assign(counter, 0))}),
            "count": define({}, {"n": info(counter), "more": info(v1.assign_add(counter, 1))}),
        }
        session.run(v1.global_variables_initializer())
        for name in ("half_plus_two", "half_plus_two_tf2", "counter"):
            builder = v1.saved_model.Builder(str(folder / name / "00000123"))
            builder.add_meta_graph_and_variables(session, ["serve"], signatures)
            builder.save()


def export_with_a_default(tf, folder):
    spec = tf.TensorSpec([2], tf.float32)

    @tf.function(input_signature=[spec, spec])
    def scale(x, by=tf.constant([0.1, 3.0])):  # noqa: B008
        return {"y": x * by}

    tf.saved_model.save(tf.Module(), str(folder), signatures=scale)


@pytest.fixture(scope="module")
def tf():
    return importlib.import_module("tensorflow")


@pytest.fixture(scope="module")
def models(tf, tmp_path_factory):
    models = write_models(tmp_path_factory.mktemp("tfserving"), "native", "tfserving")
    export_like_upstreams_test_models(tf, models)
    export_with_a_default(tf, models / "scale/1")
    shutil.copytree(models / "counter", models / "rolling")
    return models


@pytest.fixture(scope="module")
def channel(models):
    with channel_to(models.parent, models, "--poll-interval-s=0.2") as channel:
        yield channel


@each_case_of("tfserving")
def test_tfserving(channel, case):
    assert run.faults(channel, case, peer=False) == []


def predict(tf, channel, name, signature="", output_filter=(), **inputs):
    from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

    request = predict_pb2.PredictRequest(
        model_spec={"name": name, "signature_name": signature},
        inputs={key: tf.make_tensor_proto(value) for key, value in inputs.items()},
        output_filter=output_filter,
    )
    reply = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request)
    return {key: tf.make_ndarray(value).tolist() for key, value in reply.outputs.items()}


def test_predict_applies_a_signatures_defaults(tf, channel):
    assert predict(tf, channel, "scale", x=[1.0, 2.0]) == {"y": [float(np.float32(0.1)), 6]}
    assert predict(tf, channel, "scale", x=[1.0, 2.0], by=[4.0, 5.0]) == {"y": [4, 10]}
    with pytest.raises(grpc.RpcError, match="missing input 'x'"):
        predict(tf, channel, "scale")


def test_only_the_outputs_in_the_filter_are_computed(tf, channel):
    for _ in range(2):
        assert predict(tf, channel, "half_plus_two", "count", ["n"]) == {"n": 0}
    assert predict(tf, channel, "half_plus_two", "count", ["more"]) == {"more": 1}


def test_one_version_answers_all_tasks_during_a_rollout(models, channel):
    from tensorflow_serving.apis import inference_pb2, prediction_service_pb2_grpc

    request = inference_pb2.MultiInferenceRequest()
    for name in ("regress_x_to_y", "regress_x_to_y2", "classify_x_to_y"):
        spec, method = {"name": "rolling", "signature_name": name}, name.partition("_")[0]
        request.tasks.add(model_spec=spec, method_name=f"tensorflow/serving/{method}")
    request.input.example_list.examples.add().features.feature["x"].float_list.value.append(1)
    send = prediction_service_pb2_grpc.PredictionServiceStub(channel).MultiInference.future

    def version():
        for reply in [send(request) for _ in range(50)]:
            first, *others = (x.model_spec.version.value for x in reply.result().results)
            assert others == [first, first]
        return first

    shutil.copytree(models / "rolling/00000123", models / "rolling/124")
    eventually(lambda: version() == 124, "the new version")


def test_upstreams_client_reloads_the_config(tf, models, tmp_path):
    from tensorflow_serving.apis import model_management_pb2, model_service_pb2_grpc

    path = str(models / "tfs_double")
    flags = [f"--model_base_path={path}", "--model-control-mode=explicit", "--grpc-port=0"]
    server = Server(tmp_path, *flags, command=("tfserving", "--http-port=0"))
    request = model_management_pb2.ReloadConfigRequest()
    entry = request.config.model_config_list.config.add(name="twice", base_path=path)
    entry.model_platform, entry.version_labels["live"] = "tensorflow", 1
    entry.model_version_policy.specific.versions.append(1)
    entry.logging_config.sampling_config.sampling_rate = 0.5
    with server, connect(server.grpc_address) as channel:
        reply = model_service_pb2_grpc.ModelServiceStub(channel).HandleReloadConfigRequest(request)
        assert reply.status.error_code == 0
        assert predict(tf, channel, "twice", sample=[2.0]) == {"doubled": [4]}
        server.wait_for_log("logging_config has no meaning here")
