"""Draws an SVG icon as a mask, which the generator then fills with a colour."""

import codecs
import functools
import io
import re
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import resvg_py
from PIL import Image, ImageFilter

from oddgrid.io.errors import UserError, first_line, require
from oddgrid.io.files import read_bytes

_MASK_SIDE = 192  # Twice the largest icon of the paper's distribution.
_NAMESPACE = "http://www.w3.org/2000/svg"
_SMOOTHING = 96  # Of 255. Two drawings of one shape differ by less, if either may be shifted by a pixel.
_PAPER = 64  # A colour counts as ink in full once a channel is this far below white.
_VARIABLE = re.compile(r"var\(\s*(--[\w-]+)\s*(?:,((?:[^()]|\([^()]*\))*))?\)")
_MODERN_RGB = re.compile(r"rgba?\(\s*([\d.%]+)\s+([\d.%]+)\s+([\d.%]+)\s*/\s*([\d.]+)\s*\)")
_DEFINITION = re.compile(r"(--[\w-]+)\s*:\s*([^;}\"<]+)")


class Drawn(NamedTuple):
    mask: Image.Image
    is_corrected: bool = False  # cairosvg would have drawn it wrongly, or not at all.


@functools.cache
def rasteriser() -> str:
    """What the default icons are drawn with. It is part of a dataset's identity, since the two smooth edges apart."""
    try:
        import cairosvg  # noqa: F401
    except (ImportError, OSError):  # OSError: the system has no libcairo.
        return "resvg-py"
    return "cairosvg"


def rasterise(path: Path) -> Image.Image:
    """The coverage of an icon that is known to be plain paths, centred in a square."""
    svg = read_bytes(path).removeprefix(codecs.BOM_UTF8).lstrip()
    require(svg, f"{path}: the file is empty.")  # cairosvg would take no bytes as a cue to open the current folder.
    try:
        if rasteriser() == "cairosvg":
            import cairosvg

            png = cairosvg.svg2png(bytestring=svg, output_width=_MASK_SIDE, output_height=_MASK_SIDE)
        else:
            png = _resvg(svg.decode())
    except Exception as error:  # cairosvg raises whatever its parsing runs into.
        raise UserError(f"{path}: not a valid SVG ({first_line(error)}).") from error
    return _mask(_pixels(png)[..., 3], path)


def rasterise_as_browser(path: Path) -> Drawn:
    """The ink of any SVG, as on a white page: white paint is no part of the mask, unless all of the icon is white.

    Where `rasterise` draws the same shape, its pixels are kept, so that datasets made from such icons do not change.
    """
    svg = read_bytes(path).removeprefix(codecs.BOM_UTF8).lstrip()
    require(svg, f"{path}: the file is empty.")
    try:
        root = ElementTree.fromstring(svg)  # This settles the encoding and expands entities.
        if not root.tag.startswith("{"):
            root.set("xmlns", _NAMESPACE)
        pixels = _pixels(_resvg(_without_variables(ElementTree.tostring(root, "unicode"))))
    except (ElementTree.ParseError, LookupError, RecursionError, ValueError) as error:
        raise UserError(f"{path}: not a valid SVG ({first_line(error)}).") from error
    ink = (pixels[..., 3] * np.minimum((255 - pixels[..., :3].min(axis=2)) / _PAPER, 1)).round().astype(np.uint8)
    mask = _mask(ink if ink.max() > pixels[..., 3].max() / 2 else pixels[..., 3], path)
    try:
        plain = rasterise(path)
    except UserError:
        return Drawn(mask, is_corrected=True)
    is_alike = _covers(plain, mask) and _covers(mask, plain)
    return Drawn(plain) if is_alike else Drawn(mask, is_corrected=True)


def _covers(first: Image.Image, second: Image.Image) -> bool:
    """Whether the first has the second's ink, and its gaps, within a pixel of each."""
    least, most = (np.asarray(first.filter(kind(3)), int) for kind in (ImageFilter.MinFilter, ImageFilter.MaxFilter))
    return bool(np.maximum(least - second, np.asarray(second) - most).max() < _SMOOTHING)


def _without_variables(svg: str) -> str:
    """resvg knows no CSS variables, so each becomes its definition or else its fallback. Nor does it know `rgb(/)`."""
    defined = dict(_DEFINITION.findall(svg))
    for _ in range(4):  # They may refer to each other.
        svg = _VARIABLE.sub(lambda match: (defined.get(match[1]) or match[2] or "inherit").strip()[:200], svg)
    return _MODERN_RGB.sub(r"rgba(\1, \2, \3, \4)", svg)


def _resvg(svg: str) -> bytes:
    has_text = re.search(r"<(?:\w+:)?text\b", svg)  # Fonts are slow to load.
    return bytes(
        resvg_py.svg_to_bytes(
            svg_string=svg, width=_MASK_SIDE, height=_MASK_SIDE, dpi=96, skip_system_fonts=not has_text
        )
    )


def _pixels(png: bytes) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(png)).convert("RGBA"))


def _mask(coverage: np.ndarray, path: Path) -> Image.Image:
    least, most, (height, width) = coverage.min(), int(coverage.max()), coverage.shape
    require(most > 0, f"{path}: the SVG draws nothing.")
    require(least < most, f"{path}: the SVG fills its whole canvas. An icon needs a clear or white background.")
    mask = Image.new("L", (_MASK_SIDE, _MASK_SIDE))
    # Stretched to full opacity, so that the colour on the page is the colour that is recorded.
    stretched = Image.fromarray(coverage).point(lambda value: value * 255 / most)
    mask.paste(stretched, ((_MASK_SIDE - width) // 2, (_MASK_SIDE - height) // 2))
    return mask
