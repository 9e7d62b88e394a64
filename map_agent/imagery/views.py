"""Views: the crops and overviews that a model is shown, described without their pixels.

A model's coordinates run from 0 to 1000 on each axis of a view's canvas, which is the picture that it receives.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from map_agent.imagery.geometry import Point, Rect, Shape, Size, remap

UNITS = Rect(0, 0, 1000, 1000)
WINDOW = 1024
MAX_CANVAS_PIXELS = 4096 * 4096  # The most that the benchmark's reference run shows. Larger views shrink.

_MARKED_SIDE = 2048
_LEAST_CLOSE_UP = 512
_LEAST_MAGNIFIED, _MAGNIFIED_CONTEXT = 128, 1.5


@dataclass(frozen=True)
class View:
    kind: str
    frame: Rect  # The source pixels that the whole canvas spans. What lies outside the image is black.
    canvas: Size
    marks: tuple[Rect, ...] = ()  # Outlined in red; in a marked overview, in white and numbered from 1.

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "View":
        """From a trace."""
        marks = tuple(Rect(*mark) for mark in stored["marks"])
        return cls(stored["kind"], Rect(*stored["frame"]), tuple(stored["canvas"]), marks)

    @property
    def is_crop(self) -> bool:
        return self.kind not in ("overview", "marked")

    @property
    def decimals(self) -> int:
        """How many decimal places a coordinate from 0 to 1000 needs to name one source pixel."""
        return max(math.ceil(math.log10(max(self.frame.width, self.frame.height, 1))) - 3, 0)

    def footprint(self, size: Size) -> Rect:
        """The part of the image that it shows."""
        return self.frame.clip(Rect.of(size))

    def to_source(self, units: Sequence[float]) -> Shape:
        return remap(units, UNITS, self.frame)

    def to_units(self, source: Sequence[float]) -> Shape:
        return remap(source, self.frame, UNITS)


def exact(region: Rect, kind: str = "exact") -> View:
    """The region itself, at native resolution."""
    frame = region.outward()
    return View(kind, frame, _scaled(frame, math.sqrt(MAX_CANVAS_PIXELS / frame.area)))


def is_overview(view: View) -> bool:
    return view.kind == "overview"


def overview(size: Size) -> View:
    return exact(Rect.of(size), "overview")


def marked_overview(size: Size, marks: Sequence[Rect]) -> View:
    return View("marked", Rect.of(size), _scaled(Rect.of(size), _MARKED_SIDE / max(size)), tuple(marks))


def square_inside(centre: Point, side: int, size: Size) -> Rect:
    """A square about the point, slid to lie in the image. In a smaller image it starts at the top left."""
    left, top = (
        max(min(round(middle - side / 2), length - side), 0) for middle, length in zip(centre, size, strict=True)
    )
    return Rect(left, top, left + side, top + side)


def window(centre: Point, size: Size, side: int = WINDOW) -> View:
    return View("window", square_inside(centre, side, size), (side, side))


def magnified(target: Rect) -> View:
    """The target and a little around it, centred and stretched over a window."""
    sides = (max(_LEAST_MAGNIFIED, _MAGNIFIED_CONTEXT * extent) for extent in (target.width, target.height))
    return View("magnified", Rect.centred(target.centre, *sides).outward(), (WINDOW, WINDOW))


def close_up(frame: Rect, marks: Sequence[Rect] = ()) -> View:
    """The frame in its own aspect, enlarged if it is small and shrunk if it is larger than a window."""
    frame = frame.outward()
    longest = max(frame.width, frame.height)
    scale = min(max(longest, _LEAST_CLOSE_UP), WINDOW) / longest
    return View(
        "close-up", frame, (max(round(frame.width * scale), 1), max(round(frame.height * scale), 1)), tuple(marks)
    )


def elsewhere(view: View, size: Size) -> View:
    """A view of the same extent at a place that overlaps it as little as may be. Equal views go to the same place."""
    random, seen = Random(repr(tuple(map(float, view.frame)))), view.footprint(size)
    centres = ((random.uniform(0, size[0]), random.uniform(0, size[1])) for _ in range(32))
    places = (Rect.centred(centre, seen.width, seen.height).slid_into(size) for centre in centres)
    moved = min(places, key=seen.iou)
    frame, *marks = (Rect(*remap(rect, seen, moved)) for rect in (view.frame, *view.marks))
    return View(view.kind, Rect(*map(round, frame)), view.canvas, tuple(marks))


def _scaled(frame: Rect, scale: float) -> Size:
    scale = min(scale, 1) * (1 + 1e-12)
    return max(int(frame.width * scale), 1), max(int(frame.height * scale), 1)
