"""A plan for each kind of question. A plan that cannot read its question gives None, and the next is tried."""

import math
import re
from collections.abc import Sequence

from map_agent.agent import answers, loose, rewriting
from map_agent.agent.contract import AnswerType, Contract, Situation
from map_agent.agent.replies import FINAL, Value
from map_agent.agent.search import cells, goal
from map_agent.agent.search.context import LIKELY, Asking, SearchContext
from map_agent.agent.wording import OPTION
from map_agent.imagery import views
from map_agent.imagery.geometry import Point, Rect, Shape
from oddgrid.rollout import Call

_OBJECT_SIDE = 64  # The search for one object ends at a cell of this side.
_LANDMARK_SHARE = 0.26  # Of the image's side, the cell that is close enough to take directions and distances from.
_NEAR = 256  # The side of the square around a given point that is searched first.
_LEAST_CONTEXT, _CONTEXT = 96, 2.5
_NAMING = re.compile(r"\bwhat is th\w+ (?:object|target)\b|\b(?:sub-?)?(?:type|class|category|kind)\b", re.IGNORECASE)


def solve(contract: Contract, budget: int) -> Asking[str]:
    context = SearchContext(contract.size, budget)
    plans = {
        AnswerType.CHOICE: (_direction, _distance, _distribution, _choice),
        AnswerType.COUNT: (_count,),
        AnswerType.BOX: (_box,),
        AnswerType.BOXES: (_boxes,),
        AnswerType.TEXT: (),
    }
    for plan in plans[contract.answer]:
        if (value := (yield from plan(context, contract))) is not None:
            return answers.final(value, contract)
    return (yield from _as_asked(context, contract))


def _subject(contract: Contract) -> tuple[views.View, str]:
    """The view to put the question to, and the question for it. A given target is marked and magnified."""
    if contract.situation is not Situation.TARGET:
        return views.overview(contract.size), OPTION.sub("", rewriting.for_overview(contract)).strip()
    target = contract.given[0]
    side = max(_LEAST_CONTEXT, _CONTEXT * cells.side(target))
    view = views.close_up(Rect.centred(target.centre, side, side), [target.grown(side / 24)])
    return view, "This is an aerial photo. " + rewriting.replace_locator(goal.stem(contract), "in the red box")


def _as_asked(context: SearchContext, contract: Contract) -> Asking[str]:
    """One call, for free text or wording that no plan can read."""
    view, question = _subject(contract)
    form = {AnswerType.TEXT: "", AnswerType.COUNT: "Answer with a number."}.get(
        contract.answer, "Reply with [x1, y1, x2, y2] for each, from 0 to 1000 across and down the picture."
    )
    (reply,) = yield from context.ask([Call("answer", f"{question} {form}".strip(), (view,), 512)])
    text = loose.after_marker(reply).strip()
    if contract.answer is AnswerType.COUNT and (count := loose.read_count(text)) is not None:
        return answers.final(count, contract)
    if contract.answer in (AnswerType.BOX, AnswerType.BOXES) and (shapes := loose.read_shapes(text)):
        return answers.final(tuple(map(view.to_source, shapes)), contract)
    return f"{FINAL} {text}"


def _choice(context: SearchContext, contract: Contract) -> Asking[Value | None]:
    view, question = _subject(contract)
    options = goal.options(contract)
    if not (view.marks and _NAMING.search(question)):
        return (yield from context.choose(question, options, view))
    # To name an object, small models do far better at yes and no than at picking from a list.
    probabilities = yield from context.chances(
        [(f"Is there {_one(name)} in the red box?", view) for name in options.values()]
    )
    return max(zip(probabilities, options, strict=True))[1]


def _places(context: SearchContext, described: Sequence[str]) -> Asking[list[Point] | None]:
    """Where each thing is. None if the budget would not pay for finding them."""
    landmarks, places = [goal.landmark(words) for words in described], []
    share = context.left // max(sum(isinstance(landmark, str) for landmark in landmarks), 1)
    if share < 8:
        return None
    for landmark in landmarks:
        if isinstance(landmark, str):
            landmark = (
                yield from context.locate(_one(landmark), context.image, _LANDMARK_SHARE * max(context.size), share)
            ).centre
        places.append(landmark)
    return places


def _direction(context: SearchContext, contract: Contract) -> Asking[Value | None]:
    headings = {letter: goal.heading(words) for letter, words in goal.options(contract).items()}
    pair = goal.direction_pair(contract)
    if not pair or (0, 0) in headings.values() or not (places := (yield from _places(context, pair))):
        return None
    dx, dy = (other - origin for origin, other in zip(*places, strict=True))
    return max(headings, key=lambda key: (headings[key][0] * dx + headings[key][1] * dy) / math.hypot(*headings[key]))


def _distance(context: SearchContext, contract: Contract) -> Asking[Value | None]:
    options, asked = goal.options(contract), goal.ranking(contract)
    if not asked or not (places := (yield from _places(context, [asked[0], *options.values()]))):
        return None
    distances = {letter: math.dist(places[0], place) for letter, place in zip(options, places[1:], strict=True)}
    return (max if asked[1] else min)(distances, key=distances.__getitem__)


def _distribution(context: SearchContext, contract: Contract) -> Asking[Value | None]:
    """Counts in the half or quarter of the image that each option names."""
    headings = {letter: goal.heading(words) for letter, words in goal.options(contract).items()}
    things, share = goal.read_goal(contract).things, context.left // len(headings)
    if contract.situation is not Situation.LAYOUT or not things or (0, 0) in headings.values():
        return None
    counts = {}
    for letter, toward in headings.items():
        counts[letter] = yield from context.count(things, goal.part_of(contract.size, toward), share)
    fewest = re.search(r"\b(?:fewest|least|sparse\w*)\b", goal.stem(contract), re.IGNORECASE)
    return (min if fewest else max)(counts, key=counts.__getitem__)


def _count(context: SearchContext, contract: Contract) -> Asking[Value | None]:
    wanted = goal.read_goal(contract)
    if not wanted.things or (contract.paired and len(contract.given) != 2):
        return None
    if contract.paired:
        first = yield from context.count(wanted.things, contract.given[0], context.left // 2)
        return abs(first - (yield from context.count(wanted.things, contract.given[1], context.left)))
    area = contract.given[0] if contract.situation is Situation.TARGET else wanted.area
    return (yield from context.count(wanted.things, area, context.left)) if area.area else 0


def _boxes(context: SearchContext, contract: Contract) -> Asking[Value | None]:
    wanted = goal.read_goal(contract)
    if not wanted.things:
        return None
    if not wanted.area.area:
        return ()
    return tuple((yield from context.boxes(wanted.things, wanted.area, context.left, oriented=contract.oriented)))


def _box(context: SearchContext, contract: Contract) -> Asking[Value | None]:
    """Narrows down to a cell, asks for a box there, and then looks again at that box, magnified."""
    wanted = goal.read_goal(contract)
    area = contract.given[0] if contract.situation is Situation.TARGET else wanted.area
    if not wanted.things or not area.area:
        return None
    what, cost = _one(wanted.things), wanted.cost
    if wanted.anchor and (near := Rect.centred(wanted.anchor, _NEAR, _NEAR).clip(area)).area:
        wider = cells.cover(area, context.size, min(context.breadth, (context.left - 2) // 2 - 1))
        candidate, *others = yield from context.rank(what, [near, *wider])
        area = area if candidate.probability <= LIKELY < max(other.probability for other in others) else near
    cell = yield from context.locate(what, area, _OBJECT_SIDE, min(context.left - 2, 3 * context.breadth), cost)

    def look(around: Rect) -> Asking[Shape | None]:
        shapes = yield from context.box_in(
            wanted.things, around.grown(cells.side(around) / 2), oriented=contract.oriented
        )
        return min(shapes, key=lambda shape: math.dist(Rect.around(shape).centre, around.centre), default=None)

    if not (shape := (yield from look(cell))):  # A model that cannot give coordinates has still found the place.
        return (Rect.centred(cell.centre, cell.width * 0.6, cell.height * 0.6),)
    return ((yield from look(Rect.around(shape))) or shape,)


def _one(thing: str) -> str:
    return f"{'an' if thing[:1].lower() in 'aeiou' else 'a'} {thing}"
