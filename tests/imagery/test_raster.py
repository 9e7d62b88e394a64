import struct
import zlib

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from map_agent.imagery import Raster, Rect, views
from map_agent.imagery.geometry import corners, is_proper
from map_agent.imagery.raster import Rasters
from oddgrid import UserError
from tests.helpers import noise_image

RAMP = np.tile(np.linspace(0, 1, 64), (32, 1))


def whole(path, **options):
    raster = Raster(path, **options)
    return np.asarray(raster.draw(views.overview(raster.size)))


@pytest.mark.parametrize("name", ["a b [1].PNG", "a.tif", "a.jpg"])
@pytest.mark.parametrize("mode", ["RGB", "L", "P", "RGBA", "LA", "1"])
def test_a_window_is_the_files_own_pixels(tmp_path, name, mode):
    mode = {"a.jpg": {"L": "L"}.get(mode, "RGB")}.get(name, mode)
    noise_image(90, 70).convert(mode).save(tmp_path / name)
    expected = np.asarray(Image.open(tmp_path / name).convert("RGB").crop((20, 10, 90, 55)), int)
    found = np.asarray(Raster(tmp_path / name).draw(views.exact(Rect(20.5, 10, 90, 54.2))))
    assert np.abs(found - expected).max() <= (3 if name == "a.jpg" else 0)


@pytest.mark.parametrize(("dtype", "scale"), [("uint16", 2000), ("int16", -300), ("float32", 0.01), ("float64", 1e6)])
def test_deep_pixels_are_stretched_alike_in_every_view(tmp_path, dtype, scale):
    tifffile.imwrite(tmp_path / "a.tif", (RAMP * scale).astype(dtype), tile=(16, 16))
    pixels = whole(tmp_path / "a.tif")
    assert np.abs(pixels[..., 1] - 255 * (RAMP if scale > 0 else 1 - RAMP)).max() < 2
    crop = Raster(tmp_path / "a.tif").draw(views.exact(Rect(8, 0, 16, 8)))
    np.testing.assert_array_equal(crop, pixels[:8, 8:16])


@pytest.mark.parametrize("nodata", [-9999.0, float("nan")])
def test_nodata_is_black_and_left_out_of_the_stretch(tmp_path, nodata):
    pixels = np.float32(RAMP + 5)
    pixels[:16] = nodata
    tifffile.imwrite(tmp_path / "a.tif", pixels, extratags=[(42113, "s", 0, str(nodata))])
    found = whole(tmp_path / "a.tif")[..., 0]
    assert not found[:16].any() and np.abs(found[16:] - 255 * RAMP[16:]).max() < 2


@pytest.mark.parametrize("layout", [{}, {"planarconfig": "separate"}, {"planarconfig": "separate", "tile": (16, 16)}])
def test_bands_can_be_chosen_and_a_fourth_is_not_taken_for_alpha(tmp_path, layout):
    bands = np.random.default_rng(0).integers(0, 256, (32, 48, 4), np.uint8)
    stored = np.moveaxis(bands, 2, 0) if layout else bands
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", extrasamples=[0], **layout)
    np.testing.assert_array_equal(whole(tmp_path / "a.tif"), bands[..., :3])
    np.testing.assert_array_equal(whole(tmp_path / "a.tif", bands=[4, 1, 2]), bands[..., [3, 0, 1]])
    with pytest.raises(UserError, match="has 4 band"):
        whole(tmp_path / "a.tif", bands=[5])


def test_transparent_pixels_and_sixteen_bit_png(tmp_path):
    Image.new("RGBA", (8, 8), (200, 100, 50, 0)).save(tmp_path / "clear.png")
    Image.fromarray(np.uint16(RAMP * 4000)).save(tmp_path / "deep.png")
    assert (
        not whole(tmp_path / "clear.png").any() and np.abs(whole(tmp_path / "deep.png")[..., 0] - 255 * RAMP).max() < 2
    )


def test_real_geotiffs_show_their_content(shared):
    paths = sorted((shared / "aerial" / "geotiff").glob("*.tif"))
    assert len(paths) == 4 and all(whole(path).std() > 15 for path in paths)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif"])
def test_a_truncated_image_fails_every_view_by_name(tmp_path, name):
    noise_image(300, 300).save(tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:20_000])
    rasters = Rasters()
    for _ in range(2):
        with pytest.raises(UserError, match=f"{name}: the image is damaged"):
            rasters.open(tmp_path / name).draw(views.overview((300, 300)))


def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path):
    noise_image(8, 8).save(tmp_path / "a.png")
    data = (tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 70_000, 70_000) + data[24:29]
    (tmp_path / "a.png").write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(UserError, match="70,000 x 70,000 pixels is past the limit"):
        Raster(tmp_path / "a.png")


def test_an_image_is_decoded_once(tmp_path):
    noise_image(300, 300).save(tmp_path / "a.png")
    raster, corner = Raster(tmp_path / "a.png"), views.exact(Rect(250, 250, 300, 300))
    raster.draw(views.exact(Rect(0, 0, 10, 10)))
    (tmp_path / "a.png").write_bytes(b"gone")
    np.testing.assert_array_equal(raster.draw(corner), noise_image(300, 300).crop(corner.frame))


@given(st.tuples(st.integers(1, 40_000), st.integers(1, 40_000)), st.floats(0, 1), st.floats(0, 1))
def test_a_window_holds_its_point_and_its_frame_inverts(size, x, y):
    point = x * size[0], y * size[1]
    view = views.window(point, size)
    footprint = view.footprint(size)
    assert footprint.contains(point) and (footprint.width, footprint.height) == (min(1024, size[0]), min(1024, size[1]))
    assert view.to_source(view.to_units(point)) == pytest.approx(point, abs=1e-6)
    assert np.prod(views.overview(size).canvas) <= views.MAX_CANVAS_PIXELS


def test_proper_shapes():
    square = corners((0, 0, 2, 2))
    assert is_proper(square) and is_proper(square[::-1])
    assert not any(map(is_proper, [(0, 0, 0, 2), (0, 0, 2, 2, 2, 0, 0, 2), (0, 0, 1, 0, 2, 0, 1, 1)]))
