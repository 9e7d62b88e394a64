"""Between an image's pixels and places on the ground."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import rasterio
import rasterio.errors
import rasterio.warp
import shapely
import shapely.errors
import shapely.geometry
from rasterio.crs import CRS

from oddgrid.io import files
from oddgrid.io.bands import GDAL_ERRORS
from oddgrid.io.errors import UserError, first_line, require
from oddgrid.io.files import Json

LONGITUDE_LATITUDE = CRS.from_epsg(4326)


@dataclass(frozen=True)
class MapFrame:
    """A coordinate reference system (CRS), and the map from pixels into it. Pixel (0, 0) is the top left corner."""

    crs: CRS
    transform: rasterio.Affine

    @classmethod
    def of(cls, dataset: rasterio.DatasetReader) -> "MapFrame | None":
        known = dataset.crs and not dataset.transform.is_identity and not dataset.transform.is_degenerate
        return cls(dataset.crs, dataset.transform) if known else None

    def to_pixels(self, geometry: Any, crs: CRS | None = None) -> Any:
        """A shapely geometry, or an array of them, from `crs` or else this frame's own.

        Raises `ValueError` for coordinates that mean nothing in that CRS.
        """
        return shapely.transform(
            geometry, lambda xy: _apply(~self.transform, _reproject(xy, crs or self.crs, self.crs))
        )

    def to_map(self, geometry: Any, crs: CRS | None = None) -> Any:
        """The reverse of `to_pixels`."""
        return shapely.transform(geometry, lambda xy: _reproject(_apply(self.transform, xy), self.crs, crs or self.crs))

    def to_geojson(self, polygons: shapely.Geometry) -> Json:
        """As RFC 7946 has it: longitude and latitude, outer rings anticlockwise, and cut at the antimeridian."""
        mapped = shapely.geometry.mapping(self.to_map(polygons))
        placed = shapely.geometry.shape(rasterio.warp.transform_geom(self.crs, LONGITUDE_LATITUDE, mapped, precision=9))
        return dict(shapely.geometry.mapping(shapely.orient_polygons(placed)))


def _apply(transform: rasterio.Affine, xy: np.ndarray) -> np.ndarray:
    return xy @ np.array([[transform.a, transform.d], [transform.b, transform.e]]) + (transform.c, transform.f)


def _reproject(xy: np.ndarray, source: CRS, target: CRS) -> np.ndarray:
    if source == target or not len(xy):
        return xy
    try:
        moved = np.transpose(rasterio.warp.transform(source, target, xy[:, 0], xy[:, 1]))
    except GDAL_ERRORS as error:
        raise ValueError(f"they cannot be taken from {source} to {target}: {first_line(error)}") from error
    if not np.isfinite(moved).all():
        raise ValueError(f"they cannot be taken from {source} to {target}")
    return moved


def read_crs(text: str, place: object) -> CRS:
    """An authority's code, as in EPSG:32616 or urn:ogc:def:crs:EPSG::32616. GDAL would fetch a URL."""
    authority, *others = text.strip().removeprefix("urn:ogc:def:crs:").split(":")
    authority, code = (authority, others[-1]) if others else ("EPSG", authority)
    try:
        with rasterio.Env():  # Or PROJ prints its own complaint.
            return LONGITUDE_LATITUDE if code.upper() == "CRS84" else CRS.from_authority(authority.upper(), code)
    except (rasterio.errors.CRSError, ValueError) as error:
        raise UserError(f"{place}: {text!r} is not a known coordinate reference system, such as EPSG:32616.") from error


class Footprint(NamedTuple):
    place: str  # For messages.
    polygons: shapely.Geometry
    properties: Json


def read_footprints(stored: Json, path: object) -> tuple[list[Footprint], CRS | None]:
    """A GeoJSON object's polygons, and their CRS. That is None if it is unstated and cannot be degrees."""
    footprints = list(_footprints(stored, path))
    if stated := stored.get("crs"):
        name = files.flatten(stated).get("properties.name") if isinstance(stated, dict) else stated
        return footprints, read_crs(str(name), path)
    corners = np.abs(shapely.get_coordinates([footprint.polygons for footprint in footprints]))
    return footprints, LONGITUDE_LATITUDE if (corners <= (360, 90)).all() else None


def _footprints(stored: Json, path: object) -> Iterator[Footprint]:
    features = stored.get("features", [stored])
    require(isinstance(features, list), f"{path}: expected GeoJSON's list of features.")
    for number, feature in enumerate(features, 1):
        place = f"{path}, feature {number}"
        require(not isinstance(feature, dict) or feature.get("geometry", True), f"{place} has no geometry.")
        try:
            polygons = shapely.geometry.shape(feature)
            properties = dict(feature.get("properties") or {})
        except (shapely.errors.ShapelyError, AttributeError, KeyError, IndexError, TypeError, ValueError) as error:
            raise UserError(f"{place}: expected a GeoJSON polygon ({first_line(error)}).") from error
        require(
            isinstance(polygons, shapely.Polygon | shapely.MultiPolygon) and 0 < polygons.length < np.inf,
            f"{place}: expected a polygon, found {polygons.wkt[:60]}.",
        )
        yield Footprint(place, polygons, properties)
