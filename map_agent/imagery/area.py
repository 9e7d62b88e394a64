"""An area of interest, as an image of its own."""

import numpy as np
import rasterio.features
import shapely
from PIL import Image

from map_agent.imagery.geometry import Rect
from map_agent.imagery.raster import Raster
from oddgrid.io.errors import require
from oddgrid.io.images import Box, Size


class AreaRaster(Raster):
    """The box around some polygons, black outside them. Its own pixels start at `origin` in the whole image."""

    def __init__(self, whole: Raster, polygons: shapely.Geometry) -> None:
        """The polygons are in the whole image's pixels."""
        self.polygons = shapely.make_valid(polygons).intersection(shapely.box(0, 0, *whole.size)).buffer(0)
        require(self.polygons.area >= 1, f"The area covers no pixel of {whole.path}.")
        box = Rect(*(round(edge, 3) for edge in self.polygons.bounds)).outward()
        self.path, self.size, self.origin = whole.path, (int(box.width), int(box.height)), (int(box.left), int(box.top))
        self._whole = whole

    def read(self, box: Box, size: Size) -> Image.Image:
        left, top, right, bottom = (edge + self.origin[index % 2] for index, edge in enumerate(box))
        image = self._whole.read((left, top, right, bottom), size)
        placed = rasterio.Affine((right - left) / size[0], 0, left, 0, (bottom - top) / size[1], top)
        outside = rasterio.features.geometry_mask([self.polygons], size[::-1], placed, all_touched=True)
        image.paste(0, mask=Image.fromarray(np.asarray(outside)))
        return image
