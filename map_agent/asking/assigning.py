"""Decides which agent takes a query, and for the search what it is to do and what that will cost."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from map_agent.agent import SearchState, read_contract
from map_agent.agent.search import planning, search_step
from map_agent.agent.search.query import SearchQuery
from map_agent.agent.search.solving import first_calls
from map_agent.agent.search.sweep import MASKED, Sweep, Unanswered
from map_agent.agent.search.terrain import Terrain
from map_agent.asking.queries import FLAGS, Query
from map_agent.imagery import Rect, View, views
from map_agent.imagery.area import AreaRaster
from map_agent.imagery.ground import COMPASS
from map_agent.questions.protocols import Frame
from map_agent.questions.tasks import kind_of
from map_agent.uhr_micro.agents import AUTO, Agent
from oddgrid.io.errors import require
from oddgrid.reading import UNANSWERED
from oddgrid.rollout import Episode, Model, Outcome, run_episodes, single_call
from oddgrid.rollout.coordinates import Coordinates
from oddgrid.rollout.episodes import Step

_COMPASS_WORD = re.compile(r"\b(?:north|south|east|west)", re.IGNORECASE)
_LOOKS = "To ask with a few close looks and no sweep, add --agent=map."


@dataclass(frozen=True)
class Assignment:
    query: Query
    agent: Agent
    refusal: str = ""  # Why it will have no answer.
    planning: Outcome | None = None  # The call that made its search's query.

    @property
    def needs_plan(self) -> bool:
        return self.agent.name == "search" and not (self.query.search or self.refusal or self.planning)

    @functools.cached_property
    def state(self) -> SearchState:
        """The search's first. Making it reads the area once, to find what is blank."""
        raster, state = self.query.raster, self._unread
        blank, missing = raster.blank(Rect(*self.query.area.bounds))
        return replace(state, terrain=replace(state.terrain, blank=blank, missing=missing))

    @property
    def _unread(self) -> SearchState:
        query = self.query
        return self.agent.search_state(query.contract, query.search, Terrain(query.raster.ground, query.polygons))

    def calls(self, *, is_exact: bool = True) -> int:
        """Of a sweep, before any tile is split. Unless `is_exact`, blank tiles may count. Raises `Unanswered`."""
        state = self.state if is_exact else self._unread
        assert state.query is not None
        sweep = Sweep(state.contract, state.budget, state.settings, state.terrain)
        calls = first_calls(state.query, sweep)
        if calls > state.budget and not is_exact:
            return self.calls()
        sweep.require_budget(calls)
        return calls

    def episode(self) -> Episode:
        query, path = self.query, str(self.query.raster.path)
        if self.refusal:
            return Episode(path, None, lambda state, _: (state, f"{UNANSWERED} {self.refusal}"), self.draw)
        if self.agent.name == "search":
            start: tuple[Any, Step] = self.state, search_step
        else:
            contract = query.contract
            start = self.agent.start(contract.question, kind_of(contract.answer), Frame(query.shown.size), contract)
        scene = f"{path} {query.area}" if query.polygons else path
        return Episode(
            path, *start, self.draw, scene=scene, recurs=views.is_overview, coordinates=Coordinates.THOUSANDTHS
        )

    def draw(self, view: View) -> Image.Image:
        if view.kind != MASKED:
            return self.query.shown.draw(view)
        masked = AreaRaster(self.query.raster, self.query.area)
        frame = Rect(*(edge - masked.origin[index % 2] for index, edge in enumerate(view.frame)))
        return masked.draw(dataclasses.replace(view, frame=frame))


def assign(query: Query, agent: Agent) -> Assignment:
    """As far as that can be done without a model."""
    require(not query.search or agent.name in (AUTO, "search"), "--object is for --agent=search.")
    if agent.name == AUTO:
        is_for_map = not query.search and planning.is_descriptive(query.contract)
        agent = Agent("map") if is_for_map else replace(agent, name="search")
    if agent.name != "search":
        return _for_looks(query, agent)
    if search := query.search or planning.plainest(query.contract):
        return _for_sweep(query, agent, search)
    return Assignment(query, agent)


def planned(assignments: Sequence[Assignment], model: Model) -> list[Assignment]:
    """Has the model make a query of each question that needs one."""
    waiting = [one for one in assignments if one.needs_plan]
    calls = [planning.planning_call(_on_whole_image(one.query).contract) for one in waiting]
    outcomes = iter(run_episodes([Episode("", call, single_call, lambda _: Image.Image()) for call in calls], model))
    settled = [_with_plan(one, next(outcomes)) if one.needs_plan else one for one in assignments]
    return [_checked(one, is_exact=True) if one.query.search and not one.refusal else one for one in settled]


def _with_plan(assignment: Assignment, outcome: Outcome) -> Assignment:
    query, agent = assignment.query, assignment.agent
    if outcome.response is None:
        return replace(assignment, refusal=str(outcome.error), planning=outcome)
    try:
        settled = _for_sweep(query, agent, planning.read_plan(outcome.response, query.contract))
    except planning.Descriptive:
        settled = _for_looks(query, Agent("map"))
    except planning.Unplanned as reason:
        settled = replace(assignment, refusal=f"{reason}. {FLAGS} {_LOOKS}")
    return replace(settled, planning=outcome)


def _for_looks(query: Query, agent: Agent) -> Assignment:
    """The model would take the top of its pictures for north."""
    if _COMPASS_WORD.search(query.question) and not query.raster.ground.is_north_up:
        return Assignment(query, agent, f"North is not up in this image, and only the search allows for that. {FLAGS}")
    return Assignment(query, agent)


def _for_sweep(query: Query, agent: Agent, search: SearchQuery) -> Assignment:
    query, notes = _on_whole_image(query), list(query.notes)
    is_by_compass = {search.part, search.side, search.toward} & set(COMPASS) or search.result == "direction"
    if is_by_compass and query.raster.ground.unit != "m":
        notes.append("This image is not georeferenced, so its top is taken for north.")
    contract = replace(query.contract, answer=search.answer_type)
    query = replace(query, contract=contract, search=search, notes=tuple(notes))
    return _checked(Assignment(query, agent), is_exact=False)


def _checked(assignment: Assignment, *, is_exact: bool) -> Assignment:
    try:
        assignment.calls(is_exact=is_exact)
    except Unanswered as reason:
        return replace(assignment, refusal=f"{reason}.")
    return assignment


def _on_whole_image(query: Query) -> Query:
    """The search sees past the border of an area, so that an object on it is whole."""
    if query.shown is query.raster:
        return query
    return replace(
        query,
        shown=query.raster,
        contract=read_contract(query.contract.question, query.raster.size, query.contract.answer),
    )
