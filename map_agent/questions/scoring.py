"""Scores a reply against its ground truth, and averages scores over tasks."""

import json
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from map_agent.imagery.geometry import Rect, Shape, Size, is_proper
from map_agent.questions import metrics
from map_agent.questions.lenient import parse_leniently
from map_agent.questions.masks import Mask, mask_score
from map_agent.questions.metrics import GATES
from map_agent.questions.parser import Parsed, parse, parse_truth_boxes
from map_agent.questions.protocols import Frame, register, register_leniently
from map_agent.questions.tasks import TASKS, Kind, family
from oddgrid.io.files import Json

Truth = Parsed | Mask
Segment = Callable[[Shape], Mask]


@dataclass(frozen=True)
class Verdict:
    parse_status: str
    protocol_status: str
    parsed: Parsed | None = None  # Boxes are in source pixels. None after any failure.
    scores: Mapping[str, float] = field(default_factory=lambda: dict.fromkeys(GATES, 0.0))
    details: Json = field(default_factory=dict)


def read_truth(task: str, answer: str, size: Size) -> Truth:
    """Raises `ValueError`, with the cause, for an answer that the official code would abort on."""
    kind = TASKS[task]
    if kind is Kind.COUNT:
        if not re.fullmatch("[0-9]{1,18}", answer):
            raise ValueError("it is not a whole number")
        return int(answer)
    if kind is Kind.CHOICE:
        if answer not in ("A", "B", "C", "D"):
            raise ValueError("it is not one of A, B, C and D")
        return answer
    if task == "Understanding/ComponentSegmentation":
        return Mask.from_rle(size, answer)
    if kind is Kind.MASK:
        values = json.loads(answer)
        numeric = isinstance(values, list) and all(type(x) in (int, float) and abs(x) < 1e9 for x in values)
        if not numeric or len(values) < 6 or len(values) % 2:
            raise ValueError("it is not a polygon of three or more vertices")
        return Mask.from_polygon(size, values)
    boxes = parse_truth_boxes(answer)
    if not boxes or (kind is Kind.BOX and len(boxes) > 1):
        raise ValueError("it is not exactly one box" if kind is Kind.BOX else "it is not a list of boxes")
    if not all(is_proper(box) and max(map(abs, box)) < 1e9 for box in boxes):
        raise ValueError("a box has its corners out of order, or no area")
    return boxes


def judge(task: str, answer: str, reply: str | None, frame: Frame, segment: Segment | None = None) -> Verdict:
    """Scores a reply by the official rules. Without `segment`, a segmentation task's box stands in for its mask."""
    kind = TASKS[task]
    status = "not_applicable" if kind in (Kind.COUNT, Kind.CHOICE) else "not_checked"
    if not (reply and reply.strip()):
        return Verdict("not_parsed", status)
    value = parse(reply, kind)
    if value is None:
        return Verdict("syntax_failure", status)
    if isinstance(value, tuple):
        status, value = register(value, frame)
    return _scored(Verdict("ok", status, value), task, answer, frame.size, segment)


def judge_leniently(
    official: Verdict, task: str, question: str, answer: str, reply: str | None, frame: Frame, segment: Segment | None
) -> Verdict:
    """The official verdict if that found an answer; otherwise that of whatever can be made of the reply."""
    kind, value = TASKS[task], official.parsed
    if value is None:
        reply = reply or ""
        value = parse(reply, kind) if official.parse_status == "ok" else parse_leniently(reply, kind, question)
        value = register_leniently(value, frame) or None if isinstance(value, tuple) else value
    if kind is Kind.MASK and isinstance(value, tuple):
        value = (tuple(Rect.around(value[0])),)
    if value == official.parsed:
        return official
    return _scored(Verdict("ok", official.protocol_status, value), task, answer, frame.size, segment)


def _scored(verdict: Verdict, task: str, answer: str, size: Size, segment: Segment | None) -> Verdict:
    value = verdict.parsed
    if value is None:
        return verdict
    truth, details = read_truth(task, answer, size), {}
    if isinstance(value, int) and isinstance(truth, int):
        score, details = metrics.count_score(value, truth), {"count_error": abs(value - truth)}
    elif not isinstance(value, tuple):
        score = float(value == truth)
    elif isinstance(truth, Mask):
        if len(value[0]) != 4:  # SAM takes upright boxes only.
            return verdict
        mask = segment(value[0]) if segment else Mask.from_box(size, value[0])
        score, iou = mask_score(mask, truth)
        return replace(
            verdict, scores=dict.fromkeys(GATES, score), details={"mask_iou": iou, "mask_rle": mask.to_rle()}
        )
    else:
        assert isinstance(truth, tuple)
        if TASKS[task] is Kind.BOXES:
            matched = metrics.soft_f1(value, truth)
            pairs = {gate: matched[gate].pairs for gate in GATES}
            return replace(verdict, scores={gate: matched[gate].score for gate in GATES}, details={"matches": pairs})
        score = metrics.box_score(value[0], truth[0])
    return replace(verdict, scores=dict.fromkeys(GATES, score), details=details)


def aggregate(scores: Mapping[str, Sequence[float]]) -> Json:
    """Plain means: of samples within a task, and of tasks within a family and overall.

    `overall` is None unless all 16 tasks are present; `mean_over_tasks` is over those that are.
    """
    tasks = {task: statistics.fmean(scores[task]) for task in TASKS if scores.get(task)}
    families = {
        name: statistics.fmean(v for task, v in tasks.items() if family(task) == name) for name in map(family, tasks)
    }
    mean = statistics.fmean(tasks.values())
    return {
        "overall": mean if len(tasks) == len(TASKS) else None,
        "mean_over_tasks": mean,
        "families": families,
        "tasks": tasks,
    }
