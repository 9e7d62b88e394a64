"""What an episode's zooms earn: OddGrid's distance reward, against the nearest place that holds a target."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from map_agent.agent.zoom import Attempt, ZoomState
from map_agent.agent.zoom.box import tight_around
from map_agent.agent.zoom.cell import CellAction
from map_agent.imagery import Rect
from map_agent.imagery.geometry import Point, Size, remap
from oddgrid.bench.reward import distance_reward

_BOX_LATTICE = 4, 4  # It sets the width of the Gaussian.


def zoom_reward(state: ZoomState, targets: Sequence[Rect]) -> float:
    """From 0 to 1. Nothing is paid for a zoom as such, nor for looking at a place twice.

    Each `cell` zoom goes one level down, so each has an equal share. A `box` zoom can go all the way, or repeat an
    earlier one, so it earns only what it adds to the best before it.
    """
    action, made = state.action, [attempt for attempt in state.attempts if attempt.view]
    if not made or not targets:
        return 0.0
    if isinstance(action, CellAction):
        return sum(_cell_reward(action, attempt, targets) for attempt in made) / state.settings.zooms
    return max(_box_reward(view.frame, targets, state.contract.size) for view in state.views[1:])


def _cell_reward(action: CellAction, attempt: Attempt, targets: Sequence[Rect]) -> float:
    """A target that the parent does not show could not be aimed at, and one larger than the crop is overshot."""
    assert attempt.view is not None
    parent, frame, count = attempt.parent, attempt.view.frame, action.settings.lattice
    reachable = [one for one in targets if parent.frame.contains(one.centre) and one.area <= frame.area]
    cells = {action.cell_at(parent, target.centre) for target in reachable}
    return max((_closeness(action.cell_at(parent, frame.centre), cell, (count, count)) for cell in cells), default=0.0)


def _box_reward(frame: Rect, targets: Sequence[Rect], size: Size) -> float:
    """The mean over the targets, times the share of the magnification that a tight box would give, on a log scale.

    A miss is measured in the crop's own sides, as if it were a cell, so a small crop earns nothing from far away.
    """

    def earned(target: Rect) -> float:
        if frame.contains(target.centre):
            return target.clip(frame).area / target.area if target.area else 1
        column, row = remap(target.centre, frame, Rect.of((1, 1)))
        return _closeness((column, row), (0.5, 0.5), _BOX_LATTICE)

    whole = math.prod(size)
    needed = math.log(max(whole / tight_around(targets, size).area, 2))
    return min(math.log(whole / frame.area) / needed, 1) * statistics.fmean(map(earned, targets))


def _closeness(chosen: Point, wanted: Point, extent: Size) -> float:
    return float(distance_reward(*(np.array(pair, np.float32) for pair in (chosen, wanted, extent))))
