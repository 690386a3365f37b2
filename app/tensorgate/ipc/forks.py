"""Makes a process that a model forks, as multiprocessing does, independent of the server.

A fork inherits the signal handlers and the descriptor that wakes the event loop, so a signal to
the fork would stop the server. It also inherits the server's sockets, and would keep them open.
"""

import contextlib
import os
import signal
import socket
import stat
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

_later_ports: set[int] = set()


def close_in_forks(port: int) -> None:
    """For a port of ours that opens after `isolate_forks`."""
    _later_ports.add(port)


def isolate_forks(applies: Callable[[], bool] | None = None, has_listeners: bool = False) -> None:
    """From now on, reset each fork for which `applies`, as asked on the forking thread.

    With `has_listeners`, the sockets that listen now are ours, and so are their connections.
    """
    handlers = {number: signal.getsignal(number) for number in _SIGNALS} if applies is None else {}
    ports = {port for _, port, listens in _tcp_sockets() if listens} if has_listeners else set()
    state = threading.local()

    def before() -> None:
        # Blocked, so that a signal which comes at once waits until the handlers are reset.
        is_ours = applies is None or applies()
        state.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS) if is_ours else None

    def unblock() -> None:
        if state.mask is not None:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, set(_SIGNALS) - state.mask)

    def in_child() -> None:
        if state.mask is not None:
            try:
                _reset_signals(handlers)
                _drop_sockets(ports | _later_ports)
            finally:
                unblock()

    os.register_at_fork(before=before, after_in_parent=unblock, after_in_child=in_child)


def _reset_signals(ours: Mapping[signal.Signals, object]) -> None:
    """A handler that a model has put in place of ours stays."""
    signal.set_wakeup_fd(-1)
    for number in _SIGNALS:
        handler = signal.getsignal(number)
        if handler != signal.SIG_IGN and handler == ours.get(number, handler):
            is_interrupt = number == signal.SIGINT
            signal.signal(number, signal.default_int_handler if is_interrupt else signal.SIG_DFL)


def _drop_sockets(ports: set[int]) -> None:
    """The numbers stay taken, as the objects that own them may still close them."""
    if ports:
        with Path(os.devnull).open("rb") as nothing:
            for descriptor, port, _ in _tcp_sockets():
                if port in ports:
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)


def _tcp_sockets() -> Iterator[tuple[int, int, bool]]:
    """Each one's descriptor, its local port, and whether it listens."""
    with contextlib.suppress(OSError):
        for descriptor in [int(entry.name) for entry in Path("/dev/fd").iterdir()]:
            with contextlib.suppress(OSError):
                if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                    # Declared non-blocking, so that Python leaves the real mode as it is.
                    kind = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)
                    found = socket.socket(type=kind, fileno=descriptor)
                    try:
                        address = found.getsockname()
                        listens = found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                    finally:
                        found.detach()
                    if found.family in (socket.AF_INET, socket.AF_INET6):
                        yield descriptor, address[1], bool(listens)
