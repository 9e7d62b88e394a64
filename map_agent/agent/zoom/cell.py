"""`cell`: the newest view is a lattice, and the model names a row and a column, as in OddGrid."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from map_agent.agent.zoom.actions import IllegalZoomError, ZoomSettings
from map_agent.imagery import Rect, View
from map_agent.imagery.geometry import Point, Size, remap
from oddgrid.reading import CutOff, after_thinking
from oddgrid.rollout import IMAGE, Message

_SIDE = 512
_CELL = re.compile(r"\brow\s*([0-9]{1,4})\W{1,3}col(?:umn)?\s*([0-9]{1,4})", re.IGNORECASE)
_ANSWER = re.compile(r"answer\W{0,3}:|<answer>", re.IGNORECASE)
_LEAST_SHOWN = 0.6  # Of a place, for a zoom towards it to be worth making.

Cell = tuple[int, int]  # Row and column, from 1.


@dataclass(frozen=True)
class CellAction:
    settings: ZoomSettings
    size: Size
    role = "user"

    def overview(self) -> View:
        return self._view("overview", Rect.of(self.size))

    def opening(self, question: str) -> tuple[Message, ...]:
        rows = self.settings.lattice
        zooming = f"To zoom, name a cell of a {rows} x {rows} grid, as Row 1, Column 1. " * bool(self.settings.zooms)
        return (Message("user", (IMAGE, f"{question}\n{zooming}To finish, write Answer: and the answer.")),)

    def read(self, reply: str, views: Sequence[View]) -> View | None:
        text = after_thinking(reply)
        cells = {(int(row), int(column)) for row, column in _CELL.findall(text)}
        if not cells or _ANSWER.search(text) or isinstance(reply, CutOff):
            return None
        cell = cells.pop()
        if cells or not all(1 <= index <= self.settings.lattice for index in cell):
            raise IllegalZoomError("Name one cell of the grid.")
        return self.into(views[-1], cell)

    def towards(self, place: Rect, views: Sequence[View]) -> str | None:
        cell = self.cell_at(views[-1], place.centre)
        is_shown = place.clip(self.into(views[-1], cell).frame).area >= _LEAST_SHOWN * place.area
        return "Row {}, Column {}".format(*cell) if is_shown else None

    def cell_at(self, view: View, point: Point) -> Cell:
        """The nearest, for a point outside the view."""
        count = self.settings.lattice
        column, row = (min(max(int(x) + 1, 1), count) for x in remap(point, view.frame, Rect.of((count, count))))
        return row, column

    def into(self, view: View, cell: Cell) -> View:
        """The cell with its margin, slid to lie in the image."""
        (row, column), count = cell, self.settings.lattice
        centre = remap((column - 0.5, row - 0.5), Rect.of((count, count)), view.frame)
        width, height = (side * (1 + self.settings.margin) / count for side in (view.frame.width, view.frame.height))
        return self._view("zoom", Rect.centred((centre[0], centre[1]), width, height).slid_into(self.size))

    def _view(self, kind: str, frame: Rect) -> View:
        return View(kind, frame, (self.settings.side or _SIDE,) * 2)
