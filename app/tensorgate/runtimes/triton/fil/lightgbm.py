"""A LightGBM forest under FIL's rules."""

from functools import partial
from typing import Any

import lightgbm

from tensorgate.runtimes.base import ModelSource
from tensorgate.runtimes.tabular.lightgbm import read_model_text
from tensorgate.runtimes.tabular.releases import check_release
from tensorgate.runtimes.triton.fil.base import FilRuntime
from tensorgate.tensors.datatypes import Array


class FilLightGBMRuntime(FilRuntime):
    """A file that LightGBM's `save_model` wrote."""

    def _load(self, source: ModelSource) -> None:
        check_release("lightgbm", source.file)
        booster = lightgbm.Booster(model_str=read_model_text(source.file))
        self._features, self._classes = booster.num_feature(), booster.num_model_per_iteration()
        self._call = partial(booster.predict, num_threads=self._threads)

    def _values(self, rows: Array) -> Any:
        return self._call(rows)

    def _margins(self, rows: Array) -> Any:
        return self._call(rows, raw_score=True)

    def _contributions(self, rows: Array) -> Any:
        return self._call(rows, pred_contrib=True)
