"""Completes a config from the tensors that a graph declares, and checks one against the other."""

from collections.abc import Iterator, Mapping

from tensorgate.contract import Signature
from tensorgate.errors import ConfigError
from tensorgate.runtimes.triton import schema
from tensorgate.runtimes.triton.config import Config, controls_of, defaults
from tensorgate.runtimes.triton.interface import datatype_of, model_shape
from tensorgate.tensors.datatypes import DATATYPES
from tensorgate.tensors.spec import TensorSpec
from tensorgate.util.text import listing, quote, unknown

_DEFAULT_MAX_BATCH_SIZE = 4  # Triton's


def complete(config: Config, graph: Signature, adds_inputs: bool = False) -> None:
    """A side that the file has keeps its list: it may hide outputs, or narrow a shape.

    With `adds_inputs`, the inputs that it leaves out are added all the same.
    """
    if adds_inputs or not config["input"]:
        listed = {entry["name"] for entry in config["input"]} | controls_of(config).keys()
        names = [name for name in graph.inputs if name not in listed]
        config["input"] += [defaults(schema.INPUT, name=name) for name in names]
    if not config["output"]:
        config["output"] = [defaults(schema.OUTPUT, name=name) for name in graph.outputs]
    pairs = list(_pairs(config, graph))
    if config["max_batch_size"]:
        if any(spec.shape is not None and spec.shape[:1] != (-1,) for _, spec in pairs):
            raise ConfigError("max_batch_size is set, but not every tensor's first size is open")
    elif all(_has_batch_dimension(entry, spec) for entry, spec in pairs):
        config["max_batch_size"] = _DEFAULT_MAX_BATCH_SIZE
    if config["max_batch_size"] > 1 and "sequence_batching" not in config:
        config.setdefault("dynamic_batching", defaults(schema.DYNAMIC_BATCHING))
    for entry, spec in pairs:
        if entry["data_type"] == "TYPE_INVALID":
            entry["data_type"] = DATATYPES[spec.datatype].config_name
        if not entry["dims"]:
            dims = [-1] if spec.shape is None else spec.shape[bool(config["max_batch_size"]) :]
            entry |= {"dims": list(dims)} if dims else {"dims": [1], "reshape": {"shape": []}}


def _pairs(config: Config, graph: Signature) -> Iterator[tuple[Config, TensorSpec]]:
    """The config's tensors that the graph has. `check` reports the others."""
    for role, specs in (("input", graph.inputs), ("output", graph.outputs)):
        yield from ((x, specs[x["name"]]) for x in config[role] if x["name"] in specs)


def _has_batch_dimension(entry: Config, spec: TensorSpec) -> bool:
    if not spec.shape or spec.shape[0] != -1:
        return False
    return not entry["dims"] or len(model_shape(entry)) == len(spec.shape) - 1


def check(config: Config, graph: Signature) -> None:
    for entry, spec in _pairs(config, graph):
        if spec.shape == () and entry["dims"] == [1]:  # Triton's way to write a scalar.
            entry.setdefault("reshape", {"shape": []})
    given = {x["name"] for x in config["input"]} | controls_of(config).keys()
    if missing := graph.missing(given):
        raise ConfigError(f"the graph also needs the input {listing(missing)}")
    for role, specs in (("input", graph.inputs), ("output", graph.outputs)):
        for entry in config[role]:
            _check_entry(role, entry, specs, config["max_batch_size"])


def _check_entry(
    role: str, entry: Config, specs: Mapping[str, TensorSpec], max_batch_size: int
) -> None:
    if entry["name"] not in specs:
        raise ConfigError(unknown(role, entry["name"], specs, "the graph"))
    spec, batch = specs[entry["name"]], [-1] if max_batch_size else []
    shape = batch + model_shape(entry)
    real = shape if spec.shape is None else list(spec.shape)
    # An output may leave open a size that the graph fixes, but not the batch's.
    agrees = len(shape) == len(real) and all(
        real[axis] in (-1, size) or (size == -1 and role == "output" and axis >= len(batch))
        for axis, size in enumerate(shape)
    )
    if agrees and datatype_of(entry["data_type"]).name == spec.datatype:
        return
    cause = ""
    if batch and (len(shape) == len(real) + 1 or real[:1] != [-1]):
        cause = f"; max_batch_size is {max_batch_size}, which puts an open size before dims"
    elif not batch and len(shape) == len(real) - 1 and real[0] == -1:
        cause = "; max_batch_size is 0, so dims must list the first size too"
    raise ConfigError(
        f"{role} {quote(spec.name)} is {entry['data_type']} {shape} by this config, but "
        f"{spec.datatype} {real} in the graph{cause}"
    )
