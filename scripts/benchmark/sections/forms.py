"""What TF-Serving's forms cost, against the same values as v2 JSON in the same nesting."""

from dataclasses import replace

import numpy as np

from scripts.benchmark import report
from scripts.benchmark.rounds import Turns, UnderLoad, ratio
from scripts.benchmark.sections import Plan
from scripts.benchmark.servers.tensorgate import AllModels
from scripts.benchmark.workloads import IMAGE_SIZE, WORKLOADS, Form, calling, floats

_FILE = np.array([np.random.default_rng(0).bytes(IMAGE_SIZE)], object)
FORMS: tuple[Form, ...] = ("tf-rows", "v2-nested", "tf-columns")
SUBJECTS = {
    workload.name: workload
    for workload in (
        *(WORKLOADS[name] for name in ("small", "embed", "image-json")),
        calling("image-nested", "mean_of_image", floats(1, 224, 224, 3), connections=4),
        calling("image-b64", "last_bytes", _FILE, connections=4),
    )
}


def run(plan: Plan) -> str:
    rows = []
    with AllModels(plan.peers).start(plan.scratch) as server:
        for name, workload in SUBJECTS.items():
            if name in plan.workloads:
                forms = {form: UnderLoad(server, replace(workload, form=form)) for form in FORMS}
                rows.append([name, *costs(plan.take_turns(name, forms))])
    return report.table(
        "TF-Serving's forms",
        "Requests a second. A form's cost is its time for a request over that of nested v2 JSON.",
        ["workload", "v2", "rows", "columns", "cost: rows, columns", "in CPU time"],
        rows,
    )


def costs(turns: Turns) -> list[str]:
    twin, forms = turns["v2-nested"], (turns["tf-rows"], turns["tf-columns"])
    return [
        *map(report.rate, (twin, *forms)),
        ", ".join(f"{ratio(twin, form):.2f}x" for form in forms),
        ", ".join(f"{ratio(form, twin, 'cpu_us'):.2f}x" for form in forms),
    ]
