"""`box`: Qwen3-VL's own zoom tool. Its name, arguments and crop sizes are those that the model was trained with."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

from map_agent.agent.replies import numbers
from map_agent.agent.zoom.actions import IllegalZoomError, ZoomSettings
from map_agent.imagery import Rect, View
from map_agent.imagery.geometry import Size
from map_agent.imagery.views import UNITS
from oddgrid.reading import after_thinking
from oddgrid.rollout import IMAGE, Message
from oddgrid.vlm.tool_calls import FUNCTION, read_tool_call, tool_call

LEAST_SIDE = 32  # In source pixels.
# A tight zoom leaves a margin of `_CONTEXT` times the target's side, and of at most `_MOST_CONTEXT` pixels.
_CONTEXT, _MOST_CONTEXT = 1.5, 192

_NAME = "image_zoom_in_tool"
_MULTIPLE, _LEAST_AREA, _MOST_AREA = 32, 262_144, 12_845_056
_FORM_IN_TAGS = "Error: a zoom is a function with the parameters bbox_2d and img_idx, in <tool_call> tags."
_ARGUMENTS = {
    "bbox_2d": {
        "type": "array",
        "items": {"type": "number"},
        "minItems": 4,
        "maxItems": 4,
        "description": "[x1, y1, x2, y2], the top left and the bottom right corner, on 0 to 1000 of the chosen image",
    },
    "label": {"type": "string", "description": "What you expect to find there"},
    "img_idx": {"type": "number", "description": "Which of the conversation's images to crop, counting from 0"},
}
_TOOL = {
    "type": "function",
    "function": {
        "name": _NAME,
        "description": "Returns a part of an image, enlarged and at the original's full resolution.",
        "parameters": {"type": "object", "properties": _ARGUMENTS, "required": list(_ARGUMENTS)},
    },
}


@dataclass(frozen=True)
class BoxAction:
    settings: ZoomSettings
    size: Size
    role = "tool"
    form = "Error: a zoom is JSON with a name, and bbox_2d and img_idx, in <tool_call> tags."

    def overview(self) -> View:
        return self._view("overview", Rect.of(self.size), least=0)

    def opening(self, question: str) -> tuple[Message, ...]:
        rules = (
            f"The original of the image has {self.size[0]} x {self.size[1]} pixels. Lists of coordinates in the "
            f"question are on 0 to 1000 of it. Zoom in, up to {self.settings.zooms} time(s), on what is too small to "
            "make out. Then write Answer: and the answer. If boxes of the answer are not on the newest image, write "
            'each as {"bbox_2d": [x1, y1, x2, y2], "img_idx": n}.'
        )
        return Message("system", rules, tools=(json.dumps(_TOOL),)), Message("user", (IMAGE, question))

    def read(self, reply: str, views: Sequence[View]) -> View | None:
        """Of several calls in one reply, the first is made."""
        try:
            if not (call := read_tool_call(after_thinking(reply))):
                return None
            name, box, index = call[0], numbers(call[1]["bbox_2d"], (4,)), call[1]["img_idx"]
        except (ValueError, KeyError):
            raise IllegalZoomError(_FORM_IN_TAGS if FUNCTION in reply else self.form) from None
        if name != _NAME:
            raise IllegalZoomError(f"Error: the only tool is {_NAME}.")
        if index not in range(len(views)):
            raise IllegalZoomError(f"Error: img_idx must be from 0 to {len(views) - 1}.")
        if not box or min((units := Rect(*box).clip(UNITS)).width, units.height) <= 0:
            raise IllegalZoomError("Error: bbox_2d must be [x1, y1, x2, y2] on 0 to 1000, with x1 < x2 and y1 < y2.")
        frame = Rect(*views[int(index)].to_source(units))
        scale = max(LEAST_SIDE / min(frame.width, frame.height), 1)
        frame = Rect.centred(frame.centre, frame.width * scale, frame.height * scale).slid_into(self.size)
        return self._view("zoom", frame, _LEAST_AREA)

    def towards(self, targets: Sequence[Rect], views: Sequence[View]) -> str | None:
        frame = tight_around(targets, self.size)
        if 2 * frame.area > views[-1].frame.area:
            return None
        box = [int(edge) for edge in Rect(*views[-1].to_units(frame)).outward().clip(UNITS)]
        return tool_call(_NAME, {"bbox_2d": box, "label": "target", "img_idx": len(views) - 1})

    def _view(self, kind: str, frame: Rect, least: int) -> View:
        most = self.settings.side**2 or _MOST_AREA
        scale = math.sqrt(min(max(frame.area, least), most) / frame.area)
        snap = math.floor if max(frame.area, least) >= most else math.ceil if frame.area < least else round
        width, height = (max(snap(side * scale / _MULTIPLE), 1) * _MULTIPLE for side in (frame.width, frame.height))
        return View(kind, frame, (width, height))


def tight_around(targets: Sequence[Rect], size: Size) -> Rect:
    """The targets, with enough around them to tell what they are."""
    margin = min(_CONTEXT * max(max(target.width, target.height) for target in targets), _MOST_CONTEXT)
    place = Rect.around([edge for target in targets for edge in target]).grown(margin)
    return Rect.centred(place.centre, max(place.width, LEAST_SIDE), max(place.height, LEAST_SIDE)).slid_into(size)
