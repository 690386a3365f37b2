"""Child processes that are spawned, never forked, and that do not outlive their parent."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

STEADY_AFTER_S = 10.0
"""A child that lived this long did not end in a crash loop."""

_PR_SET_PDEATHSIG = 1
_MFD_CLOEXEC = 1
_LONGEST_BACKOFF_S = 5.0

# Unlike multiprocessing, this does not run the parent's main module again.
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[4:]; "
    "from importlib import import_module; from tensorgate.ipc.spawn import attach; "
    "name, descriptor, parent = sys.argv[1:4]; del sys.argv[1:]; "
    "import_module(name).main(attach(int(descriptor), int(parent)))"
)

try:  # A model may change the working folder later, or delete it.
    _FIRST_FOLDER = Path.cwd()
except OSError:
    _FIRST_FOLDER = Path("/")


def spawn(
    module: str, *shared_fds: int, command: Sequence[str] = (), env: Mapping[str, str] | None = None
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Run `module.main(connection)` in a child, which dies when the calling thread ends.

    `command` starts another Python, which keeps its own module path.
    """
    ours, theirs = blocking_pair()
    with theirs:
        search_path = [str(_FIRST_FOLDER / str(entry)) for entry in sys.path if not command]
        arguments = [module, str(theirs.fileno()), str(os.getpid()), *search_path]
        try:
            process = subprocess.Popen(
                [*(command or (sys.executable, "-c", _BOOTSTRAP)), *arguments],
                env=env,
                cwd=_FIRST_FOLDER if os.access(_FIRST_FOLDER, os.X_OK) else None,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *shared_fds],
                start_new_session=True,  # Ctrl-C is for the parent, which shuts down in order.
            )
        except OSError:
            ours.close()
            raise
    return process, ours


def blocking_pair() -> tuple[socket.socket, socket.socket]:
    """Even after a model in this process has called `socket.setdefaulttimeout`."""
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)
    return pair


def memory_file() -> BinaryIO:
    """A file with no name, for processes to map."""
    if sys.platform != "linux":
        return tempfile.TemporaryFile()
    # This needs no writable folder. conda's Pythons lack os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"tensorgate", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return os.fdopen(descriptor, "r+b")


def attach(descriptor: int, parent: int) -> socket.socket:
    """The child's first step."""
    if sys.platform == "linux":  # Works even while native code holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=_exit_when_orphaned, args=[parent], daemon=True).start()
    return adopt(descriptor)


def adopt(descriptor: int) -> socket.socket:
    """Take over a socket that the parent has passed down."""
    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    # A fork that a model makes would hold the connection open, and so hide this process's death.
    os.register_at_fork(after_in_child=connection.close)
    return connection


def kill(process: subprocess.Popen[bytes]) -> None:
    """Kill a child, and whatever it has started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def _exit_when_orphaned(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def how_it_ended(returncode: int) -> str:
    if returncode >= 0:
        return f"exited with status {returncode}"
    hint = ", as happens when memory runs out" if returncode == -signal.SIGKILL else ""
    return f"was killed by signal {-returncode} ({signal.strsignal(-returncode)}){hint}"


def backoff_s(failures_in_a_row: int) -> float:
    """The first restart is immediate."""
    if failures_in_a_row <= 1:
        return 0.0
    return min(_LONGEST_BACKOFF_S, 0.1 * 2.0 ** min(failures_in_a_row - 2, 10))
