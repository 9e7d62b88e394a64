"""Colours, chosen and measured as the 8-bit sRGB values that reach the image."""

import warnings

import numpy as np
from skimage.color import deltaE_ciede2000, lab2rgb, rgb2lab

Color = tuple[int, int, int]

_CANDIDATES = 256
_LEAST_CONTRAST = 15  # In CIELAB, with the background. A fainter icon would hide its size, turn and place.

# Colours outside the gamut are expected: they are clipped, and measured afterwards.
warnings.filterwarnings("ignore", message="Conversion from CIE-LAB", module=__name__)


def _rendered(lab: np.ndarray) -> np.ndarray:
    return np.round(255 * lab2rgb(lab)).astype(np.uint8)


def _color(channels: np.ndarray) -> Color:
    red, green, blue = channels.tolist()
    return red, green, blue


def background_color(random: np.random.Generator) -> Color:
    if random.random() < 0.5:
        return 255, 255, 255
    tinted = random.uniform(0.8, 1) + random.uniform(-0.05, 0.05, 3)
    return _color(np.round(255 * tinted.clip(0, 1)).astype(int))


def icon_color(random: np.random.Generator) -> Color:
    return _color(_rendered(random.uniform((20, -40, -40), (70, 40, 40))))


def color_at(
    distance: float, base: Color, background: Color, random: np.random.Generator
) -> tuple[Color, float] | None:
    """A colour within 0.5 of that CIEDE2000 distance from the base, and its exact distance; None if unlucky."""
    centre, behind = rgb2lab(np.array([base, background], np.uint8))
    candidates = _rendered(centre + random.uniform(-1.5 * distance, 1.5 * distance, (_CANDIDATES, 3)))
    lab = rgb2lab(candidates)
    distances = deltaE_ciede2000(np.broadcast_to(centre, lab.shape), lab)
    stands_out = np.linalg.norm(lab - behind, axis=1) >= _LEAST_CONTRAST
    hits = np.flatnonzero((np.abs(distances - distance) < 0.495) & stands_out)
    return (_color(candidates[hits[0]]), round(float(distances[hits[0]]), 2)) if len(hits) else None
