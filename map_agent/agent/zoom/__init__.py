"""The zoom agent: one conversation, in which the model decides where to look and when to answer."""

import dataclasses
import re
from dataclasses import dataclass
from typing import cast

from map_agent.agent import answers, loose
from map_agent.agent.contract import AnswerType, Contract
from map_agent.agent.replies import Value
from map_agent.agent.wording import COORDINATES, coordinates
from map_agent.agent.zoom.actions import ANSWERING, ON_NEWEST, Action, IllegalZoomError, ZoomSettings
from map_agent.agent.zoom.box import BoxAction
from map_agent.agent.zoom.cell import CellAction
from map_agent.imagery import View
from map_agent.imagery.geometry import Shape, bracketed
from oddgrid.reading import UNANSWERED, after_thinking, answer_text, read_answer
from oddgrid.rollout import IMAGE, Call, Message
from oddgrid.vlm.messages import ImageSlot

__all__ = ["LAST_TURN", "Attempt", "ZoomSettings", "ZoomState", "zoom_step"]

LAST_TURN = "No zooms are left. Answer now."

_MAX_TOKENS = 2048
_BOXES = AnswerType.BOX, AnswerType.BOXES
_IMAGE_INDEX = re.compile(r"img_idx[\s\"':=]{1,4}(-?[0-9]{1,4})")
_OBJECT = re.compile(r"\{[^{}]*\}")
_TOOL_WORDS = re.compile(r"zoom_in|tool_call|\barguments\W{1,3}\{")


@dataclass(frozen=True)
class Attempt:
    """One zoom that the model asked for."""

    parent: View  # The newest view at the time.
    view: View | None  # None if the zoom was illegal.


@dataclass(frozen=True)
class ZoomState:
    contract: Contract
    settings: ZoomSettings = dataclasses.field(default_factory=ZoomSettings)
    messages: tuple[Message, ...] = ()
    attempts: tuple[Attempt, ...] = ()
    unreadable: int = 0  # Illegal zooms, and an answer that could not be read.

    @property
    def action(self) -> Action:
        return (BoxAction if self.settings.action == "box" else CellAction)(self.settings, self.contract.size)

    @property
    def views(self) -> tuple[View, ...]:
        """The conversation's images: the overview, and then the crops."""
        return self.action.overview(), *(attempt.view for attempt in self.attempts if attempt.view)


def zoom_step(state: ZoomState, replies: tuple[str, ...]) -> tuple[ZoomState, tuple[Call, ...] | str]:
    """Takes the reply to the last call. Returns the next call, or the final answer."""
    action, view = state.action, None
    if not replies:
        return _ask(dataclasses.replace(state, messages=action.opening(_question(state))))
    (reply,), views = replies, state.views
    try:
        if (view := action.read(reply, views)) is None:
            if _is_botched_zoom(state, reply):
                raise IllegalZoomError(action.form)
            return _answer(state, reply)
        result: tuple[str | ImageSlot, ...] = (IMAGE,)
    except IllegalZoomError as error:
        result = (str(error),)
    state = dataclasses.replace(state, unreadable=state.unreadable + (view is None))
    if len(state.attempts) >= state.settings.zooms:
        return state, f"{UNANSWERED} The model was still zooming after its {state.settings.zooms} zoom(s)."
    attempts = *state.attempts, Attempt(views[-1], view)
    if len(attempts) == state.settings.zooms:
        result += (LAST_TURN if view else f" {LAST_TURN}",)
    turn = Message("assistant", str(reply)), Message(action.role, result)
    return _ask(dataclasses.replace(state, messages=state.messages + turn, attempts=attempts))


def _is_botched_zoom(state: ZoomState, reply: str) -> bool:
    """Whether the reply is a malformed zoom, whose numbers must not be mistaken for an answer."""
    text, wants_boxes = after_thinking(reply), state.contract.answer in _BOXES
    return not ANSWERING.search(text) and bool(_TOOL_WORDS.search(text) or ("bbox_2d" in text and not wants_boxes))


def _ask(state: ZoomState) -> tuple[ZoomState, tuple[Call, ...]]:
    purpose = "zoom or answer" if len(state.attempts) < state.settings.zooms else "answer"
    return state, (Call(purpose, state.messages, state.views, _MAX_TOKENS),)


def _question(state: ZoomState) -> str:
    """The user's own words, with their coordinates on the overview's 0 to 1000."""
    overview = state.action.overview()

    def on_overview(match: re.Match[str]) -> str:
        values = coordinates(match[0])
        return match[0] if len(values) % 2 else bracketed(overview.to_units(values), overview.decimals)

    question = COORDINATES.sub(on_overview, state.contract.question.strip())
    return question + ON_NEWEST if state.contract.answer in _BOXES else question


def _answer(state: ZoomState, reply: str) -> tuple[ZoomState, str]:
    contract, value = state.contract, _value(state, reply)
    if value is None:
        unread = dataclasses.replace(state, unreadable=state.unreadable + 1)
        return unread, f"{UNANSWERED} The model's last reply is neither a zoom nor {contract.wanted}."
    return state, answers.final(value, contract)


def _value(state: ZoomState, reply: str) -> Value | None:
    answer = state.contract.answer
    if answer not in _BOXES:
        return cast("int | str | None", read_answer(reply, answer, state.contract.question))
    shapes = _shapes(reply, state.views)
    return shapes if answer is AnswerType.BOXES or len(shapes or ()) == 1 else None


def _shapes(reply: str, views: tuple[View, ...]) -> tuple[Shape, ...] | None:
    """In source pixels. A box lies on the newest image, unless its own JSON object has an `img_idx`."""
    if not (shapes := loose.read_units(reply)):
        return shapes
    indices = [len(views) - 1] * len(shapes)
    if set(map(int, mentions := _IMAGE_INDEX.findall(after_thinking(reply)))) - {len(views) - 1}:
        objects = _OBJECT.findall(answer_text(reply))
        named = [_IMAGE_INDEX.findall(text) for text in objects]
        if len(objects) != len(shapes) or sum(map(len, named)) != len(mentions):
            return None  # It does not say clearly which box is on which image.
        indices = [int(own[0]) if own else len(views) - 1 for own in named]
    if not all(index in range(len(views)) for index in indices):
        return None
    return tuple(views[index].to_source(shape) for index, shape in zip(indices, shapes, strict=True))
