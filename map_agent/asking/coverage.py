"""How much of the area an agent saw, and how closely."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import shapely

from map_agent.imagery import View
from map_agent.imagery.geometry import Size

_CLOSE = 0.75  # A view of the whole image that is shrunk no further than this is a close look too.


class Coverage(NamedTuple):
    """A scale is the model's pixels for each of the image's, along a side, and 1 at most."""

    share: float  # Of the area, in close looks.
    scale: float | None  # The least of those looks'. None if there were none.
    overview_scale: float | None  # Of a shrunk view of all of it, if there was one.

    @classmethod
    def of(cls, shown: Sequence[View], area: shapely.Geometry, input_pixels: Callable[[Size], int]) -> "Coverage":
        """`area` is in the views' pixels. `input_pixels` says how large a picture is once the model has resized it."""
        pixels = {canvas: input_pixels(canvas) for canvas in {view.canvas for view in shown}}
        scales = {
            view: min(math.sqrt(min(pixels[view.canvas], math.prod(view.canvas)) / view.frame.area), 1)
            for view in shown
        }
        close = [view for view in scales if view.is_crop or scales[view] >= _CLOSE]
        seen = shapely.union_all([shapely.box(*view.frame) for view in close]) & area
        return cls(
            seen.area / area.area if area.area else 1.0,
            min(map(scales.__getitem__, close), default=None),
            max((scale for view, scale in scales.items() if view not in close), default=None),
        )

    @property
    def is_whole(self) -> bool:
        return self.share > 1 - 1e-9

    def describe(self) -> str:
        # Rounded down, so that only all of it reads as 100%.
        share = "100%" if self.is_whole else f"{math.floor(1000 * self.share) / 10:g}%"
        close = f"Saw {share} of the area" + (f" at {_scale(self.scale)}" if self.scale else " closely")
        return close + (f", and all of it at {_scale(self.overview_scale)}." if self.overview_scale else ".")


def _scale(scale: float) -> str:
    return "full resolution" if scale > 0.99 else f"1:{1 / scale:.2g}" if scale > 0.1 else f"1:{1 / scale:.0f}"
