"""Coordinate protocols: the numbers that a model reads and writes, and source pixels."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Decimal

from map_agent.agent.wording import COORDINATES
from map_agent.imagery.geometry import Rect, Shape, Size, is_proper

_BASES = {"base1000": (1000, 2), "base100": (100, 0), "base1": (1, 4)}  # The base, and the places in a question.
PROTOCOLS = (*_BASES, "absolute_source", "absolute_model_input")


@dataclass(frozen=True)
class Frame:
    """How a model's coordinates relate to one image. It is declared, never guessed."""

    size: Size
    protocol: str = "base1000"
    input_size: Size | None = None  # These two are for `absolute_model_input`.
    affine: tuple[float, float, float, float] | None = None  # Scales of x and y, then their offsets.

    @property
    def limits(self) -> Size | None:
        """The largest x and y that the model may write. None if the protocol cannot be applied."""
        if self.protocol in _BASES:
            return (_BASES[self.protocol][0],) * 2
        if self.protocol == "absolute_model_input":
            return self.input_size if self.affine else None
        return self.size if self.protocol == "absolute_source" else None

    def to_source(self, box: Shape) -> Shape:
        if self.protocol in _BASES:
            return tuple(value * self.size[i % 2] / _BASES[self.protocol][0] for i, value in enumerate(box))
        if self.protocol == "absolute_model_input" and self.affine:
            return tuple(value * self.affine[i % 2] + self.affine[2 + i % 2] for i, value in enumerate(box))
        return box


def _within(box: Shape, limits: Size) -> bool:
    return all(0 <= value <= limits[index % 2] for index, value in enumerate(box))


def register(boxes: Sequence[Shape], frame: Frame) -> tuple[str, tuple[Shape, ...] | None]:
    """Returns the protocol status, and the boxes in source pixels. One invalid box voids them all."""
    registered = []
    for box in boxes:
        if not all(map(math.isfinite, box)):
            return "nonfinite_failure", None
        if frame.limits is None:
            return "canvas_failure", None
        registered.append(frame.to_source(box))
        if not (_within(box, frame.limits) and _within(registered[-1], frame.size)):
            return "range_failure", None
        if not is_proper(registered[-1]):
            return "order_failure", None
    return "ok", tuple(registered)


def register_leniently(boxes: Sequence[Shape], frame: Frame) -> tuple[Shape, ...]:
    """Clamps to the image, takes the envelope of what is out of order, and drops only what has no area."""
    if frame.limits is None:
        return ()
    clamped = [tuple(min(max(x, 0), frame.size[i % 2]) for i, x in enumerate(frame.to_source(box))) for box in boxes]
    repaired = [box if is_proper(box) else tuple(Rect.around(box)) for box in clamped]
    return tuple(filter(is_proper, repaired))


def rewrite_question(question: str, frame: Frame, *, may_locate: bool = True) -> str:
    """Puts each bracketed list of source pixels into the model's coordinates, rounding as the official code."""
    limits, places = frame.limits or frame.size, _BASES.get(frame.protocol, (0, 2))[1]

    def convert(text: str, axis: int) -> str:
        clamped = min(max(Decimal(0), Decimal(text.strip())), Decimal(frame.size[axis]))
        rounded = (clamped * limits[axis] / frame.size[axis]).quantize(Decimal(10) ** -places, ROUND_HALF_UP)
        return f"{rounded.normalize():f}"

    def rewrite(match: re.Match[str]) -> str:
        values = match[0][1:-1].split(",")
        if not may_locate:
            raise ValueError(f"this task's questions may not hold coordinates, such as {match[0]}")
        if len(values) % 2:
            raise ValueError(f"the coordinates {match[0]} are odd in number")
        return f"[{', '.join(convert(value, index % 2) for index, value in enumerate(values))}]"

    return COORDINATES.sub(rewrite, question)
