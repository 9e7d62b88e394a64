"""MAP-Agent as a pure step function.

    place -> observe -> closed by rule?
                        operands (count difference) -> done?
                        audit -> tiles
                        glance -> union of boxes, or compose

The paper glances first and composes before the audit. No view and no audit sees either reply, so making
those calls last gives the same answers, and skips them when their replies would be thrown away.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from map_agent.agent import answers, audit, calls, placement
from map_agent.agent.contract import AnswerType, Situation
from map_agent.agent.replies import read_operands, read_points, read_value
from map_agent.agent.state import Observation, State
from map_agent.imagery import views
from map_agent.imagery.views import View
from oddgrid.rollout import Call

Observations = tuple[str, ...]
Next = tuple[State, tuple[Call, ...] | str]


def map_step(state: State, replies: Observations) -> Next:
    """Takes the replies to the last calls. Returns the next calls, or the final answer."""
    return _ON_REPLIES[state.awaiting](state, replies)


def _ask(state: State, call: Call) -> Next:
    return replace(state, awaiting=call.purpose), (call,)


def _look(state: State, shown: Sequence[View], awaiting: str = "observe") -> Next:
    asked = tuple(calls.observe(state.contract, view, _side(state, index)) for index, view in enumerate(shown))
    return replace(state, awaiting=awaiting, pending=tuple(shown)), asked


def _side(state: State, index: int) -> str:
    return "AB"[index] if state.contract.paired else ""


def _register(state: State, replies: Observations) -> State:
    new = tuple(
        Observation(
            len(state.observations) + index + 1, view, _side(state, index), text, read_value(text, view, state.contract)
        )
        for index, (view, text) in enumerate(zip(state.pending, replies, strict=True))
    )
    return replace(state, pending=(), observations=state.observations + new)


def _start(state: State, _: Observations) -> Next:
    if state.contract.given:
        return _look(state, placement.given_views(state.contract, state.settings))
    if state.oracle:
        points = state.oracle[:2] if state.contract.paired else state.oracle
        return _look(state, placement.proposed_views(points, state.contract, state.settings))
    return _ask(state, calls.propose(state.contract, *placement.points_wanted(state.contract, state.settings)))


def _proposed(state: State, replies: Observations) -> Next:
    points = read_points(replies[0], state.contract, placement.points_wanted(state.contract, state.settings)[1])
    return _look(state, placement.proposed_views(points, state.contract, state.settings))


def _observed(state: State, replies: Observations) -> Next:
    state, contract = _register(state, replies), state.contract
    if (value := answers.closed(state)) is not None:
        return state, answers.final(value, contract)
    if contract.situation is Situation.DIFFERENCE and not contract.names_part:
        return _ask(state, calls.operands(state))
    return _ask(state, calls.audit(state)) if contract.audited and state.settings.gap_step else _glance(state)


def _counted(state: State, replies: Observations) -> Next:
    if counts := read_operands(replies[0]):
        return state, answers.final(abs(counts[0] - counts[1]), state.contract)
    return _glance(state)


def _audited(state: State, replies: Observations) -> Next:
    if tiles := audit.supplement(replies[0], state):
        return _look(state, tiles, "tiles")
    return _glance(state)


def _tiled(state: State, replies: Observations) -> Next:
    supplemented = _register(state, replies)
    # If every tile is empty, the answer is the one that would have been given without them.
    found = any(tile.found for tile in supplemented.tiles)
    return _glance(supplemented if found else replace(state, pending=()))


def _glance(state: State) -> Next:
    return _ask(state, calls.glance(state.contract)) if state.settings.glance else _conclude(state)


def _glanced(state: State, replies: Observations) -> Next:
    contract, whole = state.contract, views.overview(state.contract.size)
    state = replace(state, glance=Observation(0, whole, "", replies[0], read_value(replies[0], whole, contract)))
    return _conclude(state)


def _conclude(state: State) -> Next:
    if state.tiles and state.contract.answer is AnswerType.BOXES:
        return state, answers.final(answers.union(state), state.contract)
    return _ask(state, calls.compose(state))


def _composed(state: State, replies: Observations) -> Next:
    return state, answers.composed(replies[0], state)


_ON_REPLIES: dict[str, Callable[[State, Observations], Next]] = {
    "start": _start,
    "propose": _proposed,
    "observe": _observed,
    "operands": _counted,
    "audit": _audited,
    "tiles": _tiled,
    "glance": _glanced,
    "compose": _composed,
}
