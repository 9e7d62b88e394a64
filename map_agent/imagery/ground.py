"""Lengths and compass directions in an image."""

import math
import re
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

_METRES = {"m": 1, "metre": 1, "meter": 1, "km": 1000, "kilometre": 1000, "kilometer": 1000, "cm": 0.01}
_METRES |= {"ft": 0.3048, "feet": 0.3048, "foot": 0.3048, "mi": 1609.344, "mile": 1609.344, "nmi": 1852}
_UPRIGHT_DEGREES = 10

COMPASS = ("north", "north-east", "east", "south-east", "south", "south-west", "west", "north-west")
SIDES = ("top", "top-right", "right", "bottom-right", "bottom", "bottom-left", "left", "top-left")


class Length(NamedTuple):
    value: float
    unit: str  # "m" or "px".

    @classmethod
    def read(cls, text: object) -> "Length":
        """From text such as "250m", "1.5 km" or "40 px". Raises `ValueError`."""
        match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)\s*([a-z]+?)s?", str(text).strip().lower())
        if not match or match[2] not in (*_METRES, "px", "pixel") or not float(match[1]):
            raise ValueError(f"{text!r} is not a length above 0 with its unit, such as 250m, 1.5km or 40px")
        return cls(float(match[1]) * _METRES.get(match[2], 1), "m" if match[2] in _METRES else "px")

    def __str__(self) -> str:
        return f"{self.value:.12g} {self.unit}"


class Ground(NamedTuple):
    """What a step of one pixel covers, towards true east and true north. Without a map, the top is taken for north."""

    east: tuple[float, float] = (1, 0)  # For a step right, and for a step down.
    north: tuple[float, float] = (0, -1)
    unit: str = "px"  # "m" where the image has a map.

    @property
    def matrix(self) -> Float[np.ndarray, "2 2"]:
        return np.array([self.east, self.north], float)

    @property
    def pixel_side(self) -> float:
        return math.sqrt(abs(np.linalg.det(self.matrix)))

    @property
    def is_north_up(self) -> bool:
        is_mirrored = np.linalg.det(self.matrix) > 0
        return not is_mirrored and abs((bearing(-self.matrix[:, 1]) + 180) % 360 - 180) < _UPRIGHT_DEGREES

    def measuring(self, unit: str) -> Float[np.ndarray, "2 2"]:
        """Takes a step in pixels to one in that unit. Raises `ValueError` for metres without a map."""
        if unit == "m" and self.unit != "m":
            raise ValueError("this image is not georeferenced, so lengths must be in px")
        return self.matrix if unit == "m" else np.eye(2)

    def toward(self, heading: str) -> Float[np.ndarray, "conditions 2"]:
        """A step in pixels goes that way if its product with each row is positive. A diagonal has two rows."""
        rightward, upward = self.matrix if heading in COMPASS else Ground().matrix
        eighths = (COMPASS if heading in COMPASS else SIDES).index(heading)
        signs = round(math.sin(eighths * math.tau / 8)), round(math.cos(eighths * math.tau / 8))
        return np.array([sign * axis for sign, axis in zip(signs, (rightward, upward), strict=True) if sign])


def bearing(step: Float[np.ndarray, " 2"]) -> float:
    """Of a step east and north, in degrees clockwise from north."""
    return math.degrees(math.atan2(*step)) % 360


def read_heading(text: object) -> str:
    """One of `COMPASS` or `SIDES`, from a spelling such as "Northeast" or "upper left". Raises `ValueError`."""
    words = re.sub("upper|above|up", "top", re.sub("lower|below|down", "bottom", str(text).lower()))
    known = {name.replace("-", ""): name for name in (*COMPASS, *SIDES)}
    if (bare := re.sub(r"ern\b|[\s_-]", "", words)) not in known:
        raise ValueError(f"{text!r} is neither a compass point, such as north-east, nor a side, such as top-left")
    return known[bare]
