"""`map-agent ask` as it surveys a scene: what it says, what it refuses, and how it resumes."""

import json
from pathlib import Path

import numpy as np
import pytest
import rasterio

from map_agent.cli import ask as command
from map_agent.cli import main
from map_agent.imagery import Raster, Rect, mosaic
from oddgrid.io.errors import UserError
from tests.endpoint import reply
from tests.helpers import write_geotiff
from tests.search.world import TRANSFORMS, Seeing, Thing, boxes_of, paint, scatter, write_scene

SIZE = (2000, 1400)
THINGS = scatter(2, SIZE, tile=1024)
COUNT = str(len(boxes_of(THINGS, "car")))


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """The exit status, and what was printed to each stream."""
    monkeypatch.chdir(tmp_path)
    write_scene("scene.tif", THINGS, SIZE)

    def run(*arguments, model=None):
        if model:
            monkeypatch.setattr(command, "open_model", lambda flags: model)
        try:
            status = main.main(["ask", *arguments]) or 0
        except SystemExit as end:
            status = end.code
        return status, *(text.strip() for text in capsys.readouterr())

    return run


def test_by_default_it_sweeps_and_says_what_it_will_do_and_what_it_saw(run, server, capsys):
    server.usual = Seeing()
    status, printed, said = run("scene.tif", "How many cars are there?", *server.flags, "--geojson=a.json", "--out=out")
    assert (status, printed) == (0, COUNT)
    assert said.index('count each "cars". The sweep takes up to 6 call(s)') < said.index("Saw 100% of the area at full")
    answer, *found = (one["properties"] for one in json.loads(Path("a.json").read_text())["features"])
    assert (answer["answer"], answer["seen"], answer["scale"], len(found)) == (int(COUNT), 1, 1, int(COUNT))
    assert "Saw 100% of the area" in Path("out/report.html").read_text()
    main.main(["replay", "out"])
    assert "1 trace(s) replayed" in capsys.readouterr().out


def test_a_count_from_a_few_looks_is_called_a_lower_bound(run, server):
    write_scene("wide.tif", [], (6000, 4000))
    server.usual = reply("Final answer: 33")
    status, printed, said = run(
        "wide.tif", "How many cars are there?", *server.flags, "--agent=map", "--geojson=a.json"
    )
    assert (status, printed) == (0, "33") and "lower bound" in said and "Saw 17.4% of the area" in said
    assert json.loads(Path("a.json").read_text())["features"][0]["properties"]["lower_bound"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--object=car", "--budget=5"], "That takes 6 calls"),
        (["--object=car", "--within=5m"], "it needs near"),
        (["--object=car", "--near=pier", "--within=5"], "with its unit"),
        (["How many cars are there?", "--within=5m"], "goes with --object"),
        (["How many cars have appeared since 2020?"], "--near=NOUN|X,Y"),
        (["--object=car", "--near=10.03,59.99", "--answer=distance"], "lies outside"),
        (["--object=car", "--near=33.66N,117.0W", "--answer=distance"], "takes a noun, or a point"),
        (["--object=car", "--agent=map"], "is for --agent=search"),
    ],
)
def test_what_cannot_be_done_is_refused_before_any_call(run, arguments, message):
    status, printed, said = run("scene.tif", *arguments, model=(model := Seeing()))
    assert (status, printed, model.prompts) == (1, "", []) and message in said


def test_a_condition_that_the_query_cannot_hold_is_refused_with_the_flags(run):
    model = Seeing(plans={(question := "How many cars are on the runway?"): {"unsupported": "on the runway"}})
    status, printed, said = run("scene.tif", question, model=model)
    assert (status, printed, len(model.prompts)) == (1, "", 1) and '"on the runway"' in said and "--object=NOUN" in said


def test_ground_without_data_is_not_taken_for_empty(run):
    pixels = np.moveaxis(paint([Thing("red", Rect(50, 50, 70, 62))], (1024, 1024)), 2, 0)
    write_geotiff("half.tif", pixels, mask=np.repeat([[True], [False]], 512, axis=0).repeat(1024, axis=1))
    status, printed, said = run("half.tif", "--object=car", "--answer=density", model=Seeing())
    assert float(printed.split()[0]) == pytest.approx(1e6 / (512 * 256), rel=0.01) and "no data for 50%" in said
    status, _, said = run("half.tif", "--object=car", "--answer=exists", "--area=100,700,800,900")
    assert status == 1 and "no data in that area" in said


def test_images_of_nearly_one_place_are_not_merged_unasked(run):
    Path("dates").mkdir()
    for shift in (0, 6):
        placed = TRANSFORMS["north-up"] @ rasterio.Affine.translation(shift, 0)
        write_geotiff(f"dates/{shift}.tif", np.zeros((3, 99, 99), np.uint8), transform=placed)
    assert "--mosaic=false if" in run("dates", "--object=car", model=Seeing())[2]


def test_the_same_command_resumes(run):
    run("scene.tif", "--object=car", "--out=whole", model=(whole := Seeing()))
    assert run("scene.tif", "--object=car", model=Seeing(dies_after=7))[0] == 130
    status, printed, said = run("scene.tif", "--object=car", model=(rest := Seeing()))
    assert (status, printed) == (0, COUNT) and "Resuming" in said and len(rest.prompts) <= len(whole.prompts) - 6
    assert len(list(Path("runs/ask").iterdir())) == 1
    assert "is not empty" in run("scene.tif", "--object=car", "--out=whole")[2]


def test_overlapping_tiles_are_one_mosaic_as_a_folder_or_a_vrt(run):
    Path("tiles").mkdir()
    for left, top in [(0, 0), (800, 0), (0, 500), (800, 500)]:
        pixels = np.moveaxis(paint(THINGS, SIZE)[top : top + 900, left : left + 1200], 2, 0)
        placed = TRANSFORMS["north-up"] @ rasterio.Affine.translation(left, top)
        write_geotiff(f"tiles/{left}-{top}.tif", pixels, transform=placed)
    Path("all.vrt").write_bytes(mosaic.vrt_of(Path("tiles")))
    for name in ("tiles", "all.vrt"):
        assert run(name, "--object=car", model=Seeing())[:2] == (0, COUNT)
    assert run("tiles", "--object=car", "--mosaic=false")[1].count(".tif") == 4


@pytest.mark.parametrize(
    "inside",
    [
        "<SimpleSource><SourceFilename>/vsicurl/http://127.0.0.1:9/a.tif</SourceFilename></SimpleSource>",
        '<SimpleSource><SourceFilename relativeToVRT="1">a.vrt</SourceFilename></SimpleSource>',
        "<PixelFunctionLanguage>Python</PixelFunctionLanguage>",
    ],
)
def test_a_vrt_names_local_images_and_nothing_else(tmp_path, inside):
    band = f'<VRTRasterBand dataType="Byte" band="1">{inside}</VRTRasterBand>'
    (tmp_path / "a.vrt").write_text(f'<VRTDataset rasterXSize="9" rasterYSize="9">{band}</VRTDataset>')
    with pytest.raises(UserError, match=r"a\.vrt"):
        Raster(tmp_path / "a.vrt")
