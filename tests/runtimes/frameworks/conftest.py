import pytest

from tensorgate.runtimes import gpus


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Call it to make this look like a machine with that many GPUs. It starts with none."""
    (folder := tmp_path / "dev").mkdir()
    monkeypatch.setattr(gpus, "_DEVICE_FILES", folder)
    monkeypatch.setattr(gpus, "_NVML", "no-such-library.so")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def add(count):
        for name in ("ctl", "-uvm", *range(count)):
            (folder / f"nvidia{name}").touch()

    return add
