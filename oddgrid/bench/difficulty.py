"""How hard a grid is, for the curriculum."""

import math

from oddgrid.bench.ranges import PAPER, Ranges
from oddgrid.bench.records import Record

_WEIGHTS = {"color": 0.1, "size": 0.3, "rotation": 0.5, "position": 0.4}


def difficulty(record: Record, ranges: Ranges = PAPER) -> float:
    """From 0 to 1: more cells, fewer differing attributes and smaller differences are harder.

    The paper normalises by the bounds of its own ranges. With other `ranges`, their bounds are used instead.
    """
    known, strengths = record.differences, {}
    if known.color is not None:
        strengths["color"] = _share(known.color, *ranges.color)
    if known.size is not None:
        strengths["size"] = _share(abs(known.size - 1), 0, ranges.size[1])
    if known.rotation is not None:
        strengths["rotation"] = _share(abs(known.rotation), 0, ranges.rotation[1] + 1)
    if known.position is not None:
        strengths["position"] = _share(
            math.hypot(*known.position), 0, 2 * math.ceil(ranges.side[1] * ranges.position[1])
        )
    named = [name for name in record.attributes if name in strengths]
    subtlety = sum(_WEIGHTS[name] * (1 - strengths[name]) for name in named) / (
        sum(_WEIGHTS[name] for name in named) or 1
    )
    cells = _share(math.prod(record.grid), *(side if record.is_sequence else side**2 for side in ranges.grid))
    fewness = 1 - _share(len(record.attributes), 1, len(_WEIGHTS))
    return round(0.5 * cells + 0.2 * fewness + 0.3 * subtlety, 4)


def _share(value: float, least: float, most: float) -> float:
    return min(max((value - least) / (most - least), 0), 1) if most > least else 0
