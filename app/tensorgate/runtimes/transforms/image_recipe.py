"""An input's `[images]` table held against its spec, with every default worked out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorgate.config.model_toml import ImageOptions
from tensorgate.errors import ConfigError
from tensorgate.tensors.datatypes import DATATYPES, Array
from tensorgate.tensors.spec import TensorSpec

_LAYOUTS = ("NCHW", "NHWC", "CHW", "HWC")
_NORMALISATION = {"divide_by", "mean", "std"}


class Size(NamedTuple):
    """In Pillow's order; model.toml has the tensor's, with the height first."""

    width: int
    height: int

    @property
    def pixels(self) -> int:
        return self.width * self.height

    def __str__(self) -> str:
        return f"{self.width} wide and {self.height} high"


@dataclass(frozen=True, slots=True)
class Recipe:
    """All the steps from one input's encoded images to its tensor."""

    options: ImageOptions
    encoded: TensorSpec
    layout: str
    color: str
    resize: int | Size | None
    crop: Size | None
    values: Array
    """What each of the 256 levels becomes, for each channel."""

    @property
    def size(self) -> Size | None:
        """That of every result, unless it depends on the image."""
        return self.crop or (self.resize if isinstance(self.resize, Size) else None)

    def resized(self, size: Size) -> Size:
        if not isinstance(self.resize, int):
            return self.resize or size
        return Size(*(side * self.resize // min(size) for side in size))


def recipe_for(spec: TensorSpec, options: ImageOptions) -> Recipe:
    """Raises ConfigError if no image could become this input."""
    datatype = DATATYPES[spec.datatype]
    if datatype.highest < 255:
        raise ConfigError(f"the input is {spec.datatype}, which cannot hold pixels")
    layout = options.layout or _layout(spec.shape)
    shape = [-1] * len(layout) if spec.shape is None else list(spec.shape)
    if len(shape) != len(layout):
        raise ConfigError(f"layout {layout} does not fit the input's shape {shape}")
    sizes = {"N": 1, "C": 1, **dict(zip(layout, shape, strict=True))}

    color = options.color or ("GRAY" if sizes["C"] == 1 else "RGB")
    channels = 1 if color == "GRAY" else 3
    if sizes["C"] not in (-1, channels):
        raise ConfigError(
            f"color {color} has {channels}, but as {layout} the input's shape {shape} has "
            f"{sizes['C']} for its channels"
        )
    resize, crop = _geometry(options, Size(sizes["W"], sizes["H"]))
    encoded = TensorSpec(spec.name, "BYTES", [sizes["N"]], spec.optional)
    return Recipe(options, encoded, layout, color, resize, crop, _values(spec, options, channels))


def _layout(shape: Sequence[int] | None) -> str:
    if shape is None:
        raise ConfigError('the input may have any shape, so give its layout, such as "NCHW"')
    if len(shape) not in (3, 4):
        raise ConfigError(f"the input's shape {list(shape)} is not that of images")
    fitting = [x for x in _LAYOUTS if len(x) == len(shape) and shape[x.index("C")] in (1, 3)]
    if len(shape) == 3 and (shape[0] == 1 or (shape[0] == -1 and min(shape[1:]) > 3)):
        fitting = [x for x in fitting if x != "CHW"] + ["NHW"]  # For one channel, they are alike.
    if len(fitting) != 1:
        raise ConfigError(
            f"the input's shape {list(shape)} does not tell where its 1 or 3 channels are; "
            "give the layout"
        )
    return fitting[0]


def _size(given: int | list[int]) -> Size:
    return Size(given, given) if isinstance(given, int) else Size(given[1], given[0])


def _geometry(options: ImageOptions, wanted: Size) -> tuple[int | Size | None, Size | None]:
    fixed = wanted if min(wanted) > 0 else None
    resize = _size(options.resize) if isinstance(options.resize, list) else options.resize
    crop = _size(options.crop) if options.crop else None
    if resize is None:
        if crop:
            raise ConfigError("crop needs resize: the shorter side to scale to before cropping")
        resize = fixed
    elif isinstance(resize, int):
        crop = crop or fixed

    least = _size(resize) if isinstance(resize, int) else resize
    if crop and least and (crop.width > least.width or crop.height > least.height):
        raise ConfigError(f"resize = {options.resize} is too small for a crop {crop}")
    made = crop or (resize if isinstance(resize, Size) else Size(-1, -1))
    if any(side not in (-1, came) for side, came in zip(wanted, made, strict=True)):
        result = f"these images would be {made}" if min(made) > 0 else "no size is given"
        raise ConfigError(f"the input is {wanted}, but {result}")
    if least and least.pixels > options.max_pixels:
        raise ConfigError(f"max_pixels is below the {least.pixels} of a resized image")
    return resize, crop


def _values(spec: TensorSpec, options: ImageOptions, channels: int) -> Array:
    datatype = DATATYPES[spec.datatype]
    levels = np.tile(np.arange(256), (channels, 1))
    if datatype.kind == "integer":
        if given := sorted(_NORMALISATION & options.model_fields_set):
            raise ConfigError(f"{given[0]} needs a float input, and this one is {spec.datatype}")
        return levels.astype(datatype.dtype)

    mean, std = (np.reshape(x, (-1, 1)) for x in (options.mean, options.std))
    for key, column in (("mean", mean), ("std", std)):
        if len(column) not in (1, channels):
            raise ConfigError(f"{key} has {len(column)} values, but the channels are {channels}")
    if mean.max() > 255 / options.divide_by:
        raise ConfigError(
            f"mean {options.mean} is above the brightest pixel, {255 / options.divide_by:g}; "
            "for a mean in levels of 0 to 255, set divide_by = 1"
        )
    with np.errstate(over="ignore"):
        values: Array = ((levels / options.divide_by - mean) / std).astype(datatype.dtype)
    if not np.isfinite(values).all():
        raise ConfigError(f"divide_by, mean and std give values that do not fit {spec.datatype}")
    return values
