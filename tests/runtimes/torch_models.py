"""Modules for the PyTorch tests. TorchScript compiles from source, so they need a file."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 3))


class Nested(nn.Module):
    def forward(self, X, pair, times, *, mask, negate):
        total = pair["left"] + pair["right"][0]
        return {
            "scaled": -X * times if negate else X * times,
            "more": (total, mask.sum(), X.shape[0], None),
        }


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 3)

    def forward(self, ids):
        vectors = self.embedding(ids)
        return vectors.mean(1), vectors.argmax(2)


class Masked(nn.Module):
    def forward(self, ids, mask):
        return {"kept": ids * mask, "count": mask.sum(1)}


class Answer(NamedTuple):
    values: Tensor
    words: list[str]


class Plain(nn.Module):
    def forward(self, x: Tensor, shift: Tensor | None, words: list[str], times: int = 2) -> Answer:
        if times < 0:
            raise ValueError("times is negative")
        if times == 13:
            raise RuntimeError("unlucky")
        return Answer(x * times if shift is None else x * times + shift, [w + "!" for w in words])


class Best(nn.Module):
    def forward(self, x):
        return x.argmax(-1)


class TakesDict(nn.Module):
    def forward(self, features: dict[str, Tensor]):
        return features["x"]


class TakesTuple(nn.Module):
    def forward(self, pair):
        return pair[0] + pair[1]


class TakesList(nn.Module):
    def forward(self, parts: list[Tensor], scale):
        return parts[0] * scale + parts[-1].sum()


class Counter(nn.Module):
    """Returns its own buffer, which the next call overwrites."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1))

    def forward(self, x):
        return self.total.add_(x)


class Mode(nn.Module):
    def forward(self, x):
        return x * (2 if torch.is_grad_enabled() else 1)


class MakesATensor(nn.Module):
    """A trace or an export records the device of the ones."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.full([2], 2.0))

    def forward(self, x):
        return x * self.scale + torch.ones(2, device=x.device)
