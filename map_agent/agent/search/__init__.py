"""A best-first search under a budget of calls, on the same step interface as MAP.

Its plans are written as coroutines, which read top to bottom. The state holds only the replies so far, and each
step plays the plan again from its start, so the step function stays pure.
"""

from dataclasses import dataclass, replace
from typing import Any

from map_agent.agent.contract import Contract
from map_agent.agent.search.context import SearchContext
from map_agent.agent.search.plans import solve
from oddgrid.rollout import Call

DEFAULT_BUDGET = 160
LEAST_BUDGET = 8


@dataclass(frozen=True)
class SearchState:
    contract: Contract
    budget: int = DEFAULT_BUDGET
    heard: tuple[tuple[Any, ...], ...] = ()  # The replies to each round of calls.
    unreadable: int = 0  # How many replies could not be read. It is set with the final answer.


def search_step(state: SearchState, replies: tuple[Any, ...]) -> tuple[SearchState, tuple[Call, ...] | str]:
    """Takes the replies to the last calls. Returns the next calls, or the final answer."""
    state = replace(state, heard=(*state.heard, replies)) if replies else state
    context = SearchContext(state.contract.size, state.budget)
    plan = solve(context, state.contract)
    try:
        calls = next(plan)
        for earlier in state.heard:
            calls = plan.send(earlier)
    except StopIteration as end:
        return replace(state, unreadable=len(context.unreadable)), end.value
    return state, calls
