"""The reward for an episode's zooms: OddGrid's distance reward, measured to the nearest place with a target."""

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
    """Scores from 0 to 1 how well the zooms were aimed. Zooming by itself, or repeating a zoom, earns nothing.

    Each `cell` zoom goes one level down, so each can earn an equal share. One `box` zoom can go all the way, or
    repeat an earlier one, so only the best of them counts.
    """
    action, made = state.action, [attempt for attempt in state.attempts if attempt.view]
    if not made or not targets:
        return 0.0
    if isinstance(action, CellAction):
        return sum(_cell_reward(action, attempt, targets) for attempt in made) / state.settings.zooms
    return max(_box_reward(view.frame, targets, state.contract.size) for view in state.views[1:])


def _cell_reward(action: CellAction, attempt: Attempt, targets: Sequence[Rect]) -> float:
    """Rewards closeness to a target's cell. Targets outside the parent view or larger than the crop don't count."""
    assert attempt.view is not None
    parent, frame, count = attempt.parent, attempt.view.frame, action.settings.lattice
    reachable = [one for one in targets if parent.frame.contains(one.centre) and one.area <= frame.area]
    cells = {action.cell_at(parent, target.centre) for target in reachable}
    return max((_closeness(action.cell_at(parent, frame.centre), cell, (count, count)) for cell in cells), default=0.0)


def _box_reward(frame: Rect, targets: Sequence[Rect], size: Size) -> float:
    """How well the crop shows the targets on average, times its log magnification relative to a tight crop's.

    A miss is measured in units of the crop's own sides, so a small crop far from the target earns nothing.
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
