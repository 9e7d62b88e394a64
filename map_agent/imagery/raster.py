"""Draws views of one large image."""

import functools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import pyvips
from PIL import Image, ImageDraw, ImageFont

from map_agent.imagery import views
from map_agent.imagery.decoding import damaged, open_rgb, read_size
from map_agent.imagery.geometry import Rect, remap
from map_agent.imagery.views import View
from oddgrid.io import store
from oddgrid.io.errors import UserError
from oddgrid.io.paths import PathLike, is_remote


class Raster:
    """Opening one reads its header. Its pixels are decoded at most once, however many views are drawn."""

    def __init__(self, path: PathLike, bands: Sequence[int] = ()) -> None:
        self.path, self._bands = store.local_file(path) if is_remote(path) else Path(path).expanduser(), bands
        self.size = read_size(self.path)
        self._damage: UserError | None = None

    @functools.cached_property
    def rgb(self) -> pyvips.Image:
        return open_rgb(self.path, self._bands)

    def draw(self, view: View) -> Image.Image:
        if self._damage:  # libvips reports a failed decode only the first time.
            raise self._damage
        try:
            # Every view of the whole image comes from one pass over it.
            picture = self._overview if view.frame == Rect.of(self.size) else self._read(view)
        except pyvips.Error as error:
            self._damage = damaged(self.path, error)
            raise self._damage from error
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
        crop = self.rgb.crop(real.left, real.top, real.width, real.height)
        crop = crop.embed(real.left - frame.left, real.top - frame.top, frame.width, frame.height)
        scales = [side / length for side, length in zip(view.canvas, (frame.width, frame.height), strict=True)]
        if min(scales) < 1:  # libvips shrinks while it streams. Pillow enlarges, since it keeps pixel centres exact.
            crop = crop.resize(min(scales[0], 1), vscale=min(scales[1], 1), kernel="linear")
        image = Image.frombuffer("RGB", (crop.width, crop.height), crop.write_to_memory(), "raw", "RGB", 0, 1)
        return image if image.size == view.canvas else image.resize(view.canvas, Image.Resampling.BILINEAR)


class Rasters:
    """The images that are open now. Questions come grouped by image, so each is opened once."""

    def __init__(self) -> None:
        self._open: dict[Path, Raster] = {}

    def open(self, path: Path, bands: Sequence[int] = ()) -> Raster:
        if path not in self._open:
            self._open[path] = Raster(path, bands)
        return self._open[path]

    def keep(self, paths: Iterable[Path]) -> None:
        """Closes all the others."""
        self._open = {path: self._open[path] for path in paths if path in self._open}

    def close_before(self, path: Path) -> None:
        self.keep([other for other in self._open if str(other) >= str(path)])


def outline(canvas: Image.Image, boxes: Sequence[Sequence[float]], color: str, *, numbered: bool = False) -> None:
    """Draws boxes that are given in the canvas's pixels."""
    pen, short = ImageDraw.Draw(canvas), min(canvas.size)
    width, font = max(3, short // 350), ImageFont.load_default(max(18, short // 55))
    for number, box in enumerate(boxes, 1):
        pen.rectangle(tuple(box), outline=color, width=width)
        if numbered:
            corner = box[0] + 2 * width, box[1] + width
            pen.text(corner, str(number), color, font, stroke_width=math.ceil(width / 2), stroke_fill="black")
