"""Where the icons of a grid go."""

import math
from dataclasses import dataclass

import numpy as np

from oddgrid.bench.ranges import Ranges
from oddgrid.bench.records import Differences
from oddgrid.io.errors import unknown

_LAYOUTS = ("grid", "sequence")


def is_sequence(layout: str) -> bool:
    if layout not in _LAYOUTS:
        raise unknown("layout", layout, _LAYOUTS)
    return layout == "sequence"


@dataclass(frozen=True)
class Layout:
    side: int  # Of an ordinary icon.
    pitch: int
    origin: int  # The first tile's corner, on both axes.
    size: tuple[int, int]  # The image's width and height.


def tile_side(side: int, turned: bool) -> int:
    """A turned icon sits in the middle of a tile that holds it at any angle."""
    return math.ceil(side * math.sqrt(2)) if turned else side


def lay_out(
    grid: tuple[int, int],
    side: int,
    angle: int,
    differences: Differences,
    ranges: Ranges,
    random: np.random.Generator,
) -> Layout:
    rows, columns = grid
    turned = differences.rotation is not None
    if ranges.cell:
        origin = (ranges.cell - tile_side(side, turned)) // 2
        return Layout(side, ranges.cell, origin, (columns * ranges.cell, rows * ranges.cell))
    gap, margin = (int(random.integers(*bounds, endpoint=True)) for bounds in (ranges.gap, ranges.margin))
    gap = max(gap, _clearance(side, angle, differences))
    extent = max(grid) * (side + gap) - gap
    if (scale := (ranges.canvas - 2 * margin) / extent) < 1:
        side, gap = int(side * scale), int(gap * scale)
    # A turned icon's tile reaches past its cell, so the reference adds a margin at the bottom and right.
    # Ranges other than the paper's may need more than that to keep the last icon whole.
    largest = tile_side(round(side * max(differences.size or 1, 1)), turned)
    overhang = largest - side + max(0, *(differences.position or (0, 0)))
    border = margin + max(margin * (1 + turned), overhang)
    width, height = (count * (side + gap) - gap + border for count in (columns, rows))
    return Layout(side, side + gap, margin, (width, height))


def _clearance(side: int, angle: int, differences: Differences) -> int:
    """The gap that keeps the odd icon off its neighbours."""
    growth = max((differences.size or 1) - 1, 0)
    largest = math.ceil(round(side * (1 + growth), 6))
    needed = max(map(abs, differences.position or (0,))) + math.ceil(round(largest * growth, 6))
    if differences.rotation is not None:
        turns = np.radians([angle, angle + differences.rotation])
        needed += math.ceil(largest * (np.abs(np.cos(turns)) + np.abs(np.sin(turns)) - 1).max()) + 2
    return needed
