"""`triton_python_backend_utils` in plain Python, with no server."""

import json
import logging
import math
import runpy
import subprocess
import sys

import numpy as np
import pytest

import triton_python_backend_utils as pb_utils
from tensorgate import errors
from tensorgate.runtimes.triton.pb_utils.messages import to_arrays, to_outcome
from tests.runtimes.triton.folders import write_python
from tests.support import PATIENCE_S
from triton_python_backend_utils import (
    InferenceRequest,
    InferenceResponse,
    MetricFamily,
    Tensor,
    TritonError,
    TritonModelException,
)

TYPES = {
    "BOOL": np.bool_,
    **{f"UINT{bits}": getattr(np, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": getattr(np, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": getattr(np, f"float{bits}") for bits in (16, 32, 64)},
    "STRING": np.object_,
}


def test_a_model_file_runs_as_plain_python(repository):
    file = write_python(repository, "double") / "1/model.py"
    model = runpy.run_path(str(file))["TritonPythonModel"]()
    (response,) = model.execute([InferenceRequest(inputs=[Tensor("x", np.float32([1, 2]))])])
    assert pb_utils.get_output_tensor_by_name(response, "y").as_numpy().tolist() == [2, 4]
    assert pb_utils.get_output_tensor_by_name(response, "z") is None


def test_importing_it_brings_no_server():
    code = "import sys, triton_python_backend_utils; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=PATIENCE_S)
    assert not {"fastapi", "uvicorn", "onnxruntime"} & set(modules.split())


def test_types():
    assert {f"TYPE_{name}": x for name, x in TYPES.items()} == pb_utils.TRITON_STRING_TO_NUMPY
    for number, (name, kind) in enumerate(TYPES.items(), 1):
        assert pb_utils.triton_string_to_numpy(f"TYPE_{name}") is kind
        assert pb_utils.triton_to_numpy_type(number) is kind
        assert pb_utils.numpy_to_triton_type(kind) == number
        assert Tensor("t", np.zeros(1, kind)).triton_dtype() == number
    assert pb_utils.triton_to_numpy_type(0) is None
    assert pb_utils.numpy_to_triton_type(np.complex64) is None


def test_tensor():
    tensor = Tensor("t", np.zeros((2, 3), np.int8))
    tensor.as_numpy()[0, 0] = 1
    assert (tensor.name(), tensor.shape(), tensor.is_cpu()) == ("t", [2, 3], True)
    assert tensor.as_numpy().sum() == 1
    with pytest.raises(TypeError, match="NumPy array, got list"):
        Tensor("t", [1])
    with pytest.raises(TritonModelException, match="dtype=object"):
        Tensor("t", np.array(["a"]))
    with pytest.raises(TritonModelException, match="needs a name"):
        Tensor("", np.zeros(1))


def test_dlpack_shares_memory():
    array = np.arange(3.0)
    for source in (array, Tensor("t", array), Tensor("t", array).to_dlpack()):
        assert np.shares_memory(Tensor.from_dlpack("u", source).as_numpy(), array)


def test_strings_become_bytes():
    mixed = np.array([[b"a\0", "é"], [12, np.bytes_(b"b")]], object)
    arrays = to_arrays([Tensor("mixed", mixed), Tensor("fixed", np.array([b"a", b"bc"]))])
    assert arrays["mixed"].tolist() == [[b"a\0", "é".encode()], [b"12", b"b"]]
    assert (arrays["fixed"].dtype, arrays["fixed"].tolist()) == (object, [b"a", b"bc"])


def test_serialized_bytes():
    encoded = pb_utils.serialize_byte_tensor(np.array([b"a\0", b"", 1], object))
    assert encoded == b"\2\0\0\0a\0\0\0\0\0\1\0\0\0001"
    assert pb_utils.deserialize_bytes_tensor(encoded).tolist() == [b"a\0", b"", b"1"]
    with pytest.raises(TritonModelException, match="float64"):
        pb_utils.serialize_byte_tensor(np.zeros(1))


def test_request():
    tensor = Tensor("x", np.zeros(1))
    blank = InferenceRequest(inputs=[tensor])
    assert (blank.request_id(), blank.parameters(), blank.is_cancelled()) == ("", "{}", False)
    assert pb_utils.get_input_tensor_by_name(blank, "x") is tensor
    assert pb_utils.get_input_tensor_by_name(blank, "left out") is None
    full = InferenceRequest(
        request_id="r",
        correlation_id="c",
        requested_output_names=["y"],
        flags=pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END,
        timeout=5,
        parameters={"a": 1},
        preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0),
        trace=blank.trace(),
    )
    assert (full.request_id(), full.correlation_id()) == ("r", "c")
    assert (full.flags(), full.timeout(), full.requested_output_names()) == (2, 5, {"y"})
    assert json.loads(full.parameters()) == {"a": 1}


def test_a_sender_keeps_its_responses():
    sender, response = InferenceRequest().get_response_sender(), InferenceResponse()
    sender.send(response)
    sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    assert sender.responses == [response]
    with pytest.raises(TritonModelException, match="final response"):
        sender.send(response)


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ("INTERNAL", errors.ModelFailure),
        ("NOT_FOUND", errors.NotFound),
        ("UNAVAILABLE", errors.Unavailable),
        ("UNSUPPORTED", errors.Unsupported),
        *((x, errors.InvalidInput) for x in ("INVALID_ARG", "UNKNOWN", "ALREADY_EXISTS")),
        ("CANCELLED", errors.InvalidInput),
    ],
)
def test_an_error_wins_over_tensors(code, fault):
    error = TritonError("no", getattr(TritonError, code))
    response = InferenceResponse([Tensor("y", np.zeros(1))], error)
    assert (response.has_error(), response.error().message()) == (True, "no")
    assert type(to_outcome(response, ["y"])) is fault


def test_config_helpers():
    config = {"input": [{"name": "x"}], "output": [{"name": "y"}]}
    assert pb_utils.get_input_config_by_name(config, "x") == {"name": "x"}
    assert pb_utils.get_output_config_by_name(config, "y") == {"name": "y"}
    assert pb_utils.get_output_config_by_name(config, "x") is None
    assert not pb_utils.using_decoupled_model_transaction_policy(config)
    completed = pb_utils.ModelConfig(json.dumps(config))
    completed.set_model_transaction_policy({"decoupled": True})
    assert pb_utils.using_decoupled_model_transaction_policy(completed.as_dict())
    with pytest.raises(ValueError, match="another"):
        completed.set_model_transaction_policy({"decoupled": False})
    with pytest.raises(ValueError, match="name, data_type and dims"):
        completed.add_output({"name": "z", "data_type": "TYPE_FP32", "dims": [1], "optional": True})
    with pytest.raises(ValueError, match="unsupported type"):
        completed.add_input({"name": "z", "data_type": "FP32", "dims": [1]})


def test_logger(caplog, monkeypatch):
    logger, log = logging.getLogger("tensorgate.model"), pb_utils.Logger
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    with caplog.at_level(logging.DEBUG, logger.name):
        for write in (log.log_verbose, log.log_info, log.log_warn, log.log_error, log.log):
            write("100%s")
        log.log("100%s", log.ERROR)
    levels = ["DEBUG", "INFO", "WARNING", "ERROR", "INFO", "ERROR"]
    assert [(x.levelname, x.getMessage()) for x in caplog.records] == [(x, "100%s") for x in levels]


def test_metrics():
    counter = MetricFamily("calls", "Calls.", MetricFamily.COUNTER).Metric({"model": "m"})
    gauge = MetricFamily("level", "Level.", MetricFamily.GAUGE).Metric()
    sizes = MetricFamily("sizes", "Sizes.", MetricFamily.HISTOGRAM)
    counter.increment(2)
    gauge.set(5)
    gauge.increment(-1)
    assert (counter.value(), gauge.value()) == (2, 4)
    for misuse, words in (
        (lambda: counter.increment(-1), "cannot go down"),
        (lambda: counter.set(1), "has no set"),
        (lambda: gauge.observe(1), "has no observe"),
        (sizes.Metric(buckets=np.array([1, math.inf])).value, "has no value"),
        (sizes.Metric, "needs buckets"),
        (lambda: sizes.Metric({"a:b": "c"}, [1]), "label"),
        (lambda: MetricFamily("a b", "", MetricFamily.GAUGE), "metric"),
    ):
        with pytest.raises(TritonModelException, match=words):
            misuse()


@pytest.mark.parametrize(
    "call",
    [
        "get_model_dir()",
        "is_model_ready('m')",
        "load_model('m')",
        "unload_model('m')",
        "InferenceRequest(model_name='m').exec()",
    ],
)
def test_what_needs_a_server_says_so(call, monkeypatch):
    # Models that other tests loaded in this process may not have been collected yet.
    monkeypatch.setattr("tensorgate.runtimes.triton.pb_utils.host._hosts", set())
    with pytest.raises(TritonModelException, match=r"tensorgate\.load\(\)"):
        eval(call, vars(pb_utils))


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        ("Tensor(None, np.zeros(1))", TypeError),
        ("Tensor.from_dlpack('t', [1])", TritonModelException),
        ("Tensor('t', np.array([b'a'], object)).to_dlpack()", TritonModelException),
        ("TritonError('x', 'a')", TypeError),
        ("InferenceResponse([None])", TritonModelException),
        ("InferenceResponse([1])", TypeError),
        ("InferenceResponse(parameters={'a': object()})", TritonModelException),
        ("InferenceRequest(inputs=[None])", TritonModelException),
        ("InferenceRequest(requested_output_names=[''])", TritonModelException),
        ("InferenceRequest(requested_output_names='y')", TypeError),
        ("InferenceRequest(model_version=1.5)", TypeError),
        ("InferenceRequest(timeout=-1)", TypeError),
        ("InferenceRequest(correlation_id=1.5)", TritonModelException),
        ("InferenceRequest(parameters={1: 1})", TritonModelException),
        ("InferenceRequest(parameters='{}')", TritonModelException),
        ("MetricFamily('a', 'b', 5)", TypeError),
        ("is_model_ready('m', 'x')", TritonModelException),
    ],
)
def test_a_wrong_argument_raises_what_triton_raises(call, kind):
    with pytest.raises(kind):
        eval(call, {**vars(pb_utils), "np": np})


def test_names_that_few_models_use():
    import c_python_backend_utils

    assert c_python_backend_utils.Tensor is Tensor
    assert pb_utils.InferenceRequest().trace().get_context() is None
    assert pb_utils.TritonError("x").code().name == "INTERNAL"
    assert pb_utils.Logger.LogLevel.ERROR is pb_utils.Logger.ERROR
    assert pb_utils.ModelConfig("{}")._model_config == {}
    assert pb_utils.InferenceResponse(parameters={"k": 1}).parameters() == '{"k": 1}'
