"""TensorFlow's options that hold for a whole process. A stand-in lists the GPUs."""

import threading
from pathlib import Path

import pytest

from tensorgate.errors import Code, Fault, LoadFailure, Origin, Reason
from tests.runtimes.frameworks.instances import source

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def tf(machine, monkeypatch):
    """Each test starts as a new process on the CPU build does."""
    from tensorgate.runtimes.tensorflow import saved_model

    monkeypatch.setattr("tensorgate.runtimes.tensorflow.session._fixed", {})
    monkeypatch.setattr(saved_model.tf.config, "list_physical_devices", lambda kind: [])
    monkeypatch.setattr(saved_model.tf.test, "is_built_with_cuda", lambda: False)
    return saved_model.tf


@pytest.fixture
def two_gpus(tf, machine, monkeypatch):
    machine(2)
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: ["GPU:0", "GPU:1"])


def opened(device="auto", **options):
    from tensorgate.runtimes.tensorflow.session import open_session

    return open_session(source(Path("saved_model.pb"), device=device, saved_model=options))


def test_the_cpu_build_is_silent_only_where_no_gpu_is_expected(tf, machine, caplog):
    assert (opened()[1], caplog.text) == ("cpu", "")
    assert opened(gpu_memory_fraction=0.5)[1] == "cpu"
    assert "a GPU memory fraction is set, but this build of TensorFlow" in caplog.text
    machine(1)
    assert opened()[1] == "cpu"
    assert "this machine has a GPU, but this build of TensorFlow" in caplog.text
    with pytest.raises(LoadFailure, match=r"'\.\[tensorflow-gpu\]'"):
        opened("cuda")


def test_a_process_keeps_to_its_first_gpu(two_gpus):
    with pytest.raises(LoadFailure, match="finds only 2 GPUs"):
        opened("cuda:2")
    for device in ("cuda:1", "auto", "cuda"):
        session, got = opened(device)
        assert (got, session._config.gpu_options.visible_device_list) == ("cuda:1", "1")
    assert opened("cpu")[1] == "cpu"
    with pytest.raises(LoadFailure, match='cuda:1 for this whole process; set execution = "proc'):
        opened("cuda:0")


@pytest.mark.parametrize(
    ("name", "first", "second"), [("intra_op_threads", 2, 3), ("gpu_memory_fraction", 0.2, 0.3)]
)
def test_an_option_that_comes_too_late_gets_a_warning(two_gpus, caplog, name, first, second):
    for options in ({name: first}, {name: first}, {}):
        opened(**options)
    assert not caplog.text
    opened(**{name: second})
    assert f"{name} = {second} has no effect, as an earlier model made it {first}" in caplog.text


def test_each_model_gets_its_own_number_of_inter_op_threads(tf):
    for count in (1, 5):
        session, _ = opened(inter_op_threads=count)
        meeting = threading.Barrier(count, timeout=30)
        with session, session.graph.as_default():
            waits = [tf.compat.v1.py_func(meeting.wait, [], tf.int64) for _ in range(count)]
            assert sorted(session.run(waits)) == list(range(count))


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("InternalError", "CUDA_ERROR_ILLEGAL_ADDRESS: an illegal memory access", None),
        ("InvalidArgumentError", "no number: CUDA illegal memory access", Code.INVALID_ARGUMENT),
        ("OutOfRangeError", "past the end", Code.OUT_OF_RANGE),
        ("NotFoundError", "no such table", Code.NOT_FOUND),
        ("UnimplementedError", "no such kernel", Code.UNIMPLEMENTED),
        ("DataLossError", "a bad record", Code.DATA_LOSS),
    ],
)
def test_an_error_keeps_its_code_unless_the_gpu_is_lost(tf, kind, text, expected):
    from tensorgate.runtimes.tensorflow.saved_model import _Function

    def fail():
        raise getattr(tf.errors, kind)(None, None, text)

    with opened()[0] as session:
        function = _Function(session, "f", tf.compat.v1.saved_model.build_signature_def())
    function._prepared = lambda _: ((), fail)
    with pytest.raises(Fault) as raised:
        function({}, ())
    fault = raised.value
    assert kind in fault.trace
    if expected:
        assert (fault.code, fault.origin, fault.reason) == (
            expected,
            Origin.FRAMEWORK,
            Reason.OTHER,
        )
    else:
        assert fault.reason is Reason.DEVICE_LOST
