"""For a model that writes coordinates in the pixels of its resized picture, as Qwen2.5-VL does.

Each picture is given a size at which those are the very numbers that the episode wants, and that the model does not
resize. No prompt or reply then needs translating, and rewards and demonstrations stay as they are.
"""

import enum
from collections.abc import Callable

from PIL import Image

from oddgrid.io.errors import UserError

IN_PIXELS = "boxes_in_pixels"  # The key of a model's `settings` that says so.

_TOKEN = 28  # In pixels.


class Coordinates(enum.Enum):
    """What those in an episode's prompts and replies are."""

    THOUSANDTHS = "0 to 1000 across and down a view"
    PIXELS = "the pixels of a view, as it is drawn"


def fitted(image: Image.Image, wanted: Coordinates, input_pixels: Callable[[tuple[int, int]], int]) -> Image.Image:
    """It is padded to whole tokens. A view in its own pixels is cut to them if that would make it too large."""
    if wanted is Coordinates.THOUSANDTHS:
        image = image.resize((1000, 1000), Image.Resampling.BICUBIC)
    padded, cut = [side + -side % _TOKEN for side in image.size], [side - side % _TOKEN for side in image.size]
    for width, height in (padded, cut) if wanted is Coordinates.PIXELS else (padded,):
        if width * height and input_pixels((width, height)) == width * height:
            return image.crop((0, 0, width, height))
    area = padded[0] * padded[1]
    raise UserError(f"This model writes boxes in pixels, so its min_pixels and max_pixels must allow for {area:,}.")
