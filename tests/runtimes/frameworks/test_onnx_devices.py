"""ONNX models and GPUs. A stand-in plays the GPU build, and runs the graphs on the CPU."""

from types import SimpleNamespace

import numpy as np
import pytest

import tensorgate
from tensorgate.contract import Request
from tensorgate.errors import LoadFailure, ModelFailure, Reason
from tensorgate.repository.scan import read_model
from tensorgate.runtimes.onnx.runtime import OnnxRuntime
from tensorgate.runtimes.triton.config import placements_of
from tensorgate.runtimes.triton.onnx import TritonOnnxRuntime
from tests.runtimes.frameworks.instances import device_of, source
from tests.runtimes.triton.test_onnx import BACKEND, onnxruntime, write_graph

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


@pytest.fixture
def file(repository):
    write_graph(repository, "m", [2])
    return repository / "m/1/model.onnx"


@pytest.fixture(autouse=True)
def cpu_build(machine, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU])


@pytest.fixture
def gpu_build(cpu_build, machine, monkeypatch):
    """Like the real one, it drops CUDA without an exception if its libraries are not loaded."""
    machine(2)
    state = SimpleNamespace(has_libraries=True, is_preloaded=False, sessions=[])

    class Session(onnxruntime.InferenceSession):
        def __init__(self, file, options, providers, **more):
            self.gpu = None
            if providers[0] != CPU and state.has_libraries and state.is_preloaded:
                self.gpu = providers[0][1]["device_id"]
                if self.gpu > 1:
                    raise RuntimeError("CUDA failure 101: invalid device ordinal")
            super().__init__(file, options, [CPU])
            state.sessions.append(self)

        def get_providers(self):
            return [CPU] if self.gpu is None else [CUDA, CPU]

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    preload = lambda: setattr(state, "is_preloaded", True)  # noqa: E731
    monkeypatch.setattr(onnxruntime, "preload_dlls", preload, raising=False)
    return state


@pytest.mark.parametrize(
    ("device", "got", "gpu"),
    [("auto", "cuda:0", 0), ("cuda", "cuda:0", 0), ("cuda:1", "cuda:1", 1), ("cpu", "cpu", None)],
)
def test_the_device_is_used_and_named(gpu_build, file, caplog, device, got, gpu):
    (file.parents[1] / "model.toml").write_text(f'device = "{device}"')
    assert device_of(file.parents[1]) == got
    (session,) = gpu_build.sessions
    assert (session.gpu, session._enable_fallback) == (gpu, False)
    assert "runs on the CPU" not in caplog.text


@pytest.mark.parametrize("gpus", [0, 1])
def test_auto_says_why_it_leaves_a_gpu_unused(machine, file, caplog, gpus):
    machine(gpus)
    for instance in range(2):
        assert OnnxRuntime(source(file, instance)).description.device == "cpu"
    assert caplog.text.count("has a GPU, but this build of ONNX Runtime has no CUDA") == gpus


def test_cuda_fails_on_the_cpu_build(file):
    with pytest.raises(LoadFailure, match=r"uninstall -y onnxruntime .*'\.\[onnx-gpu\]'"):
        OnnxRuntime(source(file, device="cuda"))


def test_missing_libraries_are_a_warning_or_a_failure(gpu_build, file, caplog):
    gpu_build.has_libraries = False
    assert OnnxRuntime(source(file)).description.device == "cpu"
    assert "cannot use cuda:0" in caplog.text
    with pytest.raises(LoadFailure, match="Check the NVIDIA driver"):
        OnnxRuntime(source(file, device="cuda"))


def test_a_gpu_that_is_not_there_fails_with_the_cause(gpu_build, file):
    with pytest.raises(LoadFailure, match=r"cannot use cuda:7: .*invalid device ordinal"):
        OnnxRuntime(source(file, device="cuda:7"))


def test_a_fatal_cuda_error_is_a_lost_device(gpu_build, file, monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA failure 700: an illegal memory access was encountered ; GPU=0")

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", fail)
    runtime = OnnxRuntime(source(file))
    with pytest.raises(ModelFailure) as raised:
        runtime.run(Request({"x": np.float32([1, 2])}, ("y",)))
    assert raised.value.reason is Reason.DEVICE_LOST


def triton_instances(file, groups, **config):
    (file.parents[1] / "config.pbtxt").write_text(f"{BACKEND} instance_group [{groups}]")
    manifest = read_model("m", file.parents[1]).specs[0].manifest
    sources = [
        source(file, x, manifest, **config) for x in range(len(placements_of(manifest.config)))
    ]
    return [TritonOnnxRuntime(x).description for x in sources]


@pytest.mark.parametrize(
    ("device", "devices"),
    [
        ("auto", ["cpu", "cuda:0", "cuda:1"]),
        ("cuda", ["cuda:0", "cuda:0", "cuda:1"]),
        ("cuda:1", ["cuda:1"] * 3),
        ("cpu", ["cpu"] * 3),
    ],
)
def test_each_triton_instance_has_its_own_device(gpu_build, file, device, devices):
    found = triton_instances(file, "{ kind: KIND_CPU }, { kind: KIND_GPU }", device=device)
    assert [x.device for x in found] == devices


def test_a_gpu_group_on_the_cpu_build_warns_once_for_each_gpu(machine, file, caplog):
    machine(2)
    found = triton_instances(file, "{ kind: KIND_GPU count: 2 }")
    assert [x.device for x in found] == ["cpu"] * 4
    assert caplog.text.count("runs on the CPU: its instance_group is on GPU") == 2
    (group,) = found[0].manifest_config["instance_group"]
    assert (group["kind"], group["gpus"]) == ("KIND_CPU", [])


def test_a_gpu_group_that_names_an_absent_gpu_fails(machine, file):
    machine(2)
    config = BACKEND + "instance_group { kind: KIND_GPU gpus: 7 }"
    (file.parents[1] / "config.pbtxt").write_text(config)
    with pytest.raises(ValueError, match=r"there is no GPU 7; this machine has \[0, 1\]"):
        tensorgate.load(file.parents[1])
