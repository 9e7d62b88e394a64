"""Opens PNG, JPEG and TIFF files of any depth and band count as lazy 8-bit RGB images."""

import contextlib
import logging
import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyvips
import tifffile

from map_agent.imagery.geometry import Size
from oddgrid.io import store
from oddgrid.io.errors import UserError, first_line, require

MAX_PIXELS = 4_000_000_000
SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff")

_LOADERS = {b"\x89P": "pngload", b"\xff\xd8": "jpegload", b"II": "tiffload", b"MM": "tiffload"}
_STRETCH_PERCENTILES = (0.1, 99.9)  # Wide, because the targets are often the rarest and brightest pixels.
_STRETCH_SAMPLE_SIDE = 1000
_NODATA_TAG = 42113
_VIPS_FORMATS = {
    "uint8": "uchar",
    "uint16": "ushort",
    "int16": "short",
    "int32": "int",
    "float32": "float",
    "float64": "double",
}

# libvips would keep decoded images after their `Raster` is gone, and serve them after their files change.
pyvips.cache_set_max(0)
for _library in ("pyvips", "tifffile"):  # Both warn of GeoTIFF's tags, and of damage that we report ourselves.
    logging.getLogger(_library).setLevel(logging.CRITICAL)


def damaged(path: Path, error: Exception) -> UserError:
    cause = first_line(Exception(error.detail or error.message) if isinstance(error, pyvips.Error) else error)
    return UserError(f"{path}: the image is damaged, cut short or of an unsupported kind ({cause}).")


def read_size(path: Path) -> Size:
    """Width and height, from the header alone."""
    path = store.local_file(path)
    if _loader(path) == "tiffload":
        with _first_page(path) as page:
            width, height = page.imagewidth, page.imagelength
    else:
        image = _load(path)
        width, height = image.width, image.height
    require(
        0 < width * height <= MAX_PIXELS,
        f"{path}: {width:,} x {height:,} pixels is past the limit of {MAX_PIXELS:,}. Cut it into parts.",
    )
    return width, height


def open_rgb(path: Path, bands: Sequence[int] = ()) -> pyvips.Image:
    """A tiled TIFF is read by window. Any other file is decoded once, to a temporary file if it is large.

    `bands` counts from 1. Transparent and nodata pixels become black, like the padding of a view.
    """
    path = store.local_file(path)
    if _loader(path) != "tiffload":
        image = _load(path)
        return _as_rgb(image, path, bands, None, has_alpha=image.hasalpha())
    with _first_page(path) as page:
        nodata = page.tags.valueof(_NODATA_TAG)
        beyond_libvips = page.bitspersample == 64 or (page.is_tiled and page.shaped[0] > 1)
        image = _load_with_tifffile(page) if beyond_libvips else _load(path)
        # The file says whether its last band is alpha; libvips would take a near-infrared band for one.
        has_alpha = bool(page.extrasamples and page.extrasamples[-1])
        return _as_rgb(image, path, bands, None if nodata is None else float(nodata), has_alpha=has_alpha)


def _loader(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return _LOADERS[file.read(2)]
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}).") from error
    except KeyError:
        raise UserError(f"{path}: not a PNG, JPEG or TIFF image.") from None


def _load(path: Path) -> pyvips.Image:
    try:
        # From a source, since libvips would take brackets in a file name for options.
        source = pyvips.Source.new_from_file(str(path))
        return getattr(pyvips.Image, f"{_loader(path)}_source")(source, fail_on="error")
    except pyvips.Error as error:
        raise damaged(path, error) from error


@contextlib.contextmanager
def _first_page(path: Path) -> Iterator[tifffile.TiffPage]:
    try:
        with tifffile.TiffFile(path) as file:
            yield file.pages.first
    except (ValueError, IndexError, KeyError, ImportError, RuntimeError, struct.error, zlib.error) as error:
        raise damaged(path, error) from error


def _load_with_tifffile(page: tifffile.TiffPage) -> pyvips.Image:
    planes = page.asarray(out="memmap", squeeze=False)[:, 0]  # Plane, row, column, band.
    require(
        planes.dtype.isnative and planes.dtype.name in _VIPS_FORMATS,
        f"{page.parent.filename}: cannot show {planes.dtype} pixels.",
    )
    _, height, width, bands = planes.shape
    first, *others = (
        pyvips.Image.new_from_memory(x.data, width, height, bands, _VIPS_FORMATS[x.dtype.name]) for x in planes
    )
    return first.bandjoin(others) if others else first


def _as_rgb(
    image: pyvips.Image, path: Path, bands: Sequence[int], nodata: float | None, *, has_alpha: bool
) -> pyvips.Image:
    if image.interpretation in ("cmyk", "lab", "labq", "labs"):
        image = image.colourspace("srgb")
    colours = image.bands - has_alpha
    chosen = bands or (range(1, 4) if colours >= 3 else [1])
    require(len(chosen) in (1, 3), f"Choose one band or three, not {len(chosen)}.")
    require(
        1 <= min(chosen) <= max(chosen) <= image.bands,
        f"{path} has {image.bands} band(s), so {list(chosen)} cannot be shown.",
    )
    first, *others = (image[band - 1] for band in chosen)
    shown = first.bandjoin(others) if others else first

    valid = None if nodata is None else (shown != nodata).bandor()
    if image.format in ("float", "double"):
        finite = (shown.abs() < 1e30).bandand()  # Also rules out the huge values that stand for no data.
        valid = finite if valid is None else valid & finite
    if has_alpha:
        opaque = image[image.bands - 1] > 0
        valid = opaque if valid is None else valid & opaque
    if image.format != "uchar":
        shown = _stretch(shown, valid)
    elif has_alpha:
        shown = (shown * image[image.bands - 1] / 255).rint().cast("uchar")
    if valid is not None:
        shown = valid.ifthenelse(shown, 0)
    return (shown if others else shown.bandjoin([shown, shown])).copy(interpretation="srgb")


def _stretch(image: pyvips.Image, valid: pyvips.Image | None) -> pyvips.Image:
    """One linear map per band for the whole image, so that an object looks the same in every view."""
    steps = [math.ceil(length / _STRETCH_SAMPLE_SIDE) for length in (image.width, image.height)]
    sample = image.subsample(*steps).numpy().reshape(-1, image.bands)
    if valid is not None:
        sample = sample[valid.subsample(*steps).numpy().ravel() > 0]
    if not len(sample):
        return image.cast("uchar")
    low, high = np.percentile(sample.astype(float), _STRETCH_PERCENTILES, axis=0)
    flat = low == high
    low, high = np.where(flat, sample.min(axis=0), low), np.where(flat, sample.max(axis=0), high)
    gain = 255 / np.where(high > low, high - low, 255)
    return image.linear(gain.tolist(), (0.5 - low * gain).tolist(), uchar=True)
