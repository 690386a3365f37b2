"""An XGBoost forest under FIL's rules."""

import codecs
import json
from typing import Any

import xgboost

from tensorgate.errors import LoadFailure
from tensorgate.runtimes.base import ModelSource
from tensorgate.runtimes.tabular.releases import check_release
from tensorgate.runtimes.tabular.xgboost import open_booster
from tensorgate.runtimes.triton.fil.base import FilRuntime
from tensorgate.runtimes.triton.fil.xgboost_binary import read_binary_model
from tensorgate.tensors.datatypes import Array


class FilXGBoostRuntime(FilRuntime):
    """A file that XGBoost's `save_model` wrote, as JSON, UBJSON or the old binary format."""

    def _load(self, source: ModelSource) -> None:
        check_release("xgboost", source.file)
        self._booster = booster = _open(source)
        booster.set_param({"nthread": self._threads})
        learner = json.loads(booster.save_config())["learner"]
        sizes = learner["learner_model_param"]
        if int(sizes["num_target"]) > 1 or learner["gradient_booster"]["name"] == "gblinear":
            raise LoadFailure(
                f"{source.file}: FIL serves only trees with one target; name the file model.ubj, "
                "or model.json if it is JSON, and delete config.pbtxt"
            )
        self._features, self._classes = booster.num_features(), max(1, int(sizes["num_class"]))

    def _values(self, rows: Array) -> Any:
        return self._booster.inplace_predict(rows)

    def _margins(self, rows: Array) -> Any:
        return self._booster.inplace_predict(rows, predict_type="margin")

    def _contributions(self, rows: Array) -> Any:
        data = xgboost.DMatrix(rows, nthread=self._threads)
        return self._booster.predict(data, pred_contribs=True, validate_features=False)


def _open(source: ModelSource) -> Any:
    data = source.file.read_bytes()
    if data.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
        return open_booster(source)
    try:
        document, objective = read_binary_model(data)
    except ValueError as error:
        raise LoadFailure(
            f"{source.file}: {error}; load the model with XGBoost 1.6 to 3.0, save it here as "
            "xgboost.ubj, and set model_type to xgboost_ubj"
        ) from None
    booster = xgboost.Booster(model_file=bytearray(json.dumps(document).encode()))
    if objective != "reg:quantileerror":  # It needs an option, and changes no prediction.
        booster.set_param({"objective": objective})
    return booster
