from scripts.benchmark.servers.base import Server
from scripts.benchmark.servers.floor import Floor
from scripts.benchmark.servers.kserve import KServe
from scripts.benchmark.servers.mlserver import MLServer
from scripts.benchmark.servers.tensorgate import AsTriton, Tensorgate, TwoWorkers
from scripts.benchmark.servers.triton import Triton, Tuned, TwoInstances, TwoTuned

# In the order of their turns, which puts close rivals side by side.
_KINDS = (
    *(Floor, KServe, MLServer, Tensorgate, Tuned, Triton, AsTriton),
    *(TwoInstances, TwoWorkers, TwoTuned),
)
SERVERS: dict[str, type[Server]] = {kind.name: kind for kind in _KINDS}
