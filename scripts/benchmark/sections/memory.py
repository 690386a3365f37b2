"""How far one request raises a fresh server's memory."""

from scripts.benchmark import report
from scripts.benchmark.rounds import UnderLoad
from scripts.benchmark.sections import Plan
from scripts.benchmark.servers.tensorgate import Tensorgate
from scripts.benchmark.usage import ProcessTree
from scripts.benchmark.workloads import IMAGE_SIZE, WORKLOADS, Workload, calling, floats

# A workload, and how many of its images make 60 MB.
_CASES = (("image-binary", 100), ("image-json", 21))


def run(plan: Plan) -> str:
    rows = []
    for name, many in _CASES:
        for images in (1, many) if name in plan.workloads else ():
            workload = resized(WORKLOADS[name], images, IMAGE_SIZE)
            size_mb, growth_mb = len(workload.request[0]) / 1e6, growth(plan, workload)
            rows.append([name, f"{size_mb:.1f}", f"{growth_mb:.1f}", f"{growth_mb / size_mb:.2f}x"])
    return report.table(
        "Memory for one request",
        "How far one request raises the peak RSS of a fresh worker.",
        ["workload", "body (MB)", "rise (MB)", "rise over body"],
        rows,
    )


def resized(workload: Workload, *shape: int) -> Workload:
    return calling(workload.name, workload.model, floats(*shape), 1, workload.form)


def growth(plan: Plan, workload: Workload) -> float:
    with Tensorgate(plan.peers).start(plan.scratch) as server:
        # Long enough to page in the same code, and too short to leave buffers for reuse.
        UnderLoad(server, resized(workload, 1, 1024)).check()
        tree = ProcessTree(server.pid)
        tree.reset_peak()
        before_mb = tree.rss_mb()
        UnderLoad(server, workload).check()
        return tree.peak_mb() - before_mb
