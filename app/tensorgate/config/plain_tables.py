"""Stands in for `model_toml` in a model's own environment, which need not have pydantic.

The server has checked the config, so each of its tables is unpickled as plain attributes.
"""

import functools
from types import SimpleNamespace
from typing import Any

from tensorgate.tensors.spec import TensorSpec


class _Table(SimpleNamespace):
    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["__dict__"])


class DeclaredTensor(_Table):
    """An input or output that the model's file does not describe."""

    def spec(self) -> TensorSpec:
        return TensorSpec(self.name, self.datatype.strip().upper(), self.shape)


@functools.cache
def __getattr__(name: str) -> type[_Table]:
    if not name[0].isupper():
        raise AttributeError(name)
    return type(name, (_Table,), {})
