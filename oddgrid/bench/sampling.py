"""Draws grids. Each is a pure function of the seed, the split and its index."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from oddgrid.bench import colors
from oddgrid.bench.icons import Icon
from oddgrid.bench.layout import lay_out
from oddgrid.bench.ranges import Ranges
from oddgrid.bench.records import ATTRIBUTES, GROUPS, Differences, Record
from oddgrid.bench.rendering import GridDrawing, Stamp, changed_share, coverage
from oddgrid.io.errors import UserError

SPLITS = ("train", "val", "test")

# A turn must move this share of the icon's ink. A disc moves under 0.01, through resampling alone.
_VISIBLE_TURN = 0.06
_LEAST_TURN = 0.02  # Enough where no icon moves more, as with discs that have an arrow cut out.
_ATTEMPTS = 500


def draw(
    icons: Sequence[Icon], ranges: Ranges, seed: int, split: str, index: int, *, is_sequence: bool = False
) -> tuple[Record, GridDrawing]:
    """The seven groups take turns. What cannot be shown is drawn again, so no index is ever dropped."""
    random = np.random.default_rng((seed, SPLITS.index(split), index))

    def whole(bounds: tuple[int, int]) -> int:
        return int(random.integers(*bounds, endpoint=True))

    def sign() -> int:
        return 2 * whole((0, 1)) - 1

    group = index % len(GROUPS)
    chosen = [group] if group < len(ATTRIBUTES) else random.permutation(len(ATTRIBUTES))[: group - 2]
    attributes = tuple(ATTRIBUTES[attribute] for attribute in sorted(chosen))
    grid, side = (whole(ranges.grid), whole(ranges.grid)), whole(ranges.side)
    grid = (1, grid[1]) if is_sequence else grid
    cell = whole((0, grid[0] - 1)), whole((0, grid[1] - 1))
    angle = whole((25, 335))
    dx, dy = (sign() * math.ceil(round(side * round(random.uniform(*ranges.position), 2), 6)) for _ in "xy")
    every = {
        "color": whole(ranges.color),
        "size": round(1 + sign() * random.uniform(*ranges.size), 2),
        "rotation": sign() * whole(ranges.rotation),
        "position": (dx, dy),
    }
    differences = Differences(**{name: every[name] for name in attributes})  # type: ignore[arg-type]
    layout = lay_out(grid, side, angle, differences, ranges, random)
    background = colors.background_color(random)
    color, odd_color, distance = _colors(differences.color, background, random)

    rotation = differences.rotation
    angles = (None, None) if rotation is None else (angle, angle + rotation)
    for least in [_VISIBLE_TURN] * _ATTEMPTS + [_LEAST_TURN] * _ATTEMPTS:
        icon = icons[int(random.integers(len(icons)))]
        ordinary = coverage(icon.mask, layout.side, angles[0])
        odd = ordinary if rotation is None else coverage(icon.mask, layout.side, angles[1])
        if rotation is None or changed_share(ordinary, odd) >= least:
            break
    else:
        raise UserError(f"No icon of the {split} split visibly changes when turned by {rotation} degrees. Add others.")
    if differences.size:
        # At least a pixel, however far the grid has shrunk.
        change = max(round(layout.side * abs(differences.size - 1)), 1)
        odd = coverage(icon.mask, layout.side + (change if differences.size > 1 else -change), angles[1])
    shift = (ordinary.width - odd.width) // 2 if ranges.centred or ranges.cell else 0
    dx, dy = differences.position or (0, 0)

    stamps = Stamp(ordinary, color), Stamp(odd, odd_color, (dx + shift, dy + shift))
    drawing = GridDrawing(grid, cell, layout, background, *stamps)
    record = Record(
        id=f"{split}-{seed}-{index}",
        image=f"image_{index}.png",
        grid=grid,
        answer=(cell[0] + 1, cell[1] + 1),
        attributes=attributes,
        differences=dataclasses.replace(differences, color=distance),
        image_size=layout.size,
        box=(*drawing.corner(cell), *odd.size),
        icon=icon.name,
        category=icon.category,
        is_sequence=is_sequence,
    )
    return record, drawing


def _colors(
    distance: float | None, background: colors.Color, random: np.random.Generator
) -> tuple[colors.Color, colors.Color, float | None]:
    """The ordinary colour, the odd one, and the distance between them as rendered."""
    for _ in range(_ATTEMPTS):
        color = colors.icon_color(random)
        if distance is None:
            return color, color, None
        if found := colors.color_at(distance, color, background, random):
            return color, *found
    raise UserError(f"No two colours were found at a distance of {distance}. Narrow the color range.")
