"""What is read from questions and replies, and what is not."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from map_agent.agent import AnswerType, Contract, Situation, loose, read_contract
from oddgrid.reading import CutOff, read_choice, read_count, read_options, read_shapes
from oddgrid.rollout import Reply
from oddgrid.rollout.choices import choice_probabilities

SIZE = (4000, 3000)
OPTIONS = dict(zip("ABCDE", ("ship", "cargo ship", "plane", "car", "none of these"), strict=True))
TYPES = {
    "count": [
        "Tally the buses",
        "How many cars are in (A) the lot and (B) the street?",
        "How many more cars are in A than in B?\nA: [0, 0, 9, 9]\nB: [9, 9, 20, 20]",
        "Please count parked cars.",
        "What is the number of ships?",
        "Give the total number of small vehicles in the image.",
        "Near the pier, how many boats are moored?",
        "How many ships are in the boxes [0,0,9,9] and [20,20,40,40]?",
    ],
    "box set": [
        "Mark the trucks",
        "Mark the trucks please",
        "Locate ships longer than 100 m",
        "Outline the buildings",
        "Locate the parked cars near the hall.",
        "Find every tugboat.",
        "Where are the storage tanks?",
        "Give bounding boxes for the planes.",
    ],
    "box": [
        "Mark the bus",
        "Locate the red car next to the buildings.",
        "Where is the control tower?",
        "Find the pier",
    ],
    "text": [
        "What is the phone number of the shop?",
        "What is the number of the runway?",
        "What is the tail number of planes here?",
        "Find the colour of the roof.",
        "Find out whether the bridge is open.",
        "Where is the ship heading?",
        "Is the number of cars greater than the number of vans?",
        "Is there a box truck?",
        "What is written on the box?",
        "What kind of location is this?",
        "How many ships are there and what colour are they?",
        "Enumerate the boats.",
        "What colour is the car in the bounding box [10,10,200,200]?",
        "What color is the truck with boxes?",
        "Where is this photo taken?",
        "Find the distance from the ship to the pier",
        "图中有几艘船？",  # noqa: RUF001
    ],
}


@pytest.mark.parametrize(("answer", "question"), [(kind, one) for kind, own in TYPES.items() for one in own])
def test_a_type_is_read_only_where_the_wording_leaves_no_doubt(answer, question):
    contract = read_contract(question, SIZE)
    assert contract.answer == answer and Contract.from_stored(contract.stored) == contract


def test_a_known_type_overrides_the_wording():
    contract = read_contract(
        "Ships?\nA: [0, 0, 9, 9]\nB: [20, 20, 40, 40]\nGive the difference.", SIZE, AnswerType.COUNT
    )
    assert (contract.answer, contract.situation, len(contract.given)) == ("count", Situation.DIFFERENCE, 2)


@pytest.mark.parametrize(
    "place",
    [
        "parked at this airport",
        "at the airport",
        "outside the region [10, 10, 500, 500]",
        "not in [10, 10, 500, 500]",
        "there, besides those in [10, 10, 500, 500]",
        "there, leaving out the region [10, 10, 500, 500]",
        "north of the region [10, 900, 500, 1500]",
        "in [733600, 3724000, 733900, 3724300]",
    ],
)
def test_a_count_is_not_narrowed_to_a_place_that_it_is_not_about(place):
    contract = read_contract(f"How many planes are {place}?", SIZE)
    assert (contract.situation, contract.given) == (Situation.SCENE, ())


@pytest.mark.parametrize(
    ("question", "situation", "regions"),
    [
        ("How many cars that differ in colour are in [0, 0, 90, 90] and [200, 0, 300, 90]?", None, 2),
        ("By how many do the counts of cars in [0, 0, 90, 90] and [200, 0, 300, 90] differ?", Situation.DIFFERENCE, 2),
        ("How many cars near a tree are inside [0, 0, 90, 90]?", Situation.REGION, 1),
        ("How many cars parked outside a garage are in [0, 0, 90, 90]?", Situation.REGION, 1),
    ],
)
def test_no_region_is_lost_and_no_subtraction_is_made_up(question, situation, regions):
    contract = read_contract(question, SIZE)
    assert len(contract.given) == regions
    assert contract.situation is situation if situation else contract.situation is not Situation.DIFFERENCE


@pytest.mark.parametrize(
    "form", ["\n{}. {}", " {}. {}", " ({}) {}", " {}) {},", "\n({}) {}", " {}: {}", "\n{small}) {1}", " ({small}) {1}"]
)
def test_options_run_to_h_on_one_line_or_many(form):
    options = dict(zip("ABCDEFGH", ["red", "dark blue", "3.5 m", "St. Anne", "5", "6", "7", "8"], strict=True))
    listed = "".join(form.format(letter, words, small=letter.lower()) for letter, words in options.items())
    contract = read_contract(
        f"Which is it?{listed.rstrip(',')} Answer with a letter.".replace("8 ", "8\n", form[0] == "\n"), SIZE
    )
    assert (contract.letters, read_options(contract.question)) == ("ABCDEFGH", options)


@pytest.mark.parametrize(
    ("reply", "count"),
    [
        ("I see 2 by the pier and 1 further out. So the count is <|begin_of_box|>3<|end_of_box|>.", 3),
        ("2 here, 1 there: $\\boxed{\\text{3}}$", 3),
        ("<thinking>1, 2</thinking>There are three.", 3),
        ("Perhaps 7.◁/think▷3", 3),
        ("[THINK]Answer: 9[/THINK] **3** ships", 3),
        ("图中有3艘船。", 3),
        ("Final answer\uff1a\uff13", 3),
        ("There are 2 on the left and 1 on the right, for a total of 3.", 3),
        ("There are 3 ships, 2 of which are red.", 3),
        ("There are 3 ships inside [50, 50, 250, 250].", 3),
        ("Twenty-three cars are visible in the picture.", 23),
        ("1,204", 1204),
        ("Answer: 7 (3 left, 4 right)", 7),
        ('{"answer": 7, "confidence": 90}', 7),
        ("Number of ships: 7", 7),
        ("There are 12 cars. I hope this answer is helpful.", 12),
        ("图中有三辆车,没有卡车", 3),
        ('{"count": 3}', 3),
        ("There are no ships.", 0),
        ("I don't see any ships.", 0),
        (CutOff("There are 3 ships. The first one is"), 3),
        (CutOff("Hm, 9?</think>3"), 3),
        *(
            (reply, None)
            for reply in (
                "",
                "I see 2 by the pier and 1 further out.",
                "I have no idea.",
                "Sorry, I cannot count them in one picture.",
                "There are more than 10.",
                "3-5",
                "The cars are not visible at this resolution.",
                "There are no cars on the left, but several on the right.",
                "This is one of the busiest ports, and its largest ship is 200 m long.",
                "Total: 5 + 3 + 4",
                "-3",
                "<think>There are 3",
                "grid which one Row no Column {{ odd",
                CutOff("Okay, so I see 1 by the pier"),
            )
        ),
    ],
)
def test_counts(reply, count):
    assert read_count(reply) == count


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("Final answer: E", "E"),
        ("Not A. <answer>(c)</answer>", "C"),
        ("**B**. cargo ship", "B"),
        ("I would choose option D.", "D"),
        ("A cargo ship is moored there.", "B"),
        ("答案是\uff23", "C"),
        ("C.\n\nIt cannot be B.", "C"),
        ("Option A is wrong. It is a plane.", "C"),
        ("A is incorrect. B is incorrect. C is correct.", "C"),
        ("(A) is unlikely; the correct option is (C).", "C"),
        ("Answer: C because it has wings", "C"),
        ("Answer: C\n\nA. ship: no\nB. cargo ship: no", "C"),
        *(
            (reply, None)
            for reply in ("F", "It is not (B).", "A or B", "It is not a plane.", "xq B zz {{", "A. ship\nB. cargo ship")
        ),
    ],
)
def test_choices(reply, letter):
    assert read_choice(reply, OPTIONS) == letter


@pytest.mark.parametrize(
    "reply",
    [
        '```json\n[{"box_2d": [20, 10, 40, 30], "label": "ship 1"}]\n```',
        '[{"bbox_2d": [10, 20, 30, 40]}]',
        "Not [1, 2, 3, 4] but <|begin_of_box|>[[10,20,30,40]]<|end_of_box|>",
        "<|box_start|>(10,20),(30,40)<|box_end|>",
        '{"ymin": 20, "xmin": 10, "ymax": 40, "xmax": 30}',
        '{"x": 10, "y": 20, "width": 20, "height": 20}',
        "It is at x1=10, y1=20, x2=30, y2=40.",
        "[0.01, 0.02, 0.03, 0.04]",
        "[30, 40, 10, 20]",
        "In region [0,0,500,500], the ship is at [10,20,30,40]",
        "**box_2d**: [20, 10, 40, 30]",
        "x_min: 10, x_max: 30, y_min: 20, y_max: 40",
        "[x, y, width, height] = [10, 20, 20, 20]",
        "10 20 30 40",
    ],
)
def test_boxes(reply):
    assert loose.read_units(reply) == (pytest.approx((10, 20, 30, 40)),)


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "Ships 1, 2, 3, 4 are visible.",
        "In 2019, 3 of 12 ships sailed 40 km.",
        "[10, 20, 3000, 4000]",
        "[0, 0, 0, 0]",
    ],
)
def test_what_is_no_box(reply):
    assert loose.read_units(reply) is None and loose.read_units("There is no ship in the region [1, 2, 50, 80].") == ()


def test_next_to_nothing_is_read_from_gibberish():
    random, vocabulary = np.random.default_rng(0), "Row Column one two no 3 17 B odd grid {{ } the \\box which xq"
    words = vocabulary.split()
    texts = [" ".join(random.choice(words, 12)) for _ in range(300)]
    found = [(read_count(text), read_choice(text, OPTIONS), read_shapes(text)) for text in texts]
    assert set(found) == {(None, None, None)}


@given(st.lists(st.sampled_from([*"[](){},.:-\n 1A", "</think>", "box_2d", "total", "x1", "\\boxed{"]) | st.text()))
def test_no_text_breaks_a_reader(pieces):
    text = "".join(pieces)
    assert (read_count(text) or 0) >= 0 and read_choice(text, OPTIONS) in (None, *OPTIONS)
    assert all(0 <= value <= 1000 for shape in loose.read_units(text) or () for value in shape)
    assert read_contract(text, SIZE).answer in AnswerType


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (Reply("Magenta.", first_token={"Mag": math.log(0.6), " red": math.log(0.2)}), (0.25, 0.75, 0)),
        (Reply("Red", first_token={"Red": math.log(0.6), "Mag": math.log(0.2), "Ma": -0.1}), (0.75, 0.25, 0)),
        (Reply("Not red.</think>Maroon", first_token={"Red": -1.0}), (0, 0, 1)),
        (Reply("It is magenta."), (0, 1, 0)),
        (Reply(""), ()),
        (Reply("Either maroon or red"), ()),
        (Reply("Okay, is it red", finish_reason="length"), ()),
    ],
)
def test_the_probabilities_of_choices(reply, expected):
    assert choice_probabilities(reply, ("red", "magenta", "maroon")) == expected
