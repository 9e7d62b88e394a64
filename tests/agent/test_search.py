"""The search, with a model that answers truthfully from pixels, is blind below a size and can count only to nine."""

import dataclasses
import json
import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from benchmarks.shuffled_replies import beside_blind
from map_agent.agent import SearchState, read_contract, search_step
from map_agent.agent.search import LEAST_BUDGET, cells, goal
from map_agent.asking import ask
from map_agent.building import build_benchmark
from map_agent.imagery import Raster, Rect
from map_agent.uhr_micro import UhrMicroBenchmark, read_dataset
from oddgrid.evaluation import evaluate
from oddgrid.rollout import Reply, replay
from oddgrid.rollout.episodes import stored_trace
from tests.uhr_micro.sighted import blobs, paint

SIZE = (3000, 2000)
# A crowd that lies across the borders of cells and of their parts.
CROWD = [Rect(x, y, x + 20, y + 20) for x in range(725, 1300, 90) for y in range(780, 1150, 90)]
GREEN, BLUES = Rect(2500, 300, 2524, 324), [Rect(300, 1700, 324, 1724), Rect(2000, 1500, 2024, 1524)]


class Plain:
    """It speaks in sentences, as small models do. Without `coordinates` it cannot give a box."""

    batch_size, settings = 8, None

    def __init__(self, coordinates=True):
        self.coordinates = coordinates

    def answer(self, requests):
        return [self._reply(request.prompt, request.images[0]) for request in requests]

    def _reply(self, prompt, image):
        if (outline := (np.array(image) == (255, 0, 0)).all(axis=2)).any():  # Only what is in the red box counts.
            image = image.crop(Rect(*Image.fromarray(outline).getbbox()).grown(-5))
        seen = [(color, Rect(*box)) for color, box in blobs(image) if color not in (None, "red")]
        if "mostly cut off" in prompt:  # All are square when whole.
            aspects = [(box.width * image.width) / (box.height * image.height) for _, box in seen]
            seen = [one for one, aspect in zip(seen, aspects, strict=True) if 0.5 < aspect < 2]
        if options := dict(re.findall(r"^([A-D])\. (\w+)", prompt, re.MULTILINE)):
            right = next(letter for letter, name in options.items() if name == seen[0][0])
            # It favours A over the truth, unless the odds are pooled over rotations.
            return Reply("A", first_token={" A": math.log(0.6), f"{right}": math.log(0.4)})
        boxes = [box for color, box in seen if color in prompt]
        if prompt.startswith("Is there"):
            return Reply("Yes." if boxes else "No, there is not.")  # No log-probabilities, like some endpoints.
        if prompt.startswith("How many"):
            return Reply(f"I can see **{min(len(boxes), 9)}** of them." if boxes else "There are none.")
        listed = json.dumps([{"bbox_2d": box} for box in boxes[:16]], indent=1)
        return Reply(f"Sure!\n```json\n{listed}\n```" if self.coordinates else "It is in the middle.")


@pytest.fixture(scope="module")
def raster(tmp_path_factory):
    path = tmp_path_factory.mktemp("scene") / "scene.tif"
    paint(SIZE, [*(("yellow", box) for box in CROWD), ("green", GREEN), *(("blue", box) for box in BLUES)]).save(path)
    return Raster(path)


def search(raster, question, budget=None, **options):
    return ask(raster, question, Plain(**options), "search", budget)


def test_a_crowd_is_split_and_nothing_is_counted_twice(raster):
    assert search(raster, "How many yellow squares are in the image?").value == len(CROWD) == 35
    assert search(raster, "How many yellow squares are inside the region [690, 690, 1310, 1230]?").value == 35
    assert search(raster, "Count the yellow squares whose centre lies to the left of x = 860 pixels.").value == 10
    regions = "in region A [690, 690, 860, 1230] and in region B [1000, 0, 2000, 700]"
    assert search(raster, f"What is the difference between the number of yellow squares {regions}?").value == 10
    found = search(raster, "Find all yellow squares in the image.").value
    assert len(found) == 35 and all(any(box.iou(Rect(*shape)) > 0.8 for shape in found) for box in CROWD)


def test_every_limit_that_was_read_bounds_the_search(raster):
    assert len(search(raster, "Find all blue squares at [200, 1600, 500, 1900].").value) == 1
    regions = "in region A [690, 690, 1310, 1230] and in region B [1000, 0, 2000, 700]"
    question = f"What is the difference between the number of yellow squares left of x = 860 pixels {regions}?"
    assert search(raster, question).value == 10
    question = (
        "Which part of the image holds the most yellow squares below y = 1040 pixels?\nA. top half\nB. bottom half"
    )
    assert search(raster, question).value == "B"


def test_a_small_box_in_the_corner_of_a_huge_image_is_not_read_as_fractions(raster):
    answer = search(raster, "Locate the only green square.")
    outcome = dataclasses.replace(answer.outcome, response="Final answer: [0.2, 0.5, 0.9, 1]")
    assert dataclasses.replace(answer, outcome=outcome).value[0] == pytest.approx((0.6, 1, 2.7, 2))


@pytest.mark.parametrize(
    ("question", "box"),
    [
        ("Locate the only green square.", GREEN),
        ("Locate the leftmost blue square.", BLUES[0]),
        ("Locate the rightmost blue square.", BLUES[1]),
        ("Locate the blue square nearest to the point [1500, 1500].", BLUES[1]),
    ],
)
def test_one_object_is_found_if_the_model_gives_coordinates(raster, question, box):
    answer = search(raster, question)
    assert answer.value[0] == pytest.approx(box, abs=1.5)
    assert [turn.call.purpose for turn in answer.outcome.turns[-2:]] == ["box", "box"], "it looks again"
    assert search(raster, question, coordinates=False).value is None, "the cell is no finding"
    state = SearchState(read_contract(question, SIZE))
    assert replay(state, search_step, json.loads(json.dumps(stored_trace(answer.outcome)))) == answer.outcome.response


@pytest.mark.parametrize(
    ("question", "options", "letter"),
    [
        ("What is the object at [2500, 300, 2524, 324]?", "blue|yellow|green", "C"),
        ("What colour is the thing at [2500, 300, 2524, 324]?", "blue|yellow|green", "C"),
        ("In which direction is the green square relative to [100, 1900]?", "lower left|north-east|upper left", "B"),
        ("Which is nearest to the point [2900, 100]?", "the yellow square|the green square", "B"),
        ("Which is farthest from the green square?", "[2400, 400]|the yellow square|[2500, 900]", "B"),
        ("Which part of the image holds the most yellow squares?", "right half|left half", "B"),
    ],
)
def test_choices_are_decided_in_code(raster, question, options, letter):
    listed = "\n".join(f"{key}. {option}" for key, option in zip("ABC", options.split("|"), strict=False))
    assert search(raster, f"{question}\n{listed}").value == letter


def test_a_score_that_comes_from_seeing_is_lost_with_other_scenes_replies(tmp_path):
    for name, count in {"one": 1, "three": 3}.items():
        boxes = [(x, 50, x + 20, 70) for x in range(50, 100 * count, 100)]
        paint((900, 900), [("green", box) for box in boxes]).save(tmp_path / f"{name}.png")
        lines = [f"{x} {y} {r} {y} {r} {b} {x} {b} green-square 0" for x, y, r, b in boxes]
        (tmp_path / f"{name}.txt").write_text("\n".join(lines))
    build_benchmark(tmp_path, tmp_path, tmp_path / "data", tasks=["GlobalCount"], max_share=0.01)
    model = Plain()
    model.settings, model.input_pixels = {}, math.prod
    evaluate(UhrMicroBenchmark(read_dataset(tmp_path / "data"), agent="search"), model, tmp_path / "run")
    # Blind, it says 3 for 1, which scores nothing, and 1 for 3, which scores a third.
    assert beside_blind(str(tmp_path / "run"), 5).rows[-1] == ["mean over tasks", "100.0", "16.7", "16.7", "16.7"]


_QUESTIONS = [
    "How many ships are there?",
    "Find all ships to the right of x = 9000 pixels.",
    "Find all ships above the line y = 700 pixels.",
    "Locate the topmost ship.",
    "Locate the ship nearest to the point [5, 5].",
    "Segment the bow inside the region [10, 10, 50, 40].",
    "What is the difference between the number of ships in [0, 0, 900, 900] and in [0, 0, 20, 9]?",
    "Which is nearest to the pier?\nA. a ship\nB. a car\nC. a tank\nD. a plane",
    "Which part holds the most cars?\nA. top left\nB. top right\nC. bottom left\nD. bottom right",
    "Seen from the one ringed in red, in which direction is the one ringed in cyan?\nA. left\nB. right",
    "What is going on here?",
    "Locate the red circle nearest to the point [5, 5]. Give four corners.",
    "Count.",
]


@given(
    st.sampled_from(_QUESTIONS),
    st.tuples(st.integers(1, 30_000), st.integers(1, 30_000)),
    st.integers(LEAST_BUDGET, 200),
    st.lists(
        st.sampled_from(["", "99", "[1, 2, 300, 400]", "[5, 5, 5, 5]", "[0.1, 0.2, 0.9, 0.3]"]) | st.text(), min_size=1
    ),
    st.randoms(use_true_random=True),
)
def test_no_reply_breaks_the_search_or_its_budget(question, size, budget, texts, random):
    state, replies, made = SearchState(read_contract(question, size), budget), (), 0
    while True:
        state, calls = search_step(state, replies)
        if isinstance(calls, str):
            break
        assert calls and all(view.footprint(size).area for call in calls for view in call.views)
        replies = tuple(
            random.choice([(), *[tuple(random.random() for _ in c.choices)] * 5]) if c.choices else random.choice(texts)
            for c in calls
        )
        made += len(calls)
    assert made <= budget and calls.startswith(("Final answer:", "Unanswered."))


@given(
    st.tuples(st.integers(50, 9000), st.integers(50, 9000)),
    st.integers(1, 30),
    st.floats(0, 0.999),
    st.floats(0, 0.999),
)
def test_every_point_has_exactly_one_cell(size, most, x, y):
    area = Rect(size[0] * x * 0.9, size[1] * y * 0.9, *size)
    covering = cells.cover(area, size, most)
    parts = [part for cell in covering for part in cells.parts(cell)]
    assert len(covering) <= most and len(parts) <= 4 * len(covering)
    assert sum(cells.owns(part, (x * size[0], y * size[1])) for part in parts) == 1


def test_what_code_cannot_check_stays_in_the_models_question():
    wanted = goal.read_goal(read_contract("How many ships are docked at the pier, below y = 40 pixels?", SIZE))
    assert (wanted.things, wanted.area) == ("ships docked at the pier", Rect(0, 40, *SIZE))
    wanted = goal.read_goal(read_contract("In the upper left quarter, how many cars are there?", SIZE))
    assert (wanted.things, wanted.area) == ("cars", Rect(0, 0, 1500, 1000))
    wanted = goal.read_goal(read_contract("Locate the car next to the leftmost building.", SIZE))
    assert (wanted.things, wanted.heading) == ("car next to the leftmost building", (0, 0))
    assert not goal.read_goal(read_contract("Locate the ship farthest from the point [9, 9].", SIZE)).things
