"""The sweep: the model is asked about every tile of an area, for the boxes of one noun or else for their number.

Each move is a coroutine that yields calls, is sent their replies, and returns what it found.
"""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import shapely

from map_agent.agent import loose
from map_agent.agent.contract import Contract
from map_agent.agent.replies import in_range, read_json, read_members
from map_agent.agent.search import tiles
from map_agent.agent.search.merging import merge
from map_agent.agent.search.terrain import Terrain
from map_agent.imagery import views
from map_agent.imagery.geometry import Rect, Shape, is_proper
from map_agent.imagery.ground import Ground, Length
from map_agent.imagery.views import View
from oddgrid.io.errors import UserError, require, unknown
from oddgrid.reading import AnswerType, CutOff, read_answer, read_count
from oddgrid.rollout import Call

Found = TypeVar("Found")
Asking = Generator[tuple[Call, ...], tuple[Any, ...], Found]

REPLIES = ("auto", "boxes", "count")
MASKED = "masked"  # The kind of a view that is black outside the area that is asked about.

_CROWDED_BOXES, _CROWDED_COUNT = 15, 6  # A tile with so many is asked about again in quarters...
_LEAST_SIDE = 256  # ...unless it is no larger than this, in the pixels that the model is shown.
_LEAST_CANVAS = 512
_OBJECT_PIXELS = 32  # To which an object of `object_size` is shrunk.
_TRIAL = 8  # Tiles. If most of their replies cannot be read, the others are not asked.
_CONTEXT, _LEAST_CROP = 2, 32  # A close look shows so many times an object's side, and at least so many pixels.


class Unanswered(Exception):
    """The replies settle nothing. Its message is the reason, for the user."""


class NoBoxes(Unanswered):
    """The model cannot give boxes."""


@dataclass(frozen=True)
class SweepSettings:
    tile: int = 1024  # The side of the picture that the model gets.
    tile_answer: str = "auto"  # What it is asked for: "boxes", "count", or boxes unless it gives none.
    object_size: str = ""  # A length. This, or the length that a pixel is to cover, sets a coarser scale.
    resolution: str = ""

    def __post_init__(self) -> None:
        require(128 <= self.tile <= 4096, f"--tile must be from 128 to 4096 pixels, not {self.tile}.")
        require(not (self.object_size and self.resolution), "Give --object_size or --resolution, not both.")
        if self.tile_answer not in REPLIES:
            raise unknown("--tile_answer", self.tile_answer, REPLIES)
        self.shrinking(Ground(unit="m"))

    def shrinking(self, ground: Ground) -> float:
        """How many of the image's pixels make one of a tile's, along a side."""
        if not (text := self.object_size or self.resolution):
            return 1
        try:
            length = Length.read(text)
            ground.measuring(length.unit)
        except ValueError as error:
            raise UserError(f"For --object_size or --resolution, {error}.") from error
        pixels = length.value / (ground.pixel_side if length.unit == "m" else 1)
        return max(pixels / (_OBJECT_PIXELS if self.object_size else 1), 1)


class Sweep:
    """The moves of one question, the budget of calls that they draw on, and what they could not see."""

    def __init__(self, contract: Contract, budget: int, settings: SweepSettings, terrain: Terrain) -> None:
        self.size, self.terrain, self.settings, self.left = contract.size, terrain, settings, budget
        self._budget, self._is_oriented = budget, contract.oriented
        self._shrinking = settings.shrinking(terrain.ground)
        self.side = round(settings.tile * self._shrinking)
        self._known: dict[Call, Any] = {}
        self.unreadable: set[Call] = set()
        self.asked: list[shapely.Geometry] = []  # Each area that was to be swept...
        self.unseen: list[shapely.Geometry] = []  # ...and what no readable reply is about, of each.
        self.crowded = self.unchecked = 0  # Tiles that the budget left unsplit, and objects whose attribute is unknown.

    def ask(self, calls: Sequence[Call]) -> Asking[list[Any]]:
        """The replies. A call is made only once."""
        if new := tuple(dict.fromkeys(call for call in calls if call not in self._known)):
            self.require_budget(len(new))
            self.left -= len(new)
            self._known |= zip(new, (yield new), strict=True)
        return [self._known[call] for call in calls]

    def require_budget(self, calls: int) -> None:
        if calls > self.left:
            needed = self._budget - self.left + calls
            raise Unanswered(
                f"That takes {needed:,} calls, and more where tiles are crowded, but the budget is {self._budget:,}. "
                f"Give --budget={2 * needed}, a smaller --area or a coarser --resolution"
            )

    def tiles_for(self, area: shapely.Geometry, *, overlap: bool = True) -> list[Rect]:
        every = tiles.overlapping(area, self.side, self.size) if overlap else tiles.abutting(area, self.side)
        return self._not_blank(every)

    def boxes_call(self, noun: str, tile: Rect) -> Call:
        key = "x1, y1, x2, y2, x3, y3, x4, y4" if self._is_oriented else "x1, y1, x2, y2"
        prompt = (
            f"Detect every object of this kind in the aerial photo: {noun}. Include any that the edge cuts off. Reply "
            f'with only a JSON list, [{{"bbox_2d": [{key}]}}, ...], in coordinates from 0 to 1000 across and down '
            "the photo. Reply [] if there is none."
        )
        return Call("boxes", prompt, (self.view(tile),), 1024)

    def count_call(self, noun: str, tile: Rect, kind: str = "sweep") -> Call:
        prompt = (
            f"How many objects of this kind are in the aerial photo: {noun}? Skip any that is mostly cut off by the "
            "edge. Answer with a number."
        )
        return Call("count", prompt, (self.view(tile, kind),), 16)

    def is_crowded(self, tile: Rect, objects: float, *, is_for_boxes: bool) -> bool:
        """Whether a tile with so many objects is asked about again in quarters."""
        can_split = max(tile.width, tile.height) > _LEAST_SIDE * self._shrinking
        return can_split and objects >= (_CROWDED_BOXES if is_for_boxes else _CROWDED_COUNT)

    def boxes(self, noun: str, area: shapely.Geometry) -> Asking[list[Shape]]:
        """A shape for each object in the tiles over the area, which reach a little beyond it."""

        def read(tile: Rect, reply: str) -> tuple[list[Shape], int] | None:
            shapes = read_boxes(reply)
            return None if shapes is None else ([self.view(tile).to_source(one) for one in shapes], len(shapes))

        found = yield from self._survey(area, lambda tile: self.boxes_call(noun, tile), read, True)
        return merge(found, self.size)

    def count(self, noun: str, area: shapely.Geometry, kind: str) -> Asking[int]:
        """The sum over tiles that do not overlap. An object that a seam cuts counts for the tile with most of it."""

        def read(tile: Rect, reply: str) -> tuple[int, int] | None:
            return None if (count := read_count(reply)) is None else (count, count)

        found = yield from self._survey(area, lambda tile: self.count_call(noun, tile, kind), read, False)
        return sum(found.values())

    def having(self, attribute: str, noun: str, shapes: Sequence[Shape]) -> Asking[list[Shape]]:
        """Those in which the model sees the attribute, each on a magnified crop."""
        prompt = (
            f"Look at the {noun} in the centre of this aerial photo. Is this true of it: {attribute}? Answer yes or no."
        )
        calls = []
        for box in map(Rect.around, shapes):
            side = max(_CONTEXT * max(box.width, box.height), _LEAST_CROP)
            calls.append(Call("check", prompt, (views.close_up(Rect.centred(box.centre, side, side)),), 16))
        verdicts = [read_answer(reply, AnswerType.YES_NO) for reply in (yield from self.ask(calls))]
        self.unreadable |= {call for call, verdict in zip(calls, verdicts, strict=True) if verdict is None}
        self.unchecked += verdicts.count(None)
        if verdicts and verdicts.count(None) == len(verdicts):
            raise Unanswered("No reply about the attribute could be read")
        return [shape for shape, verdict in zip(shapes, verdicts, strict=True) if verdict]

    def _survey(
        self,
        area: shapely.Geometry,
        call: Callable[[Rect], Call],
        read: Callable[[Rect, str], tuple[Found, int] | None],
        is_for_boxes: bool,
    ) -> Asking[dict[Rect, Found]]:
        """What each tile holds. One that is crowded, or whose reply was cut off, gives way to its quarters."""
        waiting = self.tiles_for(area, overlap=is_for_boxes)
        failure = (
            NoBoxes("The model gave no boxes that could be read")
            if is_for_boxes
            else Unanswered("The model gave no counts that could be read")
        )
        self.require_budget(sum(call(tile) not in self._known for tile in waiting))
        trial = waiting[:: -(-len(waiting) // _TRIAL) or 1]
        replies = yield from self.ask(list(map(call, trial)))
        bad = [
            tile
            for tile, reply in zip(trial, replies, strict=True)
            if not read(tile, reply) and not _is_overflow(reply)
        ]
        if 2 * len(bad) > len(trial):
            self.unreadable |= set(map(call, bad))
            raise failure

        found, crowded, unread = dict[Rect, Found](), list[Rect](), list[Rect]()
        while waiting:
            replies, to_split = (yield from self.ask(list(map(call, waiting)))), []
            for tile, reply in zip(waiting, replies, strict=True):
                finding = read(tile, reply)
                if finding:
                    found[tile] = finding[0]
                else:
                    unread.append(tile)
                    self.unreadable.add(call(tile))
                objects = finding[1] if finding else math.inf if _is_overflow(reply) else 0
                if self.is_crowded(tile, objects, is_for_boxes=is_for_boxes):
                    to_split.append(tile)
            waiting = []
            for tile in to_split:
                parts = self._not_blank(tiles.quarters(tile, overlap=is_for_boxes))
                if len(waiting) + len(parts) > self.left:
                    crowded += [tile] if tile in found else []
                    continue
                waiting += parts
                if found.pop(tile, None) is None:
                    unread.remove(tile)
                    self.unreadable.remove(call(tile))
        # A model without boxes may still say "none" of every empty tile.
        if unread and not (any(found.values()) if is_for_boxes else found):
            raise failure
        self.crowded += len(crowded)
        self.asked.append(area)
        self.unseen.append(area & (_union(unread) - _union(list(found)) - self.terrain.blank))
        return found

    def view(self, tile: Rect, kind: str = "sweep") -> View:
        longest = max(tile.width, tile.height)
        scale = max(longest / self._shrinking, min(_LEAST_CANVAS, self.settings.tile)) / longest
        return View(kind, tile, (math.ceil(tile.width * scale - 1e-6), math.ceil(tile.height * scale - 1e-6)))

    def _not_blank(self, every: Sequence[Rect]) -> list[Rect]:
        shapely.prepare(self.terrain.blank)
        return [tile for tile in every if not self.terrain.blank.covers(shapely.box(*tile))]


def read_boxes(reply: str) -> list[Shape] | None:
    """From 0 to 1000, each once. None if the reply cannot be read, or may be only the start of a list."""
    if _is_overflow(reply):
        return None
    members = read_members(reply) if read_json(reply) is not None else None
    is_clean = members is not None and all(one and in_range(one) and is_proper(one) and max(one) > 1 for one in members)
    shapes: Any = members if is_clean else loose.read_units(reply)
    # A box around the whole picture marks no object, and does not say that there is none.
    if shapes is None or any(Rect.around(shape).area > 0.95 * views.UNITS.area for shape in shapes):
        return None
    return list(dict.fromkeys(shapes))


def _is_overflow(reply: str) -> bool:
    """Whether it was cut off within a list of boxes."""
    return isinstance(reply, CutOff) and reply.count("[") > max(reply.count("]"), 2)


def _union(boxes: Sequence[Rect]) -> shapely.Geometry:
    return shapely.union_all([shapely.box(*box) for box in boxes])
