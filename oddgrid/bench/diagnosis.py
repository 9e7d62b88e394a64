"""Why grids were missed: how large a difference the model needs, and how far off its wrong answers are."""

import collections
import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageChops

from oddgrid.bench.records import Record
from oddgrid.evaluation.benchmark import even_sample
from oddgrid.io.errors import UserError
from oddgrid.io.files import Json
from oddgrid.io.terminal import Table
from oddgrid.report import charts, statistics
from oddgrid.report.page import Card, Figure, Gallery, Mark, Picture, Section, thumbnail

_UNITS = {
    "color": "colour distance (CIEDE2000)",
    "size": "size difference (%)",
    "rotation": "rotation (degrees)",
    "position": "offset (px)",
}
_LEAST_TO_FIT = 10
_MOST_PICTURES, _PICTURE_SIDE = 420, 300
_FARTHEST = 6  # Wrong answers this many cells away, or more, are counted together.


@dataclass(frozen=True)
class Answered:
    record: Record
    reply: str | None
    correct: float
    cell: tuple[int, int] | None  # The one that the reply names, if it names exactly one.
    failed: bool

    @classmethod
    def of(cls, row: Json, record: Record) -> "Answered":
        row_and_column = row["parsed"] and tuple(int(digits.lstrip("0")[:6] or 0) for digits in row["parsed"])
        return cls(record, row["response"], row["score"], row_and_column or None, bool(row.get("error")))

    @property
    def verdict(self) -> str:
        return "failed" if self.failed else "right" if self.correct else "wrong" if self.cell else "unparsed"


def _magnitude(record: Record, attribute: str) -> float | None:
    value = getattr(record.differences, attribute)
    if value is None or record.attributes != (attribute,):
        return None
    return (
        math.hypot(*value) if attribute == "position" else 100 * abs(value - 1) if attribute == "size" else abs(value)
    )


def _trends(answers: Sequence[Answered]) -> dict[str, charts.Trend]:
    """For the grids that differ in one attribute alone."""
    trends = {}
    for attribute, label in _UNITS.items():
        points = [(x, one.correct) for one in answers if (x := _magnitude(one.record, attribute)) is not None]
        if len(points) >= _LEAST_TO_FIT:
            intercept, slope = fit = statistics.logistic_fit(*zip(*points, strict=True))
            crosses = slope > 0 and min(points)[0] <= -intercept / slope <= max(points)[0]
            trends[attribute] = charts.Trend(label, points, fit=fit, threshold=-intercept / slope if crosses else None)
    return trends


def thresholds(answers: Sequence[Answered]) -> dict[str, float | None]:
    """The difference at which accuracy reaches 50%; None if it does not rise through 50% within the data."""
    return {attribute: trend.threshold for attribute, trend in _trends(answers).items()}


def sections(answers: Sequence[Answered], image: Callable[[Record], Image.Image]) -> list[Section]:
    found: list[Section | None] = [
        _sensitivity(_trends(answers)),
        _breakdown(
            "grid size",
            answers,
            lambda record: "{} x {}".format(*sorted(record.grid)),
            "A grid of 5 x 7 and one of 7 x 5 count as the same size.",
        ),
        _breakdown(
            "category" if answers and answers[0].record.pictures else "icon category",
            answers,
            lambda record: record.category,
        ),
        _misses([one for one in answers if one.verdict == "wrong"]),
        _gallery(answers, image),
    ]
    return [section for section in found if section]


def _sensitivity(trends: dict[str, charts.Trend]) -> Picture | None:
    def threshold(trend: charts.Trend) -> str:
        side = "above" if np.mean(trend.points, axis=0)[1] >= 0.5 else "below"
        return f"none, mostly {side} 50%" if trend.threshold is None else f"{trend.threshold:.1f}"

    listed = "; ".join(f"{trend.label}: {threshold(trend)}" for trend in trends.values())
    note = (
        f"The dashed lines mark where a logistic fit reaches 50% accuracy: {listed}. "
        "Only grids with a single difference count."
    )
    return (
        charts.trends("Accuracy against the size of the difference", "accuracy (%)", [*trends.values()], note)
        if trends
        else None
    )


def _breakdown(name: str, answers: Sequence[Answered], key: Callable[[Record], str], *notes: str) -> Table | None:
    groups = collections.defaultdict(list)
    for one in answers:
        groups[key(one.record)].append(one.correct)
    estimates = {value: statistics.mean(scores) for value, scores in sorted(groups.items()) if value}
    rows = [[value, str(len(groups[value])), f"{100 * e.value:.1f}", e.span()] for value, e in estimates.items()]
    return Table(f"By {name}", [name, "images", "accuracy (%)", "95% interval"], rows, notes) if rows else None


def _misses(wrong: Sequence[Answered]) -> Picture | None:
    if not wrong:
        return None
    found, chance = np.zeros((2, _FARTHEST + 1))
    for one in wrong:
        assert one.cell is not None
        found[min(round(math.dist(one.cell, one.record.answer)), _FARTHEST)] += 1
        rows, columns = np.indices(one.record.grid) + 1 - np.reshape(one.record.answer, (2, 1, 1))
        counts = np.bincount(
            np.minimum(np.hypot(rows, columns).round(), _FARTHEST).astype(int).ravel(), minlength=_FARTHEST + 1
        )
        chance[1:] += counts[1:] / max(counts[1:].sum(), 1)
    figure, (axes,) = charts.panels(1, width=6)
    labels = [*map(str, range(1, _FARTHEST)), f"{_FARTHEST}+"]
    axes.bar(labels, 100 * found[1:] / len(wrong), label="this model")
    axes.plot(labels, 100 * chance[1:] / len(wrong), "o--", color="0.3", label="a random wrong cell")
    axes.set(xlabel="distance from the odd cell (cells, rounded)", ylabel="wrong answers (%)")
    axes.legend(frameon=False)
    note = f"{len(wrong)} wrong answers. More near misses than chance means that the model sees the item and miscounts."
    return Picture("How far off the wrong answers are", charts.png(figure), note)


def _gallery(answers: Sequence[Answered], image: Callable[[Record], Image.Image]) -> Gallery:
    figures = {}
    for one in even_sample(answers, lambda one: one.record.group + one.verdict, _MOST_PICTURES, 0):
        with contextlib.suppress(UserError):  # The sample's own error names the damaged file.
            figures[one.record.id] = [_figure(one, image(one.record))]
    cards = [
        Card(
            one.record.id,
            {"verdict": one.verdict, "grid": "{} x {}".format(*one.record.grid)}
            | {name: value for name in ("group", "category") if (value := getattr(one.record, name))},
            {"truth": _truth(one.record), "reply": one.reply},
            figures.get(one.record.id, ()),
        )
        for one in answers
    ]
    some = f" {len(figures)} of the {len(cards)} grids are drawn, and come first." * (len(figures) < len(cards))
    return Gallery("Gallery", cards, f"The true cell is green, and the predicted one dashed red.{some}")


def _truth(record: Record) -> str:
    return f"Image {record.answer[1]}" if record.is_sequence else "Row {}, Column {}".format(*record.answer)


def _figure(one: Answered, image: Image.Image) -> Figure:
    """Records do not give every cell's place. An even split of the inked area holds each item in its own cell."""
    ink = ImageChops.difference(image, Image.new("RGB", image.size, image.getpixel((0, 0)))).getbbox()
    left, top, right, bottom = np.divide(ink or (0, 0, *image.size), image.size * 2).tolist()
    height, width = (bottom - top) / one.record.grid[0], (right - left) / one.record.grid[1]

    def box(row: int, column: int) -> list[float]:
        return [left + (column - 1) * width, top + (row - 1) * height, left + column * width, top + row * height]

    marks = [Mark(kind, box(*cell)) for kind, cell in (("truth", one.record.answer), ("answer", one.cell)) if cell]
    enlarged = image.resize([side * max(_PICTURE_SIDE // max(image.size), 1) for side in image.size])
    return Figure(thumbnail(enlarged, _PICTURE_SIDE), marks=marks)
