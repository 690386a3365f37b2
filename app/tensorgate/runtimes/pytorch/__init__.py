"""PyTorch's two formats that hold a whole model: `torch.export` programs and TorchScript."""

from tensorgate.runtimes.pytorch.exported import ExportedRuntime
from tensorgate.runtimes.pytorch.script import ScriptRuntime

__all__ = ["ExportedRuntime", "ScriptRuntime"]
