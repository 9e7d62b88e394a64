"""Labels in GeoJSON: footprints in map coordinates, and xView's boxes in pixels."""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely

from map_agent.building.labels.pictures import Pictures, named_in
from map_agent.building.labels.records import IGNORED, Labelled, annotation, expecting, is_upright, numbers
from map_agent.building.scene import Annotation
from map_agent.imagery import Raster
from map_agent.imagery.geography import Footprint, read_footprints
from map_agent.imagery.geometry import Size, is_proper
from oddgrid.io.errors import UserError, require
from oddgrid.io.files import Json

_CLASS_FIELDS = ("class", "class_name", "classname", "label", "category")
_LATER_FIELDS = ("type", "name")  # In OpenStreetMap data these are not the class, so its tags are tried first.
_OSM_CLASSES = ("building", "bridge")  # A tag such as building=yes or building=house.
# Each family is a class too, which labels an object whose subtype is not clear.
_XVIEW_FAMILIES = {
    "fixed wing aircraft": range(11, 14),
    "passenger vehicle": range(17, 20),
    "truck": range(20, 33),
    "railway vehicle": range(33, 39),
    "maritime vessel": range(40, 53),
    "engineering vehicle": range(53, 67),
    "building": range(71, 78),
}


@dataclass(frozen=True)
class Naming:
    """Where footprints get their class from. If neither is set, common properties such as `class` are tried."""

    field: str | None = None
    name: str | None = None  # One class for all.


def read_footprints_on(pictures: Pictures, path: Path, stored: Json, naming: Naming) -> Iterator[Labelled]:
    """The labels of each image that a footprint falls on. A file that is named like an image is for that one alone."""
    footprints, crs = read_footprints(stored, path)
    if not footprints:
        return
    names, index = _class_names(footprints, naming, path), shapely.STRtree([one.polygons for one in footprints])
    is_placed = False
    for image in pictures.named(path) or pictures.paths:
        raster = Raster(image)
        if not (frame := raster.map_frame):
            continue
        is_placed, whole = True, shapely.box(0, 0, *raster.size)
        try:
            near = np.unique(index.query(frame.outlines(whole.segmentize(max(raster.size) / 16), crs))[1])
            placed = frame.to_pixels(index.geometries[near], crs)
        except ValueError:  # The image lies where the labels' projection does not reach.
            continue
        own = []
        for number, polygons in zip(near, placed, strict=True):
            if polygons.intersects(whole):
                with expecting(footprints[number].place, "a class"):
                    own.append(_footprint(names[number], polygons))
        if own:
            yield Labelled(path, image, functools.partial(_as_read, own), is_layer=True)
    require(
        is_placed, f"{path} is in map coordinates, but no image has a coordinate reference system and a geotransform."
    )


def _as_read(annotations: Sequence[Annotation], _: Size) -> Sequence[Annotation]:
    return annotations


def _footprint(name: object, polygons: shapely.Geometry) -> Annotation:
    parts = shapely.get_parts(polygons)
    ring = tuple(shapely.get_coordinates(parts[0].exterior)[:-1].round(3).ravel().tolist())
    if len(parts) > 1 or parts[0].interiors or is_upright(ring):
        return annotation(name, tuple(round(edge, 3) for edge in polygons.bounds))
    return annotation(name, ring if len(ring) != 8 or is_proper(ring) else polygons.bounds, outline=ring)


def _class_names(footprints: Sequence[Footprint], naming: Naming, path: Path) -> list[object]:
    require(not (naming.field and naming.name), "Give --class_field or --class_name, not both.")
    if naming.name:
        return [naming.name] * len(footprints)
    rows = [{key.strip().lower(): value for key, value in one.properties.items()} for one in footprints]
    for field in [naming.field.lower()] if naming.field else (*_CLASS_FIELDS, *_OSM_CLASSES, *_LATER_FIELDS):
        values = [row.get(field) for row in rows]
        if field in _OSM_CLASSES and not naming.field:
            if all(value not in (None, "", "no") for value in values):
                return [field] * len(rows)
            if any(field in row for row in rows):
                break
        elif any(value not in (None, "") for value in values):
            return values
    raise UserError(
        f"{path}: no property gives the class. Name one with --class_field, or give all footprints one class with "
        f"--class_name. The first has {', '.join(list(rows[0])[:20]) or 'none'}."
    )


def is_xview(stored: Json) -> bool:
    return "bounds_imcoords" in str(stored["features"][:1]) if isinstance(stored.get("features"), list) else False


def read_xview(path: Path, stored: Json, names: Mapping[int, str]) -> Iterator[Labelled]:
    annotations, features = collections.defaultdict(list), stored.get("features")
    require(isinstance(features, list), f"{path}: expected xView's list of features.")
    for number, feature in enumerate(features or (), 1):
        with expecting(f"{path}, feature {number}", "xView's image_id, type_id and bounds_imcoords"):
            properties = feature["properties"]
            box, kind = numbers(properties["bounds_imcoords"].split(","), 4), int(properties["type_id"])
            family = next((name for name, kinds in _XVIEW_FAMILIES.items() if kind in kinds), "")
            # The full set has ids that its class list lacks.
            annotations[properties["image_id"].strip()].append(
                annotation(names.get(kind, IGNORED[0]), box, family=family)
            )
    return (Labelled(path, named_in(path, name), functools.partial(_as_read, own)) for name, own in annotations.items())
