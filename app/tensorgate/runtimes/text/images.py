"""Image classification, with the folder's own image processor."""

import io
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from PIL import Image, ImageOps

from tensorgate.config.model_toml import ImageOptions
from tensorgate.errors import InvalidInput
from tensorgate.runtimes.text import signatures, tasks
from tensorgate.runtimes.text.pretrained import Pretrained, as_array
from tensorgate.runtimes.text.rows import Cells, Row
from tensorgate.runtimes.transforms.image_decoding import open_image

_MOST_PIXELS = ImageOptions().max_pixels
_MOST_OBLONG = 100  # A processor may enlarge the shorter side, and the longer with it.
_PIXELS_A_TOKEN = 16 * 16


class ImageClassification(tasks.Classification):
    """The class of each image. A row's group is its size after processing."""

    task = signatures.IMAGE_CLASSIFICATION

    def __init__(self, files: Pretrained) -> None:
        super().__init__(files.folder, self._logits)
        self._model = files.model(transformers.AutoModelForImageClassification)
        self._processor = transformers.AutoImageProcessor.from_pretrained(files.path, **files.trust)
        Image.new("L", (8, 8), 128).save(file := io.BytesIO(), "PNG")
        self.example = {"image": [file.getvalue()]}

    def prepare(self, cells: Cells) -> Row:
        try:
            image = _decoded(cells.get("image"))
        except InvalidInput as fault:
            raise InvalidInput(f"{cells.where('image')}: {fault}") from None
        pixels = self._processor(images=image, return_tensors="pt")["pixel_values"]
        height, width = pixels.shape[-2:]
        return Row(pixels, height * width // _PIXELS_A_TOKEN, group=(height, width))

    def _logits(self, rows: Sequence[Row]) -> Any:
        pixels = torch.cat([row.item for row in rows]).to(self._model.device, self._model.dtype)
        return as_array(self._model(pixel_values=pixels).logits)


def _decoded(data: bytes) -> Image.Image:
    try:
        image = open_image(data)
        width, height = image.size
        if width * height > _MOST_PIXELS or max(image.size) > _MOST_OBLONG * min(image.size):
            raise InvalidInput(
                f"expected at most {_MOST_PIXELS} pixels, and no side over {_MOST_OBLONG} times "
                f"the other; got {width} x {height}"
            )
        return ImageOps.exif_transpose(image).convert("RGB")
    except (InvalidInput, MemoryError):
        raise
    except Exception:  # Pillow's decoders raise many kinds.
        raise InvalidInput("the image is damaged") from None
