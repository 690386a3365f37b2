"""Runs a command where loopback is the only network, and where nothing outlives it.

    python -m tests.ray.loopback_only COMMAND...

Ray looks for outside and metadata addresses as it starts, so it is only ever started in here.
"""

import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_UNSHARE = "unshare --map-root-user --net --pid --fork --kill-child --mount-proc"


def has_only_loopback():
    """Tunnel devices appear in every namespace, but are down and so have no routes."""
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    return os.getpid() == 1 and all(route.startswith("lo\t") for route in routes)


if __name__ == "__main__":
    if sys.argv[1] != "--inside":
        again = [sys.executable, __file__, "--inside", *sys.argv[1:]]
        os.execvp("unshare", [*_UNSHARE.split(), *again])
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    os.execvp(sys.argv[2], sys.argv[2:])
