"""Works a `SearchQuery` out. The model only perceives: code filters, counts and measures."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy.spatial
import shapely
from jaxtyping import Float

from map_agent.agent.search import tiles
from map_agent.agent.search.query import COUNTING, RANKING, Place, Result, SearchQuery
from map_agent.agent.search.sweep import MASKED, Asking, NoBoxes, Sweep, Unanswered
from map_agent.imagery.geometry import Rect, Shape, corners
from map_agent.imagery.ground import COMPASS, Ground, bearing

Points = Float[np.ndarray, "points 2"]

_SAME_OBJECT = 0.5  # The IoU from which boxes that were found under two nouns are one object.


@dataclass(frozen=True)
class Findings:
    value: Any  # A count, a measure, a word, a letter, boxes, or counts by polygon.
    text: str = ""  # A measure with its unit.
    places: Sequence[Shape] = ()  # The objects that the value was worked out from.
    by_polygon: Mapping[str, int | None] = field(default_factory=dict)  # None where there is no imagery.
    notes: Sequence[str] = ()
    is_incomplete: bool = False  # Objects may be missing, although every tile was seen.
    landmarks: Sequence[Shape] = ()  # What distances were measured from.


def first_calls(query: SearchQuery, sweep: Sweep) -> int:
    """The most calls of the sweep before any tile is split. Raises `Unanswered` for a query that cannot be met here."""
    area = _area(query, sweep)
    try:
        for length in query.lengths:
            sweep.terrain.ground.measuring(length.unit)
    except ValueError as error:
        raise Unanswered(str(error).capitalize()) from error
    if query.result is Result.PER_POLYGON and not sweep.terrain.polygons:
        raise Unanswered("A count for each polygon needs --area")
    if area.is_empty:
        raise Unanswered("The query's regions hold no part of the area")
    if (area - sweep.terrain.missing).is_empty:
        raise Unanswered("The image has no data in that area")
    if sweep.settings.tile_answer == "count":
        return len(query.objects) * len(sweep.tiles_for(area, overlap=False))
    places = [query.near, *query.options.values()] if query.ranks_options else [query.near]
    landmarks = {place for place in places if isinstance(place, str)}
    area = area & _around(query, sweep, np.array([query.near])) if isinstance(query.near, tuple) else area
    nouns = 0 if query.ranks_options else len(query.objects)
    return nouns * len(sweep.tiles_for(area)) + len(landmarks) * len(sweep.tiles_for(_surroundings(query, sweep)))


def solve(query: SearchQuery, sweep: Sweep) -> Asking[Findings]:
    sweep.require_budget(first_calls(query, sweep))
    if sweep.settings.tile_answer != "count":
        try:
            return (yield from _by_boxes(query, sweep))
        except NoBoxes:
            if sweep.settings.tile_answer == "boxes" or query.result not in COUNTING or query.has_filters:
                raise
            sweep.unreadable.clear()
    return (yield from _by_counts(query, sweep))


def _by_boxes(query: SearchQuery, sweep: Sweep) -> Asking[Findings]:
    ground, area, notes = sweep.terrain.ground, _area(query, sweep), []
    landmarks, anchors = list[Shape](), np.zeros((0, 2))
    if query.near is not None:
        landmarks = yield from _locate(query.near, query, sweep)
        anchors = _centres(landmarks)
        if len(anchors) > 1 and (query.side or query.ranks_options or query.result is Result.DIRECTION):
            raise Unanswered(f'{len(anchors)} of "{query.near}" were found, so give the one that is meant as a point')
        if len(anchors) > 1:
            notes.append(f'{len(anchors):,} of "{query.near}" were found. Each distance is from the nearest of them.')
    if query.ranks_options:
        return (yield from _rank_options(query, sweep, anchors))

    swept, shapes = area & _around(query, sweep, anchors), list[Shape]()
    for noun in query.objects:
        found = yield from sweep.boxes(noun, swept)
        found = [shape for shape, is_in in zip(found, _inside(found, area), strict=True) if is_in]
        found = _meeting(query, _not_among(found, shapes), ground, landmarks)
        shapes += (yield from sweep.having(query.attribute, noun, found)) if query.attribute else found

    polygons = sweep.terrain.polygons
    by_polygon = {
        name: int(_inside(shapes, own).sum()) if _pictured(own, sweep) else None for name, own in polygons.items()
    }
    if query.result in COUNTING:
        counts = [int(_inside(shapes, part).sum()) for part in _counted_parts(query, sweep)]
        value, text = _from_counts(query, counts, _pictured(swept, sweep), ground)
    elif query.result is Result.PER_POLYGON:
        value, text = (
            by_polygon,
            "\n".join(f"{name}\t{'no data' if count is None else count}" for name, count in by_polygon.items()),
        )
    else:
        shapes = _chosen(query, shapes, ground, landmarks)
        value, text = _from_shapes(query, shapes, ground, landmarks)
        notes += [f"Only {len(shapes)} of the {query.k} were found."] if query.k > max(len(shapes), 1) else []
    is_split = len(polygons) > 1 and query.result is Result.COUNT
    return Findings(value, text, shapes, by_polygon if is_split else {}, notes, landmarks=landmarks)


def _by_counts(query: SearchQuery, sweep: Sweep) -> Asking[Findings]:
    if query.result not in COUNTING or query.has_filters:
        raise Unanswered("That needs each object's box, and the model is asked only for counts")
    counts, whole = [], _whole_area(sweep)
    for part in _counted_parts(query, sweep):
        is_plain = tiles.is_rectangles(part)
        if not is_plain and (part.envelope & whole).area - part.area > part.length / 4:
            raise Unanswered("Without boxes from the model, a part must be an upright rectangle or the whole of --area")
        counts.append(0)
        for noun in query.objects:
            counts[-1] += yield from sweep.count(noun, part, "sweep" if is_plain else MASKED)
    value, text = _from_counts(query, counts, _pictured(_area(query, sweep), sweep), sweep.terrain.ground)
    note = "The model counted in each tile and gave no boxes, so there are no places to check."
    return Findings(value, text, notes=[note])


# Areas, as shapes in the image's pixels.


def _whole_area(sweep: Sweep) -> shapely.Geometry:
    image, polygons = shapely.box(0, 0, *sweep.size), list(sweep.terrain.polygons.values())
    return image & shapely.union_all(polygons) if polygons else image


def _pictured(area: shapely.Geometry, sweep: Sweep) -> float:
    """How many of its pixels have imagery."""
    return ((area & shapely.box(0, 0, *sweep.size)) - sweep.terrain.missing).area


def _area(query: SearchQuery, sweep: Sweep) -> shapely.Geometry:
    area = _whole_area(sweep)
    if query.regions:
        area &= shapely.union_all([shapely.box(*region) for region in query.regions])
    return (area & _part(query.part, sweep) if query.part else area).buffer(0)


def _part(heading: str, sweep: Sweep) -> shapely.Geometry:
    """What lies that way from the middle of the whole area."""
    part, reach = shapely.box(0, 0, *sweep.size), 2 * math.hypot(*sweep.size)
    middle = np.array(Rect(*_whole_area(sweep).bounds).centre)
    for normal in sweep.terrain.ground.toward(heading):
        ahead = normal / np.linalg.norm(normal) * reach
        along = np.array([-ahead[1], ahead[0]])
        part &= shapely.Polygon([middle + along, middle + along + ahead, middle - along + ahead, middle - along])
    return part


def _counted_parts(query: SearchQuery, sweep: Sweep) -> list[shapely.Geometry]:
    area = _area(query, sweep)
    if query.result is Result.DIFFERENCE:
        return [area & shapely.box(*region) for region in query.regions]
    if query.result in (Result.FULLEST, Result.EMPTIEST):
        return [area & _part(heading, sweep) for heading in query.options.values()]
    return [area]


def _reach(query: SearchQuery, sweep: Sweep) -> float:
    """How many pixels `within` spans, along the axis on which that is most."""
    assert query.within is not None
    return query.within.value / np.linalg.svd(sweep.terrain.ground.measuring(query.within.unit))[1].min()


def _around(query: SearchQuery, sweep: Sweep, anchors: Points) -> shapely.Geometry:
    """All that is `within` reach of the anchors, or else the whole image."""
    if not query.within:
        return shapely.box(0, 0, *sweep.size)
    return shapely.multipoints(anchors).buffer(_reach(query, sweep), quad_segs=64)


def _surroundings(query: SearchQuery, sweep: Sweep) -> shapely.Geometry:
    """Where a landmark is looked for. It need not lie in the area itself."""
    image = shapely.box(0, 0, *sweep.size)
    is_bounded = query.within and not (query.beyond or query.side)
    return image & _area(query, sweep).buffer(_reach(query, sweep)) if is_bounded else image


# Objects.


def _locate(place: Place, query: SearchQuery, sweep: Sweep) -> Asking[list[Shape]]:
    if not isinstance(place, str):
        return [(*place, *place)]
    if not (found := (yield from sweep.boxes(place, _surroundings(query, sweep)))):
        raise Unanswered(f'No "{place}" was found, to measure from')
    return found


def _boxes(shapes: Sequence[Shape]) -> Float[np.ndarray, "boxes 4"]:
    return np.array([Rect.around(shape) for shape in shapes], float).reshape(-1, 4)


def _centres(shapes: Sequence[Shape]) -> Points:
    return _boxes(shapes).reshape(-1, 2, 2).mean(axis=1)


def _inside(shapes: Sequence[Shape], area: shapely.Geometry) -> np.ndarray:
    return shapely.intersects_xy(area, *_centres(shapes).T)


def _matches(shapes: Sequence[Shape], others: Sequence[Shape]) -> dict[int, int]:
    """For each shape that is much the same as one of the others, that one's index."""
    own, known = shapely.box(*_boxes(shapes).T), shapely.box(*_boxes(others).T)
    first, second = shapely.STRtree(known).query(own)
    shared = shapely.area(shapely.intersection(own[first], known[second]))
    iou = shared / (shapely.area(own[first]) + shapely.area(known[second]) - shared)
    order = np.flatnonzero(iou >= _SAME_OBJECT)[np.argsort(iou[iou >= _SAME_OBJECT])]
    return dict(zip(first[order].tolist(), second[order].tolist(), strict=True))


def _not_among(shapes: Sequence[Shape], others: Sequence[Shape]) -> list[Shape]:
    known = _matches(shapes, others)
    return [shape for index, shape in enumerate(shapes) if index not in known]


def _steps(shapes: Sequence[Shape], landmarks: Sequence[Shape], matrix: np.ndarray) -> Points:
    """To each shape from its nearest landmark, in the matrix's unit. An object is not its own landmark."""
    places, anchors = _centres(shapes) @ matrix.T, _centres(landmarks) @ matrix.T
    two_nearest = scipy.spatial.KDTree(anchors).query(places, k=2)[1].reshape(-1, 2)
    same = _matches(shapes, landmarks)
    nearest = [second if same.get(index) == first else first for index, (first, second) in enumerate(two_nearest)]
    return places - np.vstack([anchors, [math.inf, math.inf]])[nearest].reshape(-1, 2)


def _distances(shapes: Sequence[Shape], landmarks: Sequence[Shape], matrix: np.ndarray) -> np.ndarray:
    return np.linalg.norm(_steps(shapes, landmarks, matrix), axis=1)


def _sides(shapes: Sequence[Shape], matrix: np.ndarray) -> Points:
    """The two sides of each box, or of a quad the two that meet at its second corner."""
    points = np.array([corners(shape)[:6] for shape in shapes], float).reshape(-1, 3, 2)
    return np.linalg.norm(np.diff(points, axis=1) @ matrix.T, axis=2)


def _meeting(query: SearchQuery, shapes: Sequence[Shape], ground: Ground, landmarks: Sequence[Shape]) -> list[Shape]:
    """Those that meet the query's conditions on distance, side and size."""
    keeps = np.ones(len(shapes), bool)
    if landmarks:
        keeps &= np.isfinite(_distances(shapes, landmarks, np.eye(2)))
    if query.within:
        keeps &= _distances(shapes, landmarks, ground.measuring(query.within.unit)) <= query.within.value
    if query.beyond:
        keeps &= _distances(shapes, landmarks, ground.measuring(query.beyond.unit)) > query.beyond.value
    if query.side:
        keeps &= ((_centres(shapes) - _centres(landmarks)) @ ground.toward(query.side).T > 0).all(axis=1)
    if query.longer_than:
        keeps &= _sides(shapes, ground.measuring(query.longer_than.unit)).max(axis=1) > query.longer_than.value
    if query.shorter_than:
        keeps &= _sides(shapes, ground.measuring(query.shorter_than.unit)).max(axis=1) < query.shorter_than.value
    return [shape for shape, is_kept in zip(shapes, keeps, strict=True) if is_kept]


def _chosen(query: SearchQuery, shapes: list[Shape], ground: Ground, landmarks: Sequence[Shape]) -> list[Shape]:
    """The shapes that the result is about, the best first."""
    result = query.result
    if result is Result.BOXES:
        return shapes
    if not shapes or (result is Result.BOX and len(shapes) > 1):
        advice = ". Ask for all their boxes, or for the one nearest to a place" if shapes else ""
        raise Unanswered(f"{len(shapes) or 'No'} such objects were found{advice}")
    if result in (Result.LARGEST, Result.SMALLEST):
        measures = _sides(shapes, ground.matrix).prod(axis=1)
    elif result is Result.OUTERMOST:
        measures = _centres(shapes) @ ground.toward(query.toward).sum(axis=0)
    else:
        measures = _distances(shapes, landmarks, ground.matrix) if landmarks else np.zeros(1)
    wants_most = result in (Result.LARGEST, Result.OUTERMOST, Result.FARTHEST)
    return [shapes[index] for index in np.argsort(-measures if wants_most else measures, kind="stable")[: query.k]]


# Results: each is a value, and its text if that is more than the value.


def _from_shapes(
    query: SearchQuery, shapes: Sequence[Shape], ground: Ground, landmarks: Sequence[Shape]
) -> tuple[Any, str]:
    if query.result in (Result.BOXES, Result.BOX, *RANKING):
        return tuple(shapes), ""
    (step,) = _steps(shapes, landmarks, ground.matrix)
    if query.result is Result.DISTANCE:
        return math.hypot(*step), f"{math.hypot(*step):.1f} {ground.unit}"
    if query.options:
        in_pixels = np.linalg.solve(ground.matrix, step)
        ways = {letter: ground.toward(heading).sum(axis=0) for letter, heading in query.options.items()}
        return _best({letter: way @ in_pixels / np.linalg.norm(way) for letter, way in ways.items()}), ""
    point = COMPASS[round(bearing(step) / 45) % 8]
    return point, f"{point} ({round(bearing(step)) % 360} degrees)"


def _from_counts(query: SearchQuery, counts: Sequence[int], pixels: float, ground: Ground) -> tuple[Any, str]:
    if query.result in (Result.FULLEST, Result.EMPTIEST):
        sign = 1 if query.result is Result.FULLEST else -1
        return _best({letter: sign * count for letter, count in zip(query.options, counts, strict=True)}), ""
    if query.result is Result.DENSITY:
        if not pixels:
            raise Unanswered("No part of the area lies within that distance, so it has no density")
        density = counts[0] / (pixels * ground.pixel_side**2 / 1e6)
        return density, f"{density:.4g} per {'square kilometre' if ground.unit == 'm' else 'million pixels'}"
    value: int | str = abs(counts[0] - counts[1]) if query.result is Result.DIFFERENCE else counts[0]
    if query.result is Result.EXISTS:
        value = "yes" if value else "no"
    if query.options and value not in query.options.values():
        raise Unanswered(f"The search found {value}, which no option has")
    return next((letter for letter, own in query.options.items() if own == value), value), ""


def _rank_options(query: SearchQuery, sweep: Sweep, anchors: Points) -> Asking[Findings]:
    distances, matrix, places = {}, sweep.terrain.ground.matrix, []
    for letter, place in query.options.items():
        places += (found := (yield from _locate(place, query, sweep)))
        distances[letter] = np.linalg.norm((_centres(found) - anchors) @ matrix.T, axis=1).min()
    sign = 1 if query.result is Result.FARTHEST else -1
    return Findings(_best({letter: sign * distance for letter, distance in distances.items()}), places=places)


def _best(scores: Mapping[str, float]) -> str:
    first, second, *_ = sorted(scores, key=scores.__getitem__, reverse=True)
    if scores[first] == scores[second]:
        raise Unanswered(f"Options {first} and {second} tie")
    return first
