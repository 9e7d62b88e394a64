"""Reads boxes leniently from a reply whose coordinates run from 0 to 1000 across the picture."""

from map_agent.imagery.geometry import Rect, Shape, is_proper
from oddgrid.reading import read_shapes

_OVERSHOOT = 50  # Of 1000. A box that reaches farther past the picture is in some other unit.


def read_units(reply: str, *, fractions: bool = True) -> tuple[Shape, ...] | None:
    """Returns the reply's boxes on a scale of 0 to 1000, or None if they cannot be read.

    With `fractions`, values that are all 1 or less are shares of the picture. Corners may come in any order.
    """
    if not (shapes := read_shapes(reply)):
        return shapes
    scale = 1000 if fractions and max(map(max, shapes)) <= 1 else 1
    if any(not -_OVERSHOOT <= scale * value <= 1000 + _OVERSHOOT for shape in shapes for value in shape):
        return None
    clamped = [tuple(min(max(scale * value, 0), 1000) for value in shape) for shape in shapes]
    return tuple(filter(is_proper, (one if is_proper(one) else tuple(Rect.around(one)) for one in clamped))) or None
