"""`cell`: the newest view is a lattice, and the model names a row and a column, as in OddGrid."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from map_agent.agent.zoom.actions import ANSWERING, ON_NEWEST, IllegalZoomError, ZoomSettings
from map_agent.imagery import Rect, View
from map_agent.imagery.geometry import Point, Size, remap
from oddgrid.reading import CutOff, after_thinking
from oddgrid.rollout import IMAGE, Message

_SIDE = 512
_ROW, _COLUMN = (re.compile(rf"\b{axis}\W{{0,5}}([0-9]{{1,4}})", re.IGNORECASE) for axis in ("row", "col(?:umn)?"))
_LEAST_SHOWN = 0.6  # A demonstrated zoom must show at least this fraction of every target.

Cell = tuple[int, int]  # Row and column, from 1.


@dataclass(frozen=True)
class CellAction:
    settings: ZoomSettings
    size: Size
    role = "user"
    form = "Name one cell of the grid."

    def overview(self) -> View:
        return self._view("overview", Rect.of(self.size))

    def opening(self, question: str) -> tuple[Message, ...]:
        rows = self.settings.lattice
        zooming = f"To zoom, name a cell of a {rows} x {rows} grid, as Row 1, Column 1. " * bool(self.settings.zooms)
        scale = "The image has {} x {} pixels. Lists of coordinates are on 0 to 1000. ".format(*self.size)
        zooming = scale + zooming if re.search(r"\b[0-9]", question.removesuffix(ON_NEWEST)) else zooming
        return (Message("user", (IMAGE, f"{question}\n{zooming}To finish, write Answer: and the answer.")),)

    def read(self, reply: str, views: Sequence[View]) -> View | None:
        text = after_thinking(reply)
        rows, columns = ({int(index) for index in axis.findall(text)} for axis in (_ROW, _COLUMN))
        if not (rows and columns) or ANSWERING.search(text) or isinstance(reply, CutOff):
            return None
        cell = rows.pop(), columns.pop()
        if rows or columns or not all(1 <= index <= self.settings.lattice for index in cell):
            raise IllegalZoomError(self.form)
        return self.into(views[-1], cell)

    def towards(self, targets: Sequence[Rect], views: Sequence[View]) -> str | None:
        cell = self.cell_at(views[-1], Rect.around([edge for target in targets for edge in target]).centre)
        frame = self.into(views[-1], cell).frame
        is_shown = all(frame.contains(t.centre) and t.clip(frame).area >= _LEAST_SHOWN * t.area for t in targets)
        return "Row {}, Column {}".format(*cell) if is_shown else None

    def cell_at(self, view: View, point: Point) -> Cell:
        """The cell that holds the point, or the nearest cell if the point is outside the view."""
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
