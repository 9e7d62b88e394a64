"""Paints a grid."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from oddgrid.bench.colors import Color
from oddgrid.bench.layout import Layout, tile_side

_SUPERSAMPLING = 2


@dataclass(frozen=True)
class Stamp:
    """An icon as it is painted."""

    coverage: Image.Image
    color: Color
    offset: tuple[int, int] = (0, 0)  # From where its cell's tile would start.


@dataclass(frozen=True)
class GridDrawing:
    grid: tuple[int, int]
    odd_cell: tuple[int, int]  # Row and column, from 0.
    layout: Layout
    background: Color
    ordinary: Stamp
    odd: Stamp

    def corner(self, cell: tuple[int, int]) -> tuple[int, int]:
        """The x and y at which the cell's tile is painted."""
        dx, dy = self.odd.offset if cell == self.odd_cell else (0, 0)
        top, left = (self.layout.origin + index * self.layout.pitch for index in cell)
        return left + dx, top + dy


def coverage(mask: Image.Image, side: int, angle: float | None = None) -> Image.Image:
    """The icon at that side, and if there is an angle, turned anticlockwise by it within its tile."""
    if angle is None:
        return mask.resize((side, side), Image.Resampling.HAMMING)
    fine, tile = _SUPERSAMPLING * side, _SUPERSAMPLING * tile_side(side, turned=True)
    canvas = Image.new("L", (tile, tile))
    canvas.paste(mask.resize((fine, fine), Image.Resampling.HAMMING), ((tile - fine) // 2,) * 2)
    return canvas.rotate(angle, Image.Resampling.BILINEAR).reduce(_SUPERSAMPLING)


def changed_share(first: Image.Image, second: Image.Image) -> float:
    """How much of an icon's ink moves between two coverages of one size."""
    a, b = np.asarray(first, np.float32), np.asarray(second, np.float32)
    return float(np.abs(a - b).sum() / max((a + b).sum(), 1))


def render(drawing: GridDrawing) -> Image.Image:
    """Composites by coverage, so that no tile cuts into its neighbour."""
    image = Image.new("RGB", drawing.layout.size, drawing.background)
    for row, column in np.ndindex(drawing.grid):
        stamp = drawing.odd if (row, column) == drawing.odd_cell else drawing.ordinary
        image.paste(stamp.color, drawing.corner((row, column)), stamp.coverage)
    return image
