"""The `ModelConfig` that a model's `auto_complete_config` is given."""

import json
from collections.abc import Mapping
from typing import Any

from tensorgate.runtimes.pbtxt.reader import Schema
from tensorgate.runtimes.triton import schema
from tensorgate.runtimes.triton.config import Config, defaults

_USABLE_TYPES = set(schema.DATA_TYPES) - {"TYPE_INVALID"}


class ModelConfig:
    """The config that a model may complete. Contradicting config.pbtxt raises ValueError."""

    def __init__(self, model_config_json: str) -> None:
        self._model_config: Config = json.loads(model_config_json)

    def __str__(self) -> str:
        return json.dumps(self._model_config)

    def as_dict(self) -> Config:
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if max_batch_size < (given := self._model_config["max_batch_size"]):
            raise ValueError(
                f"max_batch_size is {given} in the config, and cannot be "
                f"lowered to {max_batch_size}"
            )
        self._model_config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        for other in self._model_config.keys() & {"sequence_batching", "ensemble_scheduling"}:
            raise ValueError(f"the config has {other}, so it cannot have dynamic_batching too")
        self._model_config.setdefault("dynamic_batching", defaults(schema.DYNAMIC_BATCHING))

    def set_model_transaction_policy(self, transaction_policy_dict: Mapping[str, bool]) -> None:
        if transaction_policy_dict.keys() - {"decoupled"}:
            raise ValueError("a transaction policy has only the key 'decoupled'")
        policy = {"decoupled": bool(transaction_policy_dict.get("decoupled"))}
        if self._model_config.setdefault("model_transaction_policy", policy) != policy:
            raise ValueError("the config has another model_transaction_policy")

    def add_input(self, input: Mapping[str, Any]) -> None:
        self._add("input", input, schema.INPUT)

    def add_output(self, output: Mapping[str, Any]) -> None:
        self._add("output", output, schema.OUTPUT)

    def _add(self, role: str, tensor: Mapping[str, Any], fields: Schema) -> None:
        required = {"name", "data_type", "dims"}
        if not required <= tensor.keys() <= required | (fields.keys() & {"optional"}):
            raise ValueError(f"an {role} has name, data_type and dims; got {', '.join(tensor)}")
        name = tensor["name"]
        if tensor["data_type"] not in _USABLE_TYPES:
            raise ValueError(f"{role} {name!r} has the unsupported type {tensor['data_type']!r}")
        given = {**tensor, "dims": [int(size) for size in tensor["dims"]]}
        known = next((entry for entry in self._model_config[role] if entry["name"] == name), None)
        if known is None:
            self._model_config[role].append(defaults(fields, **given))
            return
        for key, value in given.items():
            if known[key] and known[key] != value:
                raise ValueError(
                    f"{role} {name!r} has {key} {known[key]} in the config, not {value}"
                )
        known.update(given)
