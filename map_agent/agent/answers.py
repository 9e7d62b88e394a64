"""The answers that code decides, and how a value is written as a final answer."""

from map_agent.agent.contract import AnswerType, Contract, Situation
from map_agent.agent.replies import FINAL, Missing, Value, in_range, read_members
from map_agent.agent.state import Observation, State
from map_agent.imagery import views
from map_agent.imagery.geometry import Rect, Shape, bracketed, corners, is_proper
from oddgrid.rollout import FinalAnswer

_SAME_OBJECT = 0.5


def written(value: Value, contract: Contract, places: int = 6) -> str:
    """A value in the form that the question asks for, with shapes on the whole image's 0 to 1000."""
    if not isinstance(value, tuple):
        return str(value)
    whole = views.overview(contract.size)
    shaped = [corners(shape) if contract.oriented else Rect.around(shape) for shape in value]
    # Rounding in a view's frame may have carried a corner a hair past the image's edge.
    texts = [bracketed([min(max(x, 0), 1000) for x in whole.to_units(shape)], places) for shape in shaped]
    return texts[0] if contract.answer is AnswerType.BOX else f"[{', '.join(texts)}]"


def final(value: Value, contract: Contract) -> FinalAnswer:
    """Its value has shapes in the whole image's pixels."""
    text = f"{FINAL} {written(value, contract)}"
    if not isinstance(value, tuple):
        return FinalAnswer(value, text)
    shapes = [corners(shape) if contract.oriented else Rect.around(shape) for shape in value]
    inside = [tuple(min(max(x, 0), contract.size[n % 2]) for n, x in enumerate(shape)) for shape in shapes]
    return FinalAnswer(tuple(inside[: 1 if contract.answer is AnswerType.BOX else None]), text)


def closed(state: State) -> Value | None:
    """Returns the answer if the views provably cover what was asked, and None if more calls are needed."""
    contract, values = state.contract, [observation.value for observation in state.observations]
    if not state.coverage or min(state.coverage) < 1:
        return None
    if contract.situation is Situation.DIFFERENCE:
        first, second = values
        return abs(first - second) if isinstance(first, int) and isinstance(second, int) else None
    if contract.situation not in (Situation.REGION, Situation.TARGET):
        return None
    if values[0] is Missing.ABSENT and contract.answer is AnswerType.BOXES:
        return ()
    return None if isinstance(values[0], Missing) else values[0]


def _shapes(observations: list[Observation | None]) -> list[Shape]:
    return [shape for one in observations if one and isinstance(one.value, tuple) for shape in one.value]


def union(state: State) -> tuple[Shape, ...]:
    """Merges the boxes from all views, from top to bottom. Where two mark one object, a tile's box is kept."""

    def reading_order(shape: Shape) -> tuple[float, float]:
        return Rect.around(shape).top, Rect.around(shape).left

    earlier = _shapes([state.glance, *(one for one in state.observations if one not in state.tiles)])
    kept = distinct(sorted(_shapes([*state.tiles]), key=reading_order) + sorted(earlier, key=reading_order))
    return tuple(sorted(kept, key=reading_order))


def distinct(shapes: list[Shape]) -> list[Shape]:
    """Leaves out each that is much the same as an earlier one."""
    kept: list[Shape] = []
    for shape in shapes:
        if all(Rect.around(shape).iou(Rect.around(other)) < _SAME_OBJECT for other in kept):
            kept.append(shape)
    return kept


def composed(reply: str, state: State) -> str:
    """Returns the composer's reply unchanged, unless it gives one box that is out of range or malformed.

    Such a box is replaced by the views' box if they found exactly one, or else by its envelope if it is in range.
    """
    contract, members = state.contract, read_members(reply) or []
    shape = members[0] if contract.answer is AnswerType.BOX and len(members) == 1 else None
    if not shape or len(shape) != (8 if contract.oriented else 4) or not any(shape):
        return reply
    if in_range(shape) and is_proper(shape):
        return reply
    candidates = _shapes([state.glance, *state.observations])
    if len(candidates) == 1:
        return final((candidates[0],), contract)
    return final((views.overview(contract.size).to_source(Rect.around(shape)),), contract) if in_range(shape) else reply
