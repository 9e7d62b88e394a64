"""Several georeferenced files as one image, through a GDAL VRT that names only local image files."""

import xml.etree.ElementTree as ET
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rasterio.dtypes
import shapely

from map_agent.imagery.geography import MapFrame
from oddgrid.io import files
from oddgrid.io.errors import UserError, require
from oddgrid.io.image_file import SUFFIXES, ImageFile

# Two images whose IoU reaches the first may be of two dates, and those that reach the second surely are.
_DOUBTFUL, _SAME_PLACE = 0.5, 0.98
# What gdalbuildvrt writes. Other parts of the format can run code, or reach other machines.
_TAGS = {"VRTDataset", "SRS", "GeoTransform", "VRTRasterBand", "MaskBand", "SimpleSource", "ComplexSource", "SrcRect"}
_TAGS |= {"SourceFilename", "SourceBand", "SourceProperties", "DstRect", "NODATA", "NoDataValue", "UseMaskBand", "MDI"}
_TAGS |= {"ColorInterp", "ColorTable", "Entry", "Metadata", "OverviewList", "Description", "HideNoDataValue", "Scale"}
_TAGS |= {"Offset", "ScaleOffset", "ScaleRatio", "UnitType"}
_ATTRIBUTES = {"rasterXSize", "rasterYSize", "dataAxisToSRSAxisMapping", "dataType", "band", "blockXSize", "blockYSize"}
_ATTRIBUTES |= {"relativeToVRT", "shared", "resampling", "xOff", "yOff", "xSize", "ySize", "key", "domain", "c1", "c2"}
_ATTRIBUTES |= {"RasterXSize", "RasterYSize", "DataType", "BlockXSize", "BlockYSize", "c3", "c4"}


class _Tile(NamedTuple):
    path: Path
    file: ImageFile
    frame: MapFrame


def images_in(folder: Path) -> list[Path]:
    return [folder / name for name in files.visible_names(files.resolve(folder)) if name.lower().endswith(SUFFIXES)]


def read_vrt(path: Path) -> bytes:
    """The file, once it is known to name only local images."""
    try:
        root = ET.fromstring(files.read_bytes(path))
    except ET.ParseError as error:
        raise UserError(f"{path}: not a VRT ({error}).") from error
    for element in root.iter():
        others = ", ".join(sorted(({element.tag} - _TAGS) | (element.attrib.keys() - _ATTRIBUTES)))
        require(not others, f"{path}: a VRT with {others} is not read. Turn it into a GeoTIFF with gdal_translate.")
        if element.tag == "SourceFilename":
            name = (element.text or "").strip()
            source = (path.parent / name if element.get("relativeToVRT") == "1" else Path(name)).resolve()
            is_local = not name.startswith("/vsi") and source.is_file()
            require(is_local and ImageFile(source).may_have_map, f"{path}: {name} is not a local image file.")
            element.text, element.attrib = str(source), {}
    return ET.tostring(root)


def are_tiles(folder: Path) -> bool:
    """Whether the folder's images lie on one grid and meet, so that one object may be in two of them."""
    try:
        _, boxes = _on_one_grid(folder)
    except UserError:
        return False
    first, second = shapely.STRtree(boxes).query(boxes)
    first, second = boxes[first[first < second]], boxes[second[first < second]]
    shared = shapely.area(shapely.intersection(first, second)) / shapely.area(shapely.union(first, second))
    require(
        not _DOUBTFUL <= shared.max(initial=0) < _SAME_PLACE,
        f"Some images of {folder} cover mostly the same ground. Give --mosaic=true if they are tiles of one scene, "
        "or --mosaic=false if they are of different dates.",
    )
    return bool(len(shared)) and shared.max() < _DOUBTFUL


def vrt_of(folder: Path) -> bytes:
    tiles, boxes = _on_one_grid(folder)
    first = tiles[0].file.reader.dataset
    left, top, right, bottom = map(round, shapely.total_bounds(boxes))
    root = ET.Element("VRTDataset", rasterXSize=str(right - left), rasterYSize=str(bottom - top))
    ET.SubElement(root, "SRS").text = tiles[0].frame.crs.to_wkt()
    placed = first.transform @ first.transform.translation(left, top)
    ET.SubElement(root, "GeoTransform").text = ", ".join(map(repr, placed.to_gdal()))
    kind = rasterio.dtypes.typename_fwd[rasterio.dtypes.dtype_rev[first.dtypes[0]]]
    for number, colour in enumerate(first.colorinterp, 1):
        band = ET.SubElement(root, "VRTRasterBand", dataType=kind, band=str(number))
        ET.SubElement(band, "ColorInterp").text = colour.name.title()
        if first.nodata is not None:
            ET.SubElement(band, "NoDataValue").text = repr(first.nodata)
        for tile, (x, y, *_) in zip(tiles, shapely.bounds(boxes), strict=True):
            source, (width, height) = ET.SubElement(band, "ComplexSource"), map(str, tile.file.stored_size)
            ET.SubElement(source, "SourceFilename").text = str(tile.path.resolve())
            ET.SubElement(source, "SourceBand").text = str(number)
            ET.SubElement(source, "SrcRect", xOff="0", yOff="0", xSize=width, ySize=height)
            corner = {"xOff": str(round(x) - left), "yOff": str(round(y) - top)}
            ET.SubElement(source, "DstRect", corner, xSize=width, ySize=height)
            ET.SubElement(source, "UseMaskBand").text = "true"  # A tile's empty collar must not hide its neighbour.
    return ET.tostring(root)


def _on_one_grid(folder: Path) -> tuple[Sequence[_Tile], np.ndarray]:
    """The folder's images, and each one's box in the pixels of the first."""
    tiles, boxes = list[_Tile](), []
    for path in images_in(folder):
        file = ImageFile(path, upright=False)
        if not (frame := MapFrame.of(file.reader.dataset, path) if file.may_have_map else None):
            raise UserError(f"{path} is not georeferenced, so it has no place in a mosaic.")
        tiles.append(_Tile(path, file, frame))
        own, first = file.reader.dataset, tiles[0].file.reader.dataset
        shift = ~first.transform @ own.transform
        drift = np.abs(np.subtract([shift.a, shift.b, shift.d, shift.e], [1, 0, 0, 1])).max() * max(file.stored_size)
        require(
            frame.crs == tiles[0].frame.crs and own.dtypes == first.dtypes and drift < 1,
            f"{path} has another projection, resolution or bands than {tiles[0].path}. Warp them to one grid first.",
        )
        boxes.append(shapely.box(shift.c, shift.f, shift.c + own.width, shift.f + own.height))
        if len(tiles) > 1:
            own.close()  # A folder may hold more tiles than a process may have open files.
    require(tiles, f"{folder} holds no image. Found {files.describe_contents(folder)}.")
    return tiles, np.array(boxes)
