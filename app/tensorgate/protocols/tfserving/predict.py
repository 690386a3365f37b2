"""TF-Serving's `:predict`, in row (`instances`) and columnar (`inputs`) form."""

from dataclasses import dataclass
from io import BytesIO
from typing import Any

import orjson

from tensorgate.contract import Description, Request, Response, Signature, Tensors
from tensorgate.errors import InvalidInput
from tensorgate.protocols.base import Body, Reply
from tensorgate.protocols.tables.frames import has_frame, read_frame
from tensorgate.protocols.tfserving.tables import is_named, read_table
from tensorgate.tensors.datatypes import DATATYPES
from tensorgate.tensors.json.document import describe, each, first, is_list, read_document
from tensorgate.tensors.json.reader import read_rows, read_slices
from tensorgate.tensors.json.slices import ItemError
from tensorgate.tensors.json.writer import Column, write_rows, write_tensor
from tensorgate.tensors.spec import TensorSpec
from tensorgate.tensors.table import Table
from tensorgate.util.text import listing, quote, suggestion, unknown

_BASE64_SUFFIX = "_bytes"
_V2_KEYS = {"name", "datatype", "shape", "data", "parameters"}
_BODY_KEYS = {"signature_name", "instances", "inputs", "dataframe_split", "dataframe_records"}


@dataclass(slots=True)
class PredictCall:
    """A `:predict` request, and whether its caller wants rows or columns."""

    request: Request
    in_rows: bool

    def reply(self, response: Response) -> Reply:
        outputs = response.outputs
        if self.in_rows:
            _check_row_counts(outputs)
        out = BytesIO()
        out.write(b'{"predictions":' if self.in_rows else b'{"outputs":')
        # The form follows the signature, so that a missing optional output does not change it.
        if len(self.request.outputs) == len(outputs) == 1:
            ((name, array),) = outputs.items()
            write_tensor(out, name, array, name.endswith(_BASE64_SUFFIX))
        elif not outputs:
            out.write(b"[]" if self.in_rows else b"{}")
        elif self.in_rows:
            write_rows(out, _members(outputs), b"}")
        else:
            for prefix, name, array, always_b64 in _members(outputs):
                out.write(prefix)
                write_tensor(out, name, array, always_b64)
            out.write(b"}")
        out.write(b"}")
        return Reply(out.getvalue())


def _members(outputs: Tensors) -> list[Column]:
    return [
        Column(
            (b",%b:" if index else b"{%b:") % orjson.dumps(name),
            name,
            array,
            name.endswith(_BASE64_SUFFIX),
        )
        for index, (name, array) in enumerate(outputs.items())
    ]


def _check_row_counts(outputs: Tensors) -> None:
    counts = {array.shape[:1] for array in outputs.values()}
    if () in counts or len(counts) > 1:
        shapes = [f"{quote(name)} has shape {list(array.shape)}" for name, array in outputs.items()]
        raise InvalidInput(
            "the outputs cannot be written as rows, which needs one common first dimension: "
            f'{", ".join(shapes[:8])}; send "inputs" in place of "instances"'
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
    if signature.checks_parameters and (others := sorted(document.keys() - _BODY_KEYS)):
        raise InvalidInput(
            f":predict takes no parameters, but the body has {listing(others)}; send them in "
            'the "parameters" of a v2 request, to /v2/models/NAME/infer'
        )
    in_rows = "instances" in document
    if in_rows == ("inputs" in document):
        if not in_rows and has_frame(document):
            inputs = read_frame(document, signature)
            return PredictCall(Request(inputs, signature.default_outputs, signature.name), True)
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
    request = Request(signature.arrange(inputs), signature.default_outputs, signature.name)
    return PredictCall(request, in_rows)


def _with_table(
    document: dict[str, Any], in_rows: bool, signature: Signature, table: Table
) -> PredictCall:
    key = "instances" if in_rows else "inputs"
    value = document[key]
    if in_rows:
        _check_instances(value)
    elif is_named(head := first(value)):
        if not any(map(table.for_names(head).find, head.keys() - _V2_KEYS)):
            _refuse_objects(head)
        in_rows = True  # Only KServe takes this form, and it answers with "predictions".
    inputs = read_table(value, key, table)
    return PredictCall(Request(inputs, signature.default_outputs, signature.name), in_rows)


def _read_bare(value: Any, signature: Signature, holder: str) -> Tensors:
    spec = _only_input(signature)
    if not signature.inputs:
        raise InvalidInput('the model declares no inputs; send {"inputs": {}}')
    if spec is None:
        raise InvalidInput(
            f"the model's inputs are {listing(signature.inputs)}, so {holder} must be an object "
            "that names them"
        )
    return {spec.name: signature.read(value, spec.name)}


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
    if is_named(head := first(instances)):
        return _read_named_instances(instances, head, signature)
    return _read_bare(instances, signature, "each instance")


def _read_named_instances(instances: Any, head: dict[str, Any], signature: Signature) -> Tensors:
    names = head.keys()
    specs = [signature.spec_for(value, name) for name, value in head.items()]
    signature.check_complete(names)

    def read(rows: Any) -> Tensors:
        for index, row in enumerate(each(rows)):
            if type(row) is not dict or row.keys() != names:
                raise ItemError("instances", (index,), f": {_unlike_first(row, specs, signature)}")
        return {
            spec.name: read_rows([x[spec.name] for x in rows], spec.name, DATATYPES[spec.datatype])
            for spec in specs
        }

    return read_slices(instances, read)


def _unlike_first(instance: Any, specs: list[TensorSpec], signature: Signature) -> str:
    names = [spec.name for spec in specs]
    if not is_named(instance):
        return f"expected an object with {listing(names)}, like the first; got {describe(instance)}"
    if strangers := [name for name in instance if name not in signature.inputs]:
        return unknown("input", strangers[0], signature.inputs)
    if lacking := [name for name in names if name not in instance]:
        return f"missing input {listing(lacking)}"
    return f"has {listing(instance)}, but the first has {listing(names)}; all must be alike"


def _read_columns(columns: Any, signature: Signature) -> Tensors:
    if not is_named(columns):
        _refuse_objects(first(columns))
        return _read_bare(columns, signature, '"inputs"')
    if missing := signature.missing(columns):
        strangers = [name for name in columns if name not in signature.inputs][:20]
        typo = next((name for name in strangers if suggestion(name, missing)), None)
        fix = f"; {quote(typo)} is not an input{suggestion(typo, missing)}" if typo else ""
        raise InvalidInput(f"missing input {listing(missing)}; got {listing(columns)}{fix}")
    return {x: signature.read(columns[x], x) for x in signature.inputs if x in columns}


def _refuse_objects(head: Any) -> None:
    if not is_named(head) or "b64" in head:
        return
    if "name" in head and head.keys() & {"datatype", "shape", "data"}:
        raise InvalidInput("this looks like a KServe v2 body, which goes to /v2/models/NAME/infer")
    raise InvalidInput(
        f'"inputs" holds a list that starts with {describe(head)}; send rows under "instances"'
    )
