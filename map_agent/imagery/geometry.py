"""Boxes and quads. The origin is at the top left, and coordinates are continuous."""

import math
from collections.abc import Sequence
from typing import NamedTuple

Size = tuple[int, int]  # Width and height.
Point = tuple[float, float]
Shape = tuple[float, ...]  # x1, y1, x2, y2; or the x and y of each of four corners.

_TOLERANCE = 1e-9


class Rect(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def of(cls, size: Size) -> "Rect":
        return cls(0, 0, *size)

    @classmethod
    def around(cls, values: Sequence[float]) -> "Rect":
        """The envelope of x, y, x, y, ..."""
        return cls(min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))

    @classmethod
    def centred(cls, centre: Point, width: float, height: float) -> "Rect":
        return cls(centre[0] - width / 2, centre[1] - height / 2, centre[0] + width / 2, centre[1] + height / 2)

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def area(self) -> float:
        return max(self.width, 0) * max(self.height, 0)

    @property
    def centre(self) -> Point:
        return (self.left + self.right) / 2, (self.top + self.bottom) / 2

    def clip(self, other: "Rect") -> "Rect":
        """The intersection, whose area is 0 if there is none."""
        return Rect(*map(max, self[:2], other[:2]), *map(min, self[2:], other[2:]))

    def iou(self, other: "Rect") -> float:
        shared = self.clip(other).area
        return shared and shared / (self.area + other.area - shared)

    def contains(self, point: Point) -> bool:
        return self.left <= point[0] <= self.right and self.top <= point[1] <= self.bottom

    def covers(self, other: "Rect") -> bool:
        return self.clip(other) == other

    def grown(self, margin: float) -> "Rect":
        return Rect(self.left - margin, self.top - margin, self.right + margin, self.bottom + margin)

    def slid_into(self, size: Size) -> "Rect":
        """In whole pixels, and moved to lie in an image of that size. It is cut only if it is larger than that."""
        width, height = (
            min(max(round(side), 1), most) for side, most in zip((self.width, self.height), size, strict=True)
        )
        left, top = min(max(round(self.left), 0), size[0] - width), min(max(round(self.top), 0), size[1] - height)
        return Rect(left, top, left + width, top + height)

    def outward(self) -> "Rect":
        """Rounded outward to whole pixels."""
        return Rect(math.floor(self.left), math.floor(self.top), math.ceil(self.right), math.ceil(self.bottom))


def corners(shape: Shape) -> Shape:
    """A quad as it is; a box's corners clockwise from the top left."""
    if len(shape) == 8:
        return shape
    left, top, right, bottom = shape
    return left, top, right, top, right, bottom, left, bottom


def is_proper(shape: Shape) -> bool:
    """A box with x2 > x1 and y2 > y1, or a strictly convex quad in either winding."""
    if len(shape) == 4:
        return shape[2] > shape[0] and shape[3] > shape[1]
    points = list(zip(shape[::2], shape[1::2], strict=True))
    triples = [(points[i - 2], points[i - 1], points[i]) for i in range(4)]
    turns = [(b[0] - a[0]) * (c[1] - b[1]) - (b[1] - a[1]) * (c[0] - b[0]) for a, b, c in triples]
    area = abs(sum(b[0] * c[1] - c[0] * b[1] for _, b, c in triples)) / 2
    return area > _TOLERANCE and (min(turns) > _TOLERANCE or max(turns) < -_TOLERANCE)


def remap(values: Sequence[float], source: Rect, target: Rect) -> Shape:
    """Takes x, y, x, y, ... through the map that lays `source` on `target`."""
    extents = (source.width, target.width), (source.height, target.height)
    return tuple(
        target[index % 2] + (value - source[index % 2]) * extents[index % 2][1] / extents[index % 2][0]
        for index, value in enumerate(values)
    )


def decimal(value: float, places: int) -> str:
    """Without an exponent or trailing zeros."""
    text = f"{round(value, places) + 0.0:.{places}f}"
    return text.rstrip("0").rstrip(".") if places else text


def bracketed(values: Sequence[float], places: int = 1) -> str:
    return f"[{', '.join(decimal(value, places) for value in values)}]"
