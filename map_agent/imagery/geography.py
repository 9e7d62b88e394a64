"""Between an image's pixels and places on the ground."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rasterio
import rasterio.errors
import rasterio.warp
import shapely
import shapely.affinity
import shapely.errors
import shapely.geometry
from rasterio.crs import CRS

from map_agent.imagery.geometry import Size
from map_agent.imagery.ground import Ground
from oddgrid.io import files
from oddgrid.io.bands import GDAL_ERRORS
from oddgrid.io.errors import UserError, first_line, require
from oddgrid.io.files import Json

LONGITUDE_LATITUDE = CRS.from_epsg(4326)

_TURNS = (-360, 0, 360)


@dataclass(frozen=True)
class MapFrame:
    """A coordinate reference system (CRS), and the map from pixels into it. Pixel (0, 0) is the top left corner."""

    crs: CRS
    transform: rasterio.Affine
    span: tuple[float, float] = (0, 0)  # The least and the largest x of the image, in the CRS.

    @classmethod
    def of(cls, dataset: rasterio.DatasetReader, path: Path) -> "MapFrame | None":
        """GDAL reads a world file beside the image, but not the .prj file that goes with it."""
        if dataset.transform.is_identity or dataset.transform.is_degenerate:
            return None
        corners = _apply(dataset.transform, shapely.get_coordinates(shapely.box(0, 0, dataset.width, dataset.height)))
        crs = dataset.crs or _read_prj(path)
        return cls(crs, dataset.transform, (corners[:, 0].min(), corners[:, 0].max())) if crs else None

    def to_pixels(self, geometry: Any, crs: CRS | None = None) -> Any:
        """A shapely geometry, or an array of them, from `crs` or else this frame's own.

        Raises `ValueError` for coordinates that mean nothing in that CRS.
        """

        def to_pixels(xy: np.ndarray) -> np.ndarray:
            own = _reproject(xy, crs or self.crs, self.crs)
            if self.crs.is_geographic and np.abs([*self.span, *own[:, 0]]).max() > 180:
                own = _around(own, sum(self.span) / 2)
            return _apply(~self.transform, own)

        return shapely.transform(geometry, to_pixels)

    def to_map(self, geometry: Any, crs: CRS | None = None) -> Any:
        """The reverse of `to_pixels`."""
        return shapely.transform(geometry, lambda xy: _reproject(_apply(self.transform, xy), self.crs, crs or self.crs))

    def ground(self, size: Size) -> Ground:
        """As it is at the image's centre. A projection's own units and north may be far from the ground's."""
        centre = np.divide(size, 2)
        steps = _apply(self.transform, centre + np.array([[0, 0], [1, 0], [0, 1]]))
        try:
            ((longitude, latitude),) = _reproject(steps[:1], self.crs, LONGITUDE_LATITUDE)
            local = CRS.from_dict(proj="aeqd", lat_0=latitude, lon_0=longitude, datum="WGS84")
            origin, *stepped = _reproject(steps, self.crs, local)
        except ValueError:  # It is not a map of the Earth.
            return Ground()
        east, north = np.transpose(stepped - origin).tolist()
        return Ground(tuple(east), tuple(north), "m")

    def outlines(self, polygon: shapely.Polygon, crs: CRS | None = None) -> list[shapely.Geometry]:
        """The polygon on the map. In degrees it is not cut at the antimeridian, and has a copy a turn to each side."""
        mapped = self.to_map(polygon, crs)
        if not (crs or self.crs).is_geographic:
            return [mapped]
        whole = shapely.transform(mapped, lambda xy: np.column_stack([np.unwrap(xy[:, 0], period=360), xy[:, 1]]))
        return [shapely.affinity.translate(whole, turn) for turn in _TURNS]

    def to_geojson(self, polygons: shapely.Geometry) -> Json:
        """As RFC 7946 has it: longitude and latitude, outer rings anticlockwise, and cut at the antimeridian."""
        mapped = self.to_map(polygons)
        if self.crs.is_geographic and max(abs(mapped.bounds[0]), abs(mapped.bounds[2])) > 180:
            copies = [shapely.affinity.translate(shapely.make_valid(mapped), turn) for turn in _TURNS]
            parts = shapely.get_parts(shapely.intersection(copies, shapely.box(-180, -90, 180, 90)))
            mapped = shapely.union_all(parts[shapely.area(parts) > 0])
        placed = rasterio.warp.transform_geom(self.crs, LONGITUDE_LATITUDE, mapped, precision=9)
        return dict(shapely.geometry.mapping(shapely.orient_polygons(shapely.geometry.shape(placed))))


def _around(xy: np.ndarray, longitude: float) -> np.ndarray:
    """The same places, with their longitudes within half a turn of that one."""
    return xy - np.outer(np.round((xy[:, 0] - longitude) / 360), (360, 0))


def _read_prj(image: Path) -> CRS | None:
    for path in filter(Path.is_file, (image.with_suffix(".prj"), image.with_suffix(".PRJ"))):
        try:
            with rasterio.Env():
                return CRS.from_wkt(files.read_text(path).strip())
        except rasterio.errors.CRSError as error:
            raise UserError(f"{path}: not a coordinate reference system in WKT ({first_line(error)}).") from error
    return None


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
