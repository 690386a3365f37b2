"""The servers under test. A new one is a `Server` here and an adapter in ../models/."""

from scripts.benchmark.servers.base import Server
from scripts.benchmark.servers.mlserver import MLServer
from scripts.benchmark.servers.tensorgate import Tensorgate
from scripts.benchmark.servers.triton import Triton

SERVERS: dict[str, type[Server]] = {kind.name: kind for kind in (Tensorgate, Triton, MLServer)}
