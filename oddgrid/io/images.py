"""Pictures in memory."""

import io

import numpy as np
from PIL import Image

from oddgrid.io.contrast import Stretch
from oddgrid.io.errors import UserError, first_line

Size = tuple[int, int]  # Width and height.
Box = tuple[int, int, int, int]  # Left, top, right and bottom.


def to_rgb(image: Image.Image, background: str = "white") -> Image.Image:
    """8-bit RGB, with deeper pixels stretched and transparent parts laid over the background."""
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255.
        pixels = np.asarray(image)[None]
        image = Image.fromarray(Stretch.fit(pixels, np.ones(pixels.shape, bool))(pixels)[0])
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, background), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def encode_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()


def damaged(name: object, error: BaseException) -> UserError:
    return UserError(f"{name}: the image is damaged, cut short or of an unsupported kind ({first_line(error)}).")
