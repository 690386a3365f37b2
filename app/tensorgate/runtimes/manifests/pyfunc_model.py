"""Translates between tensors and what a model from `mlflow.pyfunc.load_model` takes and returns."""

import codecs
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import scoring_server
from mlflow.utils.proto_json_utils import NumpyEncoder

from tensorgate.contract import Request, Tensors, verbatim
from tensorgate.errors import InvalidInput
from tensorgate.runtimes.manifests.tables import (
    UNNAMED_INPUT,
    UNNAMED_OUTPUT,
    NamedColumns,
    signature_of,
)
from tensorgate.tensors.conform import to_tensor
from tensorgate.tensors.datatypes import Array, find_datatype, object_array
from tensorgate.tensors.spec import TensorSpec
from tensorgate.tensors.table import Table, copy_cells
from tensorgate.util.text import quote, shorten

# Any other kind of column is BYTES: text, a time in ISO 8601, or an array or object as JSON.
_DATATYPES = {
    "boolean": "BOOL",
    "integer": "INT32",
    "long": "INT64",
    "float": "FP32",
    "double": "FP64",
}
_EXAMPLES = {"datetime": "2024-01-31T12:00:00", "json": "[]"}


class PyfuncModel:
    """A loaded pyfunc model, with the signature that its own translates to."""

    def __init__(self, folder: Path) -> None:
        self._model = mlflow.pyfunc.load_model(str(folder.resolve()))
        metadata = self._model.metadata
        self._schema = metadata.get_input_schema()
        self._params = {param.name for param in metadata.get_params_schema() or ()}
        self._columns: dict[str, tuple[str | int, str]] = {}
        """By input: the column's label in a DataFrame, and MLflow's name for its type."""
        inputs: Table | list[TensorSpec] = _specs(self._schema, UNNAMED_INPUT)
        if isinstance(inputs, list) and inputs and not self._schema.is_tensor_spec():
            for index, (spec, column) in enumerate(zip(inputs, self._schema.inputs, strict=True)):
                self._columns[spec.name] = column.name or index, _kind(column)
            # As FP64, so that a number which FP32 cannot hold exactly is taken too.
            wide = (
                TensorSpec(x.name, x.datatype.replace("FP32", "FP64"), [-1], x.optional)
                for x in inputs
            )
            kinds = {name: kind for name, (_, kind) in self._columns.items()}
            examples = {x: _EXAMPLES[kind] for x, kind in kinds.items() if kind in _EXAMPLES}
            inputs = NamedColumns({x.name: x for x in wide}, examples=examples)
        self._outputs = _specs(metadata.get_output_schema(), UNNAMED_OUTPUT)
        signature = signature_of(inputs, self._outputs)
        self.signature = replace(signature, checks_parameters=bool(self._params))

    def answer(self, request: Request) -> Tensors:
        """A body that was sent to /invocations."""
        body = request.inputs[""].item().removeprefix(codecs.BOM_UTF8)
        try:
            reply = scoring_server.invocations(body, _media_type(body), self._model, self._schema)
        except MlflowException as error:
            raise _refusal(error) from None
        return verbatim(reply.response.encode())

    def predict(self, request: Request) -> Tensors:
        params = {x: y for x, y in request.parameters.items() if x in self._params}
        try:
            result = self._model.predict(self._data(request.inputs), params=params or None)
        except MlflowException as error:
            raise _refusal(error) from None
        return self._tensors(result)

    def _data(self, inputs: Tensors) -> Any:
        if self._columns and inputs.keys() <= self._columns.keys():
            given = {x: column for x, column in self._columns.items() if x in inputs}
            return pd.DataFrame(
                {label: _cells(x, inputs[x], kind) for x, (label, kind) in given.items()}
            )
        arrays = {name: _decoded(name, array) for name, array in inputs.items()}
        if self._schema and self._schema.is_tensor_spec():
            for name, spec in zip(self.signature.inputs, self._schema.inputs, strict=True):
                if name in arrays and spec.type.kind in "SU":
                    arrays[name] = (arrays if spec.type.kind == "U" else inputs)[name].astype(
                        spec.type.kind
                    )
            return arrays if self._schema.has_input_names() else next(iter(arrays.values()))
        first = next(iter(arrays.values()))
        if len(arrays) == 1 and (UNNAMED_INPUT in arrays or first.ndim != 1):
            return first
        are_columns = (
            all(x.shape in ((len(first),), (len(first), 1)) for x in arrays.values())
            if first.ndim
            else False
        )
        return pd.DataFrame({x: y.ravel() for x, y in arrays.items()}) if are_columns else arrays

    def _tensors(self, result: Any) -> Tensors:
        names = [spec.name for spec in self._outputs]
        is_named = bool(names) and names != [UNNAMED_OUTPUT]
        if is_named and isinstance(result, list) and all(isinstance(x, dict) for x in result):
            result = pd.DataFrame(result)
        if len(names) > 1 and isinstance(result, np.ndarray) and result.shape[1:] == (len(names),):
            result = pd.DataFrame(result, columns=names)
        if not isinstance(result, pd.DataFrame | Mapping):
            return {names[0] if len(names) == 1 else UNNAMED_OUTPUT: _tensor(result)}
        outputs = {str(name): _tensor(values) for name, values in result.items()}
        if len(names) == len(outputs) == 1:
            return dict(zip(names, outputs.values(), strict=True))
        return outputs


def _media_type(body: bytes) -> str:
    if body.startswith(b"PAR1") and body.endswith(b"PAR1"):
        return str(scoring_server.CONTENT_TYPE_PARQUET)
    is_json = body[:1024].lstrip()[:1] in (b"{", b"[", b"") or b"\n" not in body
    return "application/json" if is_json else "text/csv"


def _refusal(error: MlflowException) -> InvalidInput:
    """MLflow's server answers these with a 400. Their texts quote the data before the cause."""
    cause = str(error.message).rpartition("Error: ")[2]
    return InvalidInput(f"MLflow refused the input: {shorten(cause, 600)}")


def _kind(column: Any) -> str:
    return str(getattr(column.type, "name", "json"))


def _specs(schema: Any, unnamed: str) -> list[TensorSpec]:
    specs = []
    for index, entry in enumerate(schema.inputs if schema else ()):
        name = str(entry.name or (unnamed if len(schema.inputs) == 1 else index))
        if schema.is_tensor_spec():
            datatype = find_datatype(entry.type)
            specs.append(TensorSpec(name, datatype.name if datatype else "BYTES", entry.shape))
        else:
            specs.append(
                TensorSpec(name, _DATATYPES.get(_kind(entry), "BYTES"), [-1], not entry.required)
            )
    return specs


def _decoded(name: str, array: Array) -> Array:
    if not array.dtype.hasobject:
        return array
    try:
        texts = [x if x is None else x.decode() for x in array.flat]
    except UnicodeDecodeError:
        raise InvalidInput(f"input {quote(name)}: expected UTF-8 text, got other bytes") from None
    return object_array(texts).reshape(array.shape)


def _cells(name: str, array: Array, kind: str) -> Any:
    values = array if kind == "binary" else _decoded(name, array)
    try:
        if kind == "datetime":
            return pd.to_datetime(values, format="ISO8601").as_unit("ns")
        if kind == "json":
            return pd.Series([x if x is None else json.loads(x) for x in values], dtype=object)
    except (ValueError, RecursionError) as error:
        expected = "an ISO 8601 time" if kind == "datetime" else "JSON text"
        cause = shorten(str(error), 200)
        raise InvalidInput(
            f"input {quote(name)}: expected {expected} in each cell; {cause}"
        ) from None
    if (
        kind == "boolean"
        and values.dtype.kind == "f"
        and np.isin(values[values == values], (0, 1)).all()
    ):
        return pd.Series([None if x != x else bool(x) for x in values], dtype=object)
    if kind == "float":
        return values.astype(np.float32)
    return pd.Series(values, dtype=object) if values.dtype.hasobject else values


def _tensor(values: Any) -> Array:
    """What no datatype holds, such as objects or text with gaps, is JSON text for each row."""
    if isinstance(values, pd.Series):
        values = values.to_numpy()
    if isinstance(values, np.ndarray) and values.dtype.kind == "M":
        values = np.array([x.isoformat() for x in pd.to_datetime(values.ravel())]).reshape(
            values.shape
        )
    try:
        array = copy_cells(values, "")
        return to_tensor(array) if array.dtype.hasobject else array
    except (ValueError, InvalidInput):
        rows = values if isinstance(values, list | tuple | np.ndarray) else [values]
        return to_tensor([json.dumps(row, cls=NumpyEncoder) for row in rows])
