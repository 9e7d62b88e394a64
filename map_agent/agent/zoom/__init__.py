"""The zoom agent: one conversation, in which the model decides where to look and when to answer."""

import dataclasses
import re
from dataclasses import dataclass

from map_agent.agent import answers, loose
from map_agent.agent.contract import AnswerType, Contract
from map_agent.agent.replies import UNANSWERED, Value
from map_agent.agent.wording import COORDINATES, coordinates
from map_agent.agent.zoom.actions import Action, IllegalZoomError, ZoomSettings
from map_agent.agent.zoom.box import BoxAction
from map_agent.agent.zoom.cell import CellAction
from map_agent.imagery import View
from map_agent.imagery.geometry import Shape, bracketed
from oddgrid.reading import answer_text, read_choice, read_count, read_options
from oddgrid.rollout import IMAGE, Call, Message

__all__ = ["LAST_TURN", "Attempt", "ZoomSettings", "ZoomState", "zoom_step"]

LAST_TURN = "No zooms are left. Answer now."

_MAX_TOKENS = 2048
_IMAGE_INDEX = re.compile(r"img_idx\W{1,4}([0-9]{1,4})")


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
            return _answer(state, reply)
        result: tuple[str, ...] | tuple[object, ...] = (IMAGE,)
    except IllegalZoomError as error:
        result = (str(error),)
    state = dataclasses.replace(state, unreadable=state.unreadable + (view is None))
    if len(state.attempts) >= state.settings.zooms:
        return state, f"{UNANSWERED} The model was still zooming after its {state.settings.zooms} zoom(s)."
    attempts = *state.attempts, Attempt(views[-1], view)
    if len(attempts) == state.settings.zooms:
        result += (LAST_TURN if view else f" {LAST_TURN}",)
    turn = Message("assistant", str(reply)), Message(action.role, result)  # type: ignore[arg-type]
    return _ask(dataclasses.replace(state, messages=state.messages + turn, attempts=attempts))


def _ask(state: ZoomState) -> tuple[ZoomState, tuple[Call, ...]]:
    purpose = "zoom or answer" if len(state.attempts) < state.settings.zooms else "answer"
    return state, (Call(purpose, state.messages, state.views, _MAX_TOKENS),)


def _question(state: ZoomState) -> str:
    """The user's own words, with their coordinates on the overview's 0 to 1000."""
    overview = state.action.overview()

    def on_overview(match: re.Match[str]) -> str:
        values = coordinates(match[0])
        return match[0] if len(values) % 2 else bracketed(overview.to_units(values), 0)

    question = COORDINATES.sub(on_overview, state.contract.question.strip())
    if state.contract.answer in (AnswerType.BOX, AnswerType.BOXES):
        return f"{question}\nGive boxes on 0 to 1000 of the newest image."
    return question


def _answer(state: ZoomState, reply: str) -> tuple[ZoomState, str]:
    contract, value = state.contract, _value(state, reply)
    if value is None:
        unread = dataclasses.replace(state, unreadable=state.unreadable + 1)
        return unread, f"{UNANSWERED} The model's last reply is neither a zoom nor {contract.wanted}."
    return state, answers.final(value, contract)


def _value(state: ZoomState, reply: str) -> Value | None:
    answer = state.contract.answer
    if answer is AnswerType.COUNT:
        return read_count(reply)
    if answer is AnswerType.CHOICE:
        return read_choice(reply, read_options(state.contract.question))
    if answer is AnswerType.TEXT:
        return answer_text(reply) or None
    shapes = _shapes(reply, state.views)
    return shapes if answer is AnswerType.BOXES or len(shapes or ()) == 1 else None


def _shapes(reply: str, views: tuple[View, ...]) -> tuple[Shape, ...] | None:
    """In source pixels. Boxes lie on the newest image, unless the reply gives `img_idx` once for all or for each."""
    if not (shapes := loose.read_units(reply)):
        return shapes
    indices = [int(index) for index in _IMAGE_INDEX.findall(answer_text(reply))] or [len(views) - 1]
    indices *= len(shapes) if len(indices) == 1 else 1
    if len(indices) != len(shapes) or max(indices) >= len(views):
        return None
    return tuple(views[index].to_source(shape) for index, shape in zip(indices, shapes, strict=True))
