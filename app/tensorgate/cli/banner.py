"""What the command prints once it is ready: the URL, the models and a request to try."""

import json
import logging
import math
import re
import shlex
from collections.abc import Mapping
from urllib.parse import quote

import click
import numpy as np

from tensorgate.inference import DEFAULT_SIGNATURE, Description, Signature
from tensorgate.settings import Settings
from tensorgate.tensors.datatypes import DATATYPES
from tensorgate.tensors.spec import TensorSpec
from tensorgate.wording import counted

_SAMPLES = {"bool": True, "integer": 1, "float": 1.0, "bytes": "hello"}
_MOST_ELEMENTS = 16
_MOST_MODELS = 20


def announce(
    settings: Settings, url: str, models: Mapping[str, Description], failures: int
) -> None:
    logging.getLogger("tensorgate").info("ready, serving %s", list(models))
    if settings.log_format == "json":
        return
    url = re.sub(r"//(0\.0\.0\.0|\[::\]):", "//localhost:", url)
    lines = [f"\nTensorgate is ready at {url}, and describes its API at {url}/docs\n"]
    for name, description in list(models.items())[:_MOST_MODELS]:
        lines.append(f"  {name}: {_summary(description)}")
    if len(models) > _MOST_MODELS:
        lines.append(f"  and {len(models) - _MOST_MODELS} more")
    if failures:
        lines.append(f"  {counted(failures, 'version')} failed to load; the reasons are above")
    if not models:
        lines.append("  It has no models yet.")
    key = ' -H "Authorization: Bearer $KEY"' if settings.has_api_keys else ""
    lines.append(f"\nTry it:\n  curl{key} {shlex.join(_example(url, models))}\n")
    click.echo("\n".join(lines))


def _summary(description: Description) -> str:
    signature = description.signatures.get(DEFAULT_SIGNATURE)
    if signature is None:
        return f"signatures {', '.join(description.signatures)}"
    sides = (signature.inputs, signature.outputs)
    return " -> ".join(", ".join(map(_tensor, side.values())) or "nothing" for side in sides)


def _tensor(spec: TensorSpec) -> str:
    return f"{spec.name} {spec.datatype}{'' if spec.shape is None else list(spec.shape)}"


def _example(url: str, models: Mapping[str, Description]) -> list[str]:
    for name, description in models.items():
        signature = description.signatures.get(DEFAULT_SIGNATURE)
        if signature and (body := _example_body(signature)):
            return [f"{url}/v1/models/{quote(name)}:predict", "-d", json.dumps(body)]
    return [f"{url}/v2/models/{quote(min(models))}" if models else f"{url}/v1/models"]


def _example_body(signature: Signature) -> dict[str, object] | None:
    """None if it would not fit on a line."""
    required = [spec for spec in signature.inputs.values() if not spec.optional]
    shapes = [[abs(size) for size in ((1,) if s.shape is None else s.shape)] for s in required]
    if sum(map(math.prod, shapes)) > _MOST_ELEMENTS:
        return None
    columns = {
        spec.name: np.full(shape, _SAMPLES[DATATYPES[spec.datatype].kind]).tolist()
        for spec, shape in zip(required, shapes, strict=True)
    }
    specs = [*required, *signature.outputs.values()]
    if len(required) == 1 and all(spec.shape and spec.shape[0] == -1 for spec in specs):
        return {"instances": columns[required[0].name]}
    return {"inputs": columns}
