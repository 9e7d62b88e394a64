"""The loader against rasterio's and Pillow's own reading."""

import errno
import io
import tempfile

import numpy as np
import pytest
import rasterio
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from oddgrid import UserError
from oddgrid.io import image_file
from oddgrid.io.image_file import ImageFile, decode_image
from tests.helpers import noise_image, write_geotiff

RAMP = np.tile(np.linspace(0, 1, 64), (32, 1))


def bands_of(image):
    return np.moveaxis(np.asarray(image), 2, 0)


@settings(max_examples=150)
@given(
    compress=st.sampled_from(["none", "deflate", "lzw", "packbits", "zstd", "lzma", "lerc", "lerc_zstd", "jpeg"]),
    layout=st.sampled_from([{}, {"blockysize": 3}, {"tiled": True, "blockxsize": 16, "blockysize": 32}]),
    interleave=st.sampled_from(["pixel", "band"]),
    options=st.sampled_from([{}, {"bigtiff": "yes"}, {"endianness": "big"}]),
    dtype=st.sampled_from(["uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "float64"]),
    count=st.sampled_from([1, 2, 3, 4, 8]),
    hidden_by=st.sampled_from([None, "nodata", "mask"]),
    seed=st.integers(0, 999),
)
def test_windows_equal_rasterios(
    tmp_path_factory, compress, layout, interleave, options, dtype, count, hidden_by, seed
):
    random, path = np.random.default_rng(seed), tmp_path_factory.getbasetemp() / "any.tif"
    if compress == "jpeg":
        dtype, count, layout = "uint8", min(count, 3), layout if "tiled" in layout else {}
    if compress.startswith("lerc") and "endianness" in options:
        options = {}  # GDAL cannot read such a file back.
    pixels = random.integers(20, 120, (count, 45, 70)).astype(dtype)
    pixels[:, :9] = 7 if hidden_by else pixels[:, :9]
    hiding = {None: {}, "nodata": {"nodata": 7}, "mask": {"mask": pixels[0] != 7}}[hidden_by]
    write_geotiff(path, pixels, compress=compress, interleave=interleave, **layout, **options, **hiding)
    chosen = random.integers(1, count + 1, 3).tolist() if seed % 2 else []
    with rasterio.open(path) as dataset:
        shown = chosen or ([1, 2, 3] if count >= 3 else [1, 1, 1])
        expected = dataset.read(shown).astype(float)
        valid = dataset.read_masks(shown).any(axis=0) if hidden_by else np.ones((45, 70), bool)
    if dtype != "uint8":
        low, high = np.percentile(expected[:, valid], [0.1, 99.9], axis=1)[..., None, None]
        expected = np.clip((expected - low) * 255 / (high - low), 0, 255)
    (left, right), (top, bottom) = (sorted(random.choice(side + 1, 2, replace=False).tolist()) for side in (70, 45))
    found = bands_of(ImageFile(path, chosen).read((left, top, right, bottom)))
    assert np.abs(found - (expected * valid)[:, top:bottom, left:right]).max() <= 0.501


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compress": "zstd", "tiled": True, "blockxsize": 16, "blockysize": 16},
        {"compress": "jpeg", "interleave": "band"},
        {"compress": "deflate", "mask": RAMP > 0.5},
        {"driver": "COG", "blocksize": 16},
        {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100},
        {"driver": "PNG"},
        {"driver": "JPEG"},
    ],
)
@pytest.mark.parametrize("bands", [(), (1, 2, 3)])
def test_a_file_cut_short_is_refused_or_lost_no_pixel(tmp_path, options, bands):
    data = write_geotiff(tmp_path / "a", bands_of(noise_image(64, 32)), **options).read_bytes()
    whole, refused = ImageFile(data, bands).read(), 0
    for length in np.linspace(0, len(data) - 1, 60, dtype=int):
        try:
            assert ImageFile(data[:length], bands, name="scene").read() == whole, length
        except UserError as error:
            refused += str(error).startswith("scene: ")
    assert refused > 50


def test_a_sixteen_bit_photo_keeps_its_colour(tmp_path):
    path = write_geotiff(
        tmp_path / "a.png", np.full((3, 8, 8), [[[60_000]], [[30_000]], [[0]]], np.uint16), driver="PNG"
    )
    assert decode_image(path).getpixel((0, 0)) == (255, 128, 0)


def test_jpeg_2000_is_read(tmp_path):
    write_geotiff(tmp_path / "a.jp2", bands_of(noise_image(64, 32)), driver="JP2OpenJPEG", reversible=True, quality=100)
    assert ImageFile(tmp_path / "a.jp2").read() == noise_image(64, 32)
    with pytest.raises(UserError, match="run past its last byte"):  # Its overviews would read, partly black.
        ImageFile((tmp_path / "a.jp2").read_bytes()[:-900])


@pytest.mark.parametrize("bands", [(), (1, 2, 3)])
def test_a_band_tagged_alpha_hides_pixels_only_if_it_is_mostly_opaque_or_clear(tmp_path, bands):
    colours = bands_of(noise_image(64, 32))
    for fourth, shown in ((np.uint8(RAMP * 255), 1), (np.uint8(RAMP > 0.7) * 255, RAMP > 0.7)):
        path = write_geotiff(tmp_path / "a.tif", np.concatenate([colours, fourth[None]]), alpha="yes")
        np.testing.assert_array_equal(bands_of(ImageFile(path, bands).read()), colours * shown)


@pytest.mark.parametrize(("dtype", "fill"), [("uint16", 0), ("int16", -32768), ("float32", -99999), ("float32", 32767)])
def test_fill_that_no_tag_declares_stays_out_of_the_stretch(tmp_path, dtype, fill):
    pixels = np.stack([8000 + 500 * RAMP] * 3).astype(dtype)
    pixels[:, :12] = fill
    found = bands_of(ImageFile(write_geotiff(tmp_path / "a.tif", pixels)).read())
    assert np.abs(found[:, 12:] - 255 * RAMP[12:]).max() < 2


def test_a_palettes_nodata_is_an_index_and_not_a_colour(tmp_path):
    path = write_geotiff(tmp_path / "a.tif", np.uint8([[[0, 1, 2]]]), nodata=1)
    with rasterio.open(path, "r+") as dataset:
        dataset.write_colormap(1, {0: (1, 1, 1, 255), 1: (255, 0, 255, 255), 2: (9, 90, 200, 255)})
    assert np.asarray(ImageFile(path).read()).tolist() == [[[1, 1, 1], [0, 0, 0], [9, 90, 200]]]


def test_a_shrunk_view_comes_from_the_smallest_overview_that_is_large_enough(tmp_path):
    path = write_geotiff(tmp_path / "a.tif", np.full((3, 250, 510), 10, np.uint8), tiled=True)
    with rasterio.open(path, "r+") as dataset:
        dataset.build_overviews([2, 4])
        dataset.write(np.full((3, 250, 510), 200, np.uint8))  # The overviews are now out of date, and so tell.
    assert [ImageFile(path).read(size=(side, side // 3)).getpixel((0, 0))[0] for side in (510, 300, 255, 40)] == [
        *(200, 200, 10, 10)
    ]


@given(st.integers(1, 97), st.integers(1, 61))
def test_strips_meet_without_a_seam(width, height):
    image, buffer = noise_image(97, 61), io.BytesIO()
    image.save(buffer, "TIFF")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(image_file, "_STRIP_PIXELS", 500)
        found = np.asarray(ImageFile(buffer.getvalue()).read(size=(width, height)), int)
    assert np.abs(found - image.resize((width, height), Image.Resampling.BILINEAR)).max() <= 1


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.webp"])
def test_a_photo_stands_upright_for_training_and_for_the_agents(tmp_path, orientation, name):
    exif, path = Image.Exif(), tmp_path / name
    exif[0x0112] = orientation
    noise_image(30, 20).save(path, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(path.read_bytes()))))
    np.testing.assert_array_equal(decode_image(path), expected)
    np.testing.assert_array_equal(ImageFile(path).read((3, 5, 11, 19)), expected[5:19, 3:11])
    assert ImageFile(path, upright=False).read().size == (30, 20)


@pytest.mark.parametrize(("name", "pixels"), [("a.tif", np.float32(RAMP)), ("a.png", np.uint16(RAMP * 4095))])
def test_training_sees_float_and_twelve_bit_images(tmp_path, name, pixels):
    Image.fromarray(pixels).save(tmp_path / name)
    assert np.abs(bands_of(decode_image(tmp_path / name)) - 255 * RAMP).max() < 2


def test_a_large_photo_goes_through_a_temporary_file_and_a_full_disk_is_called_that(tmp_path, monkeypatch):
    class Full(io.BytesIO):
        def writelines(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(image_file, "_MEMORY_PIXELS", 100)
    noise_image(90, 70).save(tmp_path / "a.png")
    assert ImageFile(tmp_path / "a.png").read((5, 6, 70, 60)) == noise_image(90, 70).crop((5, 6, 70, 60))
    monkeypatch.setattr(tempfile, "TemporaryFile", Full)
    with pytest.raises(UserError, match=r"cannot be written \(No space left on device\).*TMPDIR"):
        ImageFile(tmp_path / "a.png").read()


def test_a_file_that_only_points_at_others_is_not_followed(tmp_path):
    (tmp_path / "a.tif").write_text('<VRTDataset rasterXSize="9" rasterYSize="9"><VRTRasterBand/></VRTDataset>')
    with pytest.raises(UserError, match="not an image file"):
        ImageFile(tmp_path / "a.tif")
