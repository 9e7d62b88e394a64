"""Decides whether to grant the model's request to look again. A doubtful request is refused."""

from map_agent.agent import placement
from map_agent.agent.replies import in_range, numbers, read_json
from map_agent.agent.state import State
from map_agent.imagery import views
from map_agent.imagery.geometry import Rect
from map_agent.imagery.views import View

_PROBE_SIDES = {"detail": 512, "coverage": 1024}
_MAX_PROBE_OVERLAP = 0.8
_MAX_TILES = 4


def supplement(reply: str, state: State) -> list[View]:
    """The tiles over the gap that the reply names; none if the request is refused."""
    request, size, seen = read_json(reply), state.contract.size, state.footprints
    if not isinstance(request, dict) or str(request.get("decision")).lower() != "look":
        return []
    kind, ids = str(request.get("gap")).lower(), request.get("views")
    box, point = numbers(request.get("box"), (4,)), numbers(request.get("point"), (2,))
    cited = [rect for number, rect in enumerate(seen, 1) if isinstance(ids, list) and number in ids]
    if not (kind in _PROBE_SIDES and cited and box and point and in_range(box + point)):
        return []
    units = Rect.around(box)
    if min(units.width, units.height) < 1 or not units.contains((point[0], point[1])):
        return []

    whole = views.overview(size)
    gap, (x, y) = Rect(*whole.to_source(units)), whole.to_source(point)
    if kind == "detail":
        consistent = any(rect.contains((x, y)) for rect in cited)
    else:
        overlap = sum(gap.clip(rect).area for rect in seen)
        consistent = not any(rect.contains((x, y)) for rect in seen) and overlap < gap.area / 2
    probe = views.square_inside((x, y), _PROBE_SIDES[kind], size).clip(whole.frame)
    new = all(probe.iou(rect) < _MAX_PROBE_OVERLAP for rect in seen)
    tiles = placement.tiles(gap, size)
    return tiles if consistent and new and len(tiles) <= _MAX_TILES else []
