"""The official scores for counts and boxes, in float64."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.optimize
import shapely

from map_agent.imagery.geometry import Shape, corners

GATES = ("iou_0.3", "score_s_0.3")  # A pair may match if its IoU, or its box score, reaches the threshold.

_THRESHOLD = 0.3


def count_score(predicted: int, truth: int) -> float:
    return max(0.0, 1 - abs(predicted - truth) / truth) if truth else float(predicted == 0)


def with_partial_credit(iou: np.ndarray, distance: np.ndarray, diagonal: float, likeness: np.ndarray) -> np.ndarray:
    """IoU, plus up to half of the rest for a shape that is near and alike. Boxes and masks share the formula."""
    return iou + 0.5 * (1 - iou) * np.maximum(0, 1 - distance / (2 * diagonal)) * likeness


class _Polygons:
    def __init__(self, shapes: Sequence[Shape]) -> None:
        points = np.array([corners(shape) for shape in shapes], float).reshape(-1, 4, 2)
        edges = np.linalg.norm(np.roll(points, -1, axis=1) - points, axis=2)
        self.polygons = shapely.polygons(points)
        self.low, self.high = points.min(axis=1), points.max(axis=1)
        self.areas = shapely.area(self.polygons)
        self.centroids = shapely.get_coordinates(shapely.centroid(self.polygons))
        self.sides = (edges[:, :2] + edges[:, 2:]) / 2


def _ratio(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.minimum(first, second) / np.maximum(first, second)


def _compare(predicted: _Polygons, truths: _Polygons, index: int, floor: float) -> tuple[np.ndarray, np.ndarray]:
    """Every prediction's IoU and box score against one truth. Those that cannot score `floor` may come out low."""
    distance = np.linalg.norm(predicted.centroids - truths.centroids[index], axis=1)
    diagonal = max(float(np.linalg.norm(truths.high[index] - truths.low[index])), 1)
    sides = truths.sides[index]
    likeness = np.sqrt(np.maximum(*(_ratio(predicted.sides, own).prod(axis=1) for own in (sides, sides[::-1]))))
    # Exact intersections are slow, and a runaway reply lists tens of thousands of boxes.
    touching = ((predicted.low < truths.high[index]) & (predicted.high > truths.low[index])).all(axis=1)
    ceiling = with_partial_credit(_ratio(predicted.areas, truths.areas[index]), distance, diagonal, likeness)
    worth = touching & (ceiling >= floor - 1e-9)
    shared = np.zeros(len(distance))
    shared[worth] = shapely.area(shapely.intersection(predicted.polygons[worth], truths.polygons[index]))
    iou = np.clip(shared / (predicted.areas + truths.areas[index] - shared), 0, 1)
    return iou, with_partial_credit(iou, distance, diagonal, likeness)


def box_score(predicted: Shape, truth: Shape) -> float:
    return float(_compare(_Polygons([predicted]), _Polygons([truth]), 0, floor=0)[1][0])


@dataclass(frozen=True)
class Matching:
    score: float
    pairs: int


def soft_f1(predicted: Sequence[Shape], truths: Sequence[Shape]) -> dict[str, Matching]:
    """Under each gate: the one-to-one assignment of greatest weight, where a valid pair weighs 2 + its score."""
    if not predicted:
        return dict.fromkeys(GATES, Matching(0.0, 0))
    ours, theirs = _Polygons(predicted), _Polygons(truths)
    candidates: dict[str, list[dict[int, float]]] = {gate: [] for gate in GATES}
    for index in range(len(truths)):
        iou, score = _compare(ours, theirs, index, _THRESHOLD)
        for gate, measure in zip(GATES, (iou, score), strict=True):
            valid = np.flatnonzero(measure >= _THRESHOLD)
            # The other truths can take at most one prediction each, so no worse one is ever needed.
            best = valid[np.argsort(-score[valid], kind="stable")[: len(truths)]]
            candidates[gate].append(dict(zip(best.tolist(), score[best], strict=True)))
    return {gate: _assign(candidates[gate], len(predicted)) for gate in GATES}


def _assign(candidates: Sequence[dict[int, float]], predictions: int) -> Matching:
    columns = {prediction: column for column, prediction in enumerate(sorted(set().union(*candidates)))}
    weights = np.zeros((len(candidates), len(columns)))
    for row, scores in enumerate(candidates):
        weights[row, [columns[prediction] for prediction in scores]] = 2 + np.array([*scores.values()])
    kept = weights[scipy.optimize.linear_sum_assignment(weights, maximize=True)]
    kept = kept[kept > 0] - 2
    return Matching(float(2 * kept.sum() / (len(candidates) + predictions)), len(kept))
