"""Where views go: on given geometry, on proposed points, on a lattice, or as tiles over a gap."""

import itertools
import math
from collections.abc import Sequence

from map_agent.agent.contract import Contract, Situation
from map_agent.imagery import views
from map_agent.imagery.geometry import Point, Rect, Size
from map_agent.imagery.views import WINDOW, View

MAX_VIEWS = 8
TILE = 640

_MAX_OVERLAP = 0.2


def given_views(contract: Contract) -> list[View]:
    if contract.situation is Situation.REGION:
        return [views.exact(contract.given[0])]
    if contract.situation is Situation.TARGET and contract.fine:
        return [views.magnified(contract.given[0])]
    return [_window_on(rect, contract.size) for rect in contract.given[:MAX_VIEWS]]


def _window_on(rect: Rect, size: Size) -> View:
    return views.window(rect.outward().centre, size)


def proposed_views(points: Sequence[Point], contract: Contract) -> list[View]:
    least, size = contract.points[0], contract.size
    windows, spare = [views.window(point, size) for point in points], lattice(size)
    if contract.paired:  # A and B never suppress each other, and may share the only window that there is.
        return windows or (spare * 2)[:2]
    if not windows:
        return spare[:least]
    kept: list[View] = []
    for index, view in enumerate(windows + spare):
        apart = all(view.footprint(size).iou(other.footprint(size)) <= _MAX_OVERLAP for other in kept)
        if apart and (index < len(windows) or len(kept) < least):
            kept.append(view)
    return kept


def lattice(size: Size) -> list[View]:
    """The first windows of an even grid: the central one, then always the farthest from those taken."""
    xs, ys = (_spread(0, length, WINDOW) for length in size)
    left = [views.window((x, y), size) for y, x in itertools.product(ys, xs)]
    taken = [min(left, key=lambda view: math.dist(view.footprint(size).centre, Rect.of(size).centre))]
    while len(taken) < min(MAX_VIEWS, len(left)):
        taken.append(
            max(left, key=lambda view: min(math.dist(view.frame.centre, other.frame.centre) for other in taken))
        )
    return taken


def tiles(gap: Rect, size: Size) -> list[View]:
    box = gap.outward()
    centres = itertools.product(_spread(box.top, box.bottom, TILE), _spread(box.left, box.right, TILE))
    return [views.exact(views.square_inside((x, y), TILE, size).clip(Rect.of(size)), "tile") for y, x in centres]


def _spread(start: float, end: float, side: int) -> list[float]:
    """The centres of the fewest squares that span the interval, evenly spaced from end to end."""
    count = math.ceil((end - start) / side)
    if count <= 1:
        return [(start + end) / 2]
    return [start + side / 2 + (end - start - side) * index / (count - 1) for index in range(count)]
