"""Serves an ONNX graph as a Triton config describes it, completing the config from the graph."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import replace

import onnxruntime

from tensorgate.contract import Request, Signature, Tensors
from tensorgate.errors import LoadFailure
from tensorgate.runtimes.base import ModelSource
from tensorgate.runtimes.frameworks.devices import CPU, WantedGpu, wanted_gpu
from tensorgate.runtimes.onnx.runtime import OnnxRuntime
from tensorgate.runtimes.triton import schema
from tensorgate.runtimes.triton.config import Config, Placement, defaults, placements_of
from tensorgate.runtimes.triton.interface import Interface, datatype_of
from tensorgate.tensors.datatypes import DATATYPES
from tensorgate.tensors.spec import TensorSpec
from tensorgate.util.text import listing, quote, unknown

log = logging.getLogger("tensorgate")

_DEFAULT_MAX_BATCH_SIZE = 4  # Triton's
_LEVELS = onnxruntime.GraphOptimizationLevel
_OPTIMIZATIONS = {
    -1: _LEVELS.ORT_ENABLE_BASIC,
    1: _LEVELS.ORT_ENABLE_EXTENDED,
    2: _LEVELS.ORT_DISABLE_ALL,
}
_SWITCHES = {"true": "1", "on": "1", "false": "0", "off": "0"}
_OPTIONS = {
    "intra_op_thread_count": ("intra_op_num_threads", int),
    "inter_op_thread_count": ("inter_op_num_threads", int),
    "execution_mode": ("execution_mode", onnxruntime.ExecutionMode),
    "enable_mem_arena": ("enable_cpu_mem_arena", bool),
    "enable_mem_pattern": ("enable_mem_pattern", bool),
}


class TritonOnnxRuntime(OnnxRuntime):
    """An ONNX graph in a Triton repository."""

    def __init__(self, source: ModelSource) -> None:
        config = copy.deepcopy(dict(source.manifest.config))
        try:
            gpu = _wanted_gpu(source, placements_of(config))
            self._open(source, _session_options(config), gpu)
            graph = self.description.signature()
            if not (config["input"] and config["output"]):
                _complete(config, graph)
            initializers = self._initializers([entry["name"] for entry in config["input"]])
            graph = replace(graph, inputs={**graph.inputs, **initializers})
            _reshape_scalars(config, graph)
            self._interface = Interface(config, source.model_folder)
            _check(config, graph, self._interface.control_names)
        except ValueError as error:
            raise LoadFailure(f"{source.model_folder / 'config.pbtxt'}: {error}") from None
        if self._device == CPU and (gpu or source.config.device == CPU):
            for group in config["instance_group"]:
                if group["kind"] == "KIND_GPU":
                    group.update(kind="KIND_CPU", gpus=[])
        self.description = replace(self._interface.describe("merged"), device=self._device)
        self.warmups = self._interface.warmups()

    def run(self, request: Request) -> Tensors:
        inputs = self._interface.model_inputs(request)
        return self._interface.client_outputs(super().run(replace(request, inputs=inputs)))


def _wanted_gpu(source: ModelSource, placements: list[Placement]) -> WantedGpu | None:
    """The instance's group decides, unless model.toml sets `device`."""
    placement = placements[source.instance % len(placements)]
    gpu = wanted_gpu(source, placement.device)
    if gpu is None or gpu.is_required or placement.kind == "MODEL":
        return gpu
    if placement.kind == "CPU":
        return None
    earlier = {(x.kind, x.device) for x in placements[: source.instance]}
    asked_by = f"its instance_group is on GPU {placement.device}"
    return replace(gpu, asked_by=asked_by, warns=("GPU", placement.device) not in earlier)


def _session_options(config: Config) -> dict[str, object]:
    options: dict[str, object] = {}
    level = config.get("optimization", {}).get("graph", {}).get("level")
    if level in _OPTIMIZATIONS:
        options["graph_optimization_level"] = _OPTIMIZATIONS[level]
    for name, parameter in config["parameters"].items():
        text = parameter["string_value"].strip()
        if name.startswith("enable_"):
            text = _SWITCHES.get(text.lower(), text)
        if name not in _OPTIONS:
            log.warning("model %r: the parameter %r has no effect here", config["name"], name)
        elif not text.isdigit():
            raise ValueError(f"parameter {name} must be a whole number, got {quote(text)}")
        elif int(text) or not name.endswith("_thread_count"):  # 0 threads leaves it to us.
            attribute, kind = _OPTIONS[name]
            options[attribute] = kind(int(text))
    return options


def _complete(config: Config, graph: Signature) -> None:
    specs = [*graph.inputs.values(), *graph.outputs.values()]
    if all(spec.shape and spec.shape[0] == -1 for spec in specs):
        config["max_batch_size"] = config["max_batch_size"] or _DEFAULT_MAX_BATCH_SIZE
        if config["max_batch_size"] > 1 and "sequence_batching" not in config:
            config.setdefault("dynamic_batching", defaults(schema.DYNAMIC_BATCHING))
    elif config["max_batch_size"]:
        raise ValueError("max_batch_size is set, but not every tensor's first size is open")
    sides = (("input", graph.inputs, schema.INPUT), ("output", graph.outputs, schema.OUTPUT))
    for role, tensors, fields in sides:
        # A side that the file has stays as it is: it may hide outputs, or narrow a shape.
        config[role] = config[role] or [
            defaults(fields, **_entry(spec, config["max_batch_size"])) for spec in tensors.values()
        ]


def _entry(spec: TensorSpec, max_batch_size: int) -> Config:
    dims = list([-1] if spec.shape is None else spec.shape)[bool(max_batch_size) :]
    entry = {"name": spec.name, "data_type": DATATYPES[spec.datatype].config_name}
    return entry | ({"dims": dims} if dims else {"dims": [1], "reshape": {"shape": []}})


def _reshape_scalars(config: Config, graph: Signature) -> None:
    """Without batching, `dims: [1]` is Triton's way to write a scalar."""
    for role, tensors in (("input", graph.inputs), ("output", graph.outputs)):
        for entry in config[role]:
            spec = tensors.get(entry["name"])
            if spec and spec.shape == () and entry["dims"] == [1]:
                entry.setdefault("reshape", {"shape": []})


def _check(config: Config, graph: Signature, controls: set[str]) -> None:
    if missing := graph.missing({entry["name"] for entry in config["input"]} | controls):
        raise ValueError(f"the graph also needs the input {listing(missing)}")
    batch = [-1] if config["max_batch_size"] else []
    for role, tensors in (("input", graph.inputs), ("output", graph.outputs)):
        for entry in config[role]:
            _check_entry(role, entry, tensors, batch)


def _check_entry(
    role: str, entry: Config, tensors: Mapping[str, TensorSpec], batch: list[int]
) -> None:
    if entry["name"] not in tensors:
        raise ValueError(unknown(role, entry["name"], tensors, "the graph"))
    spec = tensors[entry["name"]]
    shape = batch + entry.get("reshape", {"shape": entry["dims"]})["shape"]
    agrees = spec.shape is None or (
        len(shape) == len(spec.shape)
        and all(real in (-1, size) for size, real in zip(shape, spec.shape, strict=True))
    )
    if not agrees or datatype_of(entry["data_type"]).name != spec.datatype:
        raise ValueError(
            f"{role} {quote(spec.name)} is {entry['data_type']} {shape} by this config, but "
            f"{spec.datatype} {list(spec.shape or ())} in the graph"
        )
