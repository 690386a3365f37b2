"""An `[images]` table against an input's spec."""

import pytest

from tensorgate import TensorSpec
from tensorgate.config.model_toml import ImageOptions
from tensorgate.errors import ConfigError
from tensorgate.runtimes.transforms.image_recipe import recipe_for

OPEN = [-1, -1, -1, 3]


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ([-1, 3, 224, 224], "NCHW"),
        ([1, 1, -1, -1], "NCHW"),
        ([-1, 28, 28, 1], "NHWC"),
        ([3, -1, -1], "CHW"),
        ([-1, -1, 3], "HWC"),
        ([-1, 28, 28], "NHW"),
        ([1, 28, 28], "NHW"),
    ],
)
def test_the_layout_comes_from_the_shape(shape, layout):
    assert recipe_for(TensorSpec("x", "FP32", shape), ImageOptions()).layout == layout


@pytest.mark.parametrize(
    ("options", "datatype", "shape", "text"),
    [
        ({}, "BYTES", [-1], "the input is BYTES, which cannot hold pixels"),
        ({}, "INT8", OPEN, "the input is INT8"),
        ({}, "FP32", None, "give its layout"),
        ({}, "FP32", [-1, 3, 8, 3], "give the layout"),
        ({}, "FP32", [-1, -1, -1], "give the layout"),
        ({"layout": "NCHW"}, "FP32", [-1, 8, 8, 3], "has 8 for its channels"),
        ({"layout": "HWC"}, "FP32", OPEN, "layout HWC does not fit"),
        ({"color": "grey"}, "FP32", OPEN, "color GRAY has 1"),
        ({"resize": [8, 9]}, "FP32", [-1, 3, 9, 8], "would be 9 wide and 8 high"),
        ({"resize": 32}, "FP32", [-1, 3, 32, -1], "no size is given"),
        ({"resize": 4}, "FP32", [-1, 3, 8, 8], "resize = 4 is too small"),
        ({"crop": 4}, "FP32", OPEN, "crop needs resize"),
        ({"max_pixels": 63}, "FP32", [-1, 3, 8, 8], "max_pixels is below the 64"),
        ({"mean": 0.5}, "UINT8", OPEN, "mean needs a float input"),
        ({"mean": [0.5, 0.5]}, "FP32", OPEN, "mean has 2 values"),
        ({"mean": 127.5}, "FP32", OPEN, "set divide_by = 1"),
        ({"std": 1e-9}, "FP16", OPEN, "do not fit FP16"),
    ],
)
def test_a_misfit_is_named(options, datatype, shape, text):
    with pytest.raises(ConfigError) as refusal:
        recipe_for(TensorSpec("x", datatype, shape), ImageOptions(**options))
    assert text in str(refusal.value)
