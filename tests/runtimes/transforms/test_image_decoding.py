"""What a model receives for each kind of image and each `[images]` table."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from tests.runtimes.in_process import load_error, serving
from tests.runtimes.transforms.pictures import answer, encode, noise, refusal, send, write_echo

PIXELS = noise(6, 9)
PNG = encode(PIXELS)
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]

MODELS = {
    "as_is": ("",),
    "black": ("background = [0, 0, 0]",),
    "imagenet": (f"resize = 8\nmean = {MEAN}\nstd = {STD}", "FP32", (-1, 3, 6, 6)),
    "stretched": ('interpolation = "Bicubic"', "UINT8", (-1, 4, 5, 3)),
    "oblong": ("resize = [8, 10]\ncrop = [4, 6]", "INT64", (-1, -1, -1, 3)),
    "shorter": ("resize = 12",),
    "caffe": ('color = "bgr"\ndivide_by = 1\nmean = [104, 117, 123]', "FP16", (-1, 3, -1, -1)),
    "digits": ("", "FP64", (-1, 6, 9)),
    "one_channel": ("", "UINT8", (-1, 1, 6, 9)),
    "no_rows": ("", "UINT8", (3, 6, 9)),
    "one_row": ("", "UINT8", (1, 6, 9, 3)),
    "any_rank": ('layout = "nchw"', "UINT8", None),
    "small": ("max_pixels = 100\nmax_request_pixels = 150",),
    "few": ("max_tensor_bytes = 2000", "FP32", (-1, 3, 8, 8)),
}
MISFITS = {
    "rank": (("", "FP32", (-1, 4)), "[images.x]: the input's shape [-1, 4] is not that of images"),
    "no_batch": (("", "FP32", (-1, -1, 3), "max_batch_size = 2"), "HWC has no N"),
    "name": (("[images.X]",), "unknown input 'X' (did you mean 'x'?)"),
}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for name, arguments in MODELS.items():
        write_echo(folder, name, *arguments)
    for name, (arguments, _) in MISFITS.items():
        write_echo(folder, f"misfit_{name}", *arguments)
    with serving(folder) as client:
        yield client


def resized(width, height, filter=Image.Resampling.BILINEAR, pixels=PIXELS):
    return np.asarray(Image.fromarray(pixels).resize((width, height), filter))


@pytest.mark.parametrize(
    ("format", "options"),
    [("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {}), ("WEBP", {}), ("MPO", {})],
)
def test_each_format(client, format, options):
    file = encode(PIXELS, format, **options)
    np.testing.assert_array_equal(answer(client, "as_is", file)[0], Image.open(io.BytesIO(file)))


@pytest.mark.parametrize("format", ["PNG", "WEBP"])
def test_an_animation_gives_its_first_frame(client, format):
    later = [Image.fromarray(noise(6, 9, seed=1))]
    file = encode(PIXELS, format, save_all=True, append_images=later, lossless=True)
    np.testing.assert_array_equal(answer(client, "as_is", file)[0], PIXELS)


def test_resize_crop_and_normalise(client):
    upright = PIXELS.transpose(1, 0, 2)
    crops = [resized(12, 8)[1:7, 3:9], resized(8, 12, pixels=upright)[3:9, 1:7]]
    expected = ((np.array(crops) / 255 - MEAN) / STD).transpose(0, 3, 1, 2)
    came = answer(client, "imagenet", PNG, encode(upright))
    np.testing.assert_array_equal(np.float32(came), np.float32(expected))


GREY = np.asarray(Image.fromarray(PIXELS).convert("L"))


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("stretched", [resized(5, 4, Image.Resampling.BICUBIC)]),
        ("oblong", [resized(10, 8)[2:6, 2:8]]),
        ("shorter", [resized(18, 12)]),
        ("caffe", [(PIXELS[..., ::-1] - np.array([104, 117, 123])).transpose(2, 0, 1)]),
        ("digits", [GREY / 255]),
        ("one_channel", [[GREY]]),
        ("no_rows", PIXELS.transpose(2, 0, 1)),
        ("one_row", [PIXELS]),
        ("any_rank", [PIXELS.transpose(2, 0, 1)]),
    ],
)
def test_sizes_layouts_and_colours(client, model, expected):
    came = answer(client, model, PNG)
    assert came.shape == np.shape(expected)
    np.testing.assert_array_equal(came, expected)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_orientation(client, format, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    file = encode(PIXELS, format, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    assert expected.size == ((6, 9) if 5 <= orientation <= 8 else (9, 6))
    np.testing.assert_array_equal(answer(client, "as_is", file)[0], expected)


def pixel(mode, value, format="PNG", palette=None, **options):
    image = Image.new(mode, (1, 1), value)
    if palette:
        image.putpalette(palette)
    return encode(image, format, **options)


@pytest.mark.parametrize(
    ("file", "on_white", "on_black"),
    [
        (pixel("1", 1), [255] * 3, None),
        (pixel("L", 90), [90] * 3, None),
        (pixel("L", 90, "JPEG"), [90] * 3, None),
        (pixel("I;16", 90 * 257), [90] * 3, None),
        (pixel("I;16", 300, transparency=300), [255] * 3, [0] * 3),
        (pixel("I;16", 300, transparency=301), [1] * 3, None),
        (pixel("P", 1, palette=[0, 0, 0, 10, 20, 30]), [10, 20, 30], None),
        (pixel("P", 1, palette=[0, 0, 0, 10, 20, 30], transparency=1), [255] * 3, [0] * 3),
        (pixel("RGB", (1, 2, 3), transparency=(1, 2, 3)), [255] * 3, [0] * 3),
        (pixel("RGBA", (255, 0, 0, 51)), [255, 204, 204], [51, 0, 0]),
        (pixel("RGBA", (255, 0, 0, 51), "WEBP", lossless=True), [255, 204, 204], [51, 0, 0]),
        (pixel("LA", (0, 51)), [204] * 3, [0] * 3),
        (pixel("CMYK", (255, 0, 255, 0), "JPEG", quality=100), [0, 255, 0], None),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_modes(client, file, on_white, on_black):
    assert answer(client, "as_is", file).tolist() == [[[on_white]]]
    assert answer(client, "black", file).tolist() == [[[on_black or on_white]]]


def claiming(width, height):
    """A PNG whose header gives a size that its few bytes could not fill."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("file", "text"),
    [
        (b"", "got no bytes"),
        (b"hello", "got bytes that start with 'hello'"),
        (b"https://example.com/cat.jpg", "got a URL"),
        (b"--boundary\r\nContent-Disposition", "got a form"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n", "expected a JPEG, PNG or WebP image"),
        *((encode(PIXELS, format), f"got a {format}") for format in ("GIF", "BMP", "TIFF")),
        *((encode(noise(40, 40), x)[:-99], "is damaged") for x in ("JPEG", "PNG", "WEBP")),
        (encode(PIXELS, "JPEG").replace(b"\0", b""), "use --data-binary, not -d"),
        (b"iVBOR!", "base64 is damaged"),
        (claiming(10**5, 10**5), "100000 wide and 100000 high, which is past 64000000 pixels"),
        (encode(noise(1, 2**20 + 1, 3) * 0), "would be resized to"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_bad_image_is_named_by_its_index(client, file, text):
    error = refusal(client, "imagenet", PNG, file, PNG)
    assert error.startswith("input 'x' at [1]: ")
    assert text in error


def test_the_limits_hold_before_anything_is_decoded(client):
    assert answer(client, "small", encode(noise(10, 10))).shape == (1, 10, 10, 3)
    assert "past 100 pixels (max_pixels)" in refusal(client, "small", claiming(101, 1))
    assert "(max_request_pixels)" in refusal(client, "small", *[claiming(10, 8)] * 2)
    assert len(answer(client, "few", PNG, PNG)) == 2
    assert "first 3 images would be past 2000 bytes" in refusal(client, "few", *[PNG] * 9)


def test_a_side_has_a_limit_of_its_own(client):
    assert "limit of 65535 pixels on a side" in refusal(client, "as_is", claiming(1, 65_536))
    assert "limit of 65535 pixels on a side" in refusal(client, "shorter", claiming(6000, 1))


def test_a_request_must_fit_the_input(client):
    assert "at [1]: the image comes to 6 wide" in refusal(client, "as_is", PNG, encode(noise(9, 6)))
    for model in ("no_rows", "one_row"):
        assert "expected shape [1], got [2]" in refusal(client, model, PNG, PNG)


def test_no_images(client):
    body = {"inputs": [{"name": "x", "datatype": "BYTES", "shape": [0], "data": []}]}
    reply = client.post("/v2/models/imagenet/infer", json=body)
    assert reply.json()["outputs"][0]["shape"] == [0, 3, 6, 6]
    assert client.post("/v2/models/as_is/infer", json=body).status_code == 400


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_damage_anywhere_is_never_a_server_error(client, format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    file, chance = encode(PIXELS, format, exif=exif), random.Random(0)
    statuses = set()
    for _ in range(60):
        damaged = bytearray(file)
        damaged[chance.randrange(len(file))] ^= 1 << chance.randrange(8)
        statuses.add(send(client, "stretched", damaged).status_code)
    assert 400 in statuses
    assert statuses <= {200, 400}


@pytest.mark.parametrize("name", MISFITS)
def test_a_table_that_does_not_fit_fails_the_load(client, name):
    assert MISFITS[name][1] in load_error(client, f"misfit_{name}")
