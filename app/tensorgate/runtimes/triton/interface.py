"""What a completed Triton config means for callers, and for the tensors on their way in and out."""

import logging
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Literal

import numpy as np

from tensorgate.contract import (
    DEFAULT_SIGNATURE,
    Batching,
    Description,
    QueuePolicy,
    QueueRules,
    Request,
    SequenceRules,
    SequenceStep,
    Signature,
    Tensors,
)
from tensorgate.errors import InvalidInput, LoadFailure
from tensorgate.runtimes.triton.config import Config, controls_of, fill_batching
from tensorgate.tensors.binary import read_binary
from tensorgate.tensors.datatypes import BY_DTYPE, DATATYPES, Array, Datatype, blank
from tensorgate.tensors.spec import TensorSpec, fits
from tensorgate.util.text import quote

log = logging.getLogger("tensorgate")

_FLAG_TYPES = {"int32_false_true": np.int32, "fp32_false_true": np.float32, "bool_false_true": bool}


def datatype_of(data_type: str) -> Datatype:
    return DATATYPES[data_type.removeprefix("TYPE_").replace("STRING", "BYTES")]


def model_shape(tensor: Config) -> list[int]:
    """The shape that the model itself takes or gives, after any batch dimension."""
    return list(tensor["reshape"]["shape"] if "reshape" in tensor else tensor["dims"])


class Interface:
    """A completed config as callers see it: tensors, reshapes, control inputs and warm-ups."""

    def __init__(self, config: Config, model_folder: Path) -> None:
        fill_batching(config)
        self._config = config
        self._folder = model_folder
        self._batch = [-1] if config["max_batch_size"] else []
        self._reshaped_inputs = {x["name"]: x for x in config["input"] if "reshape" in x}
        self._reshaped_outputs = {x["name"]: x for x in config["output"] if "reshape" in x}
        self._controls = controls_of(config)
        self._unwarned = {x["name"]: datatype_of(x["data_type"]) for x in config["output"]}

    @property
    def has_ready_control(self) -> bool:
        return any(x["kind"] == "CONTROL_SEQUENCE_READY" for x in self._controls.values())

    def describe(self, batches: Literal["merged", "listed", "none"]) -> Description:
        config = self._config
        dynamic = config.get("dynamic_batching")
        batching = Batching(
            max_rows=config["max_batch_size"],
            delay_s=dynamic["max_queue_delay_microseconds"] / 1e6 if dynamic else 0,
            mode=batches if dynamic else "none",
            refuses_larger=True,
            needs_rows=bool(self._batch),
            ragged=frozenset(x["name"] for x in config["input"] if x["allow_ragged_batch"]),
            queue=_queue_rules(dynamic) if dynamic else None,
        )
        signature = Signature.of(
            map(self._spec, config["input"]), map(self._spec, config["output"])
        )
        return Description(
            config["platform"] or config["backend"],
            {DEFAULT_SIGNATURE: replace(signature, rank_notes=self._rank_notes())},
            batching=batching,
            streams=config.get("model_transaction_policy", {}).get("decoupled", False),
            sequences=self._sequence_rules(),
            class_labels={x["name"]: self._labels(x) for x in config["output"]},
            manifest_config=config,
        )

    def _rank_notes(self) -> dict[int, str]:
        if size := self._config["max_batch_size"]:
            return {-1: f" (max_batch_size is {size}, so a batch dimension comes before dims)"}
        return {1: " (max_batch_size is 0, so the model has no batch dimension)"}

    def _spec(self, tensor: Config) -> TensorSpec:
        datatype = datatype_of(tensor["data_type"]).name
        shape = self._batch + tensor["dims"]
        return TensorSpec(tensor["name"], datatype, shape, tensor.get("optional", False))

    def _labels(self, output: Config) -> list[str]:
        if not output["label_filename"]:
            return []
        file: Path = self._folder / output["label_filename"]
        try:
            return file.read_text("utf-8-sig").removesuffix("\n").split("\n")
        except (OSError, UnicodeError) as error:
            raise LoadFailure(f"cannot read the labels in {file}: {error}") from None

    def _sequence_rules(self) -> SequenceRules | None:
        sequences = self._config.get("sequence_batching")
        if sequences is None:
            return None
        slots = sequences.get("oldest", {}).get("max_candidate_sequences")
        slots = slots or self._config["max_batch_size"] or 1
        return SequenceRules(slots, sequences["max_sequence_idle_microseconds"] / 1e6)

    def model_inputs(self, request: Request) -> Tensors:
        if not (self._reshaped_inputs or self._controls):
            return request.inputs
        inputs = dict(request.inputs)
        for name in inputs.keys() & self._reshaped_inputs:
            tensor = self._reshaped_inputs[name]
            inputs[name] = self._reshape(inputs[name], tensor["dims"], tensor["reshape"]["shape"])
        for name, control in self._controls.items():
            value = _control_value(control, request.sequence)
            inputs[name] = value.reshape([1] * (len(self._batch) + 1))
        return inputs

    def client_outputs(self, outputs: Tensors) -> Tensors:
        """Changes `outputs` in place."""
        for name, tensor in self._reshaped_outputs.items():
            if (array := outputs.get(name)) is not None:
                outputs[name] = self._reshape(array, tensor["reshape"]["shape"], tensor["dims"])
        return outputs

    def warn_of_datatypes(self, outputs: Tensors) -> None:
        """Triton passes on an output of another datatype. So do we, with one warning for each."""
        for name, array in outputs.items():
            if (declared := self._unwarned.get(name)) and array.dtype != declared.dtype:
                self._unwarned.pop(name, None)
                log.warning(
                    "model %r: output %r is %s, but its config says %s; callers get it as it is",
                    *(self._config["name"], name, BY_DTYPE[array.dtype].name, declared.name),
                )

    def _reshape(self, array: Array, source: list[int], target: list[int]) -> Array:
        """The open sizes carry over in order. An output of some other shape goes as it is."""
        source, target = self._batch + source, self._batch + target
        if not fits(array.shape, source):
            return array
        open_sizes = (size for size, dim in zip(array.shape, source, strict=True) if dim == -1)
        return array.reshape([next(open_sizes) if dim == -1 else dim for dim in target])

    def warmups(self) -> Iterator[tuple[str, Request]]:
        outputs = tuple(output["name"] for output in self._config["output"])
        sequence = SequenceStep(1, True, True) if "sequence_batching" in self._config else None
        for warmup in self._config["model_warmup"]:
            label = f"model_warmup {quote(warmup['name'])}"
            batch = [max(1, warmup["batch_size"])] * len(self._batch)
            for _ in range(max(1, warmup["count"])):
                try:
                    inputs = {
                        name: np.stack([self._sample(name, given)] * batch[0])
                        if batch
                        else self._sample(name, given)
                        for name, given in warmup["inputs"].items()
                        if name not in self._controls
                    }
                except (OSError, ValueError, InvalidInput) as error:
                    raise LoadFailure(f"{self._folder}: {label}: {error}") from None
                yield label, Request(inputs, outputs, sequence=sequence)

    def _sample(self, name: str, given: Config) -> Array:
        if given["data_type"] == "TYPE_INVALID" or min([*given["dims"], 0]) < 0:
            raise InvalidInput(f"input {quote(name)} needs a data_type, and dims with no -1")
        datatype, shape = datatype_of(given["data_type"]), given["dims"]
        if given["input_data_file"]:
            data = (self._folder / "warmup" / given["input_data_file"]).read_bytes()
            if datatype.kind != "bytes":  # Triton takes what it needs of a longer file.
                data = data[: prod(shape) * datatype.dtype.itemsize]
            return read_binary(memoryview(bytearray(data)), name, datatype, shape)
        if given["random_data"] and datatype.kind != "bytes":
            return _random(datatype, shape)
        return blank(shape, datatype.dtype)


def _queue_rules(dynamic: Config) -> QueueRules | None:
    """None for a plain queue. The size of that is among the manifest's overrides."""
    levels = dynamic["priority_levels"]
    default = _queue_policy(dynamic.get("default_queue_policy", {}))
    if not levels:
        return QueueRules(0, 1, default._replace(max_size=0), {}) if default.timeout_s else None
    policies = {int(x): _queue_policy(y) for x, y in dynamic["priority_queue_policy"].items()}
    return QueueRules(levels, dynamic["default_priority_level"], default, policies)


def _queue_policy(policy: Config) -> QueuePolicy:
    return QueuePolicy(
        max(0, policy.get("max_queue_size", 0)),
        policy.get("default_timeout_microseconds", 0) / 1e6,
        policy.get("timeout_action") == "DELAY",
    )


def _random(datatype: Datatype, shape: Sequence[int]) -> Array:
    """Small values: arbitrary bits would be NaNs, or indices past any table."""
    values = np.frombuffer(random.randbytes(prod(shape)), np.uint8).reshape(shape)
    return (values / 255 if datatype.kind == "float" else values % 2).astype(datatype.dtype)


def _control_value(control: Config, step: SequenceStep | None) -> Array:
    """With no step, the value is for a slot that has no request in this call."""
    kind = control["kind"].removeprefix("CONTROL_SEQUENCE_")
    if kind != "CORRID":
        is_on = step and {"START": step.starts, "END": step.ends, "READY": True}[kind]
        pair, dtype = next((control[x], dtype) for x, dtype in _FLAG_TYPES.items() if control[x])
        return np.array(pair[bool(is_on)], dtype)
    datatype = datatype_of(control["data_type"])
    if datatype.kind == "bytes":
        return np.array(str(step.id if step else "").encode(), object)
    identity = step.id if step else 0
    if isinstance(identity, str) or identity > datatype.highest:
        raise InvalidInput(f"this model's sequence_id must be a number that fits {datatype.name}")
    return np.array(identity, datatype.dtype)
