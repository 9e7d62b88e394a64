"""The search's moves. Each is a coroutine that yields calls, is sent their replies, and returns what it found."""

import math
import re
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from map_agent.agent import loose
from map_agent.agent.answers import distinct
from map_agent.agent.search import cells
from map_agent.imagery import views
from map_agent.imagery.geometry import Rect, Shape, Size
from map_agent.imagery.views import View
from oddgrid.reading import read_count
from oddgrid.rollout import Call

Result = TypeVar("Result")
Asking = Generator[tuple[Call, ...], tuple[Any, ...], Result]

LIKELY = 0.5

_RULED_OUT = 0.002  # A lower probability counts as "no". Small models give about 0.1 to objects that are there.
_PARTS = 4  # The most that a cell splits into.
_CROWDED = 5  # More objects than this in one view are counted again in its parts...
_LEAST_CROWD_SIDE = 256  # ...down to this side.
_FORMS = {False: "[x1, y1, x2, y2]", True: "[x1, y1, x2, y2, x3, y3, x4, y4]"}  # By whether boxes are oriented.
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


class Unanswered(Exception):
    """The replies settle nothing. Its message is the reason, for the user."""


class Candidate(NamedTuple):
    cell: Rect
    probability: float  # That it holds what is sought.


class SearchContext:
    """The search's moves for one question, and the budget of calls that they draw on.

    `left` is the number of calls that remain. A move is given a `share` of them, and never makes more than that.
    """

    def __init__(self, size: Size, budget: int) -> None:
        self.size, self.image, self.left = size, Rect.of(size), budget
        self.breadth = max(budget // 12, _PARTS)  # The most cells that an area is cut into at first.
        self.unreadable: set[Call] = set()
        self._known: dict[Call, Any] = {}

    def ask(self, calls: Sequence[Call], read: Callable[[Call, Any], Result | None]) -> Asking[list[Result | None]]:
        """Makes the calls, and parses each reply with `read`. None marks an unreadable reply, which is counted."""
        if new := tuple(dict.fromkeys(call for call in calls if call not in self._known)):
            if len(new) > self.left:
                raise Unanswered("The budget of calls ran out")
            self.left -= len(new)
            self._known |= zip(new, (yield new), strict=True)
        values = [read(call, self._known[call]) for call in calls]
        self.unreadable |= {call for call, value in zip(calls, values, strict=True) if value is None}
        return values

    def view_of(self, cell: Rect) -> View:
        return views.close_up(cells.with_margin(cell, self.image))

    def chances(self, questions: Sequence[tuple[str, View]]) -> Asking[list[float | None]]:
        """The probabilities of "yes" to each."""
        calls = [
            Call("rank", f"{question} Answer yes or no.", (view,), 4, ("yes", "no")) for question, view in questions
        ]
        return (yield from self.ask(calls, lambda _, probabilities: probabilities[0] if probabilities else None))

    def rank(self, what: str, places: Sequence[Rect]) -> Asking[list[Candidate]]:
        """Asks how likely each cell is to hold `what`. A cell whose reply cannot be read is left out."""
        shown = [self.view_of(cell) for cell in places]
        probabilities = yield from self.chances([(f"Is there {what} in this picture?", view) for view in shown])
        if mark := _COLORED_MARK.fullmatch(what):  # Models say yes to a mark of any colour, but name its colour well.
            prompt = f"What color is the {mark['shape']}? Answer with one word."
            named = yield from self.ask([Call("color", prompt, (view,), 4, _COLORS) for view in shown], _if_any)
            hue = [_COLORS.index(color) for own in _HUES if mark["color"].lower() in own for color in own]
            # Never to zero: another mark in the same cell may have taken the model's eye.
            probabilities = [
                yes * (0.05 + 0.95 * sum(own[index] for index in hue)) if yes and own else yes
                for yes, own in zip(probabilities, named, strict=True)
            ]
        return [Candidate(cell, yes) for cell, yes in zip(places, probabilities, strict=True) if yes is not None]

    def choose(self, question: str, options: Mapping[str, str], view: View) -> Asking[str]:
        """Asks with the options in each rotation and sums the probabilities, which cancels any bias for a letter."""
        letters = tuple(options)
        orders = [letters[shift:] + letters[:shift] for shift in range(min(len(letters), max(self.left, 1)))]
        lists = ["\n".join(f"{a}. {options[b]}" for a, b in zip(letters, order, strict=True)) for order in orders]
        prompts = [f"{question}\n{listed}\nAnswer with the letter of one option." for listed in lists]
        replies = yield from self.ask([Call("choose", prompt, (view,), 16, letters) for prompt in prompts], _if_any)
        readable = [dict(zip(order, own, strict=True)) for order, own in zip(orders, replies, strict=True) if own]
        if not readable:
            raise Unanswered("No reply named an option")
        # A tie goes to what the model said of the options in the user's order.
        return max(letters, key=lambda letter: (round(sum(own[letter] for own in readable), 4), readable[0][letter]))

    def locate(
        self,
        what: str,
        area: Rect,
        side: float,
        share: int,
        cost: Callable[[Rect], float] | None = None,
        *,
        unique: bool = False,
    ) -> Asking[Rect | None]:
        """Searches best-first for a cell of at most `side` pixels that holds `what`.

        Of the likely cells, it opens the one of least `cost`. It backtracks from a cell whose parts are unlikely, as
        long as enough of `share` is left to descend again. It returns None if the replies rule out every cell, or if
        `unique` is set and all the first cells are equally likely.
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
        if unique and len(frontier) > 1 and len({candidate.probability for candidate in frontier}) == 1:
            return None
        found = None
        while open_cells := [candidate for candidate in frontier if candidate.probability > _RULED_OUT]:
            best = best_of(open_cells)
            if way_down(best.cell) > self.left - end:
                if not (open_cells := [candidate for candidate in newest if candidate in open_cells]):
                    break
                best = best_of(open_cells)
            found = best.cell if best.cell != area or not way_down(area) else None
            if not way_down(best.cell) or self.left - end < price * _PARTS:
                return best.cell
            newest = yield from self.rank(what, cells.parts(best.cell))
            frontier = [candidate for candidate in frontier if candidate is not best] + newest
        return found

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

        def read(cell: Rect, reply: str) -> tuple[int, int] | None:
            return None if (count := read_count(reply)) is None else (count, count)

        return sum((yield from self._survey(area, share, call, read)))

    def boxes(self, things: str, area: Rect, share: int, *, oriented: bool = False) -> Asking[list[Shape]]:
        """Each cell reports the objects whose centre it holds, so one that two views show is kept once."""
        form = _FORMS[oriented]
        prompt = f"Find all {things} in this picture. {_BOX_FORM} Reply with a JSON list of boxes, each {form}, or []."

        def read(cell: Rect, reply: str) -> tuple[list[Shape], int] | None:
            if (shapes := _shapes(reply, self.view_of(cell))) is None:
                return None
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
        (shapes,) = yield from self.ask([Call("box", prompt, (view,), 96)], lambda _, reply: _shapes(reply, view))
        return shapes or []

    def _survey(
        self,
        area: Rect,
        share: int,
        call: Callable[[Rect], Call],
        read: Callable[[Rect, str], tuple[Result, int] | None],
    ) -> Asking[list[Result]]:
        """Asks about every cell, then splits the most crowded ones and uses their parts' results instead.

        A cell whose reply cannot be read is split too. Raises `Unanswered` if part of the area stays unread.
        """
        end, waiting = self.left - share, cells.cover(area, self.size, max(min(self.breadth, share), 1))
        found: dict[Rect, tuple[Result, int]] = {}
        cell_of: dict[Call, Rect] = {}
        while waiting:
            cell_of.update({call(cell): cell for cell in waiting})
            findings = yield from self.ask(list(map(call, waiting)), lambda one, reply: read(cell_of[one], reply))
            found |= {cell: finding for cell, finding in zip(waiting, findings, strict=True) if finding}
            unread = [cell for cell in waiting if cell not in found]
            crowded = [cell for cell in found if found[cell][1] > _CROWDED and cells.side(cell) > _LEAST_CROWD_SIDE]
            opened = [*unread, *sorted(crowded, key=lambda cell: -found[cell][1])][: max(self.left - end, 0) // _PARTS]
            if unread and (not found or any(c not in opened or cells.side(c) <= _LEAST_CROWD_SIDE for c in unread)):
                raise Unanswered("The replies about part of the area could not be read")
            found = {cell: finding for cell, finding in found.items() if cell not in opened}
            waiting = [part for cell in opened for part in cells.parts(cell)]
        return [result for result, _ in found.values()]


def _if_any(_: Call, probabilities: tuple[float, ...]) -> tuple[float, ...] | None:
    return probabilities or None


def _shapes(reply: str, view: View) -> list[Shape] | None:
    """In source pixels. None if the reply cannot be read."""
    if (shapes := loose.read_units(reply)) is None:
        return None
    # A box around the whole picture marks no object, and does not say that there is none.
    marking = [view.to_source(shape) for shape in shapes if Rect.around(shape).area < 0.8 * views.UNITS.area]
    return marking if marking or not shapes else None
