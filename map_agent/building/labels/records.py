"""What the readers of all formats share."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from map_agent.building.scene import Annotation
from map_agent.imagery.geometry import Rect, Shape, Size, corners
from oddgrid.io.errors import UserError, first_line

IGNORED = ("ignore", "ignored", "ignored region", "ignored regions")


@dataclass(frozen=True, eq=False)
class Labelled:
    """What one label file says of one image."""

    source: Path
    image: Path  # As the labels name it. Its folders help to tell images of one name apart, and need not exist.
    read: Callable[[Size], Sequence[Annotation]]  # Takes the image's size, and returns the annotations.
    size: Size | None = None  # If the labels state it.
    is_layer: bool = False  # Matched to the image by map coordinates, so other label files may cover it too.


@contextlib.contextmanager
def expecting(place: str, form: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError, IndexError, AttributeError, OverflowError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        raise UserError(f"{place}: expected {form} ({cause}).") from error


def numbers(values: Sequence[Any], *counts: int) -> Shape:
    found = tuple(map(float, values))
    if not all(map(math.isfinite, found)) or (counts and len(found) not in counts):
        raise ValueError(f"found {len(found)} values, or one that is not finite")
    return found


def class_words(name: object) -> str:
    """Brackets are dropped, since a question's brackets hold coordinates."""
    name = int(name) if isinstance(name, float) and name.is_integer() else name
    is_name = isinstance(name, str | int | float) and not isinstance(name, bool)
    words = " ".join(re.sub(r"[-_\[\]]", " ", str(name)).lower().split()) if is_name else ""
    if words in ("", "null", "none", "nan", "~"):
        raise ValueError("the class has no name")
    return f"class {words} object" if words.isdecimal() else words


def annotation(name: object, shape: Shape, *, doubtful: bool = False, **details: Any) -> Annotation:
    words, quad = class_words(name), shape if len(shape) == 8 else None
    return Annotation(words, Rect.around(shape), quad, doubtful=doubtful or words in IGNORED, **details)


def rotated(box: Shape, degrees: float) -> Shape:
    """The box's corners after a clockwise turn about its centre. With no turn, the box itself."""
    if not numbers([degrees])[0] % 360:
        return box
    points, centre = corners(box), complex(*Rect(*box).centre)
    rotation = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees)))
    turned = [centre + (complex(x, y) - centre) * rotation for x, y in zip(points[::2], points[1::2], strict=True)]
    return tuple(round(value, 6) for point in turned for value in (point.real, point.imag))


def is_upright(shape: Shape) -> bool:
    return len(set(shape[::2])) <= 2 and len(set(shape[1::2])) <= 2
