"""Draws views of one large image."""

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import rasterio.features
import shapely
import shapely.geometry
from PIL import Image, ImageDraw, ImageFont
from rasterio.enums import MaskFlags

from map_agent.imagery import mosaic, views
from map_agent.imagery.geography import MapFrame
from map_agent.imagery.geometry import Rect, remap
from map_agent.imagery.ground import Ground
from map_agent.imagery.views import View
from oddgrid.io import store
from oddgrid.io.image_file import ImageFile
from oddgrid.io.images import Box, Size
from oddgrid.io.paths import PathLike, is_remote

if TYPE_CHECKING:
    import pyvips

_CELL, _BLOCK = 64, 2048  # What is blank is found in cells of this side, and read in blocks of that one.


class Raster:
    """A large image. Opening it reads the header, and its pixels are decoded at most once for all its views."""

    def __init__(self, path: PathLike | bytes, bands: Sequence[int] = (), *, upright: bool = True) -> None:
        """A VRT, or a folder of georeferenced tiles, is one mosaic.

        Without `upright`, EXIF rotation is ignored, and coordinates refer to the pixels as they are stored.
        """
        if isinstance(path, bytes):  # The file's content.
            self.path = Path("the image")
        else:
            self.path = path = store.local_file(path) if is_remote(path) else Path(path).expanduser()
        if isinstance(path, Path) and (path.is_dir() or path.suffix.lower() == ".vrt"):
            vrt = mosaic.vrt_of(path) if path.is_dir() else mosaic.read_vrt(path)
            self._file = ImageFile(vrt, bands, name=self.path, is_vrt=True)
        else:
            self._file = ImageFile(path, bands, name=self.path, upright=upright)
        self.size, self.is_turned = self._file.size, self._file.is_turned
        self._flat: dict[tuple[int, int], dict[int, shapely.Geometry]] = {}

    @functools.cached_property
    def map_frame(self) -> MapFrame | None:
        """Where its pixels lie on the ground. None if the file does not say."""
        is_placed = self._file.may_have_map and not self.is_turned
        return MapFrame.of(self._file.reader.dataset, self.path) if is_placed else None

    @functools.cached_property
    def ground(self) -> Ground:
        return self.map_frame.ground(self.size) if self.map_frame else Ground()

    def blank(self, around: Rect) -> tuple[shapely.Geometry, shapely.Geometry]:
        """What is black near that box or has the commonest single colour, and the part of it that has no imagery.

        It reads every pixel there. In an image with a mask or nodata, all that is black is taken to have none.
        """
        columns, rows = (
            range(max(int(around[axis]) // _BLOCK - 1, 0) * _BLOCK, min(int(around[axis + 2]) + _BLOCK, length), _BLOCK)
            for axis, length in enumerate(self.size)
        )
        by_colour = collections.defaultdict(list)
        for top, left in itertools.product(rows, columns):
            if (left, top) not in self._flat:
                self._flat[left, top] = self._flat_cells(left, top)
            for colour, cells in self._flat[left, top].items():
                by_colour[colour].append(cells)
        commonest = max(by_colour, key=lambda colour: (colour != 0, shapely.area(by_colour[colour]).sum()), default=0)
        # An edge between the two colours may be an object's, so the two stay apart.
        black, other = (shapely.union_all(by_colour[colour]) for colour in (0, commonest or -1))
        blank = shapely.union_all([black, other - black.buffer(1, join_style="mitre")]).simplify(0)
        return blank, black.simplify(0) if self._may_lack_pixels else shapely.Polygon()

    @property
    def _may_lack_pixels(self) -> bool:
        if not self._file.may_have_map:
            return False
        dataset = self._file.reader.dataset
        return dataset.driver == "VRT" or any(MaskFlags.all_valid not in own for own in dataset.mask_flag_enums)

    def _flat_cells(self, left: int, top: int) -> dict[int, shapely.Geometry]:
        """By colour, the cells of a block that have no other."""
        block = Rect(left, top, left + _BLOCK, top + _BLOCK).clip(Rect.of(self.size))
        picture = self.read((left, top, int(block.right), int(block.bottom)), (int(block.width), int(block.height)))
        colours = np.asarray(picture.convert("RGBX")).view("<u4")[..., 0] & 0xFFFFFF
        colours = np.pad(colours, [(0, -length % _CELL) for length in colours.shape], "edge")
        cells = colours.reshape(len(colours) // _CELL, _CELL, -1, _CELL)
        least, most = cells.min(axis=1).min(axis=2), cells.max(axis=1).max(axis=2)
        placed, found = rasterio.Affine(_CELL, 0, left, 0, _CELL, top), collections.defaultdict(list)
        for shape, colour in rasterio.features.shapes(least.astype(np.int32), least == most, transform=placed):
            found[int(colour)].append(shapely.geometry.shape(shape))
        return {colour: shapely.union_all(shapely.make_valid(own)) for colour, own in found.items()}

    @functools.cached_property
    def rgb(self) -> "pyvips.Image":
        """The whole image for libvips, which can draw on it and save it without holding it in memory."""
        import pyvips

        pyvips.cache_set_max(0)  # Or it would keep the pixels after this object is gone.
        pixels = np.ascontiguousarray(self._file.pixels())
        return pyvips.Image.new_from_memory(pixels.data, *self.size, 3, "uchar").copy(interpretation="srgb")

    def decode(self) -> None:
        """Reads all the pixels now, so that `rgb` has no more to do."""
        self._file.pixels()

    def read(self, box: Box, size: Size) -> Image.Image:
        """The pixels of a box that lies within the image, shrunk to that size."""
        return self._file.read(box, size)

    def draw(self, view: View) -> Image.Image:
        # Every view of the whole image comes from one pass over it.
        picture = self._overview if view.frame == Rect.of(self.size) else self._read(view)
        if picture.size == view.canvas and not view.marks:
            return picture
        canvas, numbered = picture.resize(view.canvas, Image.Resampling.BILINEAR), view.kind == "marked"
        marks = [remap(mark, view.frame, Rect.of(view.canvas)) for mark in view.marks]
        outline(canvas, marks, "white" if numbered else "red", numbered=numbered)
        return canvas

    @functools.cached_property
    def _overview(self) -> Image.Image:
        return self._read(views.overview(self.size))

    def _read(self, view: View) -> Image.Image:
        frame, real = view.frame, view.footprint(self.size)
        # The part that is image is shrunk while it is read. Padding and enlarging come afterwards.
        canvas = Rect.of((min(view.canvas[0], int(frame.width)), min(view.canvas[1], int(frame.height))))
        image = Image.new("RGB", (int(canvas.width), int(canvas.height)))
        left, top, right, bottom = map(round, remap(real, frame, canvas))
        if right > left and bottom > top:
            box = int(real.left), int(real.top), int(real.right), int(real.bottom)
            image.paste(self.read(box, (right - left, bottom - top)), (left, top))
        # Qwen3-VL's zoom tool enlarges bicubically, and MAP-Agent bilinearly.
        kernel = Image.Resampling.BICUBIC if view.kind == "zoom" else Image.Resampling.BILINEAR
        return image if image.size == view.canvas else image.resize(view.canvas, kernel)


class Rasters:
    """A benchmark's images that are open now. Questions come grouped by image, so each is opened once.

    A benchmark's coordinates refer to the stored pixels, as in the official code.
    """

    def __init__(self) -> None:
        self._open: dict[Path, Raster] = {}

    def open(self, path: Path, bands: Sequence[int] = ()) -> Raster:
        if path not in self._open:
            self._open[path] = Raster(path, bands, upright=False)
        return self._open[path]

    def keep(self, paths: Iterable[Path]) -> None:
        """Closes all the others."""
        self._open = {path: self._open[path] for path in paths if path in self._open}


def outline(canvas: Image.Image, boxes: Sequence[Sequence[float]], color: str, *, numbered: bool = False) -> None:
    """Draws boxes that are given in the canvas's pixels."""
    pen, short = ImageDraw.Draw(canvas), min(canvas.size)
    width, font = max(3, short // 350), ImageFont.load_default(max(18, short // 55))
    for number, box in enumerate(boxes, 1):
        pen.rectangle(tuple(box), outline=color, width=width)
        if numbered:
            corner = box[0] + 2 * width, box[1] + width
            pen.text(corner, str(number), color, font, stroke_width=math.ceil(width / 2), stroke_fill="black")
