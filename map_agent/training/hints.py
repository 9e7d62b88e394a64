"""What a teacher is told or shown of a question's targets, for `objective.name=distill`."""

from collections.abc import Callable, Sequence

from PIL import Image

from map_agent.imagery import Rect, View, views
from map_agent.imagery.geometry import Size, bracketed
from oddgrid.envs import Hint

KINDS = ("auto", "crop", "place", "wrong_crop")

_CONTEXT, _LEAST_SIDE, _CANVAS = 1.5, 32, 512


def hint(kind: str, targets: Sequence[Rect], size: Size, draw: Callable[[View], Image.Image]) -> Hint:
    """One crop or one place holds all the targets. `wrong_crop` is a control: the same words, and other pixels."""
    if not targets:
        return Hint()
    box = Rect.around([edge for target in targets for edge in target])
    if kind == "place":
        return Hint(f"Look at {bracketed(views.overview(size).to_units(box), 0)}, on 0 to 1000 of the first image.")
    side = max(_CONTEXT * max(box.width, box.height), _LEAST_SIDE)
    view = View("hint", Rect.centred(box.centre, side, side).outward(), (_CANVAS, _CANVAS))
    crop = draw(views.elsewhere(view, size) if kind == "wrong_crop" else view)
    return Hint("This close-up shows what the question is about. Any coordinates refer to the first image.", (crop,))
