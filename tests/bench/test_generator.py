import collections
import dataclasses
import errno
import io
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from skimage.color import deltaE_ciede2000, rgb2lab

from oddgrid import UserError
from oddgrid.bench import Generated, OddGridBench, OddGridConfig, Record, Released, icons, write_released
from oddgrid.bench import svg as drawing
from oddgrid.bench.icons import IconSet
from oddgrid.bench.ranges import PAPER
from oddgrid.bench.records import GROUPS
from oddgrid.bench.rendering import render
from oddgrid.bench.sampling import SPLITS, draw
from tests.bench.oracle import odd_cell
from tests.helpers import svg, write_icons


@pytest.fixture(scope="module")
def awesome():
    return IconSet()


def test_a_pixel_oracle_answers_the_test_set_and_its_ranges_are_the_papers(awesome):
    drawn = [draw(awesome.split("test"), PAPER, 0, "test", index) for index in range(1400)]
    found = [odd_cell(render(drawing), record.grid) == record.answer for record, drawing in drawn[::5]]
    assert np.mean(found) >= 0.995
    records = [record for record, _ in drawn]
    assert collections.Counter(record.group for record in records) == dict.fromkeys(GROUPS, 200)
    seen = {name: {getattr(r.differences, name) for r in records} - {None} for name in ("color", "size", "rotation")}
    assert {round(distance) for distance in seen["color"]} == {*range(5, 21)}
    assert {round(100 * ratio) for ratio in seen["size"]} == {*range(85, 96), *range(105, 116)}
    assert seen["rotation"] == {*range(-24, -9), *range(10, 25)}
    sides = np.array([record.image_size for record in records])
    assert sides.min() >= 400 and sides.max() <= 950 and sides.mean() == pytest.approx(702, abs=15)


def test_the_oracle_reads_the_reference_generators_images_too(shared):
    source = Released(str(shared / "oddgridbench"))
    for index in range(0, 140, 4):
        record, png = source.sample("test", index)
        assert odd_cell(Image.open(io.BytesIO(png)), record.grid) == record.answer


def test_the_recorded_colour_distance_is_the_rendered_one(awesome):
    for index in range(0, 420, 7):
        record, drawing = draw(awesome.split("val"), PAPER, 1, "val", index)
        image, (y, x) = render(drawing), np.argwhere(np.asarray(drawing.odd.coverage) == 255)[0]
        cells = drawing.odd_cell, ((drawing.odd_cell[0] + 1) % record.grid[0], 0)
        odd, usual = (rgb2lab(np.uint8(image.getpixel(tuple(np.add(drawing.corner(c), (x, y)))))) for c in cells)
        assert deltaE_ciede2000(usual, odd) == pytest.approx(record.differences.color, abs=0.006)


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.booleans())
def test_no_icon_leaves_the_image_and_records_round_trip(awesome, index, wide):
    changes = {"size": (0.3, 0.5), "position": (0.2, 0.4), "margin": (40, 40), "centred": False} if wide else {}
    record, _ = draw(awesome.split("train"), PAPER.replace(changes), 0, "train", index)
    x, y, width, height = record.box
    assert min(x, y) >= 0 and x + width <= record.image_size[0] and y + height <= record.image_size[1]
    assert Record.from_released(record.to_released(), "here") == record


def test_centred_scaling_keeps_the_centre(awesome):
    _, drawing = draw(awesome.split("test"), dataclasses.replace(PAPER, centred=True), 0, "test", 1)
    assert drawing.odd.coverage.width != drawing.ordinary.coverage.width
    assert abs(drawing.odd.offset[0] + drawing.odd.coverage.width / 2 - drawing.ordinary.coverage.width / 2) <= 0.5


def test_splits_share_no_icon_and_hold_no_brand(awesome):
    for key in (lambda icon: icon.name, lambda icon: icon.mask.tobytes()):
        sets = [set(map(key, awesome.split(name))) for name in SPLITS]
        assert len(set.union(*sets)) == sum(map(len, sets)) > 1300
    assert not any(icon.name == "github" for name in SPLITS for icon in awesome.split(name))


def test_a_disc_is_never_turned(tmp_path):
    (tmp_path / "disc.svg").write_text(svg('<circle cx="5" cy="5" r="5"/>'))
    disc = icons.Icon("disc", "", drawing.rasterise(tmp_path / "disc.svg"))
    choices = [disc, *IconSet(write_icons(tmp_path / "others")).split("test")]
    records = [draw(choices, PAPER, 0, "test", index)[0] for index in range(70)]
    assert {"rotation" in record.attributes for record in records if record.icon == "disc"} == {False}
    with pytest.raises(UserError, match="visibly changes"):
        draw([disc], PAPER, 0, "test", 2)


def test_the_same_bytes_for_any_number_of_workers(tmp_path):
    source = Generated(icons=write_icons(tmp_path / "icons"), counts={"test": 14})
    trees = []
    for workers in (1, 3):
        out = tmp_path / str(workers)
        write_released(source, "test", out, workers)
        trees.append({path.relative_to(out): path.read_bytes() for path in out.rglob("*.*") if path.is_file()})
    assert trees[0] == trees[1] and Released(str(out)).count("test") == 14
    with pytest.raises(UserError, match="holds a test split already"):
        write_released(source, "test", out)
    (out / "test_info.json").write_text('{"format_version": 2}')
    with pytest.raises(UserError, match=r"test_info\.json has format version 2"):
        Released(str(out)).check("test")


def test_both_rasterisers_draw_real_icons_alike(shared, monkeypatch):
    paths = sorted((shared / "icons").rglob("*.svg"))
    assert "corrected" not in IconSet(shared / "icons").identity
    first = [np.asarray(drawing.rasterise(path), float) for path in paths]
    monkeypatch.setattr(drawing, "rasteriser", lambda: "resvg-py")
    second = [np.asarray(drawing.rasterise(path), float) for path in paths]
    assert max(np.abs(a - b).mean() for a, b in zip(first, second, strict=True)) < 0.02 * 255
    assert IconSet(shared / "icons").identity["rasteriser"] == "resvg-py"


@pytest.mark.parametrize(("text", "cause"), [("<svg", "not a valid SVG"), ("", "empty"), (svg(""), "draws nothing")])
def test_a_broken_svg_is_named_and_left_out(tmp_path, text, cause, capsys):
    (tmp_path / "Bad.SVG").write_text(text)
    with pytest.raises(UserError, match=rf"Bad\.SVG.*{cause}"):
        Generated(icons=tmp_path).check("test")
    Generated(icons=write_icons(tmp_path)).check("test")
    assert re.search(rf"Bad\.SVG.*{cause}.*left out", capsys.readouterr().err)


DISC, HOLE = '<circle cx="5" cy="5" r="4" {}/>', '<rect x="4" y="4" width="2" height="2" fill="{}"/>'
WHITE = 'fill="#fff"'
RING = '<path fill-rule="evenodd" d="M1 5a4 4 0 0 1 8 0a4 4 0 0 1 -8 0M4 4h2v2h-2z" {}/>'


@pytest.mark.parametrize(
    "text",
    [
        svg(f'<mask id="m">{DISC.format(WHITE)}{HOLE.format("#000")}</mask>' + DISC.format('mask="url(#m)"')),
        svg(DISC.format('fill="navy"') + HOLE.format("white")),
        svg('<rect width="10" height="10" fill="#fff"/>' + RING.format("")),
        svg(RING.format('fill="white"')),
        svg("<style>:root{--a: none}</style>" + RING.format('fill="var(--b, red)"') + HOLE.format("var(--a, red)")),
        '<!DOCTYPE svg [<!ENTITY ink "fill:red">]>' + svg(RING.format('style="&ink;"')),
        '\n<?xml version="1.0" encoding="iso-8859-1"?>' + svg("<title>é</title>" + RING.format("")),
        svg(RING.format("")).replace("viewBox", 'width="2cm" height="2cm" viewBox'),
    ],
)
def test_a_users_svg_looks_as_in_a_browser(tmp_path, text):
    (tmp_path / "a.svg").write_text(text, "latin-1")
    mask = drawing.rasterise_as_browser(tmp_path / "a.svg").mask
    assert [mask.getpixel((x, 96)) for x in (5, 48, 96)] == [0, 255, 0]


def test_a_full_disk_is_named_and_leaves_nothing_hidden(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    source = Generated("small", icons=write_icons(tmp_path / "icons"), counts={"test": 2})
    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(UserError, match=r"out/test_data: cannot be written \(No space"):
        write_released(source, "test", tmp_path / "out")
    assert not [path for path in (tmp_path / "out").iterdir() if path.name != ".lock"]


def test_the_builder_serves_generated_and_released_data(tmp_path):
    source = Generated("small", icons=write_icons(tmp_path / "icons"), counts={"val": 9})
    write_released(source, "val", tmp_path / "released")
    for name, origin in {"made": source, "read": Released(str(tmp_path / "released"))}.items():
        builder = OddGridBench(config=OddGridConfig(name=name, source=origin, splits=["val"]), data_dir=tmp_path)
        builder.download_and_prepare()
        examples, (record, png) = builder.as_data_source("val"), source.sample("val", 8)
        assert len(examples) == 9 and tuple(examples[8]["answer"]) == record.answer
        np.testing.assert_array_equal(examples[8]["image"][..., :3], np.asarray(Image.open(io.BytesIO(png)))[..., :3])
    assert [config.name for config in OddGridBench.BUILDER_CONFIGS] == ["paper", "small", "released"]


def test_the_model_stack_imports_no_dataset_or_torch_library():
    code = "import sys, oddgrid.vlm, oddgrid.train.step; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "tensorflow", "tensorflow_datasets", "tensorboardX", "matplotlib"} & set(loaded)
