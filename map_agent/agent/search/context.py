"""The search's moves. Each is a coroutine that yields calls, is sent their replies, and returns what it found."""

import math
import re
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from map_agent.agent import loose
from map_agent.agent.answers import distinct
from map_agent.agent.search import cells
from map_agent.imagery import views
from map_agent.imagery.geometry import Rect, Shape, Size, is_proper
from map_agent.imagery.views import View
from oddgrid.rollout import Call

Result = TypeVar("Result")
Asking = Generator[tuple[Call, ...], tuple[Any, ...], Result]

LIKELY = 0.5

_PARTS = 4  # The most that a cell splits into.
_CROWDED = 5  # More objects than this in one view are counted again in its parts...
_LEAST_CROWD_SIDE = 256  # ...down to this side.
_FORMS = {False: "[x1, y1, x2, y2]", True: "[x1, y1, x2, y2, x3, y3, x4, y4]"}  # By whether boxes are oriented.
_CORNER_PAIR = re.compile(r"\(([0-9., ]+)\) ?, ?\(([0-9., ]+)\)")  # As in (x1,y1),(x2,y2).
_BOX_FORM = "Coordinates run from 0 to 1000 across and down the picture."


# Small models name few colours, so a colour's near names count for it.
_HUES = (
    ("red",),
    ("yellow",),
    ("green",),
    ("orange",),
    ("white",),
    ("black",),
    ("blue", "cyan"),
    ("magenta", "pink", "purple"),
)
_COLORS = tuple(color for hue in _HUES for color in hue)
_COLORED_MARK = re.compile(rf"an? (?P<color>{'|'.join(_COLORS)}) (?P<shape>circle|box)", re.IGNORECASE)


class Candidate(NamedTuple):
    cell: Rect
    probability: float  # That it holds what is sought.


class SearchContext:
    """`left` is what remains of the budget. A move is given a `share` of it, and never makes more calls than that."""

    def __init__(self, size: Size, budget: int) -> None:
        self.size, self.image, self.left = size, Rect.of(size), budget
        self.breadth = max(budget // 12, _PARTS)  # The most cells that an area is cut into at first.
        self._known: dict[Call, Any] = {}

    def ask(self, calls: Sequence[Call]) -> Asking[list[Any]]:
        if new := tuple(dict.fromkeys(call for call in calls if call not in self._known)):
            self.left -= len(new)
            self._known |= zip(new, (yield new), strict=True)
        return [self._known[call] for call in calls]

    def view_of(self, cell: Rect) -> View:
        return views.close_up(cells.with_margin(cell, self.image))

    def chances(self, questions: Sequence[tuple[str, View]]) -> Asking[list[float]]:
        """The probabilities of "yes" to each."""
        calls = [
            Call("rank", f"{question} Answer yes or no.", (view,), 4, ("yes", "no")) for question, view in questions
        ]
        return [yes for yes, _ in (yield from self.ask(calls))]

    def rank(self, what: str, places: Sequence[Rect]) -> Asking[list[Candidate]]:
        shown = [self.view_of(cell) for cell in places]
        probabilities = yield from self.chances([(f"Is there {what} in this picture?", view) for view in shown])
        if mark := _COLORED_MARK.fullmatch(what):  # Models say yes to a mark of any colour, but name its colour well.
            prompt = f"What color is the {mark['shape']}? Answer with one word."
            named = yield from self.ask([Call("color", prompt, (view,), 4, _COLORS) for view in shown])
            hue = [_COLORS.index(color) for own in _HUES if mark["color"].lower() in own for color in own]
            # Never to zero: another mark in the same cell may have taken the model's eye.
            probabilities = [
                yes * (0.05 + 0.95 * sum(own[index] for index in hue))
                for yes, own in zip(probabilities, named, strict=True)
            ]
        return list(map(Candidate, places, probabilities))

    def choose(self, question: str, options: Mapping[str, str], view: View) -> Asking[str]:
        """Asks with the options in each rotation, and adds up the results, which cancels a liking for some letter."""
        letters, totals = tuple(options), dict.fromkeys(options, 0.0)
        orders = [letters[turn:] + letters[:turn] for turn in range(min(len(letters), self.left))]
        lists = ["\n".join(f"{a}. {options[b]}" for a, b in zip(letters, order, strict=True)) for order in orders]
        prompts = [f"{question}\n{listed}\nAnswer with the letter of one option." for listed in lists]
        replies = yield from self.ask([Call("choose", prompt, (view,), 16, letters) for prompt in prompts])
        for order, probabilities in zip(orders, replies, strict=True):
            for letter, share in zip(order, probabilities, strict=True):
                totals[letter] += share
        return max(totals, key=totals.__getitem__)

    def locate(
        self, what: str, area: Rect, side: float, share: int, cost: Callable[[Rect], float] | None = None
    ) -> Asking[Rect]:
        """Best-first, down to a cell of that side. Of the cells likely to hold one, it opens the one of least `cost`.

        It backs out of a cell whose parts disappoint, for as long as the share would still pay for a way down.
        """

        price = 2 if _COLORED_MARK.fullmatch(what) else 1  # Of ranking one cell.

        def way_down(cell: Rect) -> int:
            return price * _PARTS * max(math.ceil(math.log2(cells.side(cell) / max(side, 2))), 0)

        def best_of(candidates: Sequence[Candidate]) -> Candidate:
            likely = [candidate for candidate in candidates if candidate.probability > LIKELY]
            if cost and likely:
                return min(
                    likely, key=lambda candidate: (cost(candidate.cell), candidate.cell.area, -candidate.probability)
                )
            return max(
                candidates,
                key=lambda candidate: (candidate in newest and candidate.probability > LIKELY, candidate.probability),
            )

        end = self.left - share
        first = cells.cover(area, self.size, max(min(self.breadth, share // price), 1))
        frontier = newest = (yield from self.rank(what, first)) if len(first) > 1 else [Candidate(first[0], 1)]
        while True:
            best = best_of(frontier)
            if way_down(best.cell) > self.left - end:
                best = best_of(newest)
            if not way_down(best.cell) or self.left - end < price * _PARTS:
                return best.cell
            newest = yield from self.rank(what, cells.parts(best.cell))
            frontier = [candidate for candidate in frontier if candidate is not best] + newest

    def count(self, things: str, area: Rect, share: int) -> Asking[int]:
        """The sum over cells. An object that a border cuts counts for the cell that has most of it."""

        def call(cell: Rect) -> Call:
            rule = " Skip any that is mostly cut off." * (cell != area)
            return Call(
                "count",
                f"How many {things} are in this picture?{rule} Answer with a number.",
                (views.close_up(cell),),
                16,
            )

        def read(cell: Rect, reply: str) -> tuple[int, int]:
            return (count := loose.read_count(loose.after_marker(reply)) or 0), count

        return sum((yield from self._survey(area, share, call, read)))

    def boxes(self, things: str, area: Rect, share: int, *, oriented: bool = False) -> Asking[list[Shape]]:
        """Each cell reports the objects whose centre it holds, so one that two views show is kept once."""
        form = _FORMS[oriented]
        prompt = f"Find all {things} in this picture. {_BOX_FORM} Reply with a JSON list of boxes, each {form}, or []."

        def read(cell: Rect, reply: str) -> tuple[list[Shape], int]:
            shapes = _shapes(reply, self.view_of(cell))
            return [shape for shape in shapes if cells.owns(cell, Rect.around(shape).centre)], len(shapes)

        found = yield from self._survey(
            area, share, lambda cell: Call("boxes", prompt, (self.view_of(cell),), 1024), read
        )
        # Two views may put one centre on either side of a border.
        return distinct([shape for own in found for shape in own])

    def box_in(self, thing: str, frame: Rect, *, oriented: bool) -> Asking[list[Shape]]:
        """The boxes that the model gives for one close look; none if it gives none that can be read."""
        view = views.close_up(frame.clip(self.image))
        prompt = f"Locate the {thing} in this picture. {_BOX_FORM} Reply with its box, {_FORMS[oriented]}."
        return _shapes((yield from self.ask([Call("box", prompt, (view,), 96)]))[0], view)

    def _survey(
        self, area: Rect, share: int, call: Callable[[Rect], Call], read: Callable[[Rect, str], tuple[Result, int]]
    ) -> Asking[list[Result]]:
        """Asks of every cell, and then of the parts of the most crowded, whose findings replace their cell's."""
        end, waiting = self.left - share, cells.cover(area, self.size, min(self.breadth, share))
        found: dict[Rect, tuple[Result, int]] = {}
        while waiting:
            replies = yield from self.ask([call(cell) for cell in waiting])
            found |= {cell: read(cell, reply) for cell, reply in zip(waiting, replies, strict=True)}
            crowded = [cell for cell in found if found[cell][1] > _CROWDED and cells.side(cell) > _LEAST_CROWD_SIDE]
            opened = sorted(crowded, key=lambda cell: -found[cell][1])[: (self.left - end) // _PARTS]
            found = {cell: finding for cell, finding in found.items() if cell not in opened}
            waiting = [part for cell in opened for part in cells.parts(cell)]
        return [result for result, _ in found.values()]


def _shapes(reply: str, view: View) -> list[Shape]:
    """In source pixels. Fractions are taken as shares of the picture, and a box's corners may come in any order."""
    shapes, text = [], loose.after_marker(reply).replace("{", "[").replace("}", "]")
    for shape in loose.read_shapes(_CORNER_PAIR.sub(r"[\1, \2]", text)):
        scaled = tuple(min(max(value * (1000 if max(shape) <= 1 else 1), 0), 1000) for value in shape)
        scaled = scaled if len(scaled) == 8 and is_proper(scaled) else tuple(Rect.around(scaled))
        # A box around the whole picture is how a model says that it found nothing.
        if 0 < Rect.around(scaled).area < 0.8 * views.UNITS.area:
            shapes.append(view.to_source(scaled))
    return shapes
