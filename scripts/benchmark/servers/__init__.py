from scripts.benchmark.servers.base import Server
from scripts.benchmark.servers.floor import Floor
from scripts.benchmark.servers.kserve import KServe
from scripts.benchmark.servers.mlserver import MLServer
from scripts.benchmark.servers.tensorgate import AsTriton, Demo, Logged, Tensorgate, TwoWorkers
from scripts.benchmark.servers.triton import Triton, Tuned, TwoInstances, TwoTuned

# In the order of their turns, which puts the closest competitors side by side.
_KINDS = (
    *(Floor, KServe, MLServer, Logged, Tensorgate, Tuned, Triton, AsTriton),
    *(TwoInstances, TwoWorkers, TwoTuned, Demo),
)
SERVERS: dict[str, type[Server]] = {kind.name: kind for kind in _KINDS}
BASELINES = {
    "tensorgate": "baseline",
    "tensorgate-2": "baseline-2",
    "tensorgate-triton": "baseline-triton",
    "tensorgate-demo": "baseline-demo",
}
"""The setups that --baseline also runs on another installation, and their names there."""
