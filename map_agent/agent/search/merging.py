"""Merges the boxes of overlapping tiles, so that an object is neither lost nor doubled.

Suppression by overlap would join neighbours whose boxes overlap, and would keep the piece of an object that a seam
cuts. Here two boxes of one tile are always two objects, and boxes of two tiles are compared only within what both
tiles show. The piece of a slanted object has a smaller box than that, so what is left is joined to what it runs into.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import shapely
from jaxtyping import Bool, Float, Int

from map_agent.imagery.geometry import Rect, Shape, Size

Boxes = Float[np.ndarray, "boxes 4"]

_OUTWARD = np.array([-1, -1, 1, 1])  # For each edge of a box.
_JITTER = 0.01  # Of a tile's side: how far apart two looks may put an edge, however small the object is.
_LOOSENESS = 0.6  # And how far for a large object, as a share of its own side.


def merge(found: Mapping[Rect, Sequence[Shape]], size: Size) -> list[Shape]:
    """From each tile's shapes, in the image's pixels, to one for each object, in reading order."""
    shapes = [shape for own in found.values() for shape in own]
    if not shapes:
        return []
    boxes = np.array([Rect.around(shape) for shape in shapes], float)
    owners = np.repeat(np.arange(len(found)), [len(own) for own in found.values()])
    frames = np.array(list(found), float)[owners]
    jitter = _JITTER * (frames[:, 2:] - frames[:, :2]).max(axis=1, keepdims=True)
    at_seam = (np.abs(boxes - frames) <= jitter) & (frames != Rect.of(size))
    is_cut = at_seam.any(axis=1)

    first, second = _neighbours(boxes, jitter, owners)
    slack = np.maximum(jitter[first], jitter[second])
    costs, are_alike = _compare(boxes[first], boxes[second], frames[first], frames[second], slack)
    runs_into, lies_in = (
        np.stack([test(one, other) for one, other in ((first, second), (second, first))])
        for test in (
            lambda one, other: (at_seam[one] & ((boxes[other] - frames[one]) * _OUTWARD > -slack)).any(axis=1),
            lambda one, other: ((boxes[one] - boxes[other]) * _OUTWARD <= slack).all(axis=1),
        )
    )
    is_piece = runs_into & lies_in
    order = np.lexsort([costs, ~are_alike])
    order = order[(are_alike | is_piece.any(axis=0) | runs_into.all(axis=0))[order]]
    objects = _join(
        zip(first[order].tolist(), second[order].tolist(), are_alike[order].tolist(), strict=True), owners, is_cut
    )

    # What matched nothing is still no object if it is a piece of a whole one, or a sliver beside another tile's box.
    is_thin = (np.tile(boxes[:, 2:] - boxes[:, :2] <= jitter, 2) & at_seam).any(axis=1)
    pairs = np.stack([first, second])
    is_spare = np.zeros(len(boxes), bool)
    is_spare[pairs[(is_piece & ~is_cut[pairs[::-1]]) | (is_thin[pairs] & ~is_thin[pairs[::-1]])]] = True
    merged: list[Shape] = []
    for members in objects:
        whole = [index for index in members if not is_cut[index]]
        if len(whole) == 1 or (whole and len(shapes[whole[0]]) == 8):
            merged.append(shapes[whole[0]])
        elif whole:
            merged.append(tuple(boxes[whole].mean(axis=0).tolist()))
        elif not is_spare[members].all():
            merged.append(
                shapes[members[0]] if len(members) == 1 else tuple(Rect.around(boxes[members].ravel().tolist()))
            )
    return sorted(merged, key=lambda shape: (min(shape[1::2]), min(shape[::2])))


def _neighbours(
    boxes: Boxes, jitter: Float[np.ndarray, "boxes 1"], owners: Int[np.ndarray, " boxes"]
) -> tuple[Int[np.ndarray, " pairs"], Int[np.ndarray, " pairs"]]:
    """The pairs of boxes from different tiles that nearly touch."""
    grown = shapely.box(*(boxes + jitter / 2 * _OUTWARD).T)
    first, second = shapely.STRtree(grown).query(grown)
    is_pair = owners[first] < owners[second]
    return first[is_pair], second[is_pair]


def _compare(
    first: Boxes, second: Boxes, first_frames: Boxes, second_frames: Boxes, jitter: Float[np.ndarray, "boxes 1"]
) -> tuple[Float[np.ndarray, " boxes"], Bool[np.ndarray, " boxes"]]:
    """How far apart the edges of each pair are within the frames' overlap, and whether it may be one object."""
    low = np.tile(np.maximum(first_frames[:, :2], second_frames[:, :2]), 2)
    high = np.tile(np.minimum(first_frames[:, 2:], second_frames[:, 2:]), 2)
    one, other = np.clip(first, low, high), np.clip(second, low, high)
    sides = [own[:, 2:] - own[:, :2] for own in (one, other)]
    is_shown_twice = (sides[0] > 0).all(axis=1) | (sides[1] > 0).all(axis=1)
    allowed, gaps = np.maximum(jitter, _LOOSENESS * np.maximum(*sides)), one - other
    are_centred = np.abs(gaps[:, :2] + gaps[:, 2:]) / 2 <= allowed
    are_of_a_size = np.abs(sides[0] - sides[1]) <= np.maximum(2 * jitter, allowed)
    return np.square(gaps).sum(axis=1), is_shown_twice & (are_centred & are_of_a_size).all(axis=1)


def _join(
    pairs: Iterable[tuple[int, int, bool]], owners: Int[np.ndarray, " boxes"], is_cut: Bool[np.ndarray, " boxes"]
) -> list[list[int]]:
    """Takes the pairs in turn, and joins their objects unless those have boxes from one tile.

    A pair that is not alike joins only where one of its objects has no whole box yet.
    """
    objects = [{owner: index} for index, owner in enumerate(owners.tolist())]  # Each box's, as its box in each tile.
    for one, other, are_alike in pairs:
        if not objects[one].keys().isdisjoint(objects[other]):
            continue
        if are_alike or any(is_cut[list(objects[own].values())].all() for own in (one, other)):
            joined = objects[one] | objects[other]
            for index in joined.values():
                objects[index] = joined
    return [list(own.values()) for own in {id(own): own for own in objects}.values()]
