"""Where views go: on given geometry, on proposed points, on a lattice, or as tiles over a gap."""

import itertools
import math
from collections.abc import Sequence

from map_agent.agent.contract import AnswerType, Contract, Situation
from map_agent.agent.state import MapSettings
from map_agent.imagery import views
from map_agent.imagery.geometry import Point, Rect, Size
from map_agent.imagery.views import View

TILE = 640

_MAX_OVERLAP = 0.2


def given_views(contract: Contract, settings: MapSettings = MapSettings()) -> list[View]:
    if contract.situation is Situation.REGION:
        return [views.exact(contract.given[0])]
    if contract.situation is Situation.TARGET and contract.fine:
        return [views.magnified(contract.given[0])]
    # The paper settles a pair of wide regions in a later step, with the overview.
    is_counted = contract.answer in (AnswerType.COUNT, AnswerType.BOXES) and not contract.paired
    most = 2 if contract.paired else settings.max_views
    return [_view_of(rect, contract.size, settings.window, is_counted) for rect in contract.given[:most]]


def _view_of(rect: Rect, size: Size, side: int, is_counted: bool) -> View:
    """A window, unless that would leave out part of a region whose objects are wanted."""
    is_larger = max(rect.outward().width, rect.outward().height) > side
    return views.exact(rect) if is_larger and is_counted else views.window(rect.outward().centre, size, side)


def points_wanted(contract: Contract, settings: MapSettings) -> tuple[int, int]:
    """The least and the most. `max_views` takes the place of the paper's 8, and a pair always has two."""
    least, most = contract.points
    if contract.paired:
        return least, most
    most = settings.max_views if most > 2 else min(most, settings.max_views)
    return min(least, most), most


def proposed_views(points: Sequence[Point], contract: Contract, settings: MapSettings = MapSettings()) -> list[View]:
    least, size = points_wanted(contract, settings)[0], contract.size
    windows, spare = [views.window(point, size, settings.window) for point in points], lattice(size, settings)
    if contract.paired:  # A and B never suppress each other, and may share the only window that there is.
        return windows or (spare * 2)[:2]
    if not windows:
        return spare[:least]
    kept: list[View] = []
    for index, view in enumerate(windows + spare):
        apart = all(view.footprint(size).iou(other.footprint(size)) <= _MAX_OVERLAP for other in kept)
        if apart and (index < len(windows) or len(kept) < least):
            kept.append(view)
    return kept[: settings.max_views]


def lattice(size: Size, settings: MapSettings = MapSettings()) -> list[View]:
    """The first windows of an even grid: the central one, then always the farthest from those taken."""
    xs, ys = (_spread(0, length, settings.window) for length in size)
    left = [views.window((x, y), size, settings.window) for y, x in itertools.product(ys, xs)]
    taken = [min(left, key=lambda view: math.dist(view.footprint(size).centre, Rect.of(size).centre))]
    while len(taken) < min(max(settings.max_views, 2), len(left)):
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
