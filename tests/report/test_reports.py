"""The pages, in a real browser."""

import json
import os
import shutil

import numpy as np
import pytest

from map_agent.building import build_benchmark
from map_agent.uhr_micro import UhrMicroBenchmark, read_dataset
from oddgrid.bench import Generated, OddGridBenchmark, Released, write_released
from oddgrid.bench.prompts import boxed
from oddgrid.evaluation import evaluate, score_predictions
from oddgrid.report.page import Card, Gallery, write_page
from oddgrid.rollout import Reply
from tests.helpers import write_icons
from tests.uhr_micro.sighted import Sighted, paint

MARKUP = "</script><img src=x onerror=\"document.title='ran'\"><b>bold</b>"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = os.environ.get("ODDGRID_BROWSER") or shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        pytest.skip("no Chromium on PATH; set ODDGRID_BROWSER")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture
def visit(browser):
    page, trouble = browser.new_page(), []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or trouble.append(request.url))
    yield lambda folder: page.goto((folder / "report.html").as_uri()) and page
    assert not trouble and page.title() != "ran" and not page.locator("b").count()
    assert page.evaluate("[...document.images].every(image => image.naturalWidth)")


def test_the_grid_report_finds_a_planted_threshold_and_draws_both_cells(tmp_path, visit):
    source = Generated("small", icons=write_icons(tmp_path / "icons"), counts={"test": 280})
    write_released(source, "test", tmp_path / "data")
    records = Released(str(tmp_path / "data")).records("test")

    def reply(record):  # Right for colour distances above 42; otherwise one row off.
        row, column = record.answer
        return boxed(record.answer if (record.differences.color or 0) > 42 else (row % record.grid[0] + 1, column))

    replies = [{"id": record.id, "response": reply(record)} for record in records[1:]]
    (tmp_path / "p.json").write_text(json.dumps([{"id": records[0].id, "response": MARKUP}, *replies]))
    benchmark = OddGridBenchmark(Released(str(tmp_path / "data")))
    results = score_predictions(benchmark, tmp_path / "p.json", tmp_path / "out")
    assert results["thresholds"]["color"] == pytest.approx(42, abs=1) and results["thresholds"]["size"] is None
    assert results["interval"][0] < results["overall"] < results["interval"][1]

    page = visit(tmp_path / "out")
    assert "published" not in page.inner_text("body") and "How far off" in page.inner_text("body")
    page.select_option("select[name=verdict]", "unparsed")
    assert page.inner_text("output") == "1 to 1 of 1" and MARKUP in page.inner_text("article")
    page.select_option("select[name=verdict]", "wrong")
    page.click("button[name=next]")
    assert page.inner_text("output").startswith("13 to 24")
    record = next(record for record in records if record.id == page.inner_text("article h3"))
    picture, truth, answer = (
        page.locator(f"article {part}").first.bounding_box() for part in ("img", ".truth", ".answer")
    )
    x, y, width, height = np.array(record.box) * picture["width"] / record.image_size[0]
    assert 0 < picture["x"] + x + width / 2 - truth["x"] < truth["width"]
    assert 0 < picture["y"] + y + height / 2 - truth["y"] < truth["height"]
    assert answer["x"] == truth["x"] and answer["y"] != truth["y"]


def test_the_aerial_report_attributes_failures_and_shows_each_call(tmp_path, visit):
    class Flawed(Sighted):
        def answer(self, requests):
            lies = {"blue squares are inside": "7", "blue squares are in the": MARKUP, "red squares are in the": "0"}
            told = [
                next((lie for cue, lie in lies.items() if cue in r.prompt.replace("in this view", "inside")), None)
                for r in requests
            ]
            return [Reply(lie) if lie else reply for lie, reply in zip(told, super().answer(requests), strict=True)]

    squares = {"red": (10, 10, 30, 30), "blue": (3000, 1500, 3020, 1520)}
    paint((6000, 4000), squares.items()).save(tmp_path / "a.png", compress_level=1)
    lines = [f"{x} {y} {r} {y} {r} {b} {x} {b} {color}-square 0" for color, (x, y, r, b) in squares.items()]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    build_benchmark(tmp_path, tmp_path, tmp_path / "data", tasks=["GlobalCount", "RegionCount"])
    dataset = read_dataset(tmp_path / "data")
    outcomes = evaluate(UhrMicroBenchmark(dataset), Flawed(), tmp_path / "out")["outcomes"]
    assert {task.partition("/")[2]: {name for name, n in own.items() if n} for task, own in outcomes.items()} == {
        "GlobalCount": {"unparsed", "never looked there"},
        "RegionCount": {"right", "looked and misread"},
    }
    direct = evaluate(UhrMicroBenchmark(dataset, agent="direct"), Flawed(), tmp_path / "direct")["outcomes"]
    assert direct["Count/RegionCount"]["never looked there"] == 2

    page = visit(tmp_path / "out")
    assert page.locator("img[alt='Score against the target\\'s size']").count() == 1
    page.select_option("select[name=outcome]", "unparsed")
    assert MARKUP in page.inner_text("article dl") and page.locator(".mark.looked").count() >= 4
    frame, picture = (page.locator(part).first.bounding_box() for part in (".frame", ".frame img"))
    assert frame == pytest.approx(picture, abs=1), "marks are placed within the frame"
    captions = page.locator(".steps figcaption").all_inner_texts()
    assert captions[0].startswith("1. propose") and "compose" in captions[-1]


def test_a_page_of_11000_samples_opens_and_filters_quickly(tmp_path, visit):
    cards = [Card(f"q{n}", {"task": f"t{n % 16}"}, {"reply": f"{n} " + "word " * 60}) for n in range(11_000)]
    cards[0] = Card(MARKUP, {"task": MARKUP}, {"reply": "x" * 10**6})
    write_page(tmp_path / "report.html", MARKUP, [Gallery("All", cards)], settings={MARKUP: MARKUP})
    page = visit(tmp_path)
    assert page.locator("*").count() < 400, "only one page of cards is ever built"
    page.fill("input", "10999 ")
    assert page.inner_text("article h3") == "q10999" and (tmp_path / "report.html").stat().st_size < 5e6
