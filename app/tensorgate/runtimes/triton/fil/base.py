"""What FIL's parameters and tensors mean, whichever library holds the forest."""

from abc import abstractmethod
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from tensorgate.contract import Request, Tensors
from tensorgate.errors import ConfigError, InvalidInput
from tensorgate.runtimes.base import ModelSource, Runtime
from tensorgate.runtimes.faults import cause_of
from tensorgate.runtimes.frameworks.devices import CPU, warn_if_gpu_is_asked_for
from tensorgate.runtimes.frameworks.errors import framework_fault
from tensorgate.runtimes.triton import loading
from tensorgate.runtimes.triton.config import Config
from tensorgate.runtimes.triton.interface import Interface, model_shape
from tensorgate.tensors.datatypes import Array
from tensorgate.tensors.spec import fits, shape_mismatch
from tensorgate.util.text import counted, quote, shorten

_INPUT, _OUTPUT, _SHAP = "input__0", "output__0", "treeshap_output"


class FilRuntime(Runtime):
    """A forest in a Triton repository. A subclass loads one library's files."""

    _features: int
    _classes: int
    """How many scores a row gets. A binary classifier gives one."""

    def __init__(self, source: ModelSource) -> None:
        config = loading.own_config(source)
        with loading.blaming_the_config(source):
            self._read_parameters(loading.Parameters(source), source.threads)
            self._load(source)
            self._check_tensors(config)
            self._shapes = {x["name"]: self._row_shape(x, config) for x in config["output"]}
        warn_if_gpu_is_asked_for(source, "forests run on the CPU")
        self._interface = Interface(config, source.model_folder)
        self.description = replace(self._interface.describe("merged"), device=CPU)
        self.warmups = self._interface.warmups()

    @abstractmethod
    def _load(self, source: ModelSource) -> None:
        """Set `_features` and `_classes`."""

    @abstractmethod
    def _values(self, rows: Array) -> Any:
        """What all the trees predict, after the objective's own function."""

    @abstractmethod
    def _margins(self, rows: Array) -> Any: ...

    @abstractmethod
    def _contributions(self, rows: Array) -> Any:
        """For each row and class, each feature's SHAP value and then the bias."""

    def _read_parameters(self, parameters: loading.Parameters, threads: int) -> None:
        if "is_classifier" not in parameters and "output_class" not in parameters:
            raise ConfigError("set the parameter is_classifier to true or false")
        # The older name comes first, as in Triton.
        self._is_classifier = parameters.switch("output_class", parameters.switch("is_classifier"))
        self._gives_probabilities = parameters.switch("predict_proba")
        self._threshold = np.float32(parameters.number("threshold", 0.5))
        self._threads = parameters.count("cpu_nthread") or threads
        parameters.text("model_type")  # The scan has chosen the runtime by it.
        parameters.warn_of_the_rest()

    def _check_tensors(self, config: Config) -> None:
        inputs, outputs = ({x["name"] for x in config[role]} for role in ("input", "output"))
        types = {entry["data_type"] for entry in config["input"] + config["output"]}
        if inputs != {_INPUT} or outputs - {_SHAP} != {_OUTPUT} or types != {"TYPE_FP32"}:
            raise ConfigError(
                f"list the input {_INPUT}, the output {_OUTPUT} and, if you want it, {_SHAP}, "
                "each as TYPE_FP32"
            )
        (entry,), batch = config["input"], [-1] * bool(config["max_batch_size"])
        shape = batch + model_shape(entry)
        if not fits([max([*shape[:1], 1]), self._features], shape) or entry["optional"]:
            dims = [self._features] if batch else [-1, self._features]
            raise ConfigError(
                f"the forest has {counted(self._features, 'feature')} and max_batch_size is "
                f"{config['max_batch_size']}, so {_INPUT} needs dims: {dims}, and is not optional"
            )

    def _row_shape(self, entry: Config, config: Config) -> list[int]:
        """FIL leaves out every size of 1, so one value for each row makes a flat tensor."""
        if entry["name"] == _SHAP:
            allowed = [[self._classes, self._features + 1]]
        elif not self._is_classifier:
            allowed = [[self._classes]]
        elif not self._gives_probabilities:
            allowed = [[1]]
        else:
            allowed = [[self._classes]] if self._classes > 1 else [[1], [2]]
        shape, batches = model_shape(entry), bool(config["max_batch_size"])
        shape = shape if batches or shape[:1] != [-1] else shape[1:]
        if prod(shape) not in map(prod, allowed) or -1 in shape:
            dims = " or ".join(str(x if batches else [-1, *x]) for x in allowed)
            raise ConfigError(
                f"output {quote(entry['name'])} needs dims: {dims} for this forest, with these "
                f"values of is_classifier and predict_proba; got {entry['dims']}"
            )
        return shape if "reshape" in entry else [size for size in shape if size != 1]

    def run(self, request: Request) -> Tensors:
        rows = self._interface.model_inputs(request)[_INPUT]
        if rows.shape[1] != self._features:
            mismatch = shape_mismatch(rows.shape, [-1, self._features])
            raise InvalidInput(f"input {quote(_INPUT)}: {mismatch}")
        outputs = {}
        for name in request.outputs:
            method = self._contributions if name == _SHAP else self._predict
            try:
                values = method(rows) if len(rows) else []
            except ValueError as error:
                cause = shorten(cause_of(error).partition("\n")[0], 300)
                message = f"the model refused the input: {cause}"
                raise framework_fault(InvalidInput, message, error) from None
            outputs[name] = np.array(values, np.float32).reshape(len(rows), *self._shapes[name])
        return self._interface.client_outputs(outputs)

    def _predict(self, rows: Array) -> Any:
        gives_labels = self._is_classifier and not self._gives_probabilities
        if self._classes > 1:
            return self._of_many_classes(rows, gives_labels)
        values = np.asarray(self._values(rows), np.float32)
        if gives_labels:
            return values > self._threshold
        return np.column_stack([1 - values, values]) if 2 in self._shapes[_OUTPUT] else values

    def _of_many_classes(self, rows: Array, gives_labels: bool) -> Any:
        if gives_labels:
            return self._margins(rows).argmax(axis=1)
        # For probabilities FIL takes the softmax, even of a one-against-all model.
        if not self._gives_probabilities and (values := self._values(rows)).ndim > 1:
            return values
        margins = self._margins(rows)
        powers = np.exp(margins - margins.max(axis=1, keepdims=True))
        return powers / powers.sum(axis=1, keepdims=True)
