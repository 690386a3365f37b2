"""Serves an ONNX graph as a Triton config describes it, completing the config from the graph."""

from dataclasses import replace

import onnxruntime

from tensorgate.contract import Request, Tensors
from tensorgate.runtimes.base import ModelSource
from tensorgate.runtimes.onnx.runtime import OnnxRuntime
from tensorgate.runtimes.triton import graph, loading
from tensorgate.runtimes.triton.config import Config
from tensorgate.runtimes.triton.interface import Interface
from tensorgate.runtimes.triton.loading import Parameters

_LEVELS = onnxruntime.GraphOptimizationLevel
_OPTIMIZATIONS = {
    -1: _LEVELS.ORT_ENABLE_BASIC,
    1: _LEVELS.ORT_ENABLE_EXTENDED,
    2: _LEVELS.ORT_DISABLE_ALL,
}
_THREAD_COUNTS = {
    "intra_op_thread_count": "intra_op_num_threads",
    "inter_op_thread_count": "inter_op_num_threads",
}
_SWITCHES = {"enable_mem_arena": "enable_cpu_mem_arena", "enable_mem_pattern": "enable_mem_pattern"}


class TritonOnnxRuntime(OnnxRuntime):
    """An ONNX graph in a Triton repository."""

    def __init__(self, source: ModelSource) -> None:
        config = loading.own_config(source)
        with loading.blaming_the_config(source):
            options = _session_options(config, Parameters(source))
            self._open(source, options, loading.placed_gpu(source))
            tensors = self.description.signature()
            if not (config["input"] and config["output"]):
                graph.complete(config, tensors)
            initializers = self._initializers([entry["name"] for entry in config["input"]])
            graph.check(config, replace(tensors, inputs={**tensors.inputs, **initializers}))
        loading.note_device(config, source, self._device)
        self._interface = Interface(config, source.model_folder)
        self.description = replace(self._interface.describe("merged"), device=self._device)
        self.warmups = self._interface.warmups()

    def run(self, request: Request) -> Tensors:
        inputs = self._interface.model_inputs(request)
        return self._interface.client_outputs(super().run(replace(request, inputs=inputs)))


def _session_options(config: Config, parameters: Parameters) -> dict[str, object]:
    options: dict[str, object] = {}
    level = config.get("optimization", {}).get("graph", {}).get("level")
    if level in _OPTIMIZATIONS:
        options["graph_optimization_level"] = _OPTIMIZATIONS[level]
    for name, attribute in _THREAD_COUNTS.items():
        if count := parameters.count(name):  # 0 leaves it to us.
            options[attribute] = count
    for name, attribute in _SWITCHES.items():
        if name in parameters:
            options[attribute] = parameters.switch(name)
    if mode := parameters.count("execution_mode"):
        options["execution_mode"] = onnxruntime.ExecutionMode(mode)
    parameters.warn_of_the_rest()
    return options
