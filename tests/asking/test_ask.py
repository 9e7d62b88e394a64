"""`map-agent ask`, as an analyst runs it."""

import base64
import io
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.warp
import shapely.geometry
from PIL import Image

from map_agent.cli import ask as command
from map_agent.cli import main
from tests.endpoint import reply
from tests.helpers import read_rows, write_geotiff
from tests.uhr_micro.sighted import Sighted, paint

AGENTS = ("direct", "map", "search")
SQUARES = [("green", (100, 120, 140, 150)), ("green", (400, 300, 440, 330))]


@pytest.fixture
def scene(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return str(write_geotiff("scene.tif", np.moveaxis(np.asarray(paint((600, 400), SQUARES)), 2, 0)))


@pytest.fixture
def sighted(monkeypatch):
    loaded = []
    monkeypatch.setattr(command, "open_model", lambda flags: loaded.append(flags) or Sighted())
    return loaded


@pytest.fixture
def run(capsys, tmp_path):
    """The exit status, and what was printed to each stream."""

    def run(*arguments):
        try:
            main.main(["ask", f"--out={tmp_path / f'out{len(list(tmp_path.iterdir()))}'}", *arguments])
            status = 0
        except SystemExit as end:
            status = end.code
        return status, *(text.strip() for text in capsys.readouterr())

    return run


def in_degrees(path, box):
    with rasterio.open(path) as dataset:
        xs, ys = rasterio.transform.xy(dataset.transform, box[1::2], box[::2], offset="ul")
        return np.transpose(rasterio.warp.transform(dataset.crs, "EPSG:4326", xs, ys)).ravel().tolist()


def read_features(path="found.geojson"):
    stored = json.loads(Path(path).read_text())
    assert stored.keys() == {"type", "features"}
    return [(shapely.geometry.shape(one["geometry"]), one["properties"]) for one in stored["features"]]


@pytest.mark.parametrize("area", [[], ["--area=733701,3724689,734001,3725100"]])
def test_a_box_in_a_real_geotiff_lands_where_it_is_on_the_ground(shared, server, run, tmp_path, area):
    folder = shared / "aerial/geotiff"
    truths = [
        shapely.geometry.shape(one) for one in json.loads((folder / "geotiff_labels.geojson").read_text())["features"]
    ]
    shown = (733701, 3724689, 734001, 3725100) if area else (733601, 3724689, 734051, 3725139)
    west, south, east, north = next(one.bounds for one in truths if shapely.box(*shown).contains(one))
    across, down = 1000 / (shown[2] - shown[0]), 1000 / (shown[3] - shown[1])
    units = [
        (west - shown[0]) * across,
        (shown[3] - north) * down,
        (east - shown[0]) * across,
        (shown[3] - south) * down,
    ]
    server.usual, out = reply(json.dumps(units)), tmp_path / "found.geojson"
    flags = [*server.flags, "--agent=direct", f"--geojson={out}", *area]
    assert run(str(folder / "sample_geotiff.tif"), "Locate the house.", *flags)[0] == 0
    ((polygon, properties),) = read_features(out)
    back = shapely.geometry.shape(rasterio.warp.transform_geom("EPSG:4326", "EPSG:32616", polygon))
    assert back.bounds == pytest.approx((west, south, east, north), abs=0.05), "a pixel is half a metre"
    assert polygon.exterior.is_ccw and properties["kind"] == "finding"


def test_a_place_may_be_in_pixels_on_the_map_or_in_geojson(scene, sighted, run, tmp_path):
    degrees = in_degrees(scene, (350, 250, 500, 380))
    triangle = np.reshape(in_degrees(scene, (590, 10, 590, 390, 10, 390)), (3, 2))
    (tmp_path / "area.json").write_text(json.dumps(shapely.geometry.mapping(shapely.Polygon(triangle))))
    for words, flags in [
        ("inside [350, 250, 500, 380]", []),
        ("inside [733775, 3724810, 733850, 3724875]", []),
        (f"inside {degrees}", []),
        (f"inside {degrees}", ["--crs=EPSG:4326"]),
        ("in the image", ["--area=733775,3724810,733850,3724875"]),
        ("in the image", [f"--area={str(degrees)[1:-1]}"]),
        ("in the image", ["--area=area.json"]),
    ]:
        status, printed, _ = run(scene, f"Find all green squares {words}.", *flags)
        assert (status, json.loads(printed)) == (0, pytest.approx(SQUARES[1][1], abs=1)), words


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["How many cars are in [500000, 4000000, 500100, 4000100]?"], "lies outside"),
        (["How many cars are in [4.35, 51.87, 4.36, 51.88]?"], "too small"),
        (["How many cars are in [10.51, 48.12, 12.73, 49.34]?"], "too small"),
        (["How many cars are in [500100 3999900 500300 3999700]?"], "lies outside"),
        (["How many cars are in 500100, 3999900, 500300, 3999700?"], "lies outside"),
        (["How many cars are in (0.1, 0.2, 0.5, 0.6)?"], "too small"),
        (["How many cars are left of x = 733700?"], "must be in pixels"),
        (["How many cars are in [1, 2, 30, 40]?", "--area=1,2,30,40"], "not in both"),
        (["How many cars?", "--area=1,2,30,40", "--crs=http://127.0.0.1/crs"], "not a known coordinate"),
        (["Which?", "--answer=choice"], "needs lettered options"),
        (["How", "many", "cars?"], "Put quotes"),
        (["Which?", "--geojson=scene.tif"], "exists already"),
        (["plain.png", "Which?", "--geojson=a.json"], "plain.png has no coordinate reference system"),
    ],
)
def test_a_mistake_is_refused_before_the_model_loads(scene, sighted, run, arguments, message):
    paint((9, 9), []).save("plain.png")
    status, printed, said = run(scene, *arguments)
    assert (status, printed, sighted) == (1, "", []) and message in said


def test_many_images_and_questions_share_one_model(scene, sighted, run, capsys):
    write_geotiff("empty.tif", np.full((3, 400, 600), 90, np.uint8))  # The same place, and so no tile of a mosaic.
    questions = ["How many green squares are in the image?", "Locate the green square."]
    status, _, said = run(".", questions[0], "--geojson=found.geojson", questions[1], "--out=all", "--agent=direct")
    assert (status, len(sighted)) == (1, 1) and "1 of the 4 questions have no answer" in said
    assert [row["answer"] for row in read_rows("all/answers.jsonl")][:3] == [0, None, 2]
    assert [own["kind"] for _, own in read_features()] == ["answer", "unanswered", "answer", "finding"]
    assert "found.geojson has 1 finding(s), 2 other answer(s) and 1 unanswered question(s)" in said
    main.main(["replay", "all"])
    assert "4 trace(s) replayed" in capsys.readouterr().out


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize("text", ["", "lorem one ipsum B dolor no sit 7 amet"])
def test_no_readable_reply_is_no_answer(scene, server, run, agent, text):
    server.usual = reply(text)
    for question in [
        "Locate the ship.",
        "Find all ships.",
        "How many ships are there?",
        "What is the object at [5, 5, 40, 40]? A. a van B. a bus",
        "Which is nearest to the pier? A. the van B. the bus",
    ]:
        status, printed, said = run(scene, question, *server.flags, f"--agent={agent}")
        assert (status, printed) == (1, "") and "No usable answer" in said, question
        assert agent == "direct" or "replies could not be read" in said


@pytest.mark.parametrize("agent", ["direct", "map"])
@pytest.mark.parametrize(
    ("question", "words"),
    [
        (
            "What color is the car nearest to the bridge? A. red B. blue C. green D. grey E. white",
            "What color is the car nearest to the bridge?",
        ),
        (
            "What kind of damage does the roof at [5, 5, 40, 40] show? A. 1 B. 2 C. 3 D. 4 E. 5",
            "kind of damage does the roof",
        ),
        ("What is the phone number of the shop?", "What is the phone number of the shop?"),
        ("Leaving out trucks, how many vehicles are there?", "Leaving out trucks, how many vehicles"),
        ("How many vans are outside the region [5, 5, 40, 40]?", "How many vans are outside the region ["),
    ],
)
def test_when_in_doubt_the_model_gets_the_users_words(scene, server, run, agent, question, words):
    server.usual = reply("Final answer: E" if "A." in question else "Final answer: 7")
    status, printed, said = run(scene, question, *server.flags, f"--agent={agent}")
    assert (status, printed) == (0, "E" if "A." in question else "7") and "Read as asking for" in said
    assert words in server.prompts[-1] and "lenient" not in said


def test_a_search_that_finds_nothing_in_the_area_says_so_on_the_map(scene, server, run, tmp_path):
    triangle = np.reshape(in_degrees(scene, (590, 10, 590, 390, 10, 390)), (3, 2))
    (tmp_path / "area.json").write_text(json.dumps(shapely.geometry.mapping(shapely.Polygon(triangle))))
    server.usual, flags = reply("[[10, 10, 50, 50]]"), ["--agent=direct", "--area=area.json", "--geojson=found.geojson"]
    assert run(scene, "Find all ships.", *server.flags, *flags)[:2] == (0, "None found.")
    ((_, properties),) = read_features()
    assert properties["answer"] == "None found." and "1 box(es) lay outside" in properties["caveats"]


def test_the_answers_type_can_be_given(scene, server, run):
    server.usual = reply("There are 4.")
    assert run(scene, "Enumerate the boats.", *server.flags, "--agent=direct")[1] == "There are 4."
    assert run(scene, "Enumerate the boats.", *server.flags, "--agent=direct", "--answer=COUNT")[1] == "4"


@pytest.mark.parametrize("agent", AGENTS)
def test_a_model_that_reasons_needs_room_and_is_told_so(scene, server, run, agent):
    thought = "Okay, no hurry. I see 1 by the pier"
    server.usual = lambda body: reply(f"{thought}</think>3") if body["max_tokens"] > 9000 else reply(thought, "length")
    arguments = scene, "How many ships are inside [50,50,250,250]?", *server.flags, f"--agent={agent}"
    status, printed, said = run(*arguments)
    assert (status, printed) == (1, "") and "raise --max_tokens" in said
    assert run(*arguments, "--max_tokens=9999")[:2] == (0, "3")


def test_a_phone_photo_is_shown_upright(server, run, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    paint((96, 64), []).save(tmp_path / "phone.jpg", exif=exif)
    run(str(tmp_path / "phone.jpg"), "What is it?", *server.flags, "--agent=direct")
    url = server.bodies[0]["messages"][0]["content"][0]["image_url"]["url"]
    assert Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).size == (64, 96)


@pytest.mark.slow
def test_ctrl_c_ends_a_call_that_hangs(scene, server):
    server.usual = 600.0
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "  # A background job has none.
    code += "from map_agent.cli.main import main; main()"
    with subprocess.Popen([sys.executable, "-c", code, "ask", scene, "What is it?", *server.flags]) as child:
        while not server.bodies and child.poll() is None:
            time.sleep(0.05)
        child.send_signal(signal.SIGINT)
        assert child.wait(60) == 130
