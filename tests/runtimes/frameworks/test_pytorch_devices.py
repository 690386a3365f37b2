"""PyTorch's files and GPUs. The `meta` device and edited files stand in for CUDA."""

import io
import re
import zipfile

import numpy as np
import pytest

from tensorgate.contract import Request
from tensorgate.errors import Fault, InvalidInput, LoadFailure, Reason
from tests.runtimes.frameworks.instances import device_of, source

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

X = np.float32([[1, 2], [3, 4]])


@pytest.fixture
def torch(machine, monkeypatch):
    import torch

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return torch


@pytest.fixture
def module(torch):
    from tests.runtimes.torch_models import MakesATensor

    return MakesATensor().eval()


@pytest.fixture
def traced(torch, module, repository):
    torch.jit.trace(module, torch.tensor(X)).save(repository / "model.pt")
    return repository / "model.pt"


@pytest.fixture
def exported(torch, module, repository):
    sizes = [{0: torch.export.Dim("rows", max=4)}]
    program = torch.export.export(module, (torch.tensor(X),), dynamic_shapes=sizes)
    torch.export.save(program, repository / "model.pt2")
    return repository / "model.pt2"


def load(file, **config):
    from tensorgate.runtimes.pytorch import ExportedRuntime, ScriptRuntime

    return (ScriptRuntime if file.suffix == ".pt" else ExportedRuntime)(source(file, **config))


def run(runtime, x=X):
    return runtime.run(Request({"x": x}, ("output",)))["output"].tolist()


def edited(data, edit):
    copy = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(copy, "w") as new:
        for name in old.namelist():
            new.writestr(name, edit(name, old.read(name)))
    return copy.getvalue()


def as_if_made_on_a_gpu(name, data):
    if name.endswith(".json"):
        return re.sub(rb'"type": "cpu", "index": null', b'"type": "cuda", "index": 0', data)
    if name.endswith("/model.pt"):
        return edited(data, lambda _, x: x.replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:0"))
    return data.replace(b'device("cpu")', b'device("cuda:0")')


@pytest.mark.parametrize("kind", ["traced", "exported"])
@pytest.mark.parametrize("gpus", [0, 1])
def test_auto_says_why_it_leaves_a_gpu_unused(request, machine, caplog, kind, gpus):
    file = request.getfixturevalue(kind)
    machine(gpus)
    assert device_of(file.parent) == "cpu"
    assert caplog.text.count("runs on the CPU: this machine has a GPU, but PyTorch") == gpus


def test_a_program_exported_on_a_gpu_runs_on_the_cpu(exported):
    exported.write_bytes(edited(exported.read_bytes(), as_if_made_on_a_gpu))
    assert exported.read_bytes().count(b'"cuda"') > 2
    assert b"cuda:0" in exported.read_bytes()
    runtime = load(exported)
    assert run(runtime) == (X * 2 + 1).tolist()
    with pytest.raises(InvalidInput, match="<= 4"):
        run(runtime, np.zeros((5, 2), np.float32))


def test_a_trace_from_a_gpu_gets_a_warning_on_the_cpu(traced, caplog):
    traced.write_bytes(edited(traced.read_bytes(), as_if_made_on_a_gpu))
    load(traced)
    assert "needs a GPU, and fails on the CPU" in caplog.text


def test_a_trace_that_is_tied_to_the_cpu_stays_there(torch, traced, machine, monkeypatch, caplog):
    machine(1)
    monkeypatch.setattr(
        "tensorgate.runtimes.pytorch.loading.device_for", lambda _: torch.device("meta")
    )
    runtime = load(traced)
    assert (runtime.description.device, run(runtime)) == ("cpu", (X * 2 + 1).tolist())
    assert "a trial call fails on meta and passes on the CPU" in caplog.text
    with pytest.raises(LoadFailure, match="trace the model on the device that serves it"):
        load(traced, device="cuda")


@pytest.mark.parametrize("kind", ["traced", "exported"])
def test_an_error_that_shows_as_results_are_copied_is_a_lost_device(
    request, torch, monkeypatch, kind
):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: device-side assert triggered")

    runtime = load(request.getfixturevalue(kind))
    monkeypatch.setattr(torch.Tensor, "cpu", fail)
    monkeypatch.setattr(torch.Tensor, "numpy", fail)
    with pytest.raises(Fault) as raised:
        run(runtime)
    assert raised.value.reason is Reason.DEVICE_LOST


@pytest.mark.parametrize("reason", [Reason.DEVICE_LOST, Reason.OTHER])
def test_cuda_is_asked_whether_another_error_was_fatal(torch, monkeypatch, reason):
    from tensorgate.runtimes.pytorch.calls import as_fault

    def synchronize(device):
        if reason is Reason.DEVICE_LOST:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    error = RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED")
    assert as_fault(error, {}, torch.device("cuda:0")).reason is reason
