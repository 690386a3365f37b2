"""Ties the Python backend's free functions to the model instance that calls them."""

import math
import weakref
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from tensorgate.runtimes.server_client import ServerClient
from tensorgate.runtimes.triton.pb_utils.messages import TritonModelException


@dataclass(eq=False)
class Host:
    """One loaded copy of a model, and its way to the server."""

    name: str
    version_folder: Path
    server: ServerClient
    deadline: float = math.inf
    """The deadline of the running call. Calls to other models share it."""

    routing_key: bytes = b""
    """That of the running call, for the model's own threads, which do not have `routing_key`."""


routing_key: ContextVar[bytes] = ContextVar("routing_key")
"""That of the call whose code is running, even if it has outlasted `execute`."""

_running: ContextVar["weakref.ref[Host]"] = ContextVar("running_triton_model")
_hosts: "weakref.WeakSet[Host]" = weakref.WeakSet()


def activate(host: Host) -> None:
    if _running.get(None) is not (reference := weakref.ref(host)):
        _hosts.add(host)
        _running.set(reference)


def find_host() -> Host | None:
    """A thread that the model started has no context, but in its own process it is alone."""
    if reference := _running.get(None):
        return reference()
    hosts = list(_hosts)
    return hosts[0] if len(hosts) == 1 else None


def require_host(action: str) -> Host:
    if host := find_host():
        return host
    raise TritonModelException(
        f"{action} needs a running model; load this one with tensorgate.load() or serve it, and "
        'call from threads of your own only under execution = "process"'
    )
