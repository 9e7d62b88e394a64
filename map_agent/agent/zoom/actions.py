"""What the two ways of naming a zoom have in common."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from map_agent.imagery import Rect, View
from oddgrid.io.errors import require, unknown
from oddgrid.rollout import Message

ACTIONS = ("box", "cell")
ON_NEWEST = "\nGive boxes on 0 to 1000 of the newest image."
ANSWERING = re.compile(r"answer\W{0,3}:|answer is\b|<answer>|\\boxed", re.IGNORECASE)


@dataclass(frozen=True)
class ZoomSettings:
    action: str = "box"
    zooms: int = 3  # The most zooms for one question. An illegal zoom counts too.
    side: int = 0  # A view has at most side * side pixels. 0 means 512 for `cell`, and Qwen3-VL's limits for `box`.
    lattice: int = 4  # For `cell`: the rows, and the columns.
    margin: float = 0.25  # For `cell`: the share by which a view is wider than its cell.

    def __post_init__(self) -> None:
        if self.action not in ACTIONS:
            raise unknown("action", self.action, ACTIONS)
        require(0 <= self.zooms <= 32, f"The limit on zooms must be from 0 to 32, not {self.zooms}.")
        require(not self.side or 32 <= self.side <= 4096, f"A view's side must be from 32 to 4096, not {self.side}.")
        require(2 <= self.lattice <= 16, f"The lattice must have from 2 to 16 rows, not {self.lattice}.")
        require(0 <= self.margin < 1, f"The margin must be at least 0 and less than 1, not {self.margin}.")


class IllegalZoomError(Exception):
    """The model asked for a zoom that cannot be made. The error's message is sent to the model."""


class Action(Protocol):
    @property
    def role(self) -> str:
        """The chat role of the message that delivers a crop."""

    @property
    def form(self) -> str:
        """The message that the model is sent when its zoom cannot be read."""

    def overview(self) -> View: ...

    def opening(self, question: str) -> tuple[Message, ...]: ...

    def read(self, reply: str, views: Sequence[View]) -> View | None:
        """The view that the reply asks for, or None if it is no zoom. Raises `IllegalZoomError`."""

    def towards(self, targets: Sequence[Rect], views: Sequence[View]) -> str | None:
        """A reply that zooms in on all the targets, for SFT. None if the newest view is close enough."""
