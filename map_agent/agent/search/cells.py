"""Cutting an area into cells. Cells never overlap, so an object belongs to the one that holds its centre."""

import itertools
import math

from map_agent.imagery.geometry import Point, Rect, Size
from map_agent.imagery.views import WINDOW

_MARGIN = 0.08
_NARROWEST = 24  # A thinner strip at the edge of an area joins its neighbour.


def side(cell: Rect) -> float:
    return max(cell.width, cell.height)


def grid(area: Rect, longest: float) -> list[Rect]:
    """The fewest equal cells with no side over `longest`, in reading order."""
    return _between(*(_cuts(area[axis], area[axis + 2], longest) for axis in (0, 1)))


def _between(xs: list[float], ys: list[float]) -> list[Rect]:
    spans = itertools.product(itertools.pairwise(ys), itertools.pairwise(xs))
    return [Rect(left, top, right, bottom) for (top, bottom), (left, right) in spans]


def _cuts(start: float, end: float, longest: float) -> list[float]:
    count = math.ceil((end - start) / longest)
    return [start, *(round(start + (end - start) * index / count) for index in range(1, count)), end]


def parts(cell: Rect) -> list[Rect]:
    """Its quarters; or its halves, if it is long and thin."""
    return grid(cell, side(cell) / 2 + 0.5)


def cover(area: Rect, size: Size, most: int) -> list[Rect]:
    """At most `most` cells, no larger than a window if that many suffice.

    They come from a grid over the whole image, so that questions about one scene show the model the same pictures.
    """
    longest = WINDOW
    while longest < side(area):
        xs, ys = (
            [start, *(cut for cut in _cuts(0, length, longest) if start + _NARROWEST <= cut <= end - _NARROWEST), end]
            for length, start, end in zip(size, area[:2], area[2:], strict=True)
        )
        if len(cells := _between(xs, ys)) <= most:
            return cells
        longest += longest // 8
    return [area]


def with_margin(cell: Rect, bounds: Rect) -> Rect:
    """Enough around the cell that an object on its border is shown whole."""
    return cell.grown(_MARGIN * side(cell)).clip(bounds)


def owns(cell: Rect, point: Point) -> bool:
    """A point on a border belongs to the cell that starts there."""
    return cell.left <= point[0] < cell.right and cell.top <= point[1] < cell.bottom


def gap(cell: Rect, point: Point) -> float:
    """From the point to the nearest part of the cell."""
    return math.hypot(*(max(cell[axis] - point[axis], 0, point[axis] - cell[axis + 2]) for axis in (0, 1)))
