"""ResNet-50 on JPEG photos, against decoding and running it in a plain loop."""

import io
import json
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from scripts.benchmark import report
from scripts.benchmark.callers import send_all
from scripts.benchmark.errors import InvalidRun
from scripts.benchmark.process import ServerProcess
from scripts.benchmark.rounds import Contestant, Loop, Turn, Turns, ratio
from scripts.benchmark.sections import Plan
from scripts.benchmark.servers.tensorgate import Tensorgate

_EXPORT = Path(__file__).parents[3] / "examples/resnet/export.py"
_CALLERS, _PHOTOS_IN_A_TURN, _TARGET = 8, 32, 0.9
_SERVED = {
    "default": "default settings",
    "beside": "the same, beside a second PyTorch model that is idle",
    "batched": "the example's `max_batch_size`, also beside one",
}
_LOOPS = {"loop-1": 1, "loop-8": _CALLERS}
_MEAN, _STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])

TopFive = tuple[list[str], list[float]]


class Serving(Tensorgate):
    """Copies of the example's model. Only the one named `batched` keeps its batching."""

    reported_packages = ("tensorgate", "torch", "pillow")
    exported: Path

    def prepare(self, repository: Path, port: int, grpc_port: int) -> list[str]:
        for model in self.models:
            config = shutil.copytree(self.exported, repository / model) / "model.toml"
            if model != "batched":
                lines = config.read_text().splitlines(keepends=True)
                config.write_text("".join(x for x in lines if not x.startswith("max_batch_size")))
        return self.command(port, "serve", str(repository))


def _pixels(photo: bytes) -> np.ndarray:
    from PIL import Image

    image = Image.open(io.BytesIO(photo)).convert("RGB")
    width, height = (side * 256 // min(image.size) for side in image.size)
    left, top = (width - 224) // 2, (height - 224) // 2
    image = image.resize((width, height), Image.Resampling.BICUBIC)
    levels = np.asarray(image.crop((left, top, left + 224, top + 224)), np.float32)
    return np.ascontiguousarray(((levels / 255 - _MEAN) / _STD).transpose(2, 0, 1))


def _classify(network: Any, labels: Sequence[str], photos: Sequence[bytes]) -> list[TopFive]:
    import torch

    with torch.inference_mode():
        logits = network(torch.from_numpy(np.stack([_pixels(x) for x in photos])))["logits"]
        scores, classes = logits.softmax(-1).topk(5)
    names = [[labels[number] for number in row] for row in classes.tolist()]
    return list(zip(names, scores.tolist(), strict=True))


def _classify_next(
    network: Any, labels: Sequence[str], photos: Iterator[bytes], count: int
) -> None:
    _classify(network, labels, list(islice(photos, count)))


def check(reply: bytes, expected: TopFive) -> None:
    outputs = {output["name"]: output["data"] for output in json.loads(reply)["outputs"]}
    labels, scores = expected
    if outputs["labels"] != labels or not np.allclose(outputs["scores"], scores, atol=1e-4):
        raise InvalidRun(f"wrong reply: {reply[:300]!r}")


@dataclass(frozen=True)
class _Callers:
    server: ServerProcess
    model: str
    answers: dict[bytes, TopFive]

    def warm_up(self) -> None:
        self._send(_CALLERS)

    def take_turn(self, seconds: int) -> Turn:
        return self._send(_PHOTOS_IN_A_TURN * seconds)

    def _send(self, count: int) -> Turn:
        photos = list(self.answers) * (count // len(self.answers))
        path = f"/v2/models/{self.model}/infer"
        with self.server.blamed(self.model):
            turn, replies = send_all(self.server, path, photos, _CALLERS, "image/jpeg")
            for photo, reply in zip(photos, replies, strict=True):
                check(reply, self.answers[photo])
        return turn


def run(plan: Plan) -> str:
    import torch

    command = [sys.executable, _EXPORT, plan.scratch / "exported"]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise InvalidRun(f"{_EXPORT} failed:\n{done.stderr[-2000:]}")
    exported = plan.scratch / "exported/resnet"
    network = torch.export.load(exported / "1/model.pt2").module()
    labels = (exported / "1/labels.txt").read_text("utf-8").splitlines()
    samples = files("sklearn.datasets.images")
    photos = [(samples / name).read_bytes() for name in ("china.jpg", "flower.jpg")]
    answers = dict(zip(photos, _classify(network, labels, photos), strict=True))
    contestants: dict[str, Contestant] = {}
    for loop, size in _LOOPS.items():
        call = partial(_classify_next, network, labels, cycle(photos), size)
        contestants[loop] = Loop(call, size, fewest_rows=_PHOTOS_IN_A_TURN)
    with ExitStack() as stack:
        for models in (["default"], ["beside", "batched"]):
            serving = Serving(plan.peers)
            serving.exported, serving.models = exported, models
            server = stack.enter_context(serving.start(plan.scratch))
            contestants |= {model: _Callers(server, model, answers) for model in models}
        # Each setup takes its turn beside the loop that is most like it.
        order = ("default", "loop-1", "beside", "batched", "loop-8")
        return summary(plan.take_turns("resnet", {name: contestants[name] for name in order}))


def summary(turns: Turns) -> str:
    rows = []
    for model, label in _SERVED.items():
        shares = [ratio(turns[model], turns[loop]) for loop in _LOOPS]
        verdict = report.verdict(shares[0], _TARGET) if model == "default" else ""
        rows.append(
            [f"ours, {label}", report.rate(turns[model]), *map(report.lead, shares), verdict]
        )
    for loop, size in _LOOPS.items():
        rows.append([f"a plain loop, {size} at a time", report.rate(turns[loop]), "", "", ""])
    return report.table(
        "ResNet-50 against a plain loop",
        f"JPEG photos a second, from {_CALLERS} callers. The target is over the loop of 1.",
        ["setup", "photos a second", *(f"over the loop of {x}" for x in _LOOPS.values()), "target"],
        rows,
    )
