"""An inference server that speaks KServe v2 and TensorFlow Serving's REST API.

The names in `__all__` are the whole public Python interface; every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensorgate.errors import InvalidInput
    from tensorgate.model import Context, Model
    from tensorgate.server.embedded import create_app
    from tensorgate.server.in_process import load
    from tensorgate.tensors.spec import TensorSpec

__all__ = ["Context", "InvalidInput", "Model", "TensorSpec", "create_app", "load"]

# Imported on use: a model's process needs no web framework, and the command line must size
# native thread pools before NumPy loads.
_HOMES = {
    "Context": "tensorgate.model",
    "InvalidInput": "tensorgate.errors",
    "Model": "tensorgate.model",
    "TensorSpec": "tensorgate.tensors.spec",
    "create_app": "tensorgate.server.embedded",
    "load": "tensorgate.server.in_process",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'tensorgate' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)
