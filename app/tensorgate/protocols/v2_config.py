"""Triton's config extension. A model with no config.pbtxt gets one made up for it."""

from collections.abc import Mapping
from typing import Any

from tensorgate.config.model_toml import ModelConfig
from tensorgate.contract import DEFAULT_SIGNATURE, Description, Signature
from tensorgate.tensors.datatypes import DATATYPES
from tensorgate.tensors.spec import TensorSpec


def model_config(name: str, description: Description, config: ModelConfig) -> Mapping[str, Any]:
    if description.triton_config is not None:
        return description.triton_config
    signature = description.signatures.get(DEFAULT_SIGNATURE) or Signature.of((), ())
    is_batched = description.is_batched
    document = {
        "name": name,
        "platform": description.platform,
        "backend": description.platform.partition("_")[0],
        "max_batch_size": description.batching.max_rows if is_batched else 0,
        "input": [
            {**_tensor(spec, is_batched), "optional": spec.optional}
            for spec in signature.inputs.values()
        ],
        "output": [_tensor(spec, is_batched) for spec in signature.outputs.values()],
        "instance_group": [{"name": name, "kind": "KIND_MODEL", "count": config.instances}],
        "model_transaction_policy": {"decoupled": description.streams},
        "parameters": {},  # model.toml's are the model's own business, and may be secret.
    }
    if is_batched:
        delay_us = round(description.batching.delay_s * 1e6)
        document["dynamic_batching"] = {"max_queue_delay_microseconds": delay_us}
    return document


def _tensor(spec: TensorSpec, is_batched: bool) -> dict[str, Any]:
    return {
        "name": spec.name,
        "data_type": DATATYPES[spec.datatype].config_name,
        "dims": list([-1] if spec.shape is None else spec.shape)[is_batched:],
    }
