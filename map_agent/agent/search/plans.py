"""A plan for each kind of question. A plan that cannot read its question gives None, and the next is tried.

The last resort is the question in the user's own words. Nothing is ever answered in the model's stead.
"""

import math
import re
from collections.abc import Mapping, Sequence

from map_agent.agent import answers, loose, rewriting
from map_agent.agent.contract import AnswerType, Contract, Situation
from map_agent.agent.replies import Value
from map_agent.agent.search import cells, goal
from map_agent.agent.search.context import LIKELY, Asking, SearchContext, Unanswered
from map_agent.imagery import views
from map_agent.imagery.geometry import Point, Rect, Shape
from oddgrid.reading import UNANSWERED, answer_text, read_count
from oddgrid.reading.options import read_options, without_options
from oddgrid.rollout import Call

_OBJECT_SIDE = 64  # The search for one object ends at a cell of this side.
_LANDMARK_SHARE = 0.26  # For directions and distances, an object is located to this fraction of the image's side.
_NEAR = 256  # The side of the square around a given point that is searched first.
_LEAST_CONTEXT, _CONTEXT = 96, 2.5
_NAMING = re.compile(
    r"[^.]*\. (?:what|which) (?:is th\w+ (?:object|target)|(?:sub-?)?(?:type|class|category"
    r"|kind)(?: of \w+)? is(?: th\w+(?: \w+){1,2})?)"
    r" in the red box ?\?",
    re.IGNORECASE,
)


def solve(context: SearchContext, contract: Contract) -> Asking[str]:
    plans = {
        AnswerType.CHOICE: (_direction, _distance, _distribution, _choice),
        AnswerType.COUNT: (_count,),
        AnswerType.BOX: (_box,),
        AnswerType.BOXES: (_boxes,),
        AnswerType.TEXT: (),
    }
    try:
        for plan in plans[contract.answer]:
            if (value := (yield from plan(context, contract))) is not None:
                return answers.final(value, contract)
        return (yield from _as_asked(context, contract))
    except Unanswered as reason:
        return f"{UNANSWERED} {reason}."


def _subject(contract: Contract) -> tuple[views.View, str]:
    """The view to put the question to, and the question for it. A given target is marked and magnified."""
    if contract.situation is Situation.REGION:
        return (view := views.exact(contract.given[0])), rewriting.for_view(contract, view)
    if contract.situation is not Situation.TARGET:
        return views.overview(contract.size), without_options(rewriting.for_overview(contract)).strip()
    target = contract.given[0]
    side = max(_LEAST_CONTEXT, _CONTEXT * cells.side(target))
    view = views.close_up(Rect.centred(target.centre, side, side), [target.grown(side / 24)])
    words = contract.question if contract.answer is AnswerType.TEXT else goal.stem(contract)
    return view, "This is an aerial photo. " + rewriting.replace_locator(words, "in the red box")


def _as_asked(context: SearchContext, contract: Contract) -> Asking[str]:
    """One call, for free text or wording that no plan can read."""
    view, question = _subject(contract)
    form = {
        AnswerType.TEXT: "",
        AnswerType.CHOICE: "Answer with the letter of one option.",
        AnswerType.COUNT: "Answer with a number.",
    }.get(contract.answer, "Reply with [x1, y1, x2, y2] for each, from 0 to 1000 across and down the picture.")

    def read(_: Call, reply: str) -> Value | None:
        if contract.answer is AnswerType.COUNT:
            return read_count(reply)
        if contract.answer in (AnswerType.TEXT, AnswerType.CHOICE):
            return answer_text(reply) or None
        shapes = loose.read_units(reply)
        return None if shapes is None else tuple(map(view.to_source, shapes))

    (value,) = yield from context.ask([Call("answer", f"{question} {form}".strip(), (view,), 512)], read)
    if value is None or (value == () and contract.answer is AnswerType.BOX):
        raise Unanswered("The reply could not be read" if value is None else "The model saw no such thing")
    return answers.final(value, contract)


def _choice(context: SearchContext, contract: Contract) -> Asking[Value | None]:
    view, question = _subject(contract)
    if not (options := read_options(contract.question)):
        return None
    if view.marks and _NAMING.fullmatch(question):
        # To name an object, small models do far better at yes and no than at picking from a list.
        asked = [(f"Is there {_one(name)} in the red box?", view) for name in options.values()]
        if letter := _clear_best(dict(zip(options, (yield from context.chances(asked)), strict=True))):
            return letter
    return (yield from context.choose(question, options, view))


def _clear_best(scores: Mapping[str, float | None]) -> str | None:
    """The option of the highest score. None if another has that score too, or if one has no score."""
    known = sorted(((score, letter) for letter, score in scores.items() if score is not None), reverse=True)
    return known[0][1] if len(known) == len(scores) and known[0][0] > known[1][0] else None


def _places(context: SearchContext, described: Sequence[str]) -> Asking[list[Point] | None]:
    """Where each thing is. None if the budget would not pay for finding them, or if one is not found."""
    landmarks, places = [goal.landmark(words) for words in described], []
    share = (context.left - 1) // max(sum(isinstance(landmark, str) for landmark in landmarks), 1)
    if share < 8:
        return None
    for landmark in landmarks:
        if isinstance(landmark, str):
            side = _LANDMARK_SHARE * max(context.size)
            if not (cell := (yield from context.locate(_one(landmark), context.image, side, share, unique=True))):
                return None
            landmark = cell.centre
        places.append(landmark)
    return places


def _direction(context: SearchContext, contract: Contract) -> Asking[Value | None]:
    headings = {letter: goal.heading(words) for letter, words in read_options(contract.question).items()}
    pair = goal.direction_pair(contract)
    if not (pair and headings) or (0, 0) in headings.values() or not (places := (yield from _places(context, pair))):
        return None
    dx, dy = (other - origin for origin, other in zip(*places, strict=True))
    return _clear_best({letter: (x * dx + y * dy) / math.hypot(x, y) for letter, (x, y) in headings.items()})


def _distance(context: SearchContext, contract: Contract) -> Asking[Value | None]:
    options, asked = read_options(contract.question), goal.ranking(contract)
    if not (asked and options) or not (places := (yield from _places(context, [asked[0], *options.values()]))):
        return None
    distances = {letter: math.dist(places[0], place) for letter, place in zip(options, places[1:], strict=True)}
    return _clear_best({letter: length if asked[1] else -length for letter, length in distances.items()})


def _distribution(context: SearchContext, contract: Contract) -> Asking[Value | None]:
    """Counts in the half or quarter of the image that each option names."""
    headings = {letter: goal.heading(words) for letter, words in read_options(contract.question).items()}
    wanted, share = goal.read_goal(contract), (context.left - 1) // max(len(headings), 1)
    if contract.situation is not Situation.LAYOUT or not (wanted.things and headings) or (0, 0) in headings.values():
        return None
    counts = {}
    for letter, toward in headings.items():
        counts[letter] = yield from _count_in(context, wanted, goal.part_of(contract.size, toward), share)
    fewest = re.search(r"\b(?:fewest|least|sparse\w*)\b", goal.stem(contract), re.IGNORECASE)
    return _clear_best({letter: -count if fewest else count for letter, count in counts.items()})


def _count(context: SearchContext, contract: Contract) -> Asking[Value | None]:
    wanted = goal.read_goal(contract)
    if not wanted.things or (contract.paired and len(contract.given) != 2):
        return None
    if contract.paired:
        first = yield from _count_in(context, wanted, contract.given[0], context.left // 2)
        return abs(first - (yield from _count_in(context, wanted, contract.given[1], context.left)))
    return (yield from context.count(wanted.things, wanted.area, context.left)) if wanted.area.area else None


def _count_in(context: SearchContext, wanted: goal.Goal, part: Rect, budget: int) -> Asking[int]:
    """Counts in as much of the part as lies within the question's other limits."""
    area = part.clip(wanted.area)
    return (yield from context.count(wanted.things, area, budget)) if area.area else 0


def _boxes(context: SearchContext, contract: Contract) -> Asking[Value | None]:
    wanted = goal.read_goal(contract)
    if not wanted.things or not wanted.area.area:
        return None
    return tuple((yield from context.boxes(wanted.things, wanted.area, context.left, oriented=contract.oriented)))


def _box(context: SearchContext, contract: Contract) -> Asking[Value | None]:
    """Narrows down to a cell, asks for a box there, and then looks again at that box, magnified."""
    wanted = goal.read_goal(contract)
    if not wanted.things or not (area := wanted.area).area:
        return None
    what, cost = _one(wanted.things), wanted.cost
    if wanted.anchor and (near := Rect.centred(wanted.anchor, _NEAR, _NEAR).clip(area)).area:
        wider = cells.cover(area, context.size, min(context.breadth, (context.left - 2) // 2 - 1))
        ranked = yield from context.rank(what, [near, *wider])
        likely = [candidate.cell for candidate in ranked if candidate.probability > LIKELY]
        area = area if likely and near not in likely else near
    cell = yield from context.locate(what, area, _OBJECT_SIDE, min(context.left - 2, 3 * context.breadth), cost)
    if not cell:
        raise Unanswered("No reply placed it in any part of the area")

    def look(around: Rect) -> Asking[Shape | None]:
        shapes = yield from context.box_in(
            wanted.things, around.grown(cells.side(around) / 2), oriented=contract.oriented
        )
        return min(shapes, key=lambda shape: math.dist(Rect.around(shape).centre, around.centre), default=None)

    if not (shape := (yield from look(cell))):
        raise Unanswered("The model gave no box for the likeliest place")
    return ((yield from look(Rect.around(shape))) or shape,)


def _one(thing: str) -> str:
    return f"{'an' if thing[:1].lower() in 'aeiou' else 'a'} {thing}"
