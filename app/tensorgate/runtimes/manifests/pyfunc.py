"""Serves an MLflow folder through `mlflow.pyfunc`, and through its bare file where that is equal.

The bare file is faster, needs no MLflow and has more outputs, such as `predict_proba`.
"""

import logging
import os
from collections.abc import Awaitable
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING

import numpy as np

from tensorgate.contract import DEFAULT_SIGNATURE, Batching, Description, Request, Tensors
from tensorgate.errors import InvalidInput, LoadFailure
from tensorgate.runtimes.base import ModelSource, Runtime
from tensorgate.runtimes.faults import cause_of
from tensorgate.runtimes.manifests.mlflow import FILE_NAME
from tensorgate.runtimes.manifests.tables import UNNAMED_INPUT, NamedColumns, asked_for
from tensorgate.runtimes.registry import runtime_for
from tensorgate.tensors.datatypes import Array
from tensorgate.tensors.spec import TensorSpec
from tensorgate.tensors.table import Table
from tensorgate.util.text import if_missing, listing

if TYPE_CHECKING:
    from tensorgate.runtimes.manifests.pyfunc_model import PyfuncModel

log = logging.getLogger("tensorgate")


class MlflowRuntime(Runtime):
    """The model in a folder that has an MLmodel file."""

    def __init__(self, source: ModelSource) -> None:
        self._source, self._config = source, source.manifest.config
        self._pyfunc: PyfuncModel | None = None
        self._bare: Runtime | None = None
        self._columns: list[str] = []
        self._types: dict[str, str] = {}
        """By input: the signature's type, which MLflow would cast it to."""
        if asks := self._config["asks"]:
            if obstacle := self._obstacle():
                raise LoadFailure(f"{source.file} asks for {asks}, and {obstacle}")
            self._pyfunc = self._load_pyfunc()
            return
        folder = self._config["folder"]
        if folder and (source.file.parent / folder / FILE_NAME).exists() and not self._obstacle():
            try:
                self._pyfunc = self._load_pyfunc()
            except Exception as error:
                log.warning(
                    "MLflow cannot load %s, so it is served bare: %s", source.file, cause_of(error)
                )
        try:
            self._bare = runtime_for(source.file, None)(source)
        except Exception as error:
            if self._pyfunc:
                return
            if self._config["has_code"] and (obstacle := self._obstacle()):
                raise LoadFailure(f"{error}. Following {FILE_NAME}'s code/ {obstacle}") from None
            raise
        self.checks_outputs = self._bare.checks_outputs

    def _obstacle(self) -> str:
        if self._source.refuses_pickles:
            return "needs MLflow, whose files can run code as they load, but refuse_pickles is set"
        return if_missing("mlflow", "mlflow")

    def _load_pyfunc(self) -> "PyfuncModel":
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
        module = import_module("tensorgate.runtimes.manifests.pyfunc_model")
        model: PyfuncModel = module.PyfuncModel(self._source.file.parent / self._config["folder"])
        return model

    async def start(self) -> None:
        if self._bare:
            await self._bare.start()
            self.warmups = self._bare.warmups
            description = self._with_types(self._with_column_names(self._bare.description))
        else:
            assert self._pyfunc
            description = Description("mlflow", {DEFAULT_SIGNATURE: self._pyfunc.signature})
        if self._config["params"] and description.batching.is_automatic:
            # A param may hold a value for each row, or make the model draw random numbers.
            description = replace(description, batching=Batching())
            self.checks_outputs = False
        reads_bodies = self._pyfunc or self._config["params"]
        self.description = replace(description, verbatim=("mlflow",) if reads_bodies else ())

    def _with_column_names(self, description: Description) -> Description:
        """Only the signature may know the names of the matrix that the model was fitted on."""
        names, table = self._config["columns"], _table_of(description)
        if not table or not (matrix := table.matrix):
            return description
        if matrix.name != UNNAMED_INPUT or matrix.shape != (-1, len(names)):
            return description
        self._columns = names
        specs = {name: TensorSpec(name, "FP64", [-1]) for name in names}
        return _with_table(description, NamedColumns(specs, keeps_float32=table.keeps_float32))

    def _with_types(self, description: Description) -> Description:
        """If the model computes in the type that it is given, the signature chooses that type."""
        types, table = self._config["types"], _table_of(description)
        if not types or not table or not table.keeps_float32:
            return description
        if "" in types:
            types = dict.fromkeys(table.specs, types[""])
        specs = ((table.find(name), kind) for name, kind in types.items())
        self._types = {x.name: kind for x, kind in specs if x and x.datatype == "FP64"}
        return _with_table(description, replace(table, keeps_float32=False))

    def run(self, request: Request) -> Tensors | Awaitable[Tensors]:
        params = request.parameters.keys() & self._config["params"]
        if self._bare and not request.protocol and not params:
            if self._types:
                inputs = {x: _cast(y, self._types.get(x)) for x, y in request.inputs.items()}
                request = replace(request, inputs=inputs)
            if self._columns:
                matrix = np.column_stack([request.inputs[name] for name in self._columns])
                request = replace(request, inputs={UNNAMED_INPUT: matrix})
            return self._bare.run(request)
        if not self._pyfunc:
            obstacle = self._obstacle() or "needs MLflow to load the model's whole folder"
            raise InvalidInput(f"passing the params {listing(self._config['params'])} {obstacle}")
        if request.protocol:
            return self._pyfunc.answer(request)
        outputs = self._pyfunc.predict(request)
        if self._bare and len(outputs) == len(request.outputs) == 1:
            if request.outputs != self.description.signature().default_outputs:
                raise InvalidInput(f"the params {listing(params)} are only for the default output")
            return dict(zip(request.outputs, outputs.values(), strict=True))
        return asked_for(outputs, request.outputs, self.description.signature())

    async def close(self) -> None:
        if self._bare:
            await self._bare.close()


def _table_of(description: Description) -> Table | None:
    default = description.signatures.get(DEFAULT_SIGNATURE)
    return default.table if default else None


def _with_table(description: Description, table: Table) -> Description:
    signatures = {
        name: replace(signature, inputs=table.specs, table=table)
        for name, signature in description.signatures.items()
    }
    return replace(description, signatures=signatures)


def _cast(array: Array, kind: str | None) -> Array:
    if kind == "float" and not array.dtype.hasobject:
        with np.errstate(over="ignore"):
            return array.astype(np.float32)
    if kind == "double" and array.dtype.kind == "f":
        return array.astype(np.float64, copy=False)
    if kind == "boolean" and array.dtype == np.float64 and ((array == 0) | (array == 1)).all():
        return array.astype(np.uint8)  # Like a boolean, it does not widen the float32 beside it.
    return array
