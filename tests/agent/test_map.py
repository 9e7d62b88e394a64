"""Each branch of the method, driven by scripted replies."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from map_agent.agent import AnswerType, Situation, State, map_step, placement, read_contract, rewriting
from map_agent.agent.replies import Missing, read_points, read_value
from map_agent.agent.state import MapSettings
from map_agent.imagery import Rect, views

SIZE = (10_000, 10_000)
OPTIONS = "\nA. ship\nB. plane\nC. car\nD. tank\nAnswer with the letter of one option."
REGION_COUNT = "How many vans stand inside [600,400,1500,1000]? Give a number."
REGION_SET = "Find all vans inside the region [1000,1000,3000,2000]. Answer with a list of boxes."
REGION_BOX = "Segment the cab of the truck inside the region [1000,1000,1100,1100]. Answer with one box."
TARGET = f"What is the object at [5000,5000,5020,5040]?{OPTIONS}"
DIFFERENCE = "What is the difference in the number of vans between [0,0,900,900] and [5000,5000,{0},{0}]?"
SCENE_SET = "Find every tugboat. Give boxes."
GROUNDING = "Box the red crane as [x1,y1,x2,y2]."
PLACE_COUNT = "Count the vans to the left of 5000 pixels."
FOUR = "[[100,100],[900,100],[100,900],[900,900]]"


def run(question, size=SIZE, settings=MapSettings(), **script):
    """Replies come from the script by purpose, in turn; the last one repeats. Returns the answer and the calls."""
    script = {purpose: [replies] if isinstance(replies, str) else list(replies) for purpose, replies in script.items()}
    state, replies, made = State(read_contract(question, size), settings), (), []
    while True:
        state, wanted = map_step(state, replies)
        if isinstance(wanted, str):
            return wanted, made
        made += wanted
        queues = [script.get(call.purpose, ["?"]) for call in wanted]
        replies = tuple(queue.pop(0) if len(queue) > 1 else queue[0] for queue in queues)


def purposes(calls):
    return " ".join(call.purpose for call in calls)


def look(**changes):
    return json.dumps(
        {"decision": "look", "gap": "coverage", "views": [1], "box": [480, 480, 540, 540], "point": [500, 500]}
        | changes
    )


@pytest.mark.parametrize(
    ("question", "answer", "situation", "points", "audited", "marked"),
    [
        (REGION_COUNT, "count", Situation.REGION, None, True, True),
        (REGION_SET, "box set", Situation.REGION, None, True, True),
        (REGION_BOX, "box", Situation.REGION, None, False, True),
        (TARGET, "choice", Situation.TARGET, None, False, True),
        (DIFFERENCE.format(5900), "count", Situation.DIFFERENCE, None, False, True),
        ("How many more vans are in [0,0,9,9] than in the yard?", "count", Situation.DIFFERENCE, (2, 2), False, True),
        (
            f"In which direction is the ship from the pier?{OPTIONS}",
            "choice",
            Situation.DIRECTION,
            (2, 2),
            False,
            False,
        ),
        (f"Which is nearest to the pier?{OPTIONS}", "choice", Situation.LAYOUT, (4, 8), True, False),
        ("How many vans are in the image?", "count", Situation.SCENE, (4, 8), False, True),
        (SCENE_SET, "box set", Situation.SCENE, (4, 8), True, True),
        (PLACE_COUNT, "count", Situation.PLACE, (1, 2), True, False),
        ("Find all vans near the pier.", "box set", Situation.PLACE, (4, 8), True, False),
        ("How many vans are red?", "count", Situation.SCENE, (4, 8), False, True),
        (GROUNDING, "box", Situation.OTHER, (1, 2), False, True),
        ("Locate the van nearest to the point [5, 5].", "box", Situation.OTHER, (1, 2), False, True),
        ("Locate the van nearest to the plane in [5, 5, 9, 9].", "box", Situation.OTHER, (1, 2), False, True),
        ("Locate the crane. Give [x1,y1,x2,y2] in integer pixels.", "box", Situation.OTHER, (1, 2), False, True),
        ("This is a port. Give the number of ships.", "count", Situation.SCENE, (4, 8), False, True),
        (f"What is moored there?{OPTIONS}", "choice", Situation.OTHER, (1, 2), False, True),
        ("Quelle couleur ? [1, 2, 3]", "text", Situation.OTHER, (1, 2), False, True),
    ],
)
def test_the_table_of_situations(question, answer, situation, points, audited, marked):
    contract = read_contract(question, SIZE)
    assert (contract.answer, contract.situation, contract.audited, contract.marked) == (
        answer,
        situation,
        audited,
        marked,
    )
    assert (None if contract.given else contract.points) == points


@pytest.mark.parametrize(
    ("geometry", "expected"),
    [
        ("the region [-5, 10, 200, 99999]", Rect(0, 10, 200, 10_000)),
        ("the region [10, 0, 20, 10, 10, 20, 0, 10]", Rect(0, 0, 20, 20)),
        ("the rectangle with corners [10, 20] and [300, 400]", Rect(10, 20, 300, 400)),
        ("the area around [5000, 100]", Rect(4488, 0, 5512, 1024)),
    ],
)
def test_given_geometry(geometry, expected):
    assert read_contract(f"How many vans are in {geometry}?", SIZE).given == (expected,)


def test_a_closed_question_costs_one_call_and_no_glance():
    answer, (call,) = run(REGION_COUNT, observe="7")
    assert (answer, call.views[0].canvas, call.max_tokens) == ("Final answer: 7", (900, 600), 4096)
    assert "600" not in call.prompt and "How many vans stand in this view?" in call.prompt
    assert run(REGION_SET, observe="null")[0] == "Final answer: []"
    assert run(REGION_SET, observe="[[0,0,500,500]]")[0] == "Final answer: [[100, 100, 200, 150]]"


def test_a_target_gets_a_window_or_is_magnified_if_fine():
    answer, (call,) = run(TARGET, observe="Final answer: b")
    assert (answer, call.views[0].kind, call.max_tokens) == ("Final answer: B", "window", 512)
    assert "5000" not in call.prompt and "pictured at the centre" in call.prompt and "null" not in call.prompt
    (view,) = run(TARGET.replace("What is", "Which model is"), observe="B")[1][0].views
    assert (view.kind, view.frame, view.canvas) == ("magnified", Rect(4946, 4956, 5074, 5084), (1024, 1024))


@pytest.mark.parametrize(
    ("question", "observed", "expected"),
    [
        (REGION_COUNT, "about 7", "observe audit glance compose"),
        (REGION_BOX, "null", "observe glance compose"),
        (TARGET, "a ship", "observe glance compose"),
        (TARGET.replace("5020", "7000"), "B", "observe glance compose"),
        (GROUNDING, "null", "propose observe glance compose"),
        ("How many vans are in the image?", "2", "propose observe observe observe observe glance compose"),
    ],
)
def test_open_questions_go_to_the_composer_whose_reply_is_kept(question, observed, expected):
    answer, calls = run(question, observe=observed, compose="no idea")
    assert (answer, purposes(calls)) == ("no idea", expected)
    assert observed == "null" or observed in calls[-1].prompt


def test_count_differences():
    answer, calls = run(DIFFERENCE.format(5900), observe=["2", "9"])
    assert (answer, purposes(calls)) == ("Final answer: 7", "observe observe")
    wide = DIFFERENCE.format(7000)
    answer, calls = run(wide, observe="1", operands='{"count_a": 3, "count_b": 8}')
    assert (answer, purposes(calls), len(calls[-1].views)) == ("Final answer: 5", "observe observe operands", 3)
    answer, calls = run(wide, observe="1", operands='{"count_a": 3, "count_b": null}', compose="Final answer: 4")
    assert answer == "Final answer: 4" and "is partial" in calls[-1].prompt
    assert purposes(run(wide.replace("vans", "engines"))[1]) == "observe observe glance compose"


@pytest.mark.parametrize(
    ("changes", "made"),
    [
        ({}, "propose observe observe observe observe audit glance compose"),
        ({"max_views": 2}, "propose observe observe audit glance compose"),
        ({"glance": False}, "propose observe observe observe observe audit compose"),
        ({"gap_step": False, "window": 300}, "propose observe observe observe observe glance compose"),
    ],
)
def test_an_ablation_leaves_out_its_own_step(changes, made):
    _, calls = run(SCENE_SET, settings=MapSettings(**changes), propose=FOUR)
    assert purposes(calls) == made and calls[1].views[0].frame.width == changes.get("window", 1024)


def test_the_overview_is_marked_or_plain():
    (marked,) = run(GROUNDING, propose="[[500, 500]]")[1][-1].views
    assert (marked.canvas, marked.marks) == ((2048, 2048), (Rect(4488, 4488, 5512, 5512),))
    compose = run(f"Which is farthest from the pier?{OPTIONS}")[1][-1]
    assert compose.views == (views.overview(SIZE),) and "trust the whole image" in compose.prompt


@pytest.mark.parametrize(
    ("observed", "glance", "composed", "expected"),
    [
        ("[0,0,1000,1000]", "?", "Final answer: [9,9,1,1]", "Final answer: [448.8, 448.8, 551.2, 551.2]"),
        ("[0,0,1000,1000]", "[1,1,2,2]", "Final answer: [9,9,1,1]", "Final answer: [1, 1, 9, 9]"),
        ("[0,0,1000,1000]", "?", "Final answer: [0,0,0,0]", "Final answer: [0,0,0,0]"),
        ("[0,0,1000,1000]", "?", "So. Final answer: [1,1,9,9]", "So. Final answer: [1,1,9,9]"),
    ],
)
def test_an_impossible_box_from_the_composer_is_repaired(observed, glance, composed, expected):
    assert run(GROUNDING, propose="[[500,500]]", observe=observed, glance=glance, compose=composed)[0] == expected


def test_boxes_and_quads_convert_to_the_form_asked_for():
    oriented = REGION_SET.replace("list of boxes", "list of oriented boxes")
    assert run(oriented, observe="[0,0,500,500]")[0] == "Final answer: [[100, 100, 200, 100, 200, 150, 100, 150]]"
    assert run(REGION_SET, observe="[250,0,500,250,250,500,0,250]")[0] == "Final answer: [[100, 100, 200, 150]]"


def test_a_supplement_replaces_the_composer_by_the_union_for_box_sets():
    observed = ["[[0,0,100,100]]", "null", "null", "null", "[[0,0,100,100]]"]
    answer, calls = run(SCENE_SET, propose=FOUR, observe=observed, audit=look(), glance="[[478,478,484,485],[1,2,3,4]]")
    assert purposes(calls) == "propose observe observe observe observe audit observe glance"
    assert answer == "Final answer: [[1, 2, 3, 4], [48.8, 48.8, 59.04, 59.04], [478, 478, 484.4, 484.4]]"
    assert calls[6].views[0].canvas == (640, 640)


def test_empty_tiles_change_nothing_and_a_count_of_zero_is_not_empty():
    script = {"propose": "[[100,100]]", "audit": look()}
    plain = run(PLACE_COUNT, **script | {"audit": "stop"}, observe="3")[1][-1]
    assert run(PLACE_COUNT, **script, observe=["3", "hmm"])[1][-1] == plain
    revised = run(PLACE_COUNT, **script, observe=["3", "0"])[1][-1]
    assert '"from": "tile 2"' in revised.prompt and "takes none away" in revised.prompt


@pytest.mark.parametrize(
    ("request_", "tiles"),
    [
        (look(), 1),
        (look(box=[560, 560, 440, 440]), 4),
        (look(gap="detail", box=[90, 90, 110, 110], point=[100, 100]), 1),
        (look(decision="stop"), 0),
        (look(gap="doubt"), 0),
        (look(views=[9]), 0),
        (look(box=[500, 480, 500.5, 540]), 0),
        (look(point=[600, 600]), 0),
        (look(gap="detail"), 0),
        (look(box=[90, 90, 110, 110], point=[100, 100]), 0),
        (look(box=[100, 100, 160, 140], point=[158, 120]), 0),
        (look(box=[400, 480, 600, 550]), 0),
        (look()[:-1], 0),
    ],
)
def test_which_audit_requests_are_granted(request_, tiles):
    calls = run(PLACE_COUNT, propose="[[100,100]]", observe="3", audit=request_)[1]
    assert sum(call.views[0].kind == "tile" for call in calls) == tiles


def test_a_probe_that_repeats_a_view_is_refused():
    request = look(gap="detail", box=[60, 60, 90, 90], point=[75.6, 75.6])
    assert (
        purposes(run("How many vans are inside [500,500,1012,1012]?", audit=request)[1])
        == "observe audit glance compose"
    )


@pytest.mark.parametrize(
    ("reply", "count"),
    [
        ("[[1,1],[1,1],[9,9]]", 2),
        ("```json\n[[1,1]]\n```", 1),
        ("[[1,1],[2,2],[3,3]]", 0),
        ("[[1,1001]]", 0),
        ("At [[1,1]]", 0),
    ],
)
def test_proposals_are_strict(reply, count):
    assert len(read_points(reply, read_contract(GROUNDING, SIZE))) == count


def test_windows_are_thinned_and_topped_up_from_the_lattice():
    size, pair = (3000, 2000), read_contract("How many more vans are in the yard than on the pier?", (900, 900))
    contract, lattice = read_contract(SCENE_SET, size), placement.lattice(size)
    assert [view.frame[:2] for view in lattice[:3]] == [(988, 0), (0, 976), (1976, 976)] and len(lattice) == 6
    assert placement.proposed_views([], contract) == lattice[:4]
    placed = placement.proposed_views([(500, 500), (600, 600)], contract)
    assert placed == [views.window((500, 500), size), *lattice[:3]]
    assert read_points("[[1,1]]", pair) == [] and len(placement.proposed_views([], pair)) == 2
    assert len(placement.proposed_views([(1, 1), (2, 2)], pair)) == 2


@pytest.mark.parametrize(
    ("question", "reply", "expected"),
    [
        (SCENE_SET, '```json\n[{"bbox_2d": [0, 0, 125, 125]}, {"bbox_2d": [5, 5, 1, 1]}]\n```', ((0, 0, 128, 128),)),
        (SCENE_SET, "There are no tugboats.", Missing.ABSENT),
        (SCENE_SET, "[]", Missing.INVALID),
        (SCENE_SET, "Here: [0,0,9,9]", Missing.INVALID),
        (SCENE_SET, "[[0,0,9,9],[0,0", Missing.INVALID),
        (SCENE_SET, "[[0,0,9,9],[0,0,9,900]]", Missing.INVALID),
        (SCENE_SET, "[0,0,9,9,9,0,0,9]", Missing.INVALID),
        (GROUNDING, "[[0,0,9,9],[1,1,9,9]]", Missing.INVALID),
        (PLACE_COUNT, "So... Final answer: 12", 12),
        (PLACE_COUNT, "12 vans", Missing.INVALID),
        (TARGET, "E", Missing.INVALID),
    ],
)
def test_observations_are_read_strictly(question, reply, expected):
    size = (2000, 512)
    assert read_value(reply, views.window((0, 0), size), read_contract(question, size)) == expected


def test_questions_are_restated_for_each_frame():
    contract = read_contract("Count the vans to the left of 5000 pixels and below 123 px. Give a number.", SIZE)
    assert rewriting.for_overview(contract) == "Count the vans to the left of 500 (of 1000) and below 12.3 (of 1000)."
    left, astride, right = (rewriting.for_view(contract, views.window((x, 5000), SIZE)) for x in (600, 5256, 9000))
    assert left.count("always holds") == 2 and "left of 250 (of 1000)" in astride and "never holds" in right
    pair = read_contract(DIFFERENCE.format(7000), SIZE)
    assert "(a place outside this view) and [0, 0, 1000, 1000]" in rewriting.for_view(
        pair, placement.given_views(pair)[1]
    )
    assert "[600,400,1500,1000]" in run(REGION_COUNT)[1][1].prompt, "the audit alone keeps pixels"


WORDS = ["How many", "Find all", "box", "difference", "direction", "inside", "corners", "[1,2]", "[9,9,9,9]", "[1,2,3]"]
JSONISH = st.recursive(st.none() | st.integers(-5, 1005) | st.floats(), lambda inner: st.lists(inner, max_size=8)).map(
    json.dumps
)


@given(
    st.lists(
        st.sampled_from([*WORDS, "[-9,0,1e9,5]", f"[0,0,{'9' * 400},5]", OPTIONS, "above 5 px"]) | st.text(max_size=5)
    ),
    st.tuples(st.integers(1, 9000), st.integers(1, 9000)),
    JSONISH | st.sampled_from([look(), FOUR, "[" * 9999]),
)
def test_no_wording_or_reply_aborts_the_agent(words, size, reply):
    script = dict.fromkeys(["propose", "observe", "audit", "operands", "glance", "compose"], reply)
    answer, calls = run(" ".join(words), size, **script)
    assert isinstance(answer, str) and 1 <= len(calls) <= 16
    assert read_contract(" ".join(words), size).answer in AnswerType
