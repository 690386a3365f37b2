"""What the command prints once it is ready: the URL, the models and a request to try."""

import json
import logging
import re
import shlex
import threading
from collections.abc import Mapping
from urllib.parse import quote

from tensorgate.config.settings import Settings
from tensorgate.contract import DEFAULT_SIGNATURE, Description
from tensorgate.protocols.samples import examples, sample_inputs
from tensorgate.telemetry import logs
from tensorgate.telemetry.log_writer import write_all
from tensorgate.tensors.spec import TensorSpec
from tensorgate.util.text import counted

_MOST_ELEMENTS = 64
_MOST_MODELS = 20
_STDOUT = 1


def announce(
    settings: Settings, url: str, models: Mapping[str, Description], failures: int
) -> None:
    logging.getLogger("tensorgate").info("ready, serving %s", list(models))
    if settings.log_format == "json" or not url:
        return
    url = reachable(url)
    lines = [
        f"\nTensorgate is ready at {url}",
        f"Its console is {url}/ui, and its API {url}/docs\n",
    ]
    for name, description in list(models.items())[:_MOST_MODELS]:
        lines.append(f"  {name}: {_summary(description)}")
    if len(models) > _MOST_MODELS:
        lines.append(f"  and {len(models) - _MOST_MODELS} more")
    if failures:
        lines.append(f"  {counted(failures, 'version')} failed to load; the reasons are above")
    if settings.is_on_demand:
        lines.append("  A model loads at its first request.")
    elif not models:
        lines.append("  It has no models yet.")
    lines.append(f"\nTry it:\n  {curl(settings, *_example(url, models))}\n")
    # On a thread, because standard output may be a full pipe.
    threading.Thread(target=_print, args=["\n".join(lines)], daemon=True).start()


def reachable(url: str) -> str:
    """An address to listen on may be none to call."""
    return re.sub(r"//(0\.0\.0\.0|\[::\]):", "//localhost:", url)


def curl(settings: Settings, *arguments: str) -> str:
    key = ' -H "Authorization: Bearer $KEY"' if settings.has_api_keys else ""
    return f"curl{key} {shlex.join(arguments)}"


def _print(text: str) -> None:
    logs.flush()
    write_all(_STDOUT, f"{text}\n".encode(errors="backslashreplace"))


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
        with_example = (x for x in description.signatures.values() if x.example)
        signature = next(with_example, description.signatures.get(DEFAULT_SIGNATURE))
        if signature and (inputs := sample_inputs(signature, _MOST_ELEMENTS)) is not None:
            offered = examples(description, signature, inputs)
            example = offered.get("tfserving") or offered["v2"]
            return [url + example.path(name), "-d", json.dumps(example.body)]
    return [f"{url}/v2/models/{quote(min(models))}" if models else f"{url}/v1/models"]
