"""Puts queries to an agent, and reads what comes back."""

import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import shapely

from map_agent.agent import AnswerType, loose
from map_agent.agent.replies import payload, read_value
from map_agent.asking.queries import Query, pose
from map_agent.imagery import Raster, Rect, views
from map_agent.imagery.area import AreaRaster
from map_agent.imagery.geometry import bracketed
from map_agent.questions.parser import Parsed
from map_agent.questions.protocols import Frame
from map_agent.questions.tasks import kind_of
from map_agent.uhr_micro.agents import Agent
from oddgrid.io.files import Json
from oddgrid.reading import UNANSWERED, CutOff, answer_text, read_answer
from oddgrid.rollout import Episode, Model, Outcome
from oddgrid.rollout.driver import stream_episodes

_QUOTED = 400  # Characters of a reply.


@dataclass(frozen=True)
class Answer:
    query: Query
    agent: Agent
    model: Json
    outcome: Outcome

    @functools.cached_property
    def value(self) -> Parsed | None:
        """A count, a letter, free text, or boxes in the whole image's pixels. None if there is no answer."""
        query, found = self.query, self._found
        if not isinstance(found, tuple):
            return found
        shapes = tuple(map(query.to_source, found))
        if isinstance(query.shown, AreaRaster):  # The rest of its box is black, so what is found there is not real.
            shapes = tuple(one for one in shapes if shapely.intersects_xy(query.area, *Rect.around(one).centre))
        return shapes if shapes or query.contract.answer is AnswerType.BOXES else None

    @functools.cached_property
    def _found(self) -> Parsed | None:
        contract, reply = self.query.contract, self.outcome.response
        if reply is None or self.outcome.answer is not None:
            return self.outcome.answer
        if contract.answer in (AnswerType.COUNT, AnswerType.CHOICE):
            return cast("int | str | None", read_answer(reply, contract.answer, contract.question))
        if contract.answer is AnswerType.TEXT:
            return (payload(reply) or None) if answer_text(reply) else None
        # An answer that a user's agent wrote is exact, however close to the corner of a huge image it lies.
        shapes = loose.read_units(reply, fractions=any(turn.reply.text == reply for turn in self.outcome.turns))
        return None if shapes is None else tuple(map(views.overview(contract.size).to_source, shapes))

    @property
    def text(self) -> str:
        """The answer as it is printed, or else why there is none."""
        if isinstance(self.value, tuple):
            return "\n".join(map(bracketed, self.value)) or "None found."
        if self.value is not None:
            return str(self.value)
        reply = self.outcome.response or ""
        if self.outcome.error or reply.startswith(UNANSWERED):
            return f"No usable answer. {self.outcome.error or reply.removeprefix(UNANSWERED).strip()}"
        was = "reply was cut short" if isinstance(reply, CutOff) else "model said"
        return f"No usable answer. The {was}: {_quoted(reply)}"

    @property
    def caveats(self) -> list[str]:
        """What the user should know before relying on it."""
        contract, reply, turns = self.query.contract, self.outcome.response or "", self.outcome.turns
        reasons = [turn.reply.finish_reason for turn in turns if not (turn.call.choices and turn.observation)]
        counts = {
            "were cut off at their token limit. If the model reasons first, raise --max_tokens": reasons.count(
                "length"
            ),
            "were ended by the server's content filter": reasons.count("content_filter"),
            "could not be read": getattr(self.outcome.state, "unreadable", 0),
        }
        caveats = [f"{count} of {len(turns)} replies {what}." for what, count in counts.items() if count]
        kept = self.value if isinstance(self.value, tuple) else ()
        if isinstance(self._found, tuple) and (outside := len(self._found) - len(kept)):
            caveats.append(f"{outside} box(es) lay outside the area, and are left out.")
        if self.value not in (None, ()) and self.outcome.answer is None and contract.answer is not AnswerType.TEXT:
            if read_value(reply, views.overview(contract.size), contract) != self._found:
                caveats.append(f"The reply was not in the form asked for, and was read leniently: {_quoted(reply)}")
            if contract.answer is AnswerType.BOX and isinstance(self.value, tuple) and len(self.value) > 1:
                caveats.append(f"One box was asked for, and the model gave {len(self.value)}.")
        return caveats


def _quoted(reply: str) -> str:
    return json.dumps(reply if len(reply) <= _QUOTED else f"...{reply[-_QUOTED:]}", ensure_ascii=False)


def episode_for(query: Query, agent: Agent) -> Episode:
    contract, path = query.contract, str(query.raster.path)
    start = agent.start(contract.question, kind_of(contract.answer), Frame(query.shown.size), contract)
    scene = path if query.shown is query.raster else f"{path} {query.area}"
    return Episode(path, *start, query.shown.draw, scene=scene, recurs=views.is_overview)


def answer_each(queries: Sequence[Query], model: Model, agent: Agent) -> Iterator[Answer]:
    """Works on the queries side by side, and yields each answer as soon as those before it are out."""
    ended, given = {}, 0
    for number, outcome in stream_episodes((episode_for(query, agent) for query in queries), model):
        ended[number] = outcome
        while given in ended:
            yield Answer(queries[given], agent, model.settings, ended.pop(given))
            given += 1


def answer_all(queries: Sequence[Query], model: Model, agent: Agent) -> list[Answer]:
    """Answers the queries side by side. A call that several of them make about one picture is made once."""
    return list(answer_each(queries, model, agent))


def ask(raster: Raster, question: str, model: Model, agent: str = "map", budget: int | None = None) -> Answer:
    """Answers one question. To set the answer's type or an area of interest, use `pose` and `answer_all`."""
    return answer_all([pose(raster, question)], model, Agent(agent, budget))[0]
