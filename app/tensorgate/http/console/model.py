"""What the console shows of one signature of one version, and the requests that it starts from."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pybase64

from tensorgate.config.model_toml import ModelConfig
from tensorgate.contract import DEFAULT_SIGNATURE, Address, Description, Signature
from tensorgate.protocols.samples import Example, examples, sample_inputs
from tensorgate.runtimes.warmup import warmup_request
from tensorgate.tensors.datatypes import object_array
from tensorgate.tensors.spec import TensorSpec

# A 299 x 299 colour image fits. A browser's text box cannot hold much more and stay usable.
_MAX_ELEMENTS = 300_000
_MAX_CLASSES = 20
_GREY_PNG_BASE64 = (
    "iVBORw0KGgoAAAANSUhEUgAAAAgAAAAICAAAAADhZOFXAAAAEElEQVR42mNsYIAAJgaKGAAmCACQtTEKkQ"
    "AAAABJRU5ErkJggg=="
)
_GREY_PNG = pybase64.b64decode(_GREY_PNG_BASE64)


def describe_model(
    address: Address, description: Description, config: ModelConfig, wanted: str
) -> dict[str, Any]:
    """If the version lacks the `wanted` signature, as after a rollout, another is described."""
    names = list(description.signatures)
    name = next((x for x in (wanted, DEFAULT_SIGNATURE, *names) if x in names), None)
    outputs_show_classes = any(description.class_labels.values())
    document = {
        "name": address.name,
        "platform": description.platform,
        "device": description.device,
        "execution": config.execution,
        "instances": config.instances,
        "max_batch_size": description.batching.max_rows,
        "streams": description.streams,
        "classes": None if outputs_show_classes else _classes(description.classes),
        "signatures": names,
        "unusable": list(description.unusable.values()),
        "signature": name,
    }
    if name is None:
        return document
    signature = description.signatures[name]
    found, has_bodies = _examples(description, signature, config)
    # As text, which the page never passes through its own numbers.
    bodies = {
        dialect: json.dumps(example.body, ensure_ascii=False) if has_bodies else None
        for dialect, example in found.items()
    }
    return document | {
        "inputs": [_input(spec, signature) for spec in signature.inputs.values()],
        "outputs": [_output(spec, signature, description) for spec in signature.outputs.values()],
        "file_inputs": _file_inputs(signature),
        "has_grey_image": any(_GREY_PNG_BASE64 in body for body in bodies.values() if body),
        "examples": {
            dialect: {"path": example.path(address.name, address.version), "body": bodies[dialect]}
            for dialect, example in found.items()
        },
    }


def _forms(*specs: TensorSpec) -> list[dict[str, Any]]:
    return [{"datatype": spec.datatype, "shape": spec.shape} for spec in specs]


def _input(spec: TensorSpec, signature: Signature) -> dict[str, Any]:
    forms = _forms(spec, *signature.variants.get(spec.name, ()))
    return {"name": spec.name, "forms": forms, "note": "optional" if spec.optional else ""}


def _output(spec: TensorSpec, signature: Signature, description: Description) -> dict[str, Any]:
    note = "optional" if spec.optional else ""
    return {
        "name": spec.name,
        "forms": _forms(spec),
        "note": note if spec.name in signature.default_outputs else "on request",
        "classes": _classes(description.class_labels.get(spec.name, ())),
    }


def _classes(classes: Sequence[Any]) -> dict[str, Any] | None:
    first = [json.dumps(x, ensure_ascii=False) for x in classes[:_MAX_CLASSES]]
    return {"first": first, "count": len(classes)} if first else None


def _file_inputs(signature: Signature) -> list[dict[str, Any]]:
    """A table's text columns are left out: their cells are categories, not files."""
    forms = {spec: signature.variant(spec, "BYTES") for spec in signature.inputs.values()}
    return [
        {"name": spec.name, "shape": form.shape, "is_image": form is not spec}
        for spec, form in forms.items()
        if form.datatype == "BYTES" and not signature.table
    ]


def _examples(
    description: Description, signature: Signature, config: ModelConfig
) -> tuple[dict[str, Example], bool]:
    """The examples, and whether their bodies are complete. The author's own values come first."""
    images = {
        name: form
        for name, spec in signature.inputs.items()
        if (form := signature.variant(spec, "BYTES")) is not spec and not spec.optional
    }
    inputs = sample_inputs(replace(signature, inputs={**signature.inputs, **images}), _MAX_ELEMENTS)
    if inputs is None:
        return examples(description, signature, {}), False
    inputs |= {name: object_array([_GREY_PNG]) for name in images}
    found = examples(description, signature, inputs)
    for warmup in config.warmup:
        is_for_this = (warmup.signature or DEFAULT_SIGNATURE) == signature.name
        if is_for_this and not warmup.zeros and warmup.inputs.keys() <= signature.inputs.keys():
            request = warmup_request(warmup, description)
            return found | examples(description, signature, request.inputs, warmup.parameters), True
    return found, True
