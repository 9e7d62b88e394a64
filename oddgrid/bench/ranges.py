"""The distribution that grids are drawn from."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from oddgrid.io.errors import require, unknown

# The least and the most that each range may be set to.
_LIMITS = {
    "grid": (2, 30),
    "side": (8, 256),
    "gap": (0, 256),
    "margin": (0, 256),
    "color": (2, 50),
    "size": (0.01, 0.75),
    "rotation": (1, 90),
    "position": (0.01, 0.5),
}


@dataclass(frozen=True)
class Ranges:
    """Each pair is the least and the most of a uniform draw. The defaults are the paper's."""

    grid: tuple[int, int] = (5, 9)  # Rows and columns, independently.
    side: tuple[int, int] = (60, 80)  # This and the next two are in pixels.
    gap: tuple[int, int] = (10, 20)
    margin: tuple[int, int] = (30, 40)
    color: tuple[int, int] = (5, 20)  # CIEDE2000 distance.
    size: tuple[float, float] = (0.05, 0.15)  # How far the ratio is from 1, either way.
    rotation: tuple[int, int] = (10, 24)  # Degrees, either way.
    position: tuple[float, float] = (0.05, 0.12)  # Share of the side, on each axis.
    canvas: int = 900  # A larger grid shrinks to this, margins included.
    centred: bool = False  # Resize the odd icon about its centre, not its cell's corner.
    cell: int = 0  # If set, icons are centred in cells of this side, which the odd one may overhang.

    def __post_init__(self) -> None:
        for name, (least, most) in _LIMITS.items():
            pair, kind = getattr(self, name), type(least)
            require(
                isinstance(pair, tuple)
                and len(pair) == 2
                and all(isinstance(value, int | kind) for value in pair)
                and least <= pair[0] <= pair[1] <= most,
                f"The range {name} must be two rising {kind.__name__}s from {least} to {most}, not {pair}.",
            )
        require(
            self.size[0] * self.side[0] > 0.5,
            "The smallest size difference is under a pixel on the smallest icon. Raise the range size or side.",
        )
        require(isinstance(self.centred, bool), "The range setting centred must be true or false.")
        require(
            isinstance(self.cell, int) and (not self.cell or self.side[1] <= self.cell <= 512),
            f"The range setting cell must be 0, or from the largest side ({self.side[1]}) to 512, not {self.cell}.",
        )
        least = 2 * self.margin[1] + 16 * self.grid[1]
        require(
            isinstance(self.canvas, int) and least <= self.canvas <= 4096,
            f"The range setting canvas must be from {least} to 4096.",
        )

    def replace(self, changes: Mapping[str, Any]) -> "Ranges":
        for name in changes.keys() - vars(self).keys():
            raise unknown("range", name, vars(self))
        values: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in changes.items()}
        return dataclasses.replace(self, **values)


PAPER = Ranges()

# Small enough for a model that is trained from nothing on a laptop: one 16-pixel patch holds one cell.
SMALL = Ranges(
    grid=(3, 4),
    side=(12, 13),
    color=(35, 50),
    size=(0.2, 0.3),
    rotation=(40, 65),
    position=(0.1, 0.15),
    cell=16,
)
