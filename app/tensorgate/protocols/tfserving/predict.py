"""TF-Serving's `:predict`, in row (`instances`) and columnar (`inputs`) form."""

from dataclasses import dataclass
from typing import Any

import orjson

from tensorgate.contract import Description, Request, Response, Signature, Tensors
from tensorgate.errors import InvalidInput
from tensorgate.protocols.base import Body, Reply
from tensorgate.protocols.tfserving.tables import is_named, read_table
from tensorgate.tensors.datatypes import BY_DTYPE, DATATYPES, Datatype
from tensorgate.tensors.json import b64
from tensorgate.tensors.json.document import describe, is_list, read_document
from tensorgate.tensors.json.reader import read_rows, read_tensor
from tensorgate.tensors.json.writer import write_rows, write_tensor
from tensorgate.tensors.spec import TensorSpec
from tensorgate.tensors.table import Table
from tensorgate.util.text import listing, quote, suggestion, unknown

_BASE64_SUFFIX = "_bytes"
_V2_KEYS = {"name", "datatype", "shape", "data", "parameters"}


@dataclass(slots=True)
class PredictCall:
    request: Request
    in_rows: bool

    def reply(self, response: Response) -> Reply:
        outputs = response.outputs
        if self.in_rows:
            _check_row_counts(outputs)
        # The form follows the signature, so that a missing optional output does not change it.
        if len(self.request.outputs) == len(outputs) == 1:
            ((name, array),) = outputs.items()
            value = write_tensor(array, name.endswith(_BASE64_SUFFIX))
        else:
            value = _write_objects(outputs) if self.in_rows else _write_columns(outputs)
        key = b'{"predictions":' if self.in_rows else b'{"outputs":'
        return Reply(b"".join((key, value, b"}")))


def _check_row_counts(outputs: Tensors) -> None:
    counts = {array.shape[:1] for array in outputs.values()}
    if () in counts or len(counts) > 1:
        shapes = [f"{quote(name)} has shape {list(array.shape)}" for name, array in outputs.items()]
        raise InvalidInput(
            "the outputs cannot be written as rows, which needs one common first dimension: "
            f'{", ".join(shapes[:8])}; send "inputs" in place of "instances"'
        )


def _write_objects(outputs: Tensors) -> bytes:
    columns = [
        map(orjson.Fragment, write_rows(array, name.endswith(_BASE64_SUFFIX)))
        for name, array in outputs.items()
    ]
    return orjson.dumps(
        [dict(zip(outputs, row, strict=True)) for row in zip(*columns, strict=True)]
    )


def _write_columns(outputs: Tensors) -> bytes:
    return orjson.dumps(
        {
            name: orjson.Fragment(write_tensor(array, name.endswith(_BASE64_SUFFIX)))
            for name, array in outputs.items()
        }
    )


def decode(body: Body, description: Description) -> PredictCall:
    return read_document(body.json, lambda document: _interpret(document, description))


def chosen_signature(document: dict[str, Any], description: Description) -> Signature:
    name = document.get("signature_name", "")
    if type(name) is not str:
        raise InvalidInput(f'"signature_name" must be a string, got {describe(name)}')
    return description.signature(name)


def _interpret(document: dict[str, Any], description: Description) -> PredictCall:
    signature = chosen_signature(document, description)
    in_rows = "instances" in document
    if in_rows == ("inputs" in document):
        raise InvalidInput(
            'the body needs exactly one of "instances" (rows) and "inputs" (columns); '
            f"it has {'both' if in_rows else listing(document)}"
        )
    if signature.table:
        return _with_table(document, in_rows, signature, signature.table)
    if in_rows:
        inputs = _read_instances(document["instances"], signature)
    else:
        inputs = _read_columns(document["inputs"], signature)
    for name, array in inputs.items():
        spec = signature.inputs[name]
        if signature.variants:
            spec = signature.variant(spec, BY_DTYPE[array.dtype].name)
        signature.check_shape(spec, array.shape)
    return PredictCall(Request(inputs, signature.default_outputs, signature.name), in_rows)


def _with_table(
    document: dict[str, Any], in_rows: bool, signature: Signature, table: Table
) -> PredictCall:
    key = "instances" if in_rows else "inputs"
    value = document[key]
    if in_rows:
        _check_instances(value)
    elif type(value) is list and value and is_named(value[0]):
        if not any(table.find(name) for name in value[0].keys() - _V2_KEYS):
            _refuse_objects(value[0])
        in_rows = True  # Only KServe takes this form, and it answers with "predictions".
    inputs = read_table(value, key, table)
    return PredictCall(Request(inputs, signature.default_outputs, signature.name), in_rows)


def variant_sent(value: Any, spec: TensorSpec, signature: Signature) -> TensorSpec:
    """Where a body names no datatypes, a first element that is text picks the BYTES variant."""
    if spec.name in signature.variants:
        while type(value) is list and value:
            value = value[0]
        if type(value) is str or b64.is_element(value):
            return signature.variant(spec, "BYTES")
    return spec


def _datatype(value: Any, spec: TensorSpec, signature: Signature) -> Datatype:
    return DATATYPES[variant_sent(value, spec, signature).datatype]


def _read_bare(value: Any, signature: Signature, holder: str) -> Tensors:
    spec = _only_input(signature)
    if not signature.inputs:
        raise InvalidInput('the model declares no inputs; send {"inputs": {}}')
    if spec is None:
        raise InvalidInput(
            f"the model's inputs are {listing(signature.inputs)}, so {holder} must be an object "
            "that names them"
        )
    return {spec.name: read_tensor(value, spec.name, _datatype(value, spec, signature))}


def _only_input(signature: Signature) -> TensorSpec | None:
    """The input that a bare value is for: the only one, or the only required one."""
    specs = list(signature.inputs.values())
    if len(specs) > 1:
        specs = [spec for spec in specs if not spec.optional]
    return specs[0] if len(specs) == 1 else None


def _check_instances(instances: Any) -> None:
    if not is_list(instances) or not instances:
        raise InvalidInput(f'"instances" must be a non-empty list, got {describe(instances)}')


def _read_instances(instances: Any, signature: Signature) -> Tensors:
    _check_instances(instances)
    if type(instances) is list and is_named(instances[0]):
        return _read_named_instances(instances, signature)
    return _read_bare(instances, signature, "each instance")


def _read_named_instances(instances: list[Any], signature: Signature) -> Tensors:
    names = instances[0].keys()
    specs = [signature.input(name) for name in names]
    signature.check_complete(names)
    for index, instance in enumerate(instances):
        if type(instance) is not dict or instance.keys() != names:
            raise InvalidInput(f"instances[{index}]: {_unlike_first(instance, specs, signature)}")
    return {
        spec.name: read_rows(
            [instance[spec.name] for instance in instances],
            spec.name,
            _datatype(instances[0][spec.name], spec, signature),
        )
        for spec in specs
    }


def _unlike_first(instance: Any, first: list[TensorSpec], signature: Signature) -> str:
    names = [spec.name for spec in first]
    if not is_named(instance):
        return f"expected an object with {listing(names)}, like the first; got {describe(instance)}"
    if strangers := [name for name in instance if name not in signature.inputs]:
        return unknown("input", strangers[0], signature.inputs)
    if lacking := [name for name in names if name not in instance]:
        return f"missing input {listing(lacking)}"
    return f"has {listing(instance)}, but the first has {listing(names)}; all must be alike"


def _read_columns(columns: Any, signature: Signature) -> Tensors:
    if not is_named(columns):
        if type(columns) is list and columns:
            _refuse_objects(columns[0])
        return _read_bare(columns, signature, '"inputs"')
    if missing := signature.missing(columns):
        strangers = [name for name in columns if name not in signature.inputs][:20]
        typo = next((name for name in strangers if suggestion(name, missing)), None)
        fix = f"; {quote(typo)} is not an input{suggestion(typo, missing)}" if typo else ""
        raise InvalidInput(f"missing input {listing(missing)}; got {listing(columns)}{fix}")
    return {
        name: read_tensor(columns[name], name, _datatype(columns[name], spec, signature))
        for name, spec in signature.inputs.items()
        if name in columns
    }


def _refuse_objects(first: Any) -> None:
    if not is_named(first) or "b64" in first:
        return
    if "name" in first and first.keys() & {"datatype", "shape", "data"}:
        raise InvalidInput("this looks like a KServe v2 body, which goes to /v2/models/NAME/infer")
    raise InvalidInput(
        f'"inputs" holds a list that starts with {describe(first)}; send rows under "instances"'
    )
