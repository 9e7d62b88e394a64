"""The one loader of image files, for training, the agents and the benchmark builder.

Pillow decodes ordinary photos. rasterio decodes TIFF and JPEG 2000, and any photo that is huge or has 16 bits.
"""

import contextlib
import functools
import io
import math
import struct
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin

from oddgrid.io import store
from oddgrid.io.errors import UserError, require, unwritable
from oddgrid.io.images import Box, Size, damaged, to_rgb
from oddgrid.io.paths import PathLike, digest, is_remote

if TYPE_CHECKING:
    from oddgrid.io.bands import BandReader

MAX_PIXELS = 4_000_000_000
SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".jp2", ".j2k", ".webp", ".bmp")

_MEMORY_PIXELS = 40_000_000  # A larger photo is decoded to a temporary file.
_STRIP_PIXELS = 4_000_000
_SAMPLED_BYTES = 16_384
# GDAL's name for each format, by how its files begin.
_DRIVERS = {
    **dict.fromkeys((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), "GTiff"),
    **dict.fromkeys((b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51"), "JP2OpenJPEG"),
    **{b"\x89PNG": "PNG", b"\xff\xd8": "JPEG", b"RIFF": "WEBP", b"BM": "BMP"},
}
# Unlike `Image.open`, these read the header of an image of any size.
_HEADERS: dict[str, Callable[[IO[bytes]], Image.Image]] = {
    "PNG": PngImagePlugin.PngImageFile,
    "JPEG": JpegImagePlugin.JpegImageFile,
}
# To stand upright, for each EXIF orientation: whether to swap the axes, and then the steps down and across.
_TURNS = {2: (0, 1, -1), 3: (0, -1, -1), 4: (0, -1, 1), 5: (1, 1, 1), 6: (1, 1, -1), 7: (1, -1, -1), 8: (1, -1, 1)}


class ImageFile:
    """Opening one reads its header. TIFF and JPEG 2000 are then read by window, and others are decoded once."""

    def __init__(
        self,
        source: PathLike | bytes,
        bands: Sequence[int] = (),
        *,
        name: object = None,
        background: str = "black",
        upright: bool = True,
        is_vrt: bool = False,
    ) -> None:
        """`bands` counts from 1. `background` replaces what is transparent or nodata. `upright` applies EXIF.

        A VRT can name any address, so it is read only with `is_vrt`, which says that the caller has checked it.
        """
        self._source: Path | bytes
        if isinstance(source, bytes):
            self._source = source
        else:
            self._source = store.local_file(source if is_remote(source) else Path(source).expanduser())
        self.name, self._bands, self._background = name or source, bands, background
        self._lock = threading.Lock()
        self._stored: np.ndarray | IO[bytes] | None = None
        with self._open() as file:
            head = file.read(32)
            self._driver = next((driver for magic, driver in _DRIVERS.items() if head.startswith(magic)), "")
            self._driver = "VRT" if is_vrt else self._driver
            is_raster = self._driver in ("GTiff", "JP2OpenJPEG", "VRT")
            self.stored_size, orientation = self._raster_header(file, head) if is_raster else self._photo_header(file)
        width, height = self.stored_size
        require(
            0 < width * height <= MAX_PIXELS,
            f"{self.name}: {width:,} x {height:,} pixels is past the limit of {MAX_PIXELS:,}. Cut it into parts.",
        )
        self._turn = _TURNS.get(orientation) if upright else None
        self.is_turned, self.may_have_map = self._turn is not None, bool(self._driver)
        self.size: Size = (height, width) if self._turn and self._turn[0] else (width, height)
        is_deep = self._driver == "PNG" and head[24] == 16
        self._is_ordinary = not (is_raster or is_deep or bands or (self._driver and width * height > _MEMORY_PIXELS))
        self._by_window = is_raster and not self._turn

    def read(self, box: Box | None = None, size: Size | None = None) -> Image.Image:
        """The box, by default the whole image, shrunk to `size`. It works in strips, from the best overview."""
        left, top, right, bottom = box or (0, 0, *self.size)
        width, height = size or (right - left, bottom - top)
        with self._lock:
            levels = self.reader.levels if self._by_window else [self.size]
            needed = self.size[0] * width / (right - left), self.size[1] * height / (bottom - top)
            level = max(n for n, (w, h) in enumerate(levels) if not n or (w >= needed[0] and h >= needed[1]))
            across, down = (levels[level][axis] / self.size[axis] for axis in (0, 1))
            step = (bottom - top) * down / height  # Rows of the level for each row of the result.
            rows = max(int(_STRIP_PIXELS / ((right - left) * across * step)), 1)
            result = Image.new("RGB", (width, height))
            for start in range(0, height, rows):
                count, first = min(rows, height - start), top * down + start * step
                part = left * across, first, right * across, first + count * step
                result.paste(self._resampled(part, (width, count), level, levels[level]), (0, start))
        return result

    def shrunk(self, pixels: int) -> Image.Image:
        """The whole image, in at most that many pixels. A large photo is read in strips, and never held whole."""
        if (scale := math.sqrt(pixels / math.prod(self.size))) >= 1:
            return Image.fromarray(self.pixels())
        self._by_window = self._by_window or (bool(self._driver) and not self._is_ordinary and not self._turn)
        return self.read(None, (max(int(self.size[0] * scale), 1), max(int(self.size[1] * scale), 1)))

    def sampled_digest(self) -> str:
        """Of the file's length and a stretch from its middle. Stored runs and evaluations know their data by these."""
        with self._open() as file:
            file.seek((length := file.seek(0, io.SEEK_END)) // 2)
            return digest(str(length).encode() + file.read(_SAMPLED_BYTES))

    def check_end(self) -> None:
        """Refuses a photo that is cut short. It is decoded only if it lacks its format's closing bytes."""
        if self._by_window:
            return  # Opening it has checked that.
        with self._open() as file:
            file.seek(max(file.seek(0, io.SEEK_END) - 8, 0))
            is_closed = file.read().endswith((b"IEND\xaeB`\x82", b"\xff\xd9"))
        if not is_closed:
            self._decode()

    def pixels(self) -> np.ndarray:
        """The whole image as (rows, columns, 3). That of a large image is mapped from a temporary file."""
        pixels = self._decoded()
        if not self._turn:
            return pixels
        swap, down, across = self._turn
        return (pixels.swapaxes(0, 1) if swap else pixels)[::down, ::across]

    @functools.cached_property
    def reader(self) -> "BandReader":
        from oddgrid.io.bands import BandReader  # rasterio is slow to import, and photos have no use for it.

        require(self._driver, f"{self.name}: bands cannot be chosen in a file of this format.")
        return BandReader(self._source, self._driver, self.name, self._bands, self._background)

    def _resampled(self, part: tuple[float, ...], size: Size, level: int, limits: Size) -> Image.Image:
        """The filter reaches past the part's edges, so that strips meet without a seam."""
        scales = [(part[axis + 2] - part[axis]) / size[axis] for axis in (0, 1)]
        reach = [0 if scale == 1 else scale for scale in scales]
        left, top = (max(math.floor(part[axis] - reach[axis]), 0) for axis in (0, 1))
        right, bottom = (min(math.ceil(part[axis + 2] + reach[axis]), limits[axis]) for axis in (0, 1))
        if self._by_window:
            image = self.reader.read((left, top, right, bottom), level)
        else:
            image = Image.fromarray(self.pixels()[top:bottom, left:right])
        inner = part[0] - left, part[1] - top, min(part[2], right) - left, min(part[3], bottom) - top
        return image.resize(size, Image.Resampling.BILINEAR, inner)

    @contextlib.contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        try:
            file = io.BytesIO(self._source) if isinstance(self._source, bytes) else self._source.open("rb")
        except OSError as error:
            raise UserError(f"{self.name}: cannot be read ({error.strerror}).") from error
        try:
            with file:
                yield file
        except Image.UnidentifiedImageError as error:
            raise UserError(f"{self.name}: not an image file.") from error
        except (OSError, ValueError, SyntaxError, struct.error, Image.DecompressionBombError) as error:
            raise damaged(self.name, error) from error

    def _raster_header(self, file: IO[bytes], head: bytes) -> tuple[Size, int]:
        size, exif = self.reader.levels[0], Image.Exif()
        if b"*" in head[2:4]:  # Cameras and scanners write classic TIFF, not BigTIFF.
            file.seek(0)
            exif.load_from_fp(file)
        return size, exif.get(ExifTags.Base.Orientation, 1)

    def _photo_header(self, file: IO[bytes]) -> tuple[Size, int]:
        file.seek(0)
        header = _HEADERS.get(self._driver, Image.open)(file)
        # A PNG's own `getexif` would decode all its pixels, in search of tags that follow them.
        return header.size, Image.Image.getexif(header).get(ExifTags.Base.Orientation, 1)

    def _decoded(self) -> np.ndarray:
        if self._stored is None:  # Before Python 3.12, a cached property would have all threads decode in turn.
            self._stored = self._decode()
        if isinstance(self._stored, np.ndarray):
            return self._stored
        # Mapped anew each time, so that the pages which one window touched do not stay in memory.
        return np.memmap(self._stored, np.uint8, "r", shape=(*self.stored_size[::-1], 3))

    def _decode(self) -> np.ndarray | IO[bytes]:
        if self._is_ordinary:
            with self._open() as file:
                return np.asarray(to_rgb(Image.open(file), self._background))
        width, height = self.stored_size
        rows = max(_STRIP_PIXELS // width, 1)
        strips = (self.reader.read((0, top, width, min(top + rows, height))) for top in range(0, height, rows))
        if width * height <= _MEMORY_PIXELS:
            return np.concatenate([np.asarray(strip) for strip in strips])
        with contextlib.ExitStack() as cleanup:
            try:
                file = cleanup.enter_context(tempfile.TemporaryFile())
                file.writelines(strip.tobytes() for strip in strips)
                file.flush()
            except OSError as error:
                need = (
                    f"Decoding {self.name} takes {3 * width * height / 1e9:.1f} GB there. Set TMPDIR to another disk."
                )
                with contextlib.suppress(OSError):  # Closing tries the failed write again.
                    cleanup.close()
                raise unwritable(tempfile.gettempdir(), error, need) from error
            weakref.finalize(self, cleanup.pop_all().close)
        return file


def decode_image(source: PathLike | bytes, name: object = None) -> Image.Image:
    """A whole image, upright, with what is transparent laid over white. `name` is for messages."""
    return Image.fromarray(ImageFile(source, name=name, background="white").pixels())
