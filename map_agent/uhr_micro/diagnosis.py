"""Why questions were missed: how small their targets were, and whether the agent ever looked at them."""

import collections
import contextlib
import json
import math
import statistics
from collections.abc import Sequence

import shapely

from map_agent.agent import Situation, read_contract
from map_agent.imagery import Rect, View
from map_agent.imagery.geometry import Size
from map_agent.questions.dataset import Question
from map_agent.questions.metrics import GATES
from map_agent.questions.parser import parse_truth_boxes
from map_agent.questions.tasks import ANSWER_TYPES, TASKS, Kind
from oddgrid.io.files import Json
from oddgrid.io.terminal import Table
from oddgrid.report import charts
from oddgrid.report.page import Section
from oddgrid.rollout import Model

OUTCOMES = (
    "right",
    "partly right",
    "unparsed",
    "never looked there",
    "looked and misread",
    "place unknown",
    "failed call",
)

_RIGHT = 0.5  # The least score of a right box, and of a count or a list that is partly right.
_CLOSE = 0.75  # A crop that was shrunk to less than this is no close look.


def targets(row: Json) -> list[Rect]:
    """Where the things asked about are: from the builder's notes, the answer or the question. Empty if none says."""
    kind = TASKS.get(row.get("task", ""))
    with contextlib.suppress(KeyError, ValueError, TypeError):
        return [Rect.around(list(map(float, box))) for box in json.loads(row["extras"]["Targets"])]
    if kind in (Kind.BOX, Kind.BOXES):
        return [Rect.around(shape) for shape in parse_truth_boxes(row["answer"]) or ()]
    if row.get("task") == "Understanding/ReferSegmentation":
        return [Rect.around(json.loads(row["answer"]))]
    contract = read_contract(row["question"], tuple(row["size"]), ANSWER_TYPES[kind] if kind else None)
    return list(contract.given) if kind is Kind.MASK or contract.situation is Situation.TARGET else []


def targets_of(question: Question) -> list[Rect]:
    fields = {key: getattr(question, key) for key in ("task", "answer", "size", "extras")}
    return targets(fields | {"question": question.text})


def holds_target(crop: View, places: Sequence[Rect]) -> bool:
    return any(crop.frame.contains(place.centre) for place in places)


def zooming(rows: Sequence[Json]) -> Json:
    """How many crops the agent took, and how often they hold a target. Chance is that of a crop placed at random."""
    crops = [list(dict.fromkeys(view for view in shown(row) if view.is_crop)) for row in rows]
    known = [
        (own, places, row["size"]) for row, own in zip(rows, crops, strict=True) if own and (places := targets(row))
    ]

    def chance(crop: View, places: Sequence[Rect], size: Size) -> float:
        around = [Rect.centred(place.centre, crop.frame.width, crop.frame.height).slid_into(size) for place in places]
        return shapely.union_all([shapely.box(*rect) for rect in around]).area / math.prod(size)

    shares: dict[str, Sequence[float]] = {
        "on_target": [holds_target(crop, places) for own, places, _ in known for crop in own],
        "first_on_target": [holds_target(own[0], places) for own, places, _ in known],
        "first_by_chance": [chance(own[0], places, size) for own, places, size in known],
    }
    means = {name: statistics.fmean(own) if own else None for name, own in shares.items()}
    return {"zooms": statistics.fmean(map(len, crops)), **means}


def shown(row: Json) -> list[View]:
    return [View.from_stored(view) for turn in row.get("trace", ()) for view in turn["views"]]


def outcome(row: Json) -> str:
    """One of `OUTCOMES`. To have looked is to have had half of the targets, or more, in a close crop."""
    if row.get("error"):
        return "failed call"
    if row["parsed"] is None:
        return "unparsed"
    if row["score"] >= _RIGHT:
        return "right" if _is_whole(row) else "partly right"
    crops = {view.frame for view in shown(row) if view.is_crop and view.canvas[0] >= _CLOSE * view.frame.width}
    places = targets(row)
    if not row.get("trace") or (crops and not places):
        return "place unknown"
    seen = sum(any(crop.contains(place.centre) for crop in crops) for place in places)
    return "looked and misread" if crops and 2 * seen >= len(places) else "never looked there"


def _is_whole(row: Json) -> bool:
    """Whether a count is exact, and a list has every object and no other."""
    if TASKS[row["task"]] is Kind.BOXES:
        return row.get("matches", {}).get(GATES[0], 0) == row["truths"] == len(row["parsed"])
    return not row.get("count_error")


def outcomes(rows: Sequence[Json]) -> Json:
    """For each task, how many questions had each outcome."""
    counts = collections.Counter((row["task"], outcome(row)) for row in rows)
    present = {task for task, _ in counts}
    return {task: {name: counts[task, name] for name in OUTCOMES} for task in TASKS if task in present}


def _side_in_input(row: Json, places: Sequence[Rect], model: Model) -> float | None:
    """The median target's side, in the pixels that the model got, in the view that showed it largest."""
    scales = {view.frame: math.sqrt(model.input_pixels(view.canvas) / view.frame.area) for view in shown(row)}
    sides = [
        math.sqrt(place.area)
        * max((scale for frame, scale in scales.items() if frame.contains(place.centre)), default=0)
        for place in places
    ]
    return statistics.median(sides) or None


def sections(rows: Sequence[Json], model: Model | None) -> list[Section]:
    counts = outcomes(rows)
    counts["all"] = {name: sum(own[name] for own in counts.values()) for name in OUTCOMES}
    table = Table(
        "What became of each question",
        ["task", *OUTCOMES],
        [[task.rpartition("/")[2], *map(str, own.values())] for task, own in counts.items()],
        [
            f"Right is an exact count, a list with every object and no other, or else a score of {_RIGHT} or more. "
            "A count or a list with that score is partly right. The agent looked if half of the targets were in a crop "
            "at nearly full resolution; the whole image does not count as a crop. The place is unknown if the data "
            "does not say where the targets are, or there is no trace."
        ],
    )
    known = [(row, places) for row in rows if (places := [place for place in targets(row) if place.area])]
    shares = [
        (100 * statistics.median(p.area for p in own) / math.prod(row["size"]), row["score"]) for row, own in known
    ]
    sides = [(side, row["score"]) for row, own in known if model and (side := _side_in_input(row, own, model))]
    curves = {"target's share of the image (%)": shares, "target's side in the model's input (px)": sides}
    panels = [charts.Trend(label, points, log=True) for label, points in curves.items() if points]
    note = (
        f"{len(known)} of {len(rows)} questions say where their targets are. An image of many pixels does not make a "
        "target large for the model, so its side in the model's input is measured after resizing, in the view that "
        "showed it largest. Tasks are pooled."
    )
    return [table, *([charts.trends("Score against the target's size", "score (%)", panels, note)] if panels else [])]
