"""Opening image files of ordinary size."""

import io

import numpy as np
from PIL import Image

from oddgrid.io.errors import UserError, first_line


def to_rgb(image: Image.Image) -> Image.Image:
    """8-bit RGB, with transparent parts laid over white."""
    if image.mode == "RGB":
        return image
    if image.mode.startswith("I;16"):  # Pillow would clip these at 255, not scale them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def decode_image(data: bytes, name: object) -> Image.Image:
    """`name` is for the message."""
    try:
        image = Image.open(io.BytesIO(data))
        image.load()
    except Image.UnidentifiedImageError as error:
        raise UserError(f"{name}: not an image file.") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"{name}: the image cannot be read ({first_line(error)}).") from error
    return to_rgb(image)


def encode_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()
