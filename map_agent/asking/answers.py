"""Puts queries to an agent, and reads what comes back."""

import functools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, cast

import shapely
import shapely.affinity

from map_agent.agent import AnswerType, SearchState, Situation, loose
from map_agent.agent.replies import payload, read_value
from map_agent.agent.search.query import Result
from map_agent.agent.search.solving import Findings
from map_agent.agent.search.sweep import SweepSettings
from map_agent.asking.assigning import Assignment, assign, planned
from map_agent.asking.coverage import Coverage
from map_agent.asking.queries import Query, pose
from map_agent.imagery import Raster, Rect, views
from map_agent.imagery.area import AreaRaster
from map_agent.imagery.geometry import Shape, bracketed
from map_agent.questions.parser import Parsed
from map_agent.uhr_micro.agents import AUTO, Agent
from oddgrid.io.errors import UserError
from oddgrid.io.files import Json
from oddgrid.reading import UNANSWERED, CutOff, answer_text, read_answer
from oddgrid.rollout import Model, Outcome
from oddgrid.rollout.coordinates import IN_PIXELS
from oddgrid.rollout.driver import stream_episodes

_QUOTED = 400  # Characters of a reply.


@dataclass(frozen=True)
class Answer:
    query: Query
    agent: Agent
    model: Json
    outcome: Outcome
    coverage: Coverage | None = None  # None if the model was shown nothing, or a call failed.
    planning: Outcome | None = None  # The call that made a query of the question.

    @property
    def findings(self) -> Findings | None:
        """What the search worked the answer out from."""
        return self.outcome.state.findings if isinstance(self.outcome.state, SearchState) else None

    @property
    def places(self) -> Sequence[Shape]:
        """The boxes of the answer, or of the objects that were counted or measured, in the whole image's pixels."""
        if isinstance(self.value, tuple):
            return self.value
        return self.findings.places if self.findings else ()

    @property
    def is_lower_bound(self) -> bool:
        """Whether it is a count, or a list of all objects, from part of the area."""
        search, is_partial = self.query.search, bool(self.coverage and not self.coverage.is_whole)
        if search:
            is_sum = search.result in (Result.COUNT, Result.BOXES, Result.DENSITY, Result.PER_POLYGON)
        else:
            is_sum = self.query.contract.answer in (AnswerType.COUNT, AnswerType.BOXES) or str(self.value).isdecimal()
            is_sum = is_sum and self.query.contract.situation is not Situation.DIFFERENCE
        return self.value is not None and is_sum and (is_partial or bool(self.findings and self.findings.is_incomplete))

    @functools.cached_property
    def value(self) -> Any:
        """A count, a measure, a letter, text, or boxes in the whole image's pixels. None if there is no answer."""
        query, found = self.query, self._found
        if self.findings or not isinstance(found, tuple):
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
            return (self.findings and self.findings.text) or str(self.value)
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
        caveats += self.findings.notes if self.findings else []
        if self.is_lower_bound:
            caveats.append("This is a lower bound, since part of the area was not seen closely.")
        elif self.findings and self.coverage and not self.coverage.is_whole:
            caveats.append("Part of the area was not seen, and what is there could change the answer.")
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


def answer_each(assignments: Sequence[Assignment], model: Model) -> Iterator[Answer]:
    """Works on them side by side, and yields each answer as soon as those before it are out."""
    assignments, ended, given = planned(assignments, model), {}, 0
    for number, outcome in stream_episodes((one.episode() for one in assignments), model):
        ended[number] = outcome
        while given in ended:
            yield _answer(assignments[given], ended.pop(given), model)
            given += 1


def _answer(assignment: Assignment, outcome: Outcome, model: Model) -> Answer:
    query, state, planning = assignment.query, outcome.state, assignment.planning
    shown = [view for turn in outcome.turns if turn.call.purpose != "check" for view in turn.call.views]
    area = shapely.affinity.translate(query.area, -query.origin[0], -query.origin[1])
    input_pixels = (lambda _: 1000**2) if model.settings.get(IN_PIXELS) else getattr(model, "input_pixels", math.prod)
    coverage = Coverage.of(shown, area, input_pixels) if shown and not outcome.error else None
    # The search knows which tiles were blank, or went unread.
    if isinstance(state, SearchState) and state.seen is not None and (shown or state.findings):
        coverage = Coverage(state.seen, coverage.scale if coverage else 1, None)
    if planning and planning.error:
        outcome = Outcome(outcome.id, None, error=planning.error)
    return Answer(query, assignment.agent, model.settings, outcome, coverage, planning)


def answer_all(queries: Sequence[Query], model: Model, agent: Agent | str = AUTO) -> list[Answer]:
    """Answers the queries side by side. A call that several of them make about one picture is made once."""
    agent = Agent(agent) if isinstance(agent, str) else agent
    return list(answer_each([assign(query, agent) for query in queries], model))


def ask(
    raster: Raster,
    question: str | None = None,
    model: Model | None = None,
    agent: str = AUTO,
    budget: int | None = None,
    **options: Any,
) -> Answer:
    """Answers one question. `options` are those of `pose`, as in `object="car", near="helicopter", within="250m"`."""
    if model is None:
        raise UserError("Give a model, as in ask(raster, model=model, object='car').")
    sweep = {one.name: options.pop(one.name) for one in fields(SweepSettings) if one.name in options}
    chosen = Agent(agent, budget, sweep=SweepSettings(**sweep) if sweep else None)
    return answer_all([pose(raster, question, **options)], model, chosen)[0]
