"""The zoom agent, stepped by hand and through the commands."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from map_agent.agent import AnswerType, ZoomSettings, ZoomState, read_contract, zoom_step
from map_agent.agent.zoom import LAST_TURN
from map_agent.cli import main
from map_agent.imagery import Rect, views
from oddgrid.reading import CutOff
from oddgrid.vlm.tool_calls import tool_call
from tests.endpoint import reply
from tests.uhr_micro.sighted import paint

SIZE = (4000, 2000)


def box(edges, index=0):
    return tool_call("image_zoom_in_tool", {"bbox_2d": edges, "label": "it", "img_idx": index})


def converse(replies, question="Locate the ship.", answer=None, size=SIZE, **settings):
    """The last state, and the next call or the answer."""
    state, wanted = zoom_step(ZoomState(read_contract(question, size, answer), ZoomSettings(**settings)), ())
    for text in replies:
        state, wanted = zoom_step(state, (text,))
    return state, wanted if isinstance(wanted, str) else wanted[0]


@pytest.mark.parametrize(
    ("replies", "frame", "canvas"),
    [
        ([box([250, 500, 500, 1000])], (1000, 1000, 2000, 2000), (992, 992)),
        ([box([250, 500, 500, 1000]), box([0, 0, 100, 200], 1)], (1000, 1000, 1100, 1200), (384, 736)),
        ([box([250, 500, 500, 1000]), box([900, -50, 1200, 100], 0)], (3600, 0, 4000, 200), (736, 384)),
        ([box([500, 500, 504, 504])], (1976, 988, 2040, 1020), (736, 384)),  # Both sides grow, until one is 32.
    ],
)
def test_a_box_is_cropped_as_qwens_tool_crops_it(replies, frame, canvas):
    _, call = converse(replies)
    assert call.views[-1].frame == pytest.approx(frame) and call.views[-1].canvas == canvas
    assert [message.role for message in call.prompt] == ["system", "user", *["assistant", "tool"] * len(replies)]


@pytest.mark.parametrize(
    ("action", "text"),
    [
        ("box", "<tool_call>{</tool_call>"),
        ("box", tool_call("search", {"bbox_2d": [0, 0, 9, 9], "img_idx": 0})),
        ("box", box([0, 0, 9, 9], 1)),
        ("box", box([9, 9, 0, 0])),
        ("box", box([0, 0, 9])),
        ("box", box([1100, 0, 1200, 9])),
        ("box", box([0, 0, 9, 9]).replace("<tool_call>", "```json").replace("</tool_call>", "```")),
        ("box", "image_zoom_in_tool(bbox_2d=[100, 100, 400, 400], img_idx=0)"),
        ("cell", box([0, 0, 9, 9])),
        ("cell", "Row 5, Column 1"),
        ("cell", "Row 1, Column 1 or Row 2, Column 2"),
    ],
)
def test_an_illegal_zoom_gets_a_message_and_uses_a_turn(action, text):
    state, call = converse([text], action=action, zooms=1)
    assert len(call.views) == 1 and state.unreadable == 1
    assert call.prompt[-1].text.endswith(LAST_TURN) and len(call.prompt[-1].text) > len(LAST_TURN) + 1


@pytest.mark.parametrize(("action", "zoom"), [("box", box([250, 500, 500, 750])), ("cell", "**Column**: 2 and row 3")])
@pytest.mark.parametrize(
    ("question", "kind", "text", "expected"),
    [
        ("What is it?\nA. ship\nB. car", None, "Answer: B", "B"),
        ("How many ships are there?", None, "I see 2 piers. Answer: 7", "7"),
        ("What is written there?", None, "Answer: STOP", "STOP"),
        ("Locate the ship.", None, "Answer: [0, 0, 400, 200]", "[250, 500, 350, 550]"),
        ("Locate it.", None, 'Answer: {"bbox_2d": [0, 0, 400, 200], "img_idx": 0}', "[0, 0, 400, 200]"),
        ("Ships?", AnswerType.BOXES, "Answer: [[0, 0, 400, 200], [600, 0, 1000, 1000]]",
         "[[250, 500, 350, 550], [400, 500, 500, 750]]"),
        ("Ships?", AnswerType.BOXES, '[{"bbox_2d": [0, 0, 9, 9], "img_idx": 0}, {"bbox_2d": [0, 0, 400, 200]}]',
         "[[0, 0, 9, 9], [250, 500, 350, 550]]"),
        ("Ships?", AnswerType.BOXES, "Answer: []", "[]"),
        ("What is it?\nA. ship\nB. car", None, "It was in Row 2, Column 3. The answer is B.", "B"),
    ],
)  # fmt: skip
def test_every_type_of_answer_comes_back_on_the_whole_image(action, zoom, question, kind, text, expected):
    answer = converse([zoom, text], question, kind, action=action, margin=0)[1]
    assert answer.replace(" ", "") == f"Finalanswer:{expected.replace(' ', '')}"


@pytest.mark.parametrize(
    "replies",
    [
        [""],
        ["Row 1, Column 1", "Row 1, Column 1"],
        [CutOff("Let me try Row 1, Column 1")],
        ["Answer: [[0, 0, 9, 9], [20, 20, 30, 30]]"],
        ['Answer: {"bbox_2d": [0, 0, 400, 200], "img_idx": 4}'],
        ["Row 1, Column 1", 'Answer: {"bbox_2d": [0, 0, 400, 200], "img_idx": -1}'],
        ["Row 1, Column 1", "It is on img_idx 0.\nAnswer: [100, 100, 200, 200]"],
    ],
)
def test_no_answer_is_made_up(replies):
    answer = converse(replies, action="cell", zooms=1)[1]
    assert "Final answer" not in answer and "[" not in answer


def test_the_question_is_the_users_own_with_its_places_on_the_overview():
    text = converse([], "What is at [400, 200, 802, 400]?", action="cell")[1].prompt[0].text
    assert text.replace(" ", "").startswith("Whatisat[100,100,200.5,200]?") and "4000 x 2000" in text


@given(st.sampled_from(["box", "cell"]), st.integers(600, 9000), st.integers(600, 9000), st.data())
def test_zooms_towards_a_target_keep_it_in_view_and_in_the_image(action, width, height, data):
    left, top = data.draw(st.integers(0, width - 12)), data.draw(st.integers(0, height - 12))
    target, replies = Rect(left, top, left + 12, top + 12), []
    state = converse([], size=(width, height), action=action)[0]
    while len(replies) < 3 and (text := state.action.towards([target], state.views)):
        replies.append(text)
        state = zoom_step(state, (text,))[0]
    assert replies and len(state.views) == len(replies) + 1
    for view in state.views:
        assert view.frame.contains(target.centre) and Rect.of((width, height)).grown(1e-6).covers(view.frame)
    swapped = views.elsewhere(state.views[-1], (width, height))
    assert swapped.canvas == state.views[-1].canvas and not swapped.frame.contains(target.centre)


def test_ask_offers_an_endpoint_the_tool_and_the_trace_replays(server, tmp_path, capsys):
    paint((2000, 1000), [("green", (700, 600, 720, 620))]).save(tmp_path / "scene.png")
    arguments = json.dumps({"bbox_2d": [250, 500, 500, 750], "label": "square", "img_idx": 0})
    calls = [{"id": "1", "type": "function", "function": {"name": "image_zoom_in_tool", "arguments": arguments}}]
    server.script = [reply(None, "tool_calls", tool_calls=calls), reply("Answer: [400, 400, 440, 480]")]
    out = f"--out={tmp_path}/out"
    main.main(["ask", f"{tmp_path}/scene.png", "Locate the green square.", "--agent=zoom", out, *server.flags])
    assert "700,600,720,620" in capsys.readouterr().out.replace(" ", "")
    first, second = server.bodies
    assert first["tools"] == second["tools"] and first["tools"][0]["function"]["name"] == "image_zoom_in_tool"
    assert [part["type"] for part in second["messages"][-1]["content"]] == ["text", "image_url", "text"]
    main.main(["replay", f"{tmp_path}/out"])
    assert "1 trace(s) replayed" in capsys.readouterr().out
