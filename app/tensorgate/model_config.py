"""`model.toml`: the optional settings of one model."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic_core import ErrorDetails

from tensorgate.errors import ConfigError
from tensorgate.wording import quote, shorten, suggestion

_TOML_VALUES = '; text goes in "quotes", and true and false are in lower case'

VersionNumber = Annotated[int, Field(ge=0)]


class _Table(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, use_attribute_docstrings=True
    )


class Warmup(_Table):
    """A request that each instance must answer before it takes traffic."""

    inputs: dict[str, Any] = {}
    """Values by input name, nested as the tensor is."""

    zeros: dict[str, list[Annotated[int, Field(ge=0)]]] = {}
    """Shapes by input name, filled with zeros or empty strings."""

    parameters: dict[str, Any] = {}
    """The request's parameters."""

    signature: str = ""
    """The signature to call, if not the default one."""


class Latest(_Table):
    latest: int = Field(ge=1)
    """How many of the highest versions to serve."""


class SavedModelOptions(_Table):
    tags: list[str] = ["serve"]
    """The tags of the graph to load."""

    intra_op_threads: int = Field(default=0, ge=0)
    """Threads within one operation. 0 is the instance's share of the CPUs."""

    inter_op_threads: int = Field(default=0, ge=0)
    """Operations that may run at once. 0 is the instance's share of the CPUs."""

    gpu_memory_fraction: float = Field(default=0, ge=0, le=1)
    """How much of the GPU's memory to take. 0 takes it as it is needed."""

    warmup_passes: int = Field(default=1, ge=0)
    """How often to replay assets.extra/tf_serving_warmup_requests."""


class ModelConfig(_Table):
    """The optional model.toml beside a model's version folders."""

    execution: Literal["thread", "inline", "process"] = "thread"
    """Where the model runs: on its own thread, on the event loop, or in its own process."""

    instances: int = Field(default=1, ge=1, le=256)
    """Copies of the model that run side by side in each worker."""

    max_batch_size: int = Field(default=0, ge=0)
    """Merge waiting requests into calls of up to this many rows. 0 turns batching off."""

    batch_delay_ms: float = Field(default=0, ge=0, le=60_000)
    """How long a request may wait for others to fill its batch."""

    larger_requests: Literal["alone", "refuse"] = "alone"
    """Whether a request with more rows than max_batch_size runs alone or gets a 400."""

    timeout_s: float | None = Field(default=None, gt=0, le=86_400)
    """Time for a request, waiting included. The default is the server's."""

    max_queue_size: int | None = Field(default=None, ge=1)
    """Requests that may wait for a version in each worker. The default is the server's."""

    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:[0-9]+)?)$")
    """For ONNX and SavedModels: auto (CUDA if it is available), cpu, cuda or cuda:N."""

    versions: Latest | Literal["all"] | list[VersionNumber] = Latest(latest=1)
    """Which versions to serve: { latest = N }, "all", or a list of numbers."""

    labels: dict[str, VersionNumber] = {}
    """Names for versions. A labelled version is served even if it is not among the latest."""

    warmup: list[Warmup] = []
    """Requests that must pass before a version takes traffic."""

    parameters: dict[str, Any] = {}
    """Free values for a Python model's `self.parameters`."""

    saved_model: SavedModelOptions = SavedModelOptions()
    """For TensorFlow SavedModels."""

    @field_validator("execution", "device", "larger_requests", "versions", mode="before")
    @classmethod
    def _any_letter_case(cls, value: object) -> object:
        return value.strip().lower() if isinstance(value, str) else value


def read_model_config(file: Path) -> ModelConfig:
    try:
        config = ModelConfig.model_validate(tomllib.loads(file.read_text("utf-8-sig")))
    except UnicodeDecodeError as error:
        raise ConfigError(f"{file}: not UTF-8 (at byte {error.start}); save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        fix = _TOML_VALUES if str(error).startswith("Invalid value") else ""
        raise ConfigError(f"{file}: {error}{fix}") from None
    except ValidationError as error:
        problems = dict.fromkeys(map(_explain, error.errors()))
        raise ConfigError(f"{file}: {'; '.join(problems)}") from None
    if config.batch_delay_ms and not config.max_batch_size:
        raise ConfigError(f"{file}: batch_delay_ms does nothing without max_batch_size")
    for label, version in config.labels.items():
        # Serving it anyway would make it the default, if it is the highest.
        if isinstance(config.versions, list) and version not in config.versions:
            raise ConfigError(
                f"{file}: label {quote(label)} names {version}, which is not in versions"
            )
    return config


def _explain(error: ErrorDetails) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["loc"][0] == "versions":
        return 'versions: expected { latest = N }, "all" or a list of version numbers'
    if error["type"] != "extra_forbidden":
        return f"{key}: {error['msg']}, got {shorten(repr(error['input']))}"
    name = str(error["loc"][-1])
    if len(error["loc"]) == 1:
        fix = suggestion(name, ModelConfig.model_fields) or " (free values go under [parameters])"
    elif name in ModelConfig.model_fields:
        fix = " (move it above the first table)"
    else:
        fix = suggestion(name, [*Warmup.model_fields, *SavedModelOptions.model_fields])
    return f"unknown key {quote(key)}{fix}"
