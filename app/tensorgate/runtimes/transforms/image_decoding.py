"""From a request's encoded images to one tensor, with Pillow."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator
from time import monotonic

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from tensorgate.errors import DeadlineExceeded, Fault, InvalidInput
from tensorgate.runtimes.transforms.image_recipe import Recipe, Size
from tensorgate.tensors.datatypes import Array
from tensorgate.tensors.json import b64
from tensorgate.util.text import counted, quote, shorten

# Pillow warns of damaged metadata, which would let callers write to our log.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg|Png)ImagePlugin")

# Image.open would offer the bytes to dozens of decoders, some of which start other programs.
_FORMATS = (
    (re.compile(rb"\xff\xd8\xff"), JpegImagePlugin.JpegImageFile),
    (re.compile(rb"\x89PNG"), PngImagePlugin.PngImageFile),
    (re.compile(rb"RIFF....WEBP", re.DOTALL), WebPImagePlugin.WebPImageFile),
)
# Those three starts in base64, bare or in a data URL: a JSON string can carry nothing else.
_BASE64 = re.compile(rb"data:[\w/+.-]*;base64,|(?=[/_]9j[/_]|iVBOR|UklGR)")
_OTHER_FORMATS = {
    rb"\Z": "no bytes",
    rb"GIF8": "a GIF",
    rb"BM": "a BMP",
    rb"II\*\0|MM\0\*": "a TIFF",
    rb"....ftypavi": "an AVIF",
    rb"....ftyp(hei|mif)": "a HEIC",
    rb"https?://": "a URL; send the image itself",
    rb"--\S+\r\n": "a form; send the file alone, as curl --data-binary @FILE does",
}
_LONGEST_SIDE = 65_535  # JPEG's own. Pillow's memory grows with each side, not only the area.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode_images(encoded: Array, recipe: Recipe, deadline: float) -> Array:
    files = _within_limits(encoded, recipe, deadline)
    tensor, size = None, recipe.size
    for index, data in enumerate(files):
        with _working_on(index, recipe, deadline):
            image = _prepared(_open(data), recipe)
            size = size or Size(*image.size)
            if image.size != size:
                raise InvalidInput(
                    f"the image comes to {Size(*image.size)}, but the first to {size}; "
                    "send them in separate requests"
                )
        if tensor is None:
            tensor = _empty(len(files), size, recipe)
        _fill(tensor, index, image, recipe)
    if tensor is None:
        if size is None:
            raise InvalidInput(f"input {quote(recipe.encoded.name)}: expected images, got none")
        tensor = _empty(0, size, recipe)
    return tensor[0] if "N" not in recipe.layout else tensor


@contextlib.contextmanager
def _working_on(index: int, recipe: Recipe, deadline: float) -> Iterator[None]:
    if monotonic() > deadline:
        raise DeadlineExceeded("the request's time ran out while its images were decoded")
    where = f"input {quote(recipe.encoded.name)} at [{index}]"
    try:
        yield
    except MemoryError:
        raise
    except Fault as fault:
        raise InvalidInput(f"{where}: {fault}") from None
    except Image.DecompressionBombError:
        limit = recipe.options.max_pixels
        raise InvalidInput(f"{where}: the image is past {limit} pixels (max_pixels)") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise InvalidInput(f"{where}: the image is damaged: {quote(str(error))}") from None


def _within_limits(encoded: Array, recipe: Recipe, deadline: float) -> list[bytes]:
    """Reads only headers, so that a request past a limit costs no decoding."""
    options, name = recipe.options, quote(recipe.encoded.name)
    pixel_bytes = len(recipe.values) * recipe.values.itemsize
    files, pixels, tensor_bytes = [], 0, 0
    for index, element in enumerate(encoded):
        with _working_on(index, recipe, deadline):
            files.append(data := _as_file(element))
            size = Size(*_open(data).size)
            resized = recipe.resized(size)
            stages = (("is", size), ("would be resized to", resized))
            for which, candidate in stages:
                if candidate.pixels > options.max_pixels:
                    raise InvalidInput(
                        f"the image {which} {candidate}, which is past {options.max_pixels} "
                        "pixels (max_pixels)"
                    )
            for which, candidate in stages:
                if max(candidate) > _LONGEST_SIDE:
                    raise InvalidInput(
                        f"the image {which} {candidate}, which is past the limit of "
                        f"{_LONGEST_SIDE} pixels on a side"
                    )
        # Pillow changes the width first, and then the height.
        pixels += max(size.pixels, resized.pixels, resized.width * size.height)
        tensor_bytes += (recipe.size or resized).pixels * pixel_bytes
        for total, limit, unit in (
            (pixels, options.max_request_pixels, "pixels (max_request_pixels)"),
            (tensor_bytes, options.max_tensor_bytes, "bytes as a tensor (max_tensor_bytes)"),
        ):
            if total > limit:
                raise InvalidInput(
                    f"input {name}: the first {counted(index + 1, 'image')} would be past "
                    f"{limit} {unit}; send fewer or smaller ones"
                )
    return files


def open_image(element: bytes) -> Image.Image:
    """Reads only the header. `element` is an image file, or its base64."""
    return _open(_as_file(element))


def _as_file(element: bytes) -> bytes:
    if not (start := _BASE64.match(element)):
        return element
    try:
        return b64.decode(element[start.end() :].decode("ascii"))
    except ValueError:
        raise InvalidInput("the image's base64 is damaged") from None


def _open(data: bytes) -> Image.Image:
    for start, reader in _FORMATS:
        if start.match(data):
            if b"\0" not in data:  # Each of the formats has one in its header.
                raise InvalidInput("the image is damaged; with curl, use --data-binary, not -d")
            return reader(io.BytesIO(data))
    known = (name for start, name in _OTHER_FORMATS.items() if re.match(start, data[:99], re.S))
    came = next(known, f"bytes that start with {shorten(repr(data[:16])[1:])}")
    raise InvalidInput(f"expected a JPEG, PNG or WebP image, got {came}")


def _prepared(image: Image.Image, recipe: Recipe) -> Image.Image:
    image.load()
    turn = _turn(image)
    image = _opaque(image, recipe)
    if image.mode != (mode := "L" if recipe.color == "GRAY" else "RGB"):
        image = image.convert(mode)
    if turn is not None:
        image = image.transpose(turn)
    size = recipe.resized(Size(*image.size))
    image = image.resize(size, Image.Resampling[recipe.options.interpolation.upper()])
    if crop := recipe.crop:
        left, top = (size.width - crop.width) // 2, (size.height - crop.height) // 2
        image = image.crop((left, top, left + crop.width, top + crop.height))
    return image


def _turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # As in a viewer, an image with unreadable metadata stands as it is.
        return None


def _opaque(image: Image.Image, recipe: Recipe) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255, not scale it.
        levels, clear = np.asarray(image), image.info.get("transparency")
        image = Image.fromarray((levels >> 8).astype(np.uint8))
        if clear is not None:
            image.putalpha(Image.fromarray(levels != clear))
    if not image.has_transparency_data:
        return image
    front = image.convert("RGBA")
    back = Image.new("RGB", image.size, tuple(recipe.options.background))
    back.paste(front, mask=front)
    return back


def _empty(count: int, size: Size, recipe: Recipe) -> Array:
    sizes = {"C": len(recipe.values), "H": size.height, "W": size.width}
    shape = [count, *(sizes[axis] for axis in recipe.layout.removeprefix("N"))]
    return np.empty(shape, recipe.values.dtype)


def _fill(tensor: Array, index: int, image: Image.Image, recipe: Recipe) -> None:
    axes = recipe.layout.removeprefix("N")
    planes = np.moveaxis(tensor[index], axes.index("C"), 0) if "C" in axes else [tensor[index]]
    bands = image.split()[:: -1 if recipe.color == "BGR" else 1]
    for plane, band, values in zip(planes, bands, recipe.values, strict=True):
        plane[...] = values.take(np.asarray(band))
