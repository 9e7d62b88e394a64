"""Windows of a raster as 8-bit RGB, through rasterio: which bands are shown, and which pixels are left out."""

import contextlib
import functools
import io
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import rasterio
import rasterio.errors
from PIL import Image
from rasterio._err import CPLE_BaseError
from rasterio.enums import ColorInterp, MaskFlags

from oddgrid.io.contrast import SAMPLE_SIDE, Stretch, is_number
from oddgrid.io.errors import require
from oddgrid.io.images import Box, Size, damaged

GDAL_ERRORS = (rasterio.errors.RasterioError, CPLE_BaseError)  # rasterio has no public name for the second.

_RGB = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
_WINDOWED = ("GTiff", "JP2OpenJPEG")
_SCIENTIFIC = (*_WINDOWED, "VRT")  # Their bands may be any measurements. Those of other formats are a photo's.
_OPAQUE = (255, 32767, 65535)
_GDAL_OPTIONS = {
    "GDAL_CACHEMAX": 128 * 2**20,  # The default is a twentieth of the machine's memory.
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",  # A folder may hold 100,000 images. Side files are still found.
    "GDAL_ERROR_ON_LIBJPEG_WARNING": "TRUE",  # Or the rest of a JPEG that is cut short would be grey.
    "GDAL_ALLOW_LARGE_LIBJPEG_MEM_ALLOC": "TRUE",
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": "NO",  # That path does not notice a file that is cut short.
}

warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)


class _Alpha(NamedTuple):
    band: int
    opaque: int


class BandReader:
    """Its `levels` are the sizes of the image and then of its overviews, from the largest down."""

    def __init__(self, source: Path | bytes, driver: str, name: object, bands: Sequence[int], background: str) -> None:
        """`driver` is GDAL's name for the format. Left to guess, GDAL would follow a VRT file to any address."""
        self._name, self._chosen, self._background = name, list(bands), background
        self._memory = rasterio.MemoryFile(source) if isinstance(source, bytes) else None
        path = source.absolute() if isinstance(source, Path) else self._memory.name  # type: ignore[union-attr]
        self._level = functools.cache(
            lambda level: rasterio.open(path, driver=driver, **({"overview_level": level - 1} if level else {}))
        )
        with self._reading():
            self.dataset = self._level(0)
            overviews = len(self.dataset.overviews(1)) if driver in _WINDOWED else 0
            self.levels: list[Size] = [self._level(level).shape[::-1] for level in range(overviews + 1)]
            if any(
                self._level(level).mask_flag_enums != self.dataset.mask_flag_enums for level in range(overviews + 1)
            ):
                del self.levels[1:]  # The mask was added after the overviews were made.
            if driver in _WINDOWED:
                self._check_length(source)
        require("complex" not in self.dataset.dtypes[0], f"{name}: its pixels are complex. Save their magnitude.")
        require(len(bands) in (0, 1, 3), f"Choose one band or three, not {len(bands)}.")
        require(
            all(1 <= band <= self.dataset.count for band in bands),
            f"{name} has {self.dataset.count} band(s), so {list(bands)} cannot be shown.",
        )

    def read(self, box: Box, level: int = 0) -> Image.Image:
        """The box is in that level's pixels."""
        window = (box[1], box[3]), (box[0], box[2])
        with self._reading():
            dataset = self._level(level)
            pixels = dataset.read(self._bands, window=window)
            opacity = np.where(self._valid(dataset, pixels, window=window).any(axis=0), np.uint8(255), np.uint8(0))
            if self._alpha:
                alpha = dataset.read(self._alpha.band, window=window).clip(0, self._alpha.opaque)
                opacity = np.minimum(opacity, alpha.astype(np.uint32) * 255 // self._alpha.opaque).astype(np.uint8)
            if self._palette is not None:
                *colours, own = np.moveaxis(self._palette[pixels[0]], 2, 0)
                pixels, opacity = np.stack(colours), np.minimum(opacity, own)
            elif self._stretch:
                pixels = self._stretch(pixels)
            if self._palette is None and self.dataset.tags(ns="IMAGE_STRUCTURE").get("MINISWHITE") == "YES":
                pixels = 255 - pixels
        image = Image.merge("RGB", [Image.fromarray(pixels[band % len(pixels)]) for band in range(3)])
        if opacity.min() == 255:
            return image
        return Image.composite(image, Image.new("RGB", image.size, self._background), Image.fromarray(opacity))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with rasterio.Env(**_GDAL_OPTIONS):
                yield
        except GDAL_ERRORS as error:
            raise damaged(self._name, error.__cause__ or error) from error

    def _check_length(self, source: Path | bytes) -> None:
        """A download that stopped early still opens, and its overviews may even read."""
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
            length = file.seek(0, io.SEEK_END)
            end = self._end_of_tiff() if self.dataset.driver == "GTiff" else _end_of_jpeg_2000(file, length)
        if end > length:
            raise damaged(self._name, EOFError(f"its pixels run past its last byte, number {length:,}"))

    def _end_of_tiff(self) -> int:
        (rows, columns), band = self.dataset.block_shapes[0], self.dataset.count
        last = f"{(self.dataset.width - 1) // columns}_{(self.dataset.height - 1) // rows}"
        return sum(
            int(self.dataset.get_tag_item(f"BLOCK_{tag}_{last}", "TIFF", band) or 0) for tag in ("OFFSET", "SIZE")
        )

    def _sample(self, bands: Sequence[int] | int) -> np.ndarray:
        return self.dataset.read(bands, out_shape=self._sample_shape)

    @property
    def _sample_shape(self) -> tuple[int, ...]:
        return tuple(math.ceil(length / math.ceil(length / SAMPLE_SIDE)) for length in self.dataset.shape)

    @functools.cached_property
    def _bands(self) -> list[int]:
        tags = self.dataset.colorinterp
        if not self._chosen and set(_RGB) <= set(tags):
            return [tags.index(colour) + 1 for colour in _RGB]
        return self._chosen or ([1, 2, 3] if len(tags) >= 3 else [1])

    @functools.cached_property
    def _alpha(self) -> _Alpha | None:
        """GDAL tags any fourth band of bytes as alpha, near-infrared too. Real alpha is mostly opaque or clear."""
        tags = self.dataset.colorinterp
        if ColorInterp.alpha not in tags or (band := tags.index(ColorInterp.alpha) + 1) in self._bands:
            return None
        if self.dataset.driver not in _SCIENTIFIC:
            return _Alpha(band, np.iinfo(self.dataset.dtypes[0]).max)
        sample = self._sample(band)
        visible = sample[sample > 0]
        if visible.size and visible.max() in _OPAQUE and np.mean(visible == visible.max()) > 0.8:
            return _Alpha(band, int(visible.max()))
        return None

    @functools.cached_property
    def _palette(self) -> np.ndarray | None:
        if len(self._bands) > 1 or self.dataset.colorinterp[self._bands[0] - 1] != ColorInterp.palette:
            return None
        colours = self.dataset.colormap(self._bands[0])
        table = np.zeros((np.iinfo(self.dataset.dtypes[0]).max + 1, 4), np.uint8)
        table[list(colours)] = list(colours.values())
        return table

    @functools.cached_property
    def _stretch(self) -> Stretch | None:
        if self.dataset.dtypes[0] == "uint8":
            bits = int(self.dataset.tags(1, ns="IMAGE_STRUCTURE").get("NBITS", 8))
            return Stretch(np.zeros(1), np.array(255 / (2**bits - 1))) if bits < 8 else None
        sample = self._sample(self._bands)
        valid = self._valid(self.dataset, sample, out_shape=self._sample_shape)
        valid = valid & (self._sample(self._alpha.band) > 0) if self._alpha else valid
        return Stretch.fit(sample, valid, together=self.dataset.driver not in _SCIENTIFIC)

    def _valid(self, dataset: rasterio.DatasetReader, pixels: np.ndarray, **where: object) -> np.ndarray:
        """For each band, what is not NaN, nodata or masked. Alpha is judged apart, since its tag may be wrong."""
        valid, flags = is_number(pixels), self.dataset.mask_flag_enums[self._bands[0] - 1]
        if self.dataset.nodata is not None:
            valid &= pixels != self.dataset.nodata
        if MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags:
            valid &= dataset.read_masks(self._bands[0], **where) > 0
        return valid


def _end_of_jpeg_2000(file: IO[bytes], length: int) -> int:
    """The file is a row of boxes that state their lengths. Where one does not, an end mark must close it."""
    end = 0
    while end < length:
        file.seek(end)
        head = file.read(16)
        size = int.from_bytes(head[8:] if head[:4] == b"\0\0\0\1" else head[:4])
        if size < 8 or head.startswith(b"\xff\x4f"):
            file.seek(-2, io.SEEK_END)
            return length + (file.read() != b"\xff\xd9")
        end += size
        if head[4:8] == b"jp2c":
            break
    return end
