"""The search: it turns a question into a query, sweeps the area tile by tile, and works the answer out in code.

It is written as a coroutine, which reads top to bottom. The state holds only the replies so far, and each step plays
the coroutine again from its start, so the step function stays pure.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import shapely

from map_agent.agent import answers
from map_agent.agent.contract import Contract
from map_agent.agent.map import map_step
from map_agent.agent.replies import FINAL
from map_agent.agent.search import planning
from map_agent.agent.search.query import SearchQuery
from map_agent.agent.search.solving import Findings, solve
from map_agent.agent.search.sweep import Asking, Sweep, SweepSettings, Unanswered
from map_agent.agent.search.terrain import Terrain
from map_agent.agent.state import State
from oddgrid.reading import UNANSWERED
from oddgrid.rollout import Call, FinalAnswer

DEFAULT_BUDGET = 1000  # A scene of 10,000 px has 144 tiles. The rest is for a landmark, crowded tiles and close looks.


@dataclass(frozen=True)
class SearchState:
    contract: Contract
    budget: int = DEFAULT_BUDGET
    settings: SweepSettings = field(default_factory=SweepSettings)
    query: SearchQuery | None = None  # Without one, it is made from the contract's question.
    terrain: Terrain = field(default_factory=Terrain)
    rounds: tuple[tuple[Any, ...], ...] = ()  # The replies to each round of calls.
    # The rest is set with the final answer.
    unreadable: int = 0
    findings: Findings | None = None
    seen: float | None = None  # The share of what was to be swept that was. None if there was no sweep.


def search_step(state: SearchState, replies: tuple[Any, ...]) -> tuple[SearchState, tuple[Call, ...] | str]:
    """Takes the replies to the last calls. Returns the next calls, or the final answer."""
    state = replace(state, rounds=(*state.rounds, replies)) if replies else state
    search = _search(state)
    try:
        calls = next(search)
        for earlier in state.rounds:
            calls = search.send(earlier)
    except StopIteration as end:
        return end.value
    return state, calls


def _search(state: SearchState) -> Asking[tuple[SearchState, str]]:
    contract, sweep = state.contract, Sweep(state.contract, state.budget, state.settings, state.terrain)
    query = state.query or planning.plainest(contract)
    try:
        if not query:
            (reply,) = yield from sweep.ask([planning.planning_call(contract)])
            query = planning.read_plan(reply, contract)
        findings = yield from solve(query, sweep)
    except planning.Descriptive:
        return (yield from _by_map(state, sweep))
    except (planning.Unplanned, Unanswered) as reason:
        ended = replace(state, query=query, unreadable=len(sweep.unreadable), seen=_seen(sweep) if sweep.asked else 0)
        return ended, f"{UNANSWERED} {reason}."

    doubts = _doubts(sweep)
    findings = replace(findings, notes=[*findings.notes, *doubts, *_gaps(sweep)], is_incomplete=bool(doubts))
    ended = replace(state, query=query, unreadable=len(sweep.unreadable), findings=findings, seen=_seen(sweep))
    if findings.text:
        return ended, FinalAnswer(findings.value, f"{FINAL} {findings.text}")
    return ended, answers.final(findings.value, replace(contract, answer=query.answer_type))


def _by_map(state: SearchState, sweep: Sweep) -> Asking[tuple[SearchState, str]]:
    """A question that no sweep can answer, such as what an object is, gets MAP's close looks."""
    own, wanted = map_step(State(state.contract), ())
    try:
        while not isinstance(wanted, str):
            own, wanted = map_step(own, tuple((yield from sweep.ask(wanted))))
    except Unanswered as reason:
        return state, f"{UNANSWERED} {reason}."
    return replace(state, unreadable=own.unreadable), wanted


def _seen(sweep: Sweep) -> float:
    asked = shapely.union_all(sweep.asked).area
    return 1 - shapely.union_all(sweep.unseen).area / asked if asked else 1.0


def _gaps(sweep: Sweep) -> Sequence[str]:
    asked = shapely.union_all(sweep.asked)
    share = (asked & sweep.terrain.missing).area / asked.area if asked.area else 0
    return [f"The image has no data for {share:.0%} of the area, and the answer is about the rest."] * (share > 0.005)


def _doubts(sweep: Sweep) -> Sequence[str]:
    counts = {
        "crowded tile(s) were not split, for want of --budget, and may hold more than the model listed": sweep.crowded,
        "object(s) are left out, since the reply about their attribute could not be read": sweep.unchecked,
    }
    return [f"{count:,} {what}." for what, count in counts.items() if count]
