"""Where the tiles of a sweep lie."""

import itertools
import math

import numpy as np
import shapely

from map_agent.imagery.geometry import Rect, Size

OVERLAP = 0.2  # Of a tile's side, at least, as in SAHI.

_MARGIN = 1 / 16  # Of a tile's side. It is shown around an area, so that an object on the border is whole.


def overlapping(area: shapely.Geometry, side: int, size: Size) -> list[Rect]:
    """Tiles over the area: one grid for all of it, or one for each of its parts, whichever has fewer."""
    if area.is_empty:
        return []
    wider = area.buffer(_MARGIN * side, join_style="mitre", mitre_limit=2)

    def over(part: shapely.Geometry) -> list[Rect]:
        bounds = Rect(*part.bounds).outward().clip(Rect.of(size))
        spans = [_spans(bounds[axis], bounds[axis + 2], side) for axis in (1, 0)]
        return _touching(
            part, [Rect(left, top, right, bottom) for (top, bottom), (left, right) in itertools.product(*spans)]
        )

    return min(over(wider), [tile for part in shapely.get_parts(wider) for tile in over(part)], key=len)


def abutting(area: shapely.Geometry, side: int) -> list[Rect]:
    """Tiles over the area that share no pixel."""
    tiles = []
    for part in [area] if not is_rectangles(area) else shapely.get_parts(area):
        bounds = Rect(*map(round, part.bounds))
        tiles += _touching(part, _cut(bounds, math.ceil(bounds.width / side), math.ceil(bounds.height / side)))
    return tiles


def quarters(tile: Rect, *, overlap: bool) -> list[Rect]:
    """A long tile is cut only across."""
    longest = max(tile.width, tile.height)
    columns, rows = (2 if 2 * length > longest else 1 for length in (tile.width, tile.height))
    margin = round(OVERLAP * longest / 2) if overlap else 0
    return [part.grown(margin).clip(tile) for part in _cut(tile, columns, rows)]


def is_rectangles(area: shapely.Geometry) -> bool:
    """Whether each of its parts is an upright rectangle, to within half a pixel along its sides."""
    return all(part.envelope.area - part.area <= part.length / 4 for part in shapely.get_parts(area))


def _spans(start: float, end: float, side: int) -> list[tuple[int, int]]:
    if end - start <= side:
        return [(int(start), int(end))]
    count = math.ceil((end - start - side) / (side * (1 - OVERLAP))) + 1
    return [(first, first + side) for first in np.linspace(start, end - side, count).round().astype(int).tolist()]


def _cut(bounds: Rect, columns: int, rows: int) -> list[Rect]:
    xs = np.linspace(bounds.left, bounds.right, columns + 1).round().astype(int).tolist()
    ys = np.linspace(bounds.top, bounds.bottom, rows + 1).round().astype(int).tolist()
    spans = itertools.product(itertools.pairwise(ys), itertools.pairwise(xs))
    return [Rect(left, top, right, bottom) for (top, bottom), (left, right) in spans]


def _touching(area: shapely.Geometry, tiles: list[Rect]) -> list[Rect]:
    shapely.prepare(area)
    return [tile for tile in tiles if tile.area and area.intersects(shapely.box(*tile.grown(-1e-6)))]
