"""What batching gains on a real model, and how near it comes to ONNX Runtime with no server."""

import shutil
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from scripts.benchmark import report
from scripts.benchmark.rounds import Contestant, Loop, Turns, UnderLoad, ratio, typical
from scripts.benchmark.sections import Plan
from scripts.benchmark.servers.tensorgate import Tensorgate
from scripts.benchmark.workloads import Workload

# A model's max_batch_size and instances.
_UNBATCHED = {"unbatched": (0, 1), "unbatched-x2": (0, 2)}
_BATCHED = {"batched-8": (8, 1), "batched-16": (16, 1), "batched-8-x2": (8, 2)}
_SERVED = _UNBATCHED | _BATCHED
_LOOPS = {f"loop-{size}": size for size in (8, 16, 32, 1)}
_IDS = np.array([[101, *range(2000, 2014), 102]], np.int64)
_TOKENS = {
    "input_ids": _IDS,
    "attention_mask": np.ones_like(_IDS),
    "token_type_ids": np.zeros_like(_IDS),
}


class _Serving(Tensorgate):
    models = tuple(_SERVED)

    def __init__(self, peers: Path, file: str) -> None:
        super().__init__(peers)
        self._file = file

    def prepare(self, repository: Path, port: int, grpc_port: int) -> list[str]:
        for model, (size, instances) in _SERVED.items():
            (repository / model).mkdir(parents=True)
            shutil.copyfile(self._file, repository / model / "model.onnx")
            config = f"max_batch_size = {size}\ninstances = {instances}"
            (repository / model / "model.toml").write_text(config)
        return self.command(port, "serve", str(repository))


def _repeated(rows: int) -> dict[str, np.ndarray]:
    return {name: array.repeat(rows, axis=0) for name, array in _TOKENS.items()}


def run(plan: Plan) -> str:
    import onnxruntime
    from huggingface_hub import hf_hub_download

    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    (states,) = session.run(None, _TOKENS)
    # In a batch, sums are taken in another order.
    call = Workload("minilm", "", 16, _TOKENS, states, output="last_hidden_state", tolerance=1e-4)
    with _Serving(plan.peers, file).start(plan.scratch) as server:
        contestants: dict[str, Contestant] = {
            **{model: UnderLoad(server, replace(call, model=model)) for model in _SERVED},
            **{
                name: Loop(partial(session.run, None, _repeated(size)), size)
                for name, size in _LOOPS.items()
            },
        }
        return summary(plan.take_turns("minilm", contestants))


def summary(turns: Turns) -> str:
    def fastest(names: Iterable[str]) -> str:
        return max(names, key=lambda name: typical(turns[name]))

    batched, unbatched, loop = map(fastest, (_BATCHED, _UNBATCHED, _LOOPS))
    gain = f"{ratio(turns[batched], turns[unbatched]):.2f}x"
    share = f"{ratio(turns[batched], turns[loop]):.2f}x"
    return report.table(
        "Batching MiniLM",
        f"- `{batched}` against `{unbatched}`: {gain}\n- `{batched}` against `{loop}`: {share}",
        ["setup", *report.TURN_COLUMNS],
        [[name, *report.turn_cells(each)] for name, each in turns.items()],
    )
