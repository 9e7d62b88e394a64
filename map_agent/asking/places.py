"""Takes the places that a user names, in pixels or on the map, to the pixels of one image."""

import contextlib
import re
from collections.abc import Mapping, Sequence

import numpy as np
import shapely
from rasterio.crs import CRS

from map_agent.agent import rewriting
from map_agent.agent.wording import COORDINATES, NUMBER, coordinates
from map_agent.imagery import Raster, Rect
from map_agent.imagery.geography import LONGITUDE_LATITUDE, MapFrame, read_crs, read_footprints
from map_agent.imagery.geometry import Shape, bracketed, corners
from oddgrid.io import files
from oddgrid.io.errors import UserError, require

PIXELS, OWN = "pixels", "image"  # What `--crs` takes besides a code.

_LEAST_INSIDE = 0.5  # A box with less than this fraction inside the image was not meant in pixels.
_LEAST_FRACTIONAL_SIDE = 8  # In pixels. A smaller box with decimals near the origin is taken to be in degrees.
_VALUE = rf"{NUMBER}°?"
# Lists as people also write them: in parentheses, without commas, or as four numbers with no brackets.
_ANY_LIST = re.compile(
    rf"[\[(]\s*{_VALUE}(?:(?:\s*[,;]\s*|\s+){_VALUE})+\s*,?\s*[\])]|(?<![\w.,\[]){_VALUE}(?:,\s*{_VALUE}){{3}}(?![\w,\]]|\.[0-9])"
)


def map_frame(raster: Raster, need: str) -> MapFrame:
    if raster.map_frame is None:
        raise UserError(
            f"{raster.path} has no coordinate reference system with a geotransform, which {need} needs. If it has "
            "ground control points or RPCs, warp it first, as with gdalwarp."
        )
    return raster.map_frame


def check_on_earth(raster: Raster) -> None:
    try:
        map_frame(raster, "--geojson").to_map(shapely.box(0, 0, *raster.size), LONGITUDE_LATITUDE)
    except ValueError as error:
        raise UserError(f"{raster.path}: its coordinates have no longitude and latitude, since {error}.") from error


def in_pixels(question: str, raster: Raster, crs: str | None) -> tuple[str, list[str]]:
    """The question with its coordinates as source pixels, and a sentence on each list that was converted."""
    notes = []

    def convert(match: re.Match[str]) -> str:
        values = tuple(coordinates(match[0]))
        if len(values) % 2:
            return match[0]
        pixels, source = _locate(values, raster, crs, match[0])
        if source is None:
            return match[0]
        pixels = tuple(Rect.around(pixels)) if len(values) == 4 else pixels
        notes.append(f"{match[0]} was taken to be in {source}, and is {bracketed(pixels)} in pixels.")
        return bracketed(pixels)

    for limit in filter(None, map(rewriting.read_limit, rewriting.THRESHOLD.finditer(question))):
        require(
            crs in (None, PIXELS) and limit.value <= raster.size[limit.axis],
            f"The line {'xy'[limit.axis]} = {limit.value:g} must be in pixels and lie within the image, which is "
            f"{_extent(raster)}. To give a place in map coordinates, use --area.",
        )
    return COORDINATES.sub(convert, _ANY_LIST.sub(_bracketed, question)), notes


def _bracketed(match: re.Match[str]) -> str:
    values = re.findall(NUMBER, match[0])
    is_as_it_should_be = COORDINATES.fullmatch(match[0]) or len(values) % 2
    return (
        match[0]
        if is_as_it_should_be or re.fullmatch(r"\(?\d{1,3}(?:,\d{3})\)?", match[0])
        else f"[{', '.join(values)}]"
    )


def read_area(text: str, raster: Raster, crs: str | None) -> dict[str, shapely.Geometry]:
    """`--area`, which is four numbers or a GeoJSON file, as polygons in the image's pixels, by name."""
    if COORDINATES.fullmatch(listed := f"[{text.strip(' []')}]"):
        values = tuple(coordinates(listed))
        require(len(values) == 4, f"--area takes two corners, as in x1,y1,x2,y2, or a GeoJSON file, not {text!r}.")
        pixels, _ = _locate(values, raster, crs, f"--area={text}", may_be_larger=True)
        return {"1": shapely.Polygon(np.reshape(corners(pixels), (-1, 2)))}
    footprints, stated = read_footprints(files.read_object(files.resolve(text)), text)
    require(footprints, f"{text} holds no polygon.")
    polygons = shapely.make_valid([footprint.polygons for footprint in footprints])
    names = [_name_of(footprint.properties) for footprint in footprints]
    if len(set(names) - {""}) < len(names):
        names = [f"{number} {name}".strip() for number, name in enumerate(names, 1)]
    if crs == PIXELS:
        return dict(zip(names, polygons, strict=True))
    frame = map_frame(raster, "an area on the map")
    try:
        placed = frame.to_pixels(polygons, stated if crs is None else _named(crs, frame))
        return dict(zip(names, shapely.make_valid(placed), strict=True))
    except ValueError as error:
        raise UserError(f"{text}: its coordinates do not fit {raster.path}, since {error}.") from error


def _name_of(properties: Mapping[str, object]) -> str:
    lowered = {key.lower(): value for key, value in properties.items()}
    return next((" ".join(str(lowered[key]).split()) for key in ("name", "id") if lowered.get(key) is not None), "")


def read_place(given: str | Sequence[float], raster: Raster, crs: str | None) -> tuple[str | Shape, list[str]]:
    """`--near`, which is a noun or a point, and a sentence on a point that was converted to pixels."""
    listed = f"[{given.strip(' []()')}]" if isinstance(given, str) else bracketed(given, 9)
    if not COORDINATES.fullmatch(listed):
        is_noun = re.search(r"[^\W\d_]", re.sub(r"(?i)(?<=[\d°'\"])\s*[nsew]\b", "", str(given)))
        require(is_noun, f"--near takes a noun, or a point as in 120,340 or -84.48,33.64, not {given!r}.")
        return str(given), []
    require(len(coordinates(listed)) == 2, f"--near takes a noun, or a point as in 120,340, not {given!r}.")
    pixels, source = _locate(tuple(coordinates(listed)), raster, crs, f"--near={given}")
    return pixels, [f"{listed} was taken to be in {source}, and is {bracketed(pixels)} in pixels."] if source else []


def _locate(
    values: Shape, raster: Raster, crs: str | None, said: str, *, may_be_larger: bool = False
) -> tuple[Shape, CRS | None]:
    """The values in pixels, and the CRS that they were in, if any. A box on the map comes back as its corners."""
    if crs is None:
        frame, could_be_pixels = raster.map_frame, _fits(values, raster, _LEAST_INSIDE)
        could_be_pixels &= not (_is_like_degrees(values) and (frame is not None or len(values) > 2))
    elif crs == PIXELS:
        frame, could_be_pixels = None, _fits(values, raster, 0)
    else:
        frame, could_be_pixels = map_frame(raster, f"--crs={crs}"), False
    if could_be_pixels and all(value.is_integer() for value in values):
        return values, None
    systems = [] if frame is None else [_named(crs, frame)] if crs else [frame.crs, LONGITUDE_LATITUDE]
    points = shapely.multipoints(np.reshape(corners(values) if len(values) == 4 else values, (-1, 2)))
    for system in systems:
        assert frame is not None
        with contextlib.suppress(ValueError):
            pixels = tuple(shapely.get_coordinates(frame.to_pixels(points, system)).ravel().tolist())
            if _fits(pixels, raster, 0 if may_be_larger or crs else _LEAST_INSIDE):
                return pixels, system
    if could_be_pixels:
        return values, None
    place = "is not georeferenced"
    if raster.map_frame:
        bounds = raster.map_frame.to_map(shapely.box(0, 0, *raster.size)).bounds
        place = f"spans {bracketed(bounds, 6)} in {raster.map_frame.crs}"
    raise UserError(
        f"{said} lies outside {raster.path}, mostly or wholly, or is too small to be a box in pixels. That image is "
        f"{_extent(raster)}, and {place}. Give x or longitude first. For another coordinate system, use --crs."
    )


def _fits(values: Shape, raster: Raster, least: float) -> bool:
    box, whole = Rect.around(values), Rect.of(raster.size)
    if len(values) == 2:
        return whole.contains(box.centre) and not all(0 < value < 1 for value in values)
    seen = box.clip(whole)
    return min(seen.width, seen.height) >= 1 and seen.area >= least * box.area


def _is_like_degrees(values: Shape) -> bool:
    box, has_decimals = Rect.around(values), not all(value.is_integer() for value in values)
    is_small = max(box.width, box.height) < _LEAST_FRACTIONAL_SIDE
    return has_decimals and is_small and box.right <= 180 and box.bottom <= 90


def _named(crs: str, frame: MapFrame) -> CRS:
    return frame.crs if crs == OWN else read_crs(crs, "--crs")


def _extent(raster: Raster) -> str:
    return "{:,} x {:,} pixels".format(*raster.size)
