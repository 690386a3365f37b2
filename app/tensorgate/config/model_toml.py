"""`model.toml`: the optional settings of one model."""

import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from tensorgate.errors import ConfigError
from tensorgate.tensors.spec import TensorSpec
from tensorgate.util.text import quote, read_utf8, shorten, suggestion

_ON_ONE_LINE = "; a { table } goes on one line, and its numbers have no unit or % sign"
_TOML_ADVICE = {
    "Invalid value": '; text goes in "quotes", and true and false are in lower case',
    "Unclosed inline table": _ON_ONE_LINE,
    "Invalid initial character for a key part": _ON_ONE_LINE,
}
_UNQUOTED = ("int_type", "float_type", "bool_type")

VersionNumber = Annotated[int, Field(ge=0)]
_Side = Annotated[int, Field(ge=1, le=16_384)]
_Size = _Side | Annotated[list[_Side], Field(min_length=2, max_length=2)]
_Finite = Annotated[float, Field(allow_inf_nan=False)]
_Positive = Annotated[_Finite, Field(gt=0)]
_Level = Annotated[int, Field(ge=0, le=255)]
# A plain int, because a model's own environment gets the config and may not have pydantic.
_Bytes = Annotated[ByteSize, Field(ge=1024), AfterValidator(int)]

# Pydantic reports a union's mistake once for each of its members.
_UNIONS = {
    "versions": '{ latest = N }, "all" or a list of version numbers',
    "shadow": 'a label in quotes or a version number, as in shadow = "next"',
    **dict.fromkeys(("resize", "crop"), "a number of pixels or [height, width], from 1 to 16384"),
    "mean": "a number, or a list with one for each channel",
    "std": "a number above 0, or a list with one for each channel",
}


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
    """The version policy that serves the highest versions."""

    latest: int = Field(ge=1)
    """How many of the highest versions to serve."""


class SavedModelOptions(_Table):
    """Options for a TensorFlow SavedModel."""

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


class DeclaredTensor(_Table):
    """An input or output that the model's file does not describe."""

    name: str
    datatype: str
    """FP32, INT64 and so on."""

    shape: list[int] | None = None
    """With -1 for any size. The default is any rank."""

    def spec(self) -> TensorSpec:
        return TensorSpec(self.name, self.datatype.strip().upper(), self.shape)

    @model_validator(mode="after")
    def _makes_a_spec(self) -> Self:
        self.spec()
        return self


class TorchScriptOptions(_Table):
    """Options for a TorchScript model."""

    inputs: list[DeclaredTensor] = []
    """Any of forward's tensors, by its name."""

    outputs: list[DeclaredTensor] = []
    """The outputs to serve, by name; or all of them in order, under new names."""

    @field_validator("inputs", "outputs")
    @classmethod
    def _names_differ(cls, tensors: list[DeclaredTensor]) -> list[DeclaredTensor]:
        names = [tensor.name for tensor in tensors]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"{quote(repeated[0])} is declared twice")
        return tensors


class ImageOptions(_Table):
    """How an encoded image becomes this input's numbers."""

    resize: _Size | None = None
    """The shorter side, or [height, width] to stretch to. The default is the input's own size."""

    crop: _Size | None = None
    """The centre to keep after resizing. The default is the input's own size."""

    interpolation: Literal["bilinear", "bicubic", "lanczos", "nearest"] = "bilinear"
    """Pillow's filter for resizing."""

    layout: Literal["NCHW", "NHWC", "NHW", "CHW", "HWC"] | None = None
    """The input's dimensions: images, channels, height and width. By default, from its shape."""

    color: Literal["RGB", "BGR", "GRAY"] | None = None
    """The default is RGB, or GRAY for an input with one channel."""

    background: Annotated[list[_Level], Field(min_length=3, max_length=3)] = [255, 255, 255]
    """The red, green and blue behind transparent pixels."""

    divide_by: _Positive = 255
    """For a float input, a value is (pixel / divide_by - mean) / std."""

    mean: _Finite | list[_Finite] = 0
    """One number, or one for each channel."""

    std: _Positive | list[_Positive] = 1
    """One number, or one for each channel."""

    # Past this, Pillow warns of every image as a decompression bomb.
    max_pixels: int = Field(default=64_000_000, ge=1, le=89_000_000)
    """The most pixels in one image, as sent or as resized."""

    max_request_pixels: int = Field(default=512_000_000, ge=1)
    """The most pixels in all of a request's images for this input."""

    max_tensor_bytes: int = Field(default=256 << 20, ge=1)
    """The largest tensor that a request's images may become."""

    @field_validator("interpolation", mode="before")
    @classmethod
    def _in_lower_case(cls, value: object) -> object:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("layout", "color", mode="before")
    @classmethod
    def _in_upper_case(cls, value: object) -> object:
        return value.strip().upper().replace("GREY", "GRAY") if isinstance(value, str) else value


class ClassOptions(_Table):
    """The classes that this output scores."""

    labels: str = Field(min_length=1)
    """A text file with one label a line, beside the model's file or beside model.toml."""

    top: int | None = Field(default=None, ge=1)
    """Answer with this many of the best classes, as the outputs `labels` and `scores`."""

    softmax: bool = False
    """Whether `scores` turns the output's logits into probabilities."""

    @model_validator(mode="after")
    def _softmax_has_an_effect(self) -> Self:
        if self.softmax and not self.top:
            raise ValueError("softmax does nothing without top")
        return self


class TextOptions(_Table):
    """Overrides for what a Hugging Face folder says about its model."""

    task: (
        Literal[
            "embedding",
            "reranking",
            "text-classification",
            "token-classification",
            "zero-shot-classification",
            "question-answering",
            "image-classification",
            "text-generation",
        ]
        | None
    ) = None
    """What the model does."""

    pooling: Literal["mean", "cls", "max", "lasttoken"] | None = None
    """How an embedding is made from the vectors of a text's tokens."""

    normalize: bool | None = None
    """Whether an embedding is scaled to length 1."""

    max_length: int | None = Field(default=None, ge=8)
    """The most tokens in one text or pair; for generation, in the prompt and answer together."""

    truncate: bool = True
    """Whether a longer text is cut, or gets a 400."""


class CacheOptions(_Table):
    """Turns the response cache on, for a model that always gives a request the same answer."""

    size: _Bytes | None = None
    """Bytes for each version in each worker, as in "1GiB". The default is the server's."""

    ttl_s: _Positive | None = None
    """How long an answer may be given again. The default is no limit."""


class ModelConfig(_Table):
    """The optional model.toml beside a model's version folders."""

    execution: Literal["thread", "inline", "process"] = "thread"
    """Where the model runs: on its own thread, on the event loop, or in its own process."""

    python: str = ""
    """The model's own interpreter, environment folder or conda-pack archive. Implies process."""

    instances: int = Field(default=1, ge=1, le=256)
    """Copies of the model that run side by side in each worker."""

    max_concurrency: int = Field(default=1, ge=1)
    """Calls that one instance may have under way. Only for a model with an async predict."""

    max_batch_size: int | None = Field(default=None, ge=0)
    """Merge waiting requests into calls of up to this many rows. 0 turns batching off. By default
    it is on only where it is known to be safe."""

    batch_delay_ms: float = Field(default=0, ge=0, le=60_000)
    """How long a request may wait for others to fill its batch."""

    larger_requests: Literal["alone", "refuse"] = "alone"
    """Whether a request with more rows than max_batch_size runs alone or gets a 400."""

    timeout_s: float | None = Field(default=None, gt=0, le=86_400)
    """Time for a request, waiting included. The default is the server's."""

    max_queue_size: int | None = Field(default=None, ge=1)
    """Requests that may wait for a version in each worker. The default is the server's."""

    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:[0-9]+)?)$")
    """For a neural network: auto (CUDA if it is available), cpu, cuda or cuda:N."""

    versions: Latest | Literal["all"] | list[VersionNumber] = Latest(latest=1)
    """Which versions to serve: { latest = N }, "all", or a list of numbers."""

    labels: dict[str, VersionNumber] = {}
    """Names for versions. A labelled version is served even if it is not among the latest."""

    traffic: dict[str, Annotated[_Finite, Field(ge=0)]] = {}
    """Percent of the requests that name no version, by label or version number. They add to 100."""

    shadow: str | VersionNumber | None = None
    """A label or version that gets a copy of each such request. Its answers are only compared."""

    warmup: list[Warmup] = []
    """Requests that must pass before a version takes traffic."""

    parameters: dict[str, Any] = {}
    """Free values for a Python model's `self.parameters`."""

    cache: CacheOptions | None = None
    """With this table, even an empty one, a repeated request is answered from memory."""

    saved_model: SavedModelOptions = SavedModelOptions()
    """For TensorFlow SavedModels."""

    torchscript: TorchScriptOptions = TorchScriptOptions()
    """For TorchScript, whose files give tensors no datatypes or shapes."""

    text: TextOptions = TextOptions()
    """For Hugging Face models, and ONNX graphs that have a tokenizer.json."""

    images: dict[str, ImageOptions] = {}
    """The numeric inputs that also take encoded images, by name."""

    classes: dict[str, ClassOptions] = {}
    """The outputs that score classes, by name."""

    @field_validator("execution", "device", "larger_requests", "versions", mode="before")
    @classmethod
    def _any_letter_case(cls, value: object) -> object:
        return value.strip().lower() if isinstance(value, str) else value

    def unlisted_label(self) -> str:
        """Serving such a version anyway would make it the default, if it is the highest."""
        for label, version in self.labels.items():
            if isinstance(self.versions, list) and version not in self.versions:
                return f"label {quote(label)} names {version}, which is not in versions"
        return ""


# By the first key of a table's location in the file, and how many keys lead to it.
_TABLES: dict[tuple[object, int], type[_Table]] = {
    ("warmup", 2): Warmup,
    ("saved_model", 1): SavedModelOptions,
    ("torchscript", 1): TorchScriptOptions,
    ("torchscript", 3): DeclaredTensor,
    ("text", 1): TextOptions,
    ("cache", 1): CacheOptions,
    ("images", 2): ImageOptions,
    ("classes", 2): ClassOptions,
}
_BY_TENSOR = {"images": "INPUT", "classes": "OUTPUT"}


def read_model_config(file: Path) -> ModelConfig:
    text = read_utf8(file)
    try:
        config = ModelConfig.model_validate(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{file}: {error}{_syntax_advice(str(error), text)}") from None
    except ValidationError as error:
        problems = dict.fromkeys(map(_explain, error.errors()))
        raise ConfigError(f"{file}: {'; '.join(problems)}") from None
    if config.python and "execution" in config.model_fields_set and config.execution != "process":
        raise ConfigError(f"{file}: python needs a process of its own; remove execution")
    if config.batch_delay_ms and not config.max_batch_size:
        raise ConfigError(f"{file}: batch_delay_ms does nothing without max_batch_size")
    if problem := config.unlisted_label():
        raise ConfigError(f"{file}: {problem}")
    return config


def _syntax_advice(error: str, text: str) -> str:
    """It names one character at most, as callers see it and a line may hold a secret."""
    if place := re.search(r"at line (\d+), column (\d+)\)$", error):
        rest = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :]
        if rest.startswith("```"):
            return "; remove the lines of ```, which are Markdown's"
        if not (char := rest[:1]).isascii():
            name = unicodedata.name(char, f"U+{ord(char):04X}").lower()
            fix = 'put such text in "quotes"' if char.isalpha() else "retype it in plain ASCII"
            return f"; the character there is {char!r} ({name}), so {fix}"
    return next((x for start, x in _TOML_ADVICE.items() if error.startswith(start)), "")


def _explain(error: ErrorDetails) -> str:
    location = error["loc"]
    key, name = ".".join(map(str, location)), str(location[-1])
    union = location[:3] if location[0] == "images" and len(location) > 2 else location[:1]
    if union[-1] in _UNIONS and (location[0] in ("versions", "shadow") or len(location) > 3):
        return f"{'.'.join(map(str, union))}: expected {_UNIONS[str(union[-1])]}"
    if location[0] == "labels" and len(location) > 1 and name in ModelConfig.model_fields:
        return f"{name} is under [labels]; move it above the first table"
    if location[0] == "traffic":
        example = "traffic = { stable = 90, canary = 10 }"
        came = shorten(repr(error["input"]))
        return f"{key}: expected percentages from 0 to 100, as in {example}; got {came}"
    if location[0] in _BY_TENSOR and len(location) == 2 and error["type"] == "model_type":
        table = f"[{location[0]}.{_BY_TENSOR[str(location[0])]}]"
        return f"{quote(name)} is directly under [{location[0]}]; name the tensor, as in {table}"
    if location == ("cache",):
        return "cache is a table; write [cache] to turn it on, and leave it out otherwise"
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}"
    if error["type"] == "missing":
        return f"{key} is missing"
    if error["type"] != "extra_forbidden":
        is_quoted = error["type"] in _UNQUOTED and isinstance(error["input"], str)
        fix = "; write it with no quotes or unit" if is_quoted else ""
        return f"{key}: {error['msg']}, got {shorten(repr(error['input']))}{fix}"
    if len(location) == 1:
        fix = suggestion(name, ModelConfig.model_fields) or " (free values go under [parameters])"
    elif name in ModelConfig.model_fields:
        fix = " (move it above the first table)"
    else:
        known = _TABLES[location[0], len(location) - 1].model_fields
        fix = suggestion(name, known) or f" (the keys there are {', '.join(known)})"
    return f"unknown key {quote(key)}{fix}"
