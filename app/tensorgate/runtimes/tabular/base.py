"""What the tabular runtimes share: each of the model's methods is an output and a signature."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from tensorgate.contract import (
    DEFAULT_SIGNATURE,
    Batching,
    Description,
    Request,
    Signature,
    Tensors,
)
from tensorgate.errors import ConfigError, InvalidInput, LoadFailure, ModelFailure, Reason
from tensorgate.runtimes.base import ModelSource, Runtime
from tensorgate.runtimes.faults import cause_of
from tensorgate.runtimes.frameworks.devices import CPU, warn_if_gpu_is_asked_for
from tensorgate.runtimes.frameworks.errors import framework_fault
from tensorgate.runtimes.tabular import probes
from tensorgate.runtimes.tabular.inputs import Inputs
from tensorgate.tensors.conform import conform, to_tensor
from tensorgate.tensors.datatypes import BY_DTYPE, DATATYPES, Array
from tensorgate.tensors.spec import TensorSpec
from tensorgate.util.text import quote, shorten, unknown

Method: TypeAlias = Callable[[Any], Array]
Build: TypeAlias = Callable[[Inputs, Tensors], Any]
"""Makes what a model's methods take."""

SetThreads: TypeAlias = Callable[[int], object]

log = logging.getLogger("tensorgate")

_USUAL_BATCH_ROWS = 256
_ROWS_FOR_THREADS = 128
"""With fewer, waking more threads costs more than it saves, and they spin after the call."""


class NotATensor(Exception):
    """A method returned something that no tensor can hold. The text says what."""


@dataclass(frozen=True, slots=True)
class Predictor:
    """A boosting library's model, ready to serve, whether it came from its own file or a pickle."""

    inputs: Inputs
    methods: Mapping[str, Method]
    classes: Sequence[Any] = ()
    build: Build = Inputs.matrix
    set_threads: SetThreads | None = None


class TabularRuntime(Runtime):
    """A model that takes the rows of a table. A subclass loads one library's files."""

    platform: str
    parameter_names: Sequence[str] = ("columns",)

    _inputs: Inputs
    _methods: Mapping[str, Method]
    """The first is the default."""

    _classes: Sequence[Any] = ()
    _device = CPU
    _merging_risk = ""
    """Why a row's answer may depend on the other rows of its call. Empty if it cannot."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._build: Build = Inputs.matrix
        self._thread_setters: list[SetThreads] = []
        self.threads = source.threads
        """How many the libraries use now."""

        try:
            for name in source.config.parameters.keys() - set(self.parameter_names):
                raise ConfigError(unknown("parameter", name, self.parameter_names, self.platform))
            self._load(source)
        except ConfigError as error:
            raise LoadFailure(f"{source.model_folder / 'model.toml'}: {error}") from None
        if self._device == CPU:
            warn_if_gpu_is_asked_for(source, "tabular models run on the CPU")
        self._choose_threads(rows=1)
        self.description = self._describe()
        self._outputs = self.description.signature().outputs
        self._add_shortcuts()
        if source.config.max_batch_size is None:
            self.description = replace(self.description, batching=self._choose_batching())

    @abstractmethod
    def _load(self, source: ModelSource) -> None:
        """Set `_inputs`, `_methods` and, for a classifier, `_classes`."""

    def _add_shortcuts(self) -> None:
        """Called once the model is described, and before batching is tested."""

    def _use(self, predictor: Predictor) -> None:
        self._inputs, self._build = predictor.inputs, predictor.build
        self._methods, self._classes = predictor.methods, predictor.classes
        self._thread_setters += filter(None, [predictor.set_threads])

    def _choose_threads(self, rows: int) -> None:
        threads = 1 if rows < _ROWS_FOR_THREADS else self._source.threads
        if threads != self.threads:
            self.threads = threads
            for set_threads in self._thread_setters:
                set_threads(threads)

    def _features(self, tensors: Tensors) -> Any:
        return self._build(self._inputs, tensors)

    def _is_refusal(self, error: Exception) -> bool:
        """Whether the library raised this over the values that it was given."""
        return isinstance(error, ValueError)

    def _describe(self) -> Description:
        specs, unusable = {}, {}
        for name in self._methods:
            try:
                specs[name] = self._spec(name)
            except NotATensor as problem:
                unusable[name] = f"{name} cannot be served, as it returns {problem}"
        if not specs:
            reasons = "; ".join(unusable.values()) or "it has no predict or transform method"
            raise LoadFailure(f"{self._source.file}: {reasons}")
        table = self._inputs.table
        whole = Signature(
            DEFAULT_SIGNATURE, table.specs, specs, table=table, usual_outputs=(next(iter(specs)),)
        )
        signatures = {x: replace(whole, name=x, usual_outputs=(x,)) for x in specs}
        labels = [str(label) for label in self._classes if not isinstance(label, list)]
        return Description(
            self.platform,
            {DEFAULT_SIGNATURE: whole, **signatures},
            unusable,
            device=self._device,
            class_labels={"predict_proba": labels} if "predict_proba" in specs else {},
            classes=self._classes,
        )

    def _spec(self, name: str) -> TensorSpec:
        """No library declares its outputs, so try the method on made-up rows."""
        try:
            result = self._try_sample(self._methods[name])
        except NotATensor:
            raise
        except Exception as error:
            if not (isinstance(error, InvalidInput) or self._is_refusal(error)):
                raise
            gives_labels = name == "predict" and self._classes
            return TensorSpec(name, _datatype(self._classes) if gives_labels else "FP64", None)
        return TensorSpec(name, _datatype(result), [-1, *result.shape[1:]])

    def _try_sample(self, method: Method) -> Array:
        """Unrounded if the model takes that, so that rounding changes no output's datatype."""
        try:
            return method(self._features(self._inputs.sample()))
        except Exception:
            return method(self._features(self._inputs.rounded(self._inputs.sample())))

    def _choose_batching(self) -> Batching:
        risk = self._merging_risk or self._inputs.merging_risk or self._try_merging()
        if not risk:
            self.checks_outputs = True  # The test has shown that their shapes are fixed.
            return Batching(_USUAL_BATCH_ROWS, mode="merged", is_automatic=True)
        if not self._source.instance:
            log.info(
                "model %r runs its requests one by one, as %s. If no row's answer depends on the "
                "other rows, write max_batch_size = %d in its model.toml",
                *(self._source.name, risk, _USUAL_BATCH_ROWS),
            )
        return Batching(is_automatic=True)

    def _try_merging(self) -> str:
        with probes.without_warnings():
            return probes.why_not_to_merge(
                self._inputs.probe_rows(), lambda rows: self._answer(rows, tuple(self._outputs))
            )

    def run(self, request: Request) -> Tensors:
        self._choose_threads(len(next(iter(request.inputs.values()))))
        return self._answer(request.inputs, request.outputs)

    def _answer(self, tensors: Tensors, names: Sequence[str]) -> Tensors:
        outputs, rounded = {}, self._inputs.rounded(tensors)
        for name in names:
            features = self._features(rounded)  # A new copy: a method may write to it.
            try:
                result = self._methods[name](features)
            except NotATensor as problem:
                raise ModelFailure(
                    f"{name} returned {problem}", reason=Reason.BROKE_CONTRACT
                ) from None
            except Exception as error:
                hint = self._inputs.likely_causes(tensors)
                fails_on_odd_value = hint and isinstance(error, TypeError | AttributeError)
                if not (fails_on_odd_value or self._is_refusal(error)):
                    raise
                cause = shorten(cause_of(error).partition("\n")[0].rstrip("."), 300)
                message = f"the model refused the input: {cause}{hint}"
                raise framework_fault(InvalidInput, message, error) from None
            outputs[name] = self._conform(name, result)
        return outputs

    def _conform(self, name: str, result: Array) -> Array:
        datatype = DATATYPES[self._outputs[name].datatype]
        if datatype.kind == "float" and result.dtype.kind in "biu":
            result = result.astype(np.float64)
        try:
            return conform(result, datatype)
        except ValueError as error:
            message = f"output {quote(name)}: {error}"
            raise ModelFailure(message, reason=Reason.BROKE_CONTRACT) from None


def _datatype(values: Any) -> str:
    try:
        return BY_DTYPE[to_tensor(values).dtype].name
    except ValueError:
        raise NotATensor("values that are neither all numbers nor all strings") from None


def both_classes(probabilities: Array) -> Array:
    """A binary booster gives only the second class's probability."""
    if probabilities.ndim > 1:
        return probabilities
    return np.column_stack([1 - probabilities, probabilities])
